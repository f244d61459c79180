"""What one client may ask of the daemon. docs/deployment.md lists these with the protocol's own."""

from edgespec_protocols.errors import ProtocolError

HANDSHAKE_S = 10
"""For TLS, for the upgrade, and for the hello, each."""
MAX_PENDING_HANDSHAKES = 1024
MAX_HANDSHAKE_BYTES = 2**15
MAX_UNFINISHED_BYTES = 64 * 2**20
"""Of frames that are still arriving, per key."""
IDLE_S = 15 * 60
"""Without a request. A client reconnects by itself for its next one."""
STALL_S = 20
"""In which a client must answer a ping, and take some of what waits for it."""
MAX_UNSENT_MESSAGES = 256

_FRAMES_PER_S, _FRAME_BURST = 2000, 4000
_BYTES_PER_S, _BYTE_BURST = 2 * 2**20, 32 * 2**20


class RateLimiter:
    """Two token buckets for what a connection sends. Bytes count as they are once decompressed."""

    def __init__(self, now: float) -> None:
        self._counted_at = now
        self._frames: float = _FRAME_BURST
        self._bytes: float = _BYTE_BURST

    def spend(self, now: float, num_bytes: int) -> None:
        """Count a frame, or raise `ProtocolError`."""
        elapsed_s, self._counted_at = now - self._counted_at, now
        self._frames = min(self._frames + elapsed_s * _FRAMES_PER_S, _FRAME_BURST) - 1
        self._bytes = min(self._bytes + elapsed_s * _BYTES_PER_S, _BYTE_BURST) - num_bytes
        if min(self._frames, self._bytes) < 0:
            raise ProtocolError(
                f"The connection sends more than {_FRAMES_PER_S} frames or {_BYTES_PER_S} bytes "
                "a second. Send fewer drafts or prompts."
            )
