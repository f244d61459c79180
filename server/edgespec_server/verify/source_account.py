"""What each kind of source on the verifier has gained, and what its work has cost."""

from collections import deque
from statistics import median_low

from edgespec_protocols.draft.pooling import Guesser
from edgespec_protocols.draft.resting import Credit
from edgespec_protocols.draft.tree import DEVICE, Node
from edgespec_server.tuning import LocalDraftTuning as Tuning
from edgespec_server.verify.scheduler import Admitted


class SourceAccount:
    """The record of one kind of source, for all requests. It outlasts each of them."""

    def __init__(self) -> None:
        self.spent_s = 0.0
        """Its work since the target's last pass."""
        self.num_idle_passes = 0
        self._credit = Credit(Tuning.PROBE_SHARE)
        self._times = deque([0.0], Tuning.NUM_TIMES)
        self._deferred_s = 0.0
        self._elapsed_s = 0.0
        """The credit's clock, which runs only in passes."""

    @property
    def is_resting(self) -> bool:
        return self._credit.state == "resting"

    @property
    def is_overdue(self) -> bool:
        """Whether its network has not run for so long that its cost curve may be out of date."""
        return self.num_idle_passes > Tuning.MAX_IDLE_PASSES

    def defer(self, seconds: float) -> None:
        """Spread some of `spent_s` over later passes. Reading a prompt pays off only in those."""
        self.spent_s -= seconds
        self._deferred_s += seconds

    def judge(self, gain: float, tokens_per_s: float, pass_s: float) -> None:
        """Weigh the tokens that it has added to a pass against those that its time would have."""
        due_s = self._deferred_s / Tuning.PAYBACK_PASSES
        self._deferred_s -= due_s
        if not self.is_resting:
            if self.num_idle_passes == 0:
                self._times.append(self.spent_s)
            work_s = due_s + min(self.spent_s, Tuning.MAX_STALL * median_low(self._times))
            self._credit.count_work(work_s)
            self._credit.count_pass(gain, work_s * tokens_per_s)
        self._elapsed_s += pass_s
        self._credit.update(self._elapsed_s)

    def start_over(self) -> None:
        self.spent_s = 0
        self.num_idle_passes += 1


def finder_of(node: Node) -> tuple[Guesser | None, float]:
    """Return the source that is surest of a node, and how much of that chance is its alone."""
    assert node.parent is not None
    finder, best, second = None, 0.0, 0.0
    for source, said in node.parent.guesses.items():
        if (chance := said.get(node.token, 0)) > best:
            finder, best, second = source, chance, best
        elif chance > second:
            second = chance
    return finder, 1 - second / best if best else 0


def local_accepted(nodes: Admitted) -> float:
    """Return the tokens that these nodes are expected to bring, less what the device has added."""
    total = 0.0
    for node, survival in nodes.items():
        source, share = finder_of(node)
        total += survival * (1 - share) if source is DEVICE else survival
    return total
