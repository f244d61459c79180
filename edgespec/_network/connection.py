"""One WebSocket to a verifier, from its handshake until it closes or falls silent."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed

from edgespec._draft.verifier_timing import VerifierTiming
from edgespec._network.dial import OPEN_TIMEOUT_S, Address, UnreachableError, dial
from edgespec._network.link_estimator import LinkEstimator
from edgespec_protocols import errors
from edgespec_protocols.errors import ProtocolError
from edgespec_protocols.tasks import spawn
from edgespec_protocols.wire import messages
from edgespec_protocols.wire.states import ProtocolState, Role

# Pings keep proxies from cutting a quiet link, find out if it has died, and tell a resting drafter
# when it has got better.
_BUSY_KEEPALIVE_S = 1.0
_IDLE_KEEPALIVE_S = 10.0  # lets a phone's radio sleep between turns


class Connection:
    """Sends and receives checked messages, and measures the link with pings as it goes."""

    target: messages.Welcome
    timing: VerifierTiming

    def __init__(self, socket: ClientConnection) -> None:
        self.link = LinkEstimator()
        self._socket = socket
        self._state = ProtocolState(Role.CLIENT)
        self._loop = asyncio.get_running_loop()
        self._heard_at = self._loop.time()
        self._outbox: asyncio.Queue[bytes | None] = asyncio.Queue()
        """Frames, and None for a ping."""
        self._failure: BaseException | None = None
        self._writer = spawn(self._write(), self._fail)

    @classmethod
    async def open(cls, address: Address, digest: bytes | None, session_id: bytes | None) -> Self:
        """Connect and shake hands. Raises `LinkError` or `ProtocolError`."""
        connection = cls(await dial(address))
        try:
            async with asyncio.timeout(OPEN_TIMEOUT_S):
                await connection._greet(digest, session_id)
        except BaseException as error:
            connection.abort()
            if isinstance(error, TimeoutError | ConnectionClosed):
                raise UnreachableError(
                    f"The server at {address.url} did not answer as a verifier."
                ) from None
            raise
        return connection

    def send(self, message: messages.ClientMessage) -> int:
        """Return the bytes that the message takes, or raise `RequestError` if it cannot be sent."""
        frame, now = self._state.send(message), self._loop.time()
        num_bytes = wire_bytes(frame, is_masked=True)
        self.link.count_sent(now, num_bytes)
        self._outbox.put_nowait(frame)
        if self.link.wants_ping(now):
            self.ping()
        return num_bytes

    def ping(self) -> None:
        self.link.count_ping(self._loop.time())
        self._outbox.put_nowait(None)

    async def listen(
        self, on_message: Callable[[messages.ReplyMessage, int], None], is_busy: Callable[[], bool]
    ) -> None:
        """Pass on each message with its size, until the link is lost. Raises what is fatal."""
        watchdog = spawn(self._watch(is_busy), self._fail)
        try:
            with suppress(ConnectionClosed):
                while True:
                    frame = await self._socket.recv()
                    self._heard_at = self._loop.time()
                    message = self._decode(frame)
                    assert isinstance(message, messages.ReplyMessage)
                    on_message(message, wire_bytes(frame, is_masked=False))
        finally:
            watchdog.cancel()
        if self._failure:
            raise self._failure

    async def close(self) -> None:
        await self._socket.close()
        self.abort()

    def abort(self) -> None:
        self._writer.cancel()
        self._socket.transport.abort()

    def _fail(self, error: BaseException) -> None:
        self._failure = error
        self.abort()

    async def _greet(self, digest: bytes | None, session_id: bytes | None) -> None:
        self.ping()
        self.send(messages.Hello((messages.VERSION,), digest, session_id))
        answer = self._decode(await self._socket.recv())
        if not isinstance(answer, messages.Welcome) or answer.version != messages.VERSION:
            raise ProtocolError("The verifier chose a protocol version that we did not offer.")
        self.target, self.timing = answer, VerifierTiming(self.link, answer.pass_seconds[0])

    def _decode(self, frame: bytes | str) -> object:
        message = self._state.receive(frame)
        if isinstance(message, messages.Fatal):
            raise errors.from_wire(message.code, message.message)
        return message

    async def _write(self) -> None:
        with suppress(ConnectionClosed):  # the listener finds out
            while True:
                if (frame := await self._outbox.get()) is not None:
                    await self._socket.send(frame)
                else:
                    pong = asyncio.ensure_future(await self._socket.ping())
                    pong.add_done_callback(self._on_pong)

    def _on_pong(self, pong: asyncio.Future[float]) -> None:
        if not pong.cancelled() and not pong.exception():
            self._heard_at = self._loop.time()
            self.link.count_pong(self._heard_at)

    async def _watch(self, is_busy: Callable[[], bool]) -> None:
        while (now := self._loop.time()) < self.link.dead_at(self._heard_at):
            is_due = is_busy() or now - self._heard_at >= _IDLE_KEEPALIVE_S
            if is_due and self.link.wants_ping(now):
                self.ping()
            await asyncio.sleep(_BUSY_KEEPALIVE_S)
        self.abort()


def wire_bytes(frame: bytes | str, *, is_masked: bool) -> int:
    """Return a frame's size with its WebSocket header. Clients mask their frames."""
    length_bytes = 0 if len(frame) < 126 else 2 if len(frame) < 2**16 else 8
    return len(frame) + 2 + length_bytes + 4 * is_masked
