"""Where the RTT meets the verifier's pace: which pass a block can reach, and how large it may be.

No clocks or sockets here.
"""

import math
from collections import deque
from dataclasses import dataclass
from statistics import fmean, median

from edgespec._network.link_estimator import LinkEstimator
from edgespec._tuning import SendTuning as Tuning
from edgespec_protocols.wire.messages import PassReport

_MIN_PASS_S = 1e-4


@dataclass(frozen=True, slots=True)
class DraftTiming:
    """What the drafter goes by for one proposal. The default is a verifier that waits."""

    now: float = 0.0
    committed_at: float = math.inf
    """When the last commit arrived."""
    pass_s: float = 1.0
    delay_s: float = 0.0
    """The RTT, with the uplink's backlog and a margin for jitter."""
    price: float = 0.0
    room_bytes: float = math.inf
    """The most that the next block may take."""
    local_hit_rate: float = 0.0
    """How often the verifier guesses a token by itself, where no draft of ours is in time."""
    min_survival: float = 0.0
    """A less likely node would take more of all users' time to receive than it is worth."""

    def first_pass(self, sent_at: float) -> int:
        """Return the first pass that can score what leaves at this time.

        Pass 1 began as the last commit left the verifier, so nothing sent in answer reaches it.
        """
        return 1 + math.ceil(max(sent_at + self.delay_s - self.committed_at, 0) / self.pass_s)


class VerifierTiming:
    """The verifier as one connection sees it: its recent passes, and the link to it."""

    def __init__(self, link: LinkEstimator, plain_s: float) -> None:
        self.link = link
        self._reports: deque[PassReport] = deque(maxlen=Tuning.NUM_PASSES)
        self.observe(PassReport(plain_s, plain_s))

    def observe(self, report: PassReport) -> None:
        self._reports.append(report)
        self.pass_s = max(median(one.seconds for one in self._reports), _MIN_PASS_S)
        self.price = median(one.price for one in self._reports)
        # Each pass ends with one token that nobody has guessed.
        local = fmean(one.local_accepted for one in self._reports)
        self.local_hit_rate = local / (1 + local)
        self.is_shared = report.num_requests > 1
        self._min_survival = Tuning.RECEIVING_S * report.num_requests / self.pass_s

    def at(
        self, now: float, committed_at: float, num_sent_bytes: int, num_replies: int
    ) -> DraftTiming:
        """Return the timing for a reply that has sent so many bytes since its last commit.

        The open replies have like shares of the bytes that a pass allows.
        """
        link = self.link
        max_backlog_s = max(Tuning.MAX_BACKLOG_PASSES * self.pass_s, Tuning.MIN_BACKLOG_S)
        room = min(
            link.room_bytes(now, max_backlog_s),
            Tuning.MAX_BYTES_PER_PASS / num_replies - num_sent_bytes,
        )
        delay_s = link.rtt_s + Tuning.JITTER_MARGIN * link.jitter_s + link.backlog_s(now)
        return DraftTiming(
            now,
            committed_at,
            self.pass_s,
            delay_s,
            self.price,
            room,
            self.local_hit_rate,
            self._min_survival,
        )
