"""Whether drafting pays, and when to try it again if it does not. No clocks or sockets here.

Drafting lives on credit. Each pass adds what the verifier expected to gain from our drafts, less a
small fee. A dull stretch of a good reply only spends some of the credit, so the state does not
flap. Without credit the drafter rests, for so long that its probes are a small share of its time.
"""

from dataclasses import dataclass
from typing import Literal

from edgespec_protocols.wire.messages import PassReport

State = Literal["drafting", "probing", "resting", "retrieving"]
"""The last is for a reply whose draft model rests while other drafts are being scored."""
Reason = Literal[
    "no draft model",
    "another reply",
    "poor acceptance",
    "slow device",
    "low duty",
    "long link",
    "slow uplink",
    "full verifier",
    "costly drafts",
]

_FEE = 0.05  # a smaller speed-up is not worth a core and a radio
_PROBE_CREDIT = 0.25
_PROVEN_CREDIT = 0.75
_MAX_CREDIT = 1.5
_PROBE_SHARE = 0.05
_MIN_REST_S = 2.0

_HIGH_PRICE = 0.6
_HOPELESS_PRICE = 0.9
_POOR_HIT_RATE = 0.35
_MIN_BYTES_PER_PASS = 150


@dataclass(frozen=True, slots=True)
class Conditions:
    draft_s: float
    """The least that a step of the drafter takes."""
    duty: float
    hit_rate: float
    """How often its best guess has been right lately."""
    pass_s: float
    price: float
    is_shared: bool
    rtt_s: float
    uplink_bytes_per_s: float

    @property
    def is_hopeless(self) -> bool:
        """Whether it takes no drafts to know that they would gain nothing."""
        return self.draft_s >= self.duty * self.pass_s or self.price >= _HOPELESS_PRICE

    @property
    def obstacle(self) -> Reason:
        """The likeliest cause, given that drafting does not pay."""
        if self.price >= _HIGH_PRICE:
            return "full verifier" if self.is_shared else "costly drafts"
        if self.draft_s >= self.pass_s / 2:
            return "slow device"
        if self.draft_s >= self.duty * self.pass_s / 2:
            return "low duty"
        if self.hit_rate < _POOR_HIT_RATE:
            return "poor acceptance"
        if self.uplink_bytes_per_s * self.pass_s < _MIN_BYTES_PER_PASS:
            return "slow uplink"
        return "long link" if self.rtt_s > self.pass_s else "poor acceptance"


class Fallback:
    def __init__(self) -> None:
        self.state: State = "drafting"
        self.reason: Reason | None = None
        """Why it rests, or why it did until this probe."""
        self._credit = _PROVEN_CREDIT
        self._unpaid_s = 0.0
        """The drafter's work since a pass last gained from it."""
        self._rest_until = 0.0

    def count_work(self, seconds: float) -> None:
        self._unpaid_s += seconds

    def count_pass(self, report: PassReport) -> None:
        """Judge by a pass that our drafts could have reached. Luck does not enter into it."""
        if self.state == "resting" or not report.seconds:
            return
        gain = (1 + report.expected_accepted) * report.plain_seconds / report.seconds - 1
        self._credit = min(self._credit + gain - _FEE, _MAX_CREDIT)
        if self._credit >= _PROVEN_CREDIT:
            self.state, self.reason, self._unpaid_s = "drafting", None, 0

    def update(self, now: float, conditions: Conditions) -> None:
        if self.state != "resting":
            if self._credit < 0 or conditions.is_hopeless:
                self.state, self.reason = "resting", conditions.obstacle
                self._rest_until = now + max(self._unpaid_s / _PROBE_SHARE, _MIN_REST_S)
        elif now >= self._rest_until and not conditions.is_hopeless:
            self.state, self._credit, self._unpaid_s = "probing", _PROBE_CREDIT, 0
