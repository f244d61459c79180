"""How the verifier is getting on, and so when a draft must leave. No clocks or sockets here."""

import math
from collections import deque
from dataclasses import dataclass
from statistics import median

from edgespec_protocols.wire.messages import PassReport

_NUM_PASSES = 7
_MIN_PASS_S = 1e-4


class VerifierTiming:
    """The verifier's recent passes. Medians, since one may carry somebody's prefill."""

    def __init__(self, plain_s: float) -> None:
        self._reports: deque[PassReport] = deque(maxlen=_NUM_PASSES)
        self.observe(PassReport(plain_s, plain_s))

    def observe(self, report: PassReport) -> None:
        self._reports.append(report)
        self.pass_s = max(median(one.seconds for one in self._reports), _MIN_PASS_S)
        self.price = median(one.price for one in self._reports)
        self.is_shared = report.num_requests > 1


@dataclass(frozen=True, slots=True)
class DraftTiming:
    """What the drafter goes by for one of its steps. The default is a verifier that waits."""

    now: float = 0.0
    committed_at: float = math.inf
    """When the last commit arrived."""
    pass_s: float = 1.0
    delay_s: float = 0.0
    """The RTT, with the uplink's backlog and a margin for jitter."""
    price: float = 0.0
    room_bytes: float = math.inf

    def first_pass(self, sent_at: float) -> int:
        """Return the first pass that can score what leaves at this time.

        Pass 1 began as the last commit left the verifier, so nothing sent in answer reaches it.
        """
        return 1 + math.ceil(max(sent_at + self.delay_s - self.committed_at, 0) / self.pass_s)
