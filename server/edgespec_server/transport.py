"""One client's socket, held to limits below the level of messages."""

import asyncio
import logging
from typing import Any

from websockets.asyncio.server import ServerConnection

from edgespec_protocols.codec import MAX_FRAME_BYTES
from edgespec_server import limits
from edgespec_server.access import Account
from edgespec_server.metrics import Metrics

logger = logging.getLogger(__name__)


class Socket(ServerConnection):
    def __init__(
        self, metrics: Metrics, pending: dict["Socket", None], *args: Any, **kwargs: Any
    ) -> None:
        """`pending` is shared, and holds those that have not been admitted yet, oldest first."""
        super().__init__(*args, **kwargs)
        self.account: Account | None = None
        self._metrics = metrics
        self._pending = pending
        self._unsent_bytes, self._progress_at = 0, self.loop.time()
        self._reported_rtt_s = 0.0

    @property
    def facts(self) -> dict[str, object]:
        """What the log says of it."""
        address = self.remote_address[0] if self.remote_address else None
        key = self.account.name if self.account else None
        return {"connection": self.id.hex[:12], "address": address, "key": key}

    def admit(self, account: Account) -> None:
        if not self.connection_lost_waiter.done():
            self._pending.pop(self, None)
            self.account = account
            account.num_connections += 1
            self._metrics.connections.inc()

    def note_refusal(self, reason: str) -> None:
        """The log gets only the kind, since details may quote what the client sent."""
        self._metrics.refusals.labels(reason).inc()
        logger.warning("Refused", extra={"reason": reason, **self.facts})

    def drop(self, reason: str) -> None:
        """End it at once, with whatever is still unsent."""
        if not self.transport.is_closing():
            self.note_refusal(reason)
        self.transport.abort()

    def check(self, now: float) -> None:
        """The keepalive cannot find a client that has stopped reading: its ping would wait too."""
        unsent_bytes = self.transport.get_write_buffer_size()
        if unsent_bytes == 0 or unsent_bytes < self._unsent_bytes:
            self._progress_at = now
        self._unsent_bytes = unsent_bytes
        if now - self._progress_at > limits.STALL_S:
            self.drop("not_reading")
        if self.latency != self._reported_rtt_s:
            self._reported_rtt_s = self.latency
            self._metrics.rtt.observe(self.latency)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._pending[self] = None
        if len(self._pending) > limits.MAX_PENDING_HANDSHAKES:
            oldest = next(iter(self._pending))
            del self._pending[oldest]
            oldest.drop("handshakes")

    def connection_lost(self, exc: Exception | None) -> None:
        self._pending.pop(self, None)
        if self.account:
            self.account.num_connections -= 1
            self._metrics.connections.dec()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._metrics.received_bytes.inc(len(data))
        super().data_received(data)
        # websockets answers pings whether or not the earlier pongs have left.
        if self.transport.get_write_buffer_size() > MAX_FRAME_BYTES:
            self.drop("not_reading")
