"""What a client may ask of the daemon. docs/deployment.md lists these with the protocol's own."""

import math
from typing import NamedTuple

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


class Rate(NamedTuple):
    """What may be sent in a second, and in a burst. Bytes count as they are once decompressed."""

    frames_per_s: int
    frame_burst: int
    bytes_per_s: int
    byte_burst: int


CONNECTION_RATE = Rate(2000, 4000, 2 * 2**20, 32 * 2**20)
"""Of all but drafts. A connection that exceeds it is ended."""
DRAFT_RATE = Rate(4000, 8000, 2 * 2**20, 4 * 2**20)
"""Per key. The excess is dropped, which costs its replies nothing but speed."""
KEY_RATE = Rate(16_000, 64_000, 32 * 2**20, 256 * 2**20)
"""Of all frames of a key, those that are dropped too. Its connections are read no faster."""


class Allowance:
    """Two token buckets, which start out full."""

    def __init__(self, rate: Rate) -> None:
        self._rate = rate
        self._counted_at = -math.inf
        self._frames = self._bytes = 0.0

    def allows(self, now: float, num_bytes: int) -> bool:
        """Count a frame if it is within the rate, and return whether it is."""
        if is_excess := self.delay_s(now, num_bytes) > 0:
            self._frames, self._bytes = self._frames + 1, self._bytes + num_bytes
        return not is_excess

    def delay_s(self, now: float, num_bytes: int) -> float:
        """Count a frame, and return how long it takes until that is within the rate."""
        rate, elapsed_s, self._counted_at = self._rate, now - self._counted_at, now
        self._frames = min(self._frames + elapsed_s * rate.frames_per_s, rate.frame_burst) - 1
        self._bytes = min(self._bytes + elapsed_s * rate.bytes_per_s, rate.byte_burst) - num_bytes
        return max(-self._frames / rate.frames_per_s, -self._bytes / rate.bytes_per_s, 0)
