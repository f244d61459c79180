"""One client's connection, as the daemon sees it."""

import asyncio
import logging
from contextlib import suppress

from websockets.asyncio.server import ServerConnection
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode

from edgespec_protocols.block import Block
from edgespec_protocols.connection import Connection, Role
from edgespec_protocols.errors import BusyError, ProtocolError, RequestError
from edgespec_protocols.messages import (
    VERSION,
    Cancel,
    Draft,
    Fatal,
    Finished,
    Generate,
    Hello,
    Message,
    Refused,
    ReplyMessage,
    ServerMessage,
    Welcome,
)
from edgespec_protocols.retrieval import Retrieval
from edgespec_server.request import Request
from edgespec_server.worker import Worker

logger = logging.getLogger(__name__)

_NUM_TOLD_SIZES = 33


class Peer:
    def __init__(
        self, socket: ServerConnection, worker: Worker, sessions: dict[bytes, "Peer"]
    ) -> None:
        """`sessions` is shared by all peers, and holds each client's latest."""
        self._sessions = sessions
        self._session_id: bytes | None = None
        self._socket = socket
        self._worker = worker
        self._engine = worker.verifier.engine
        # Its requests share one record, so that a new request wipes no slate clean.
        self._calibration = worker.verifier.calibration.fork()
        self._loop = asyncio.get_running_loop()
        self._connection = Connection(Role.SERVER)
        self._requests: dict[int, Request] = {}
        self._outbox: asyncio.Queue[ServerMessage] = asyncio.Queue()

    async def serve(self) -> None:
        """Serve until the connection ends. Whatever it leaves unfinished is cancelled."""
        writer = asyncio.create_task(self._write())
        try:
            async for frame in self._socket:
                await self._handle(self._connection.receive(frame))
        except ProtocolError as error:
            logger.warning("Closing a connection: %s", error)
            self._cancel_all()
            self._outbox.put_nowait(Fatal(error.code, str(error)))
            await writer
        except ConnectionClosed:
            pass
        finally:
            self._cancel_all()
            writer.cancel()
            if self._session_id and self._sessions.get(self._session_id) is self:
                del self._sessions[self._session_id]

    async def _handle(self, message: Message | None) -> None:
        match message:
            case Hello():
                self._take_over(message.session_id)
                # Sent before the next frame is read, so a request may follow its hello at once.
                await self._socket.send(self._connection.send(self._welcome(message)))
            case Generate():
                await self._generate(message)
            case Draft() if message.request_id in self._requests:
                self._requests[message.request_id].receive(Block.unpack(message.block))
            case Cancel() if message.request_id in self._requests:
                self._requests[message.request_id].cancel()

    def _take_over(self, session_id: bytes | None) -> None:
        """The client's last connection may look open here, with replies that nobody will read."""
        if session_id:
            if earlier := self._sessions.get(session_id):
                earlier._socket.transport.abort()
            self._session_id, self._sessions[session_id] = session_id, self

    def _welcome(self, hello: Hello) -> Welcome:
        if VERSION not in hello.versions:
            raise ProtocolError(
                f"The verifier speaks protocol version {VERSION}, and the client "
                f"{list(hello.versions[:8])}. Upgrade the older of the two."
            )
        verifier, tokenizer = self._worker.verifier, self._engine.tokenizer
        differs = hello.vocabulary_digest not in (None, tokenizer.digest)
        return Welcome(
            VERSION,
            model=self._engine.name,
            context_length=self._engine.capacity.context_length,
            vocab_size=len(tokenizer.pieces),
            end_tokens=tuple(sorted(tokenizer.end_tokens)),
            fingerprint=verifier.fingerprint,
            step_seconds=verifier.cost.table(_NUM_TOLD_SIZES),
            pieces=tuple(tokenizer.pieces) if differs else None,
            draft=verifier.draft,
        )

    async def _generate(self, message: Generate) -> None:
        tokenizer, length = self._engine.tokenizer, self._engine.capacity.context_length
        sources = [Retrieval()] if self._worker.verifier.retrieves else []
        try:
            request = await asyncio.to_thread(
                Request, message, tokenizer, length, self._calibration, self._post, sources
            )
            self._worker.submit(request)
            self._requests[message.request_id] = request
        except (RequestError, BusyError) as error:
            self._outbox.put_nowait(Refused(message.request_id, error.code, str(error)))

    def _post(self, message: ReplyMessage) -> None:
        """Take a message from the verifier's thread."""
        with suppress(RuntimeError):  # the loop has closed, as the daemon shuts down
            self._loop.call_soon_threadsafe(self._outbox.put_nowait, message)

    async def _write(self) -> None:
        with suppress(ConnectionClosed):
            while True:
                message = await self._outbox.get()
                if isinstance(message, Finished | Refused):
                    self._requests.pop(message.request_id, None)
                await self._socket.send(self._connection.send(message))
                if isinstance(message, Fatal):
                    await self._socket.close(CloseCode.PROTOCOL_ERROR)
                    return

    def _cancel_all(self) -> None:
        for request in self._requests.values():
            request.cancel()
