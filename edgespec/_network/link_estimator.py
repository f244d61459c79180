"""What the link is like, judged from the times of pings. No clocks or sockets here.

A ping waits behind whatever went up before it. So for each of a range of uplink rates we keep the
queue that it would have had. The true rate is the one whose queue, taken off the pings' times,
leaves them the steadiest; and what it leaves is the RTT.
"""

import math
from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgespec._tuning import LinkTuning as Tuning

PACKET_OVERHEAD_BYTES = 40  # TCP and IP

_RATES = np.append(np.inf, np.geomspace(256_000, 250, 41))  # bytes per second, fastest first
_PING_BYTES = 10


class Ping(NamedTuple):
    """A ping that awaits its pong."""

    sent_at: float
    queues_s: NDArray[np.float64]
    """The wait that each rate foretells."""
    num_bytes: int
    """What had been sent by then."""


class LinkEstimator:
    """Estimates the RTT, its jitter and the uplink's rate, and notices stalls."""

    def __init__(self) -> None:
        self.rtt_s = 0.0
        self.jitter_s = 0.0
        """The standard deviation of the RTT."""
        self._index = 0
        self._num_pongs = 0
        self._busy_until = np.full(len(_RATES), -np.inf)
        self._residuals: deque[NDArray[np.float64]] = deque(maxlen=Tuning.NUM_PINGS)
        self._unanswered: deque[Ping] = deque()
        self._pinged_at = -math.inf
        self._num_sent_bytes = self._num_delivered_bytes = 0

    @property
    def uplink_bytes_per_s(self) -> float:
        """Infinite as long as the uplink has held nothing up."""
        return float(_RATES[self._index])

    @property
    def is_answered(self) -> bool:
        return not self._unanswered

    @property
    def _cautious_index(self) -> int:
        """At the full rate a queue would never drain, and would soon pass for a longer RTT."""
        return min(self._index + 2, len(_RATES) - 1) if self._index else 0

    def count_sent(self, now: float, num_bytes: int) -> None:
        num_bytes += PACKET_OVERHEAD_BYTES
        self._busy_until = np.maximum(self._busy_until, now) + num_bytes / _RATES
        self._num_sent_bytes += num_bytes

    def wants_ping(self, now: float) -> bool:
        ping_s = (_PING_BYTES + PACKET_OVERHEAD_BYTES) / self.uplink_bytes_per_s
        return now - self._pinged_at >= max(Tuning.PING_INTERVAL_S, ping_s / Tuning.PING_SHARE)

    def count_ping(self, now: float) -> None:
        self.count_sent(now, _PING_BYTES)
        self._pinged_at = now
        self._unanswered.append(Ping(now, self._busy_until - now, self._num_sent_bytes))

    def count_pong(self, now: float) -> None:
        """The oldest unanswered ping has come back."""
        ping = self._unanswered.popleft()
        self._num_delivered_bytes = ping.num_bytes
        self._residuals.append(now - ping.sent_at - ping.queues_s)
        residuals = np.array(self._residuals)
        rtts = np.median(residuals, axis=0)
        deviations = np.abs(residuals - rtts)
        spreads = np.where(rtts >= 0, deviations.mean(axis=0), np.inf)
        margin_s = Tuning.SIGNIFICANT_S / len(residuals) ** 2
        self._choose_rate(spreads <= spreads.min() * Tuning.SIGNIFICANT_FACTOR + margin_s)
        self.rtt_s = float(rtts[self._index])
        self.jitter_s = 1.48 * float(np.median(deviations[:, self._index]))  # untouched by a stall

    def backlog_s(self, now: float) -> float:
        """Return how long something sent now would wait for the uplink."""
        return max(float(self._busy_until[self._cautious_index]) - now, 0)

    def room_bytes(self, now: float, within_s: float) -> float:
        """Return how much more can be sent so that it has left within that time."""
        spare_s = within_s - self.backlog_s(now)
        if spare_s <= 0 or self.is_stalled(now):
            return 0
        return float(_RATES[self._cautious_index]) * spare_s - PACKET_OVERHEAD_BYTES

    def is_stalled(self, now: float) -> bool:
        """Return whether a pong is overdue, so that anything more would only queue."""
        if self.is_answered:
            return False
        ping = self._unanswered[0]
        due_s = float(ping.queues_s[self._index]) + self.rtt_s + 4 * self.jitter_s
        return now - ping.sent_at > due_s + Tuning.STALL_MARGIN_S

    def dead_at(self, heard_at: float) -> float:
        """Return when to give the link up, if nothing more is heard from it."""
        if self.is_answered:
            return math.inf
        ping = self._unanswered[0]
        upload_s = (ping.num_bytes - self._num_delivered_bytes) / Tuning.SLOWEST_BYTES_PER_S
        return max(ping.sent_at, heard_at) + Tuning.DEAD_AFTER_S + 4 * self.rtt_s + upload_s

    def _choose_rate(self, fits: NDArray[np.bool_]) -> None:
        """While we keep to the true rate no queue forms, and any faster one fits too. So creep."""
        self._num_pongs += 1
        fastest = int(fits.argmax())
        if not fits[self._index]:
            self._index = fastest
        elif self._num_pongs % Tuning.PONGS_PER_RISE == 0:
            self._index = max(self._index - 1, fastest)
