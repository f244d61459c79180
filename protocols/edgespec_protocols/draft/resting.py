"""The resting rule: whether a source pays, and when to try it again if it does not.

A source that is not free lives on credit, counted in tokens. Each pass adds what the source was
expected to gain, less what its work cost, so luck plays no part. A dull stretch of a good reply
only spends some of the credit, and the state does not flap. Without credit the source rests, for
so long that its probes are a small share of the time.
"""

from typing import Literal

from edgespec_protocols.draft.tuning import RestTuning

State = Literal["drafting", "probing", "resting"]


class Credit:
    """The account of one source."""

    def __init__(self, probe_share: float) -> None:
        """`probe_share` is the share of the time that may go on work which does not pay."""
        self.state: State = "drafting"
        self._probe_share = probe_share
        self._credit = RestTuning.PROVEN_CREDIT
        self._unpaid_s = 0.0
        """The source's work since it last proved itself."""
        self._rest_until = 0.0

    def count_work(self, seconds: float) -> None:
        self._unpaid_s += seconds

    def count_pass(self, gain: float, cost: float) -> None:
        """Judge by a pass that the source's drafts could have reached."""
        if self.state != "resting":
            self._credit = min(self._credit + gain - cost, RestTuning.MAX_CREDIT)
            if self._credit >= RestTuning.PROVEN_CREDIT:
                self.state, self._unpaid_s = "drafting", 0

    def update(self, now: float, *, is_hopeless: bool = False) -> None:
        """Begin or end a rest. `is_hopeless` says that it takes no drafts to know they'd lose."""
        if self.state != "resting":
            if self._credit < 0 or is_hopeless:
                rest_s = max(self._unpaid_s / self._probe_share, RestTuning.MIN_REST_S)
                self.state, self._rest_until = "resting", now + rest_s
        elif now >= self._rest_until and not is_hopeless:
            self.state, self._credit, self._unpaid_s = "probing", RestTuning.PROBE_CREDIT, 0
