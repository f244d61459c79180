"""The device's open replies, carried on over as many connections as it takes.

A reply is settled by its options, its prompt's ids and its tokens so far. The device has all three,
so a verifier needs to remember nothing, and any that serves the same model can go on.
"""

import asyncio
import itertools
import logging
import random
import secrets
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Self

import msgspec

from edgespec._api.reply import Chunk, Reply
from edgespec._api.stats import count_commit, note_link
from edgespec._draft.controller import DraftController, describe_draft_failure
from edgespec._draft.draft_request import DraftRequest
from edgespec._draft.shared_machine import SharedMachine
from edgespec._draft.verifier_timing import VerifierTiming
from edgespec._network.connection import Connection
from edgespec._network.dial import Address, UnreachableError
from edgespec._network.request import NO_EXTRAS, Event, Extras, Prompt, Request
from edgespec._network.type_ahead import TypeAhead
from edgespec_protocols import errors
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.tasks import spawn
from edgespec_protocols.wire import codec, messages
from edgespec_protocols.wire.block import Block

logger = logging.getLogger("edgespec")

CLOSED = "The client is closed. Make a new one."
PATIENCE_S = 120
"""Long enough for a daemon to restart and load its model."""
_MIN_BACKOFF_S = 0.05
_MAX_BACKOFF_S = 4.0
_TYPED_AHEAD = Extras(is_background=True, only_prefills=True)


class Session:
    """Holds the open replies, and keeps a connection for them. It runs on one event loop."""

    def __init__(
        self,
        address: Address,
        session_id: bytes,
        connection: Connection,
        controller: DraftController | None,
    ) -> None:
        self.target = connection.target
        self.connection: Connection | None = connection
        self.is_lost = False
        """Whether the verifier that it knew has gone for good."""
        self.draft_problem: str | None = None
        """Why replies go without the draft model, if they do."""
        self.shared_machine = SharedMachine.find(
            self.target, address.core_speedup, is_loopback=address.is_loopback
        )
        self._address = address
        self._lost_at, self._why_lost = 0.0, ""
        self._id = session_id
        self._controller = controller
        self._loop = asyncio.get_running_loop()
        self._random = random.Random(self._loop.time())
        self._request_ids = itertools.count()
        self._requests: list[Request] = []
        self._has_requests = asyncio.Event()
        self._type_ahead = TypeAhead(self._prefill_now)
        self._lock = threading.Lock()
        self._tasks = [spawn(self._stay_connected(), self._give_up)]
        if controller:
            self._tasks.append(spawn(controller.run(), self._stop_drafting))

    @classmethod
    async def open(cls, address: Address, controller: DraftController | None) -> Self:
        """Connect, at the first attempt. Raises `LinkError` or `ProtocolError`."""
        session_id = secrets.token_bytes(16)
        model = controller.model if controller else None
        digest = model.engine.tokenizer.digest if model else None
        connection = await Connection.open(address, digest, session_id)
        return cls(address, session_id, connection, controller)

    def start(
        self,
        prompt: Prompt,
        options: Options,
        listener: Callable[[Event], None],
        timeout_s: float | None = None,
        extras: Extras = NO_EXTRAS,
    ) -> Request:
        """Ask for a reply, which fills in as the listener hears of each chunk.

        Any thread may call this, and `cancel`. Neither waits for the session's loop.
        """
        request = Request(prompt, options, listener, Reply(options.seed), self._loop.time())
        request.extras, request.timeout_s = extras, timeout_s
        codec.to_payload(request.to_message(0, self.target))  # refused now, link or no link
        stats = request.reply.stats
        stats.is_reconnecting, stats.draft_problem = self.connection is None, self.draft_problem
        if self._address.has_draft_model:
            stats.state, stats.reason = "drafting", None
        if controller := self._controller:
            controller.report(stats)
        with self._lock:  # so that whatever gets in is ahead of the loop's closing
            if not self._tasks:
                raise errors.LinkError(CLOSED)
            self._loop.call_soon_threadsafe(self._open, request)
        return request

    async def chat(self, prompt: Prompt, options: Options) -> Request:
        """Return a request once its reply is whole."""
        events: asyncio.Queue[Event] = asyncio.Queue()
        request = self.start(prompt, options, events.put_nowait)
        try:
            while isinstance(event := await events.get(), Chunk):
                pass
        finally:
            self.cancel(request)
        if event is not None:
            raise event
        return request

    def cancel(self, request: Request, error: errors.EdgespecError | None = None) -> None:
        """End a request now. What the verifier still sends for it is dropped."""
        request.end(error, "cancelled")
        self._call_soon(partial(self._withdraw, request))

    def prefill(self, chat: Sequence[messages.ChatMessage], options: Options) -> None:
        """Have both ends compute a prompt that is still being written. Any thread may call this."""
        offer = partial(self._type_ahead.offer, chat, options)
        self._call_soon(offer if chat else self._drop_type_ahead)

    def promote(self, request: Request) -> None:
        """Let a reply go on outside the background. Any thread may call this."""
        self._call_soon(partial(self._promote, request))

    async def close(self) -> None:
        with self._lock:
            tasks, self._tasks = self._tasks, []
        self._fail(errors.LinkError(CLOSED))
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self.connection:
            await self.connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _call_soon(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback)

    def _prefill_now(self, chat: Sequence[messages.ChatMessage], options: Options) -> float:
        """Whatever goes wrong with it, the reply that follows is the one to tell."""
        request = Request(chat, options, lambda _: None, Reply(options.seed), self._loop.time())
        request.extras = _TYPED_AHEAD
        self._open(request)
        link = self.connection and self.connection.link
        return request.reply.stats.bytes_up / link.uplink_bytes_per_s if link else 0

    def _drop_type_ahead(self) -> None:
        self._type_ahead.drop()
        for outdated in [one for one in self._requests if one.extras.only_prefills]:
            self._withdraw(outdated)

    def _promote(self, request: Request) -> None:
        """It resumes as after a lost connection, from the tokens that the verifier has cached."""
        if request.extras.is_background and request in self._requests:
            self._take_back(request)
            request.extras = request.extras._replace(is_background=False)
            self._start_clock(request)
            self._ask(request)

    def _open(self, request: Request) -> None:
        if not self._tasks or self._tasks[0].done():
            return request.end(errors.LinkError(CLOSED))
        # First, so that the new request takes over the trunk instead of running beside it.
        self._drop_type_ahead()
        self._start_clock(request)
        if (reach_s := request.extras.reach_s) is not None:
            self._loop.call_later(reach_s, self._check_reach, request, reach_s)
            if self.connection:  # behind a long prompt, a ping would take long to be missed
                self.connection.ping()
        self._requests.append(request)
        self._has_requests.set()
        return self._ask(request)

    def _start_clock(self, request: Request) -> None:
        if request.deadline:
            request.deadline.cancel()
        if (timeout_s := request.timeout_s) is not None:
            problem = f"The reply took over {timeout_s:g} s. Allow it more time."
            error = errors.ReplyTimeoutError(problem)
            request.deadline = self._loop.call_later(timeout_s, self.cancel, request, error)

    def _check_reach(self, request: Request, reach_s: float) -> None:
        if request.started or request not in self._requests:
            return
        down_s = 0 if self.connection else self._loop.time() - self._lost_at
        if down_s < reach_s:
            self._loop.call_later(
                max(reach_s - down_s, _MIN_BACKOFF_S), self._check_reach, request, reach_s
            )
        else:
            self._end(request, errors.LinkError(self._why_lost))

    def _withdraw(self, request: Request, error: errors.EdgespecError | None = None) -> None:
        if request in self._requests:
            self._take_back(request)
            self._end(request, error)

    def _take_back(self, request: Request) -> None:
        if request.request_id is not None:
            self._send(request, messages.Cancel(request.request_id))
        self._detach(request)

    async def _stay_connected(self) -> None:
        while True:
            try:
                self.connection = self.connection or await self._reconnect()
                for request in list(self._requests):
                    self._ask(request)
                await self.connection.listen(self._handle, lambda: bool(self._requests))
            except Exception as error:  # a reply that never ends would be worse
                self.is_lost = self.connection is None
                self._fail(as_ours(error))
            if self.connection:
                self.connection.abort()
                self.connection = None
            self._lost_at = self._loop.time()
            self._why_lost = (
                f"The verifier at {self._address.url} does not answer. Check the network, and "
                "that `edgespec serve` is running there."
            )
            if self._requests:
                logger.info("The connection to the verifier was lost. Reconnecting.")
            for request in self._requests:
                self._detach(request)
                request.reply.stats.reconnects += 1
                request.reply.stats.is_reconnecting = True

    async def _reconnect(self) -> Connection:
        """Try only while a reply is waiting, and ever more slowly."""
        while True:
            while not self._requests:
                self._has_requests.clear()
                await self._has_requests.wait()
            waiting, started = list(self._requests), self._loop.time()
            await asyncio.sleep(self._backoff_s(min(request.lost_s for request in waiting)))
            try:
                connection = await Connection.open(self._address, None, self._id)
            except UnreachableError as error:
                self._why_lost = str(error)
                self._count_lost(waiting, self._loop.time() - started, str(error))
                continue
            if connection.target.fingerprint != self.target.fingerprint:
                connection.abort()
                raise errors.LinkError(
                    f"The verifier at {self._address.url} now serves another model: "
                    f"{connection.target.model}, whose weights or precision are not those of the "
                    f"{self.target.model} that it served before. Connect anew to use it."
                )
            # Its context may differ. The vocabulary cannot, and was not sent again.
            self.target = msgspec.structs.replace(connection.target, pieces=self.target.pieces)
            cause = "The connection keeps dropping. Check the network and the verifier's log."
            self._count_lost(waiting, self._loop.time() - started, cause)
            return connection

    def _backoff_s(self, lost_s: float) -> float:
        """The jitter keeps the clients of a restarted daemon from all coming back at once."""
        return min(max(lost_s, _MIN_BACKOFF_S), _MAX_BACKOFF_S) * self._random.uniform(0.5, 1)

    def _count_lost(self, requests: Sequence[Request], seconds: float, cause: str) -> None:
        for request in requests:
            request.lost_s += seconds
            if request.lost_s > PATIENCE_S and request in self._requests:
                self._end(request, errors.LinkError(f"Gave up after {PATIENCE_S} s. {cause}"))

    def _ask(self, request: Request) -> None:
        if self.connection and request.request_id is None and request in self._requests:
            request.request_id = next(self._request_ids)
            try:
                self._send(request, request.to_message(request.request_id, self.target))
            except errors.RequestError as error:  # the verifier that took over is an older one
                self._end(request, error)

    def _send(self, request: Request, message: messages.ClientMessage) -> int:
        assert self.connection is not None
        num_bytes = self.connection.send(message)
        request.reply.stats.bytes_up += num_bytes
        return num_bytes

    def _handle(self, message: messages.ReplyMessage, num_bytes: int) -> None:
        request = next((r for r in self._requests if r.request_id == message.request_id), None)
        if request is None:
            return
        try:
            with request.lock:
                if not request.is_over:
                    self._apply(request, message, num_bytes)
        except Exception as error:  # the other replies are none the worse for it
            self._withdraw(request, as_ours(error))

    def _apply(self, request: Request, message: messages.ReplyMessage, num_bytes: int) -> None:
        assert self.connection is not None
        reply = request.reply
        reply.stats.bytes_down += num_bytes
        note_link(reply.stats, self.connection.link)
        match message:
            case messages.Started():
                request.start(message)
                if request.is_over:  # it wanted just the prompt
                    self._end(request, None)
                else:
                    self._begin_drafting(request, message.request_id, self.connection.timing)
            case messages.Commit():
                request.check(message, self.target)
                request.lost_s = 0
                elapsed_s = self._loop.time() - request.asked_at
                count_commit(reply.stats, message, elapsed_s, self.shared_machine)
                if self._controller and request.draft:
                    self._controller.commit(request.draft, message)
                if reply.stats.state in ("resting", "retrieving"):
                    reply.stats.state = "retrieving" if message.num_drafted else "resting"
                request.commit(message)
            case messages.Finished():
                request.finish(message, self.target.end_tokens)
                self._end(request, None)
            case messages.Refused(code=errors.BusyError.code) if request.extras.only_prefills:
                self._end(request, None)
            case messages.Refused(code=errors.BusyError.code) if request.extras.is_background:
                self._detach(request)  # until it is promoted
            case messages.Refused(code=errors.BusyError.code) if reply.stats.reconnects:
                # It had its place before the link failed, so it waits for another.
                self._detach(request)
                delay_s = self._backoff_s(request.lost_s)
                self._count_lost([request], delay_s, message.message)
                self._loop.call_later(delay_s, self._ask, request)
            case messages.Refused():
                self._end(
                    request, errors.from_wire(message.code, message.message, message.overflow)
                )

    def _begin_drafting(self, request: Request, request_id: int, timing: VerifierTiming) -> None:
        if self._controller and request.extras.only_prefills:
            self._controller.read_ahead(request.to_context(self.target))
        elif self._controller:
            context, reply = request.to_context(self.target), request.reply
            send = partial(self._send_block, request, request_id)
            request.draft = DraftRequest(
                context, [*reply.token_ids], reply.stats, timing, send, request.predict_calls
            )
            self._controller.begin(request.draft)

    def _send_block(self, request: Request, request_id: int, block: Block) -> int:
        return self._send(request, messages.Draft(request_id, block.pack()))

    def _detach(self, request: Request) -> None:
        """The verifier no longer has it, nor any of its drafts."""
        if self._controller and request.draft:
            self._controller.end(request.draft)
        request.request_id = request.draft = None

    def _end(self, request: Request, error: errors.EdgespecError | None) -> None:
        self._requests.remove(request)
        self._detach(request)
        if request.deadline:
            request.deadline.cancel()
        request.end(error)

    def _fail(self, error: errors.EdgespecError) -> None:
        for request in list(self._requests):
            self._end(request, error)

    def _give_up(self, error: BaseException) -> None:
        self.is_lost = True
        self._fail(as_ours(error))

    def _stop_drafting(self, error: BaseException) -> None:
        self._controller, self.draft_problem = None, describe_draft_failure(error)
        for stats in (request.reply.stats for request in self._requests):
            stats.state, stats.reason = "resting", "no draft model"
            stats.draft_problem = self.draft_problem


def as_ours(error: BaseException) -> errors.EdgespecError:
    if isinstance(error, errors.EdgespecError):
        return error
    logger.error("The session met a fault", exc_info=error)
    return errors.EdgespecError(f"edgespec has a fault: {error!r}. Please report it.")
