"""One client's socket, held to limits below the level of messages."""

import asyncio
import logging
import re
from http import HTTPStatus
from typing import Any

from websockets.asyncio.server import ServerConnection
from websockets.frames import DATA_OPCODES, Frame
from websockets.protocol import Event

from edgespec_protocols.wire.codec import MAX_FRAME_BYTES
from edgespec_server.daemon import limits
from edgespec_server.daemon.access import Account
from edgespec_server.telemetry.metrics import Metrics

logger = logging.getLogger(__name__)

NOT_AN_API = (
    "This is an edgespec verifier, which speaks its own protocol over a WebSocket. For OpenAI's "
    "API, run `edgespec gateway --server ws://HOST:PORT`, and use the address that it prints.\n"
)
# A request with a body, or TLS to a plain port. websockets would drop both without an answer.
_MISDIRECTED = re.compile(
    rb"(POST|PUT|PATCH) ((?!/health|/metrics)|.*\r\n(?i:content-length): *[1-9])|\x16\x03",
    re.DOTALL,
)
_SLICE_BYTES = 2**13
_CONTROL_HEADER_BYTES = 6


class Socket(ServerConnection):
    """A WebSocket that drops a client which floods it, dawdles or stops reading."""

    def __init__(
        self, metrics: Metrics | None, pending: dict["Socket", None], *args: Any, **kwargs: Any
    ) -> None:
        """`pending` is shared, and holds those that have not been admitted yet, oldest first."""
        super().__init__(*args, **kwargs)
        self.account: Account | None = None
        self.metrics = metrics
        """None while the model loads, when nobody is admitted."""
        self._pending = pending
        self._unsent_bytes, self._progress_at = 0, self.loop.time()
        self._reported_rtt_s = 0.0
        self._unfinished_bytes, self._uploaded_at = 0, self.loop.time()
        """Of the request or the message that is still arriving."""
        self._is_misdirected: bool | None = None
        """Known from its first bytes."""
        self._control_allowance = limits.Allowance(limits.CONNECTION_RATE)

    @property
    def facts(self) -> dict[str, object]:
        """What the log says of it."""
        address = self.remote_address[0] if self.remote_address else None
        key = self.account.name if self.account else None
        return {"connection": self.id.hex[:12], "address": address, "key": key}

    def admit(self, account: Account) -> None:
        assert self.metrics is not None
        if not self.connection_lost_waiter.done():
            self._pending.pop(self, None)
            self.account, self._unfinished_bytes = account, 0
            account.num_connections += 1
            self.metrics.connections.inc()

    def note_refusal(self, reason: str) -> None:
        """The log gets only the kind, since details may quote what the client sent."""
        if self.metrics:
            self.metrics.refusals.labels(reason).inc()
        logger.warning("Refused", extra={"reason": reason, **self.facts})

    def drop(self, reason: str) -> None:
        """End it at once, with whatever is still unsent."""
        if not self.transport.is_closing():
            self.note_refusal(reason)
        self.transport.abort()

    def check(self, now: float) -> None:
        """Drop a client that has gone or stopped reading.

        websockets' own timeout would miss the latter, and take a slow upload for the former.
        """
        unsent_bytes = self.transport.get_write_buffer_size()
        if unsent_bytes == 0 or unsent_bytes < self._unsent_bytes:
            self._progress_at = now
        self._unsent_bytes = unsent_bytes
        if now - self._progress_at > limits.STALL_S:
            self.drop("not_reading")
        for _, pinged_at in self.pending_pings.values():
            if now - max(pinged_at, self._uploaded_at) > limits.STALL_S:
                self.transport.abort()
        if self.metrics and self.latency != self._reported_rtt_s:
            self._reported_rtt_s = self.latency
            self.metrics.rtt.observe(self.latency)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._pending[self] = None
        if len(self._pending) > limits.MAX_PENDING_HANDSHAKES:
            oldest = next(iter(self._pending))
            del self._pending[oldest]
            oldest.drop("handshakes")

    def connection_lost(self, exc: Exception | None) -> None:
        self._pending.pop(self, None)
        self._count_unfinished(-self._unfinished_bytes)
        if self.account and self.metrics:
            self.account.num_connections -= 1
            self.metrics.connections.dec()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.metrics:
            self.metrics.received_bytes.inc(len(data))
        if self._is_misdirected is None:
            self._is_misdirected = bool(_MISDIRECTED.match(data))
            if self._is_misdirected:
                self._turn_away()
        if self._is_misdirected:
            return None
        # In slices, since websockets answers all pings in what it gets before we can object.
        for start in range(0, len(data), _SLICE_BYTES):
            piece = data[start : start + _SLICE_BYTES]
            self._count_unfinished(len(piece))
            if reason := self._find_excess():
                return self.drop(reason)
            if not self.transport.is_closing():
                super().data_received(piece)
        if self._unfinished_bytes:
            self._uploaded_at = self.loop.time()
        return None

    def process_event(self, event: Event) -> None:
        if isinstance(event, Frame) and self.account:
            if event.fin and event.opcode in DATA_OPCODES:
                self._count_unfinished(-self._unfinished_bytes)
            else:  # the connection never sees these
                if event.fin:
                    self._count_unfinished(
                        -min(len(event.data) + _CONTROL_HEADER_BYTES, self._unfinished_bytes)
                    )
                if not self._control_allowance.allows(self.loop.time(), 0):
                    self.drop("rate")
        super().process_event(event)

    def _turn_away(self) -> None:
        """The client closes once it has read this. If we did, it might lose the answer."""
        self.note_refusal("misdirected")
        self.transport.write(self.respond(HTTPStatus.BAD_REQUEST, NOT_AN_API).serialize())

    def _count_unfinished(self, num_bytes: int) -> None:
        self._unfinished_bytes += num_bytes
        if self.account:
            self.account.num_unfinished_bytes += num_bytes

    def _find_excess(self) -> str | None:
        if self.account is None:
            return "handshake_size" if self._unfinished_bytes > limits.MAX_HANDSHAKE_BYTES else None
        is_large = self._unfinished_bytes > limits.MAX_HANDSHAKE_BYTES  # spare the key's others
        if is_large and self.account.num_unfinished_bytes > limits.MAX_UNFINISHED_BYTES:
            return "unfinished_frames"
        # Pongs are written whether or not the earlier ones have left.
        return "not_reading" if self.transport.get_write_buffer_size() > MAX_FRAME_BYTES else None
