"""One connection to a verifier: requests go up with their drafts, and commits come down."""

import asyncio
import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import msgspec
from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed

from edgespec._draft_worker import DraftWorker, Job
from edgespec._drafter import Task
from edgespec._link import OPEN_TIMEOUT_S, open_socket, wire_bytes
from edgespec._reply import Chunk, Reply
from edgespec._stats import count_commit
from edgespec_protocols import errors
from edgespec_protocols.block import Block
from edgespec_protocols.connection import Connection, Role
from edgespec_protocols.errors import EdgespecError, LinkError, ProtocolError
from edgespec_protocols.messages import (
    VERSION,
    Cancel,
    ChatMessage,
    Commit,
    Draft,
    Fatal,
    Finished,
    Generate,
    Hello,
    Refused,
    ReplyMessage,
    Started,
    Welcome,
)
from edgespec_protocols.options import Options
from edgespec_protocols.vocabulary import check_pair

Event = Chunk | EdgespecError | None
"""What a request's listener hears: chunks, and then an error, or None for a proper end."""


@dataclass(slots=True)
class Request:
    request_id: int
    options: Options
    listener: Callable[[Event], None]
    reply: Reply
    sent_at: float = field(default_factory=time.perf_counter)
    job: Job | None = None


class Session:
    """Everything here runs on one event loop."""

    def __init__(
        self,
        socket: ClientConnection,
        connection: Connection,
        target: Welcome,
        drafts: DraftWorker | None,
    ) -> None:
        self.target = target
        self._socket = socket
        self._connection = connection
        self._drafts = drafts
        self._loop = asyncio.get_running_loop()
        self._request_ids = itertools.count()
        self._requests: dict[int, Request] = {}
        self._failure: EdgespecError | None = None
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._tasks = [asyncio.create_task(self._read()), asyncio.create_task(self._write())]

    @classmethod
    async def open(cls, url: str, api_key: str | None, drafts: DraftWorker | None) -> Self:
        """Connect and shake hands. Raises `LinkError`, `ProtocolError` or `PairError`."""
        socket = await open_socket(url, api_key)
        connection = Connection(Role.CLIENT)
        tokenizer = drafts.drafter.engine.tokenizer if drafts else None
        digest = tokenizer.digest if tokenizer else None
        try:
            async with asyncio.timeout(OPEN_TIMEOUT_S):
                pong = await socket.ping()  # sets the socket's latency, as keepalives do later
                await socket.send(connection.send(Hello((VERSION,), digest)))
                await pong
                answer = connection.receive(await socket.recv())
            if isinstance(answer, Fatal):
                raise errors.from_wire(answer.code, answer.message)
            if not isinstance(answer, Welcome) or answer.version != VERSION:
                raise ProtocolError(f"The server at {url} chose a version that we did not offer.")
            if tokenizer and answer.pieces is not None:
                check_pair(tokenizer.pieces, answer.pieces)
        except BaseException as error:
            await socket.close()
            if isinstance(error, TimeoutError | ConnectionClosed):
                raise LinkError(f"The server at {url} did not answer as a verifier.") from None
            raise
        return cls(socket, connection, answer, drafts)

    def start(
        self, messages: Sequence[ChatMessage], options: Options, listener: Callable[[Event], None]
    ) -> Request:
        """Send a request. Its `reply` fills in as the listener hears of each chunk."""
        if self._failure:
            raise self._failure
        request = Request(next(self._request_ids), options, listener, Reply(options.seed))
        # Every option is spelled out, since the drafter must use the same values as the target.
        values = msgspec.structs.asdict(options)
        self._send(request, Generate(request.request_id, tuple(messages), values))
        self._requests[request.request_id] = request
        return request

    def cancel(self, request: Request) -> None:
        """End a request now. What the verifier still sends for it is dropped."""
        if request.request_id in self._requests:
            self._send(request, Cancel(request.request_id))
            request.reply.finish_reason = "cancelled"
            self._end(request, None)

    async def close(self) -> None:
        self._fail(LinkError("The client is closed. Make a new one."))
        await self._socket.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    def _send(self, request: Request, message: Generate | Draft | Cancel) -> None:
        frame = self._connection.send(message)
        request.reply.stats.bytes_up += wire_bytes(frame, is_masked=True)
        self._outbox.put_nowait(frame)

    async def _write(self) -> None:
        with suppress(ConnectionClosed):  # the reader reports it
            while True:
                await self._socket.send(await self._outbox.get())

    async def _read(self) -> None:
        try:
            while True:
                frame = await self._socket.recv()
                message = self._connection.receive(frame)
                if isinstance(message, Fatal):
                    raise errors.from_wire(message.code, message.message)
                assert isinstance(message, ReplyMessage)
                if request := self._requests.get(message.request_id):
                    request.reply.stats.bytes_down += wire_bytes(frame, is_masked=False)
                    self._handle(request, message)
        except EdgespecError as error:
            self._fail(error)
        except ConnectionClosed:
            pass
        finally:
            self._fail(LinkError("The connection to the verifier was lost. Connect again."))
        await self._socket.close()

    def _handle(self, request: Request, message: ReplyMessage) -> None:
        reply = request.reply
        reply.stats.rtt_ms = 1000 * self._socket.latency
        match message:
            case Started():
                reply.stats.prompt_tokens = len(message.prompt_ids)
                reply.stats.cached_tokens = message.num_cached
                self._begin_drafting(request, message)
            case Commit():
                if self._drafts and request.job:
                    self._drafts.commit(request.job, message.tokens)
                count_commit(reply.stats, message, time.perf_counter() - request.sent_at)
                chunk = Chunk(message.text, message.tokens, message.num_accepted, message.logprobs)
                self._deliver(request, chunk)
            case Finished():
                if message.text:
                    self._deliver(request, Chunk(message.text, (), 0, ()))
                reply.finish_reason = message.reason
                self._end(request, None)
            case Refused():
                self._end(request, errors.from_wire(message.code, message.message))

    def _deliver(self, request: Request, chunk: Chunk) -> None:
        request.reply.text += chunk.text
        request.reply.token_ids += chunk.token_ids
        request.reply.logprobs += chunk.logprobs
        request.listener(chunk)

    def _begin_drafting(self, request: Request, started: Started) -> None:
        if self._drafts:
            target = self.target
            request.job = Job(
                Task(started.prompt_ids, request.options, target.vocab_size, target.end_tokens),
                on_block=partial(self._from_drafter, self._send_block, request),
                on_problem=partial(self._from_drafter, self._note_problem, request),
            )
            self._drafts.begin(request.job)

    def _from_drafter(self, callback: Callable[..., None], *args: object) -> None:
        with suppress(RuntimeError):  # the loop has closed, and the reply with it
            self._loop.call_soon_threadsafe(callback, *args)

    def _send_block(self, request: Request, block: Block) -> None:
        if request.request_id in self._requests:
            self._send(request, Draft(request.request_id, block.pack()))

    def _note_problem(self, request: Request, problem: str) -> None:
        request.reply.stats.draft_problem = problem

    def _end(self, request: Request, error: EdgespecError | None) -> None:
        del self._requests[request.request_id]
        if self._drafts and request.job:
            self._drafts.end(request.job)
        request.listener(error)

    def _fail(self, error: EdgespecError) -> None:
        self._failure = self._failure or error
        for request in list(self._requests.values()):
            self._end(request, self._failure)
