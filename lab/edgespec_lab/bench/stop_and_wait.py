"""The textbook baseline: draft a chain, send it, and wait for the verdict before drafting again."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from edgespec._draft.tree_policy import TreePolicy
from edgespec._draft.verifier_timing import DraftTiming
from edgespec_engines.draft.chance_estimator import ChanceEstimator
from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.recycled_rows import RecycledRows
from edgespec_protocols.draft.resting import Credit
from edgespec_protocols.draft.source import CanExpand
from edgespec_protocols.draft.tree import DraftTree, Node
from edgespec_server.request.request import Request
from edgespec_server.verify.calibration import Calibration
from edgespec_server.verify.local_drafter import LocalDrafter
from edgespec_server.verify.scheduler import Admitted
from edgespec_server.verify.sources import make_history
from edgespec_server.verify.verifier import Verifier

_MAX_LENGTH = 24
_PATIENCE_S = 60  # only a drafter that has failed takes this long


class ChainPolicy(TreePolicy):
    """Follows the best token down to `length`, and sends nothing until the chain is whole."""

    def __init__(self, length: int, can_expand: CanExpand) -> None:
        self._length, self._can_expand = length, can_expand

    def begin(self, tree: DraftTree) -> None:
        self._tree = tree
        self._sent_below = None if tree.committed else tree.root  # the first token gets no drafts

    def value_nodes(
        self, timing: DraftTiming, can_expand: CanExpand, cost: PassCost
    ) -> dict[Node, float]:
        chain = self._chain()
        return {chain[-1]: 1} if chain and not self._is_whole(chain) else {}

    def to_send(self, timing: DraftTiming) -> list[Node]:
        chain = self._chain()
        if not chain or not self._is_whole(chain):
            return []
        self._sent_below = self._tree.root
        return chain

    def _chain(self) -> list[Node]:
        chain = [self._tree.root]
        while (
            chain[0] is not self._sent_below and chain[-1].children and len(chain) <= self._length
        ):
            chain.append(next(iter(chain[-1].children.values())))
        return chain[1:]

    def _is_whole(self, chain: Sequence[Node]) -> bool:
        return len(chain) == self._length or not self._can_expand(chain[-1])


class NeverResting(Credit):
    """For a drafter that the verifier would otherwise wait for in vain."""

    def update(self, now: float, *, is_hopeless: bool = False) -> None:
        pass


class SwitchableVerifier(Verifier):
    """The real verifier, which can be told to wait for each chain and to score all of it."""

    waits = False

    def unlearn(self) -> None:
        """Forget all that past replies have shown of their text, and of how well it was guessed."""
        self.calibration, self.sources.rows = Calibration(), RecycledRows()
        self.sources.history = make_history()
        self._drafter = LocalDrafter(self._clock, self.cost.seconds(1))
        if self.sources.model:
            self.sources.model.estimator = ChanceEstimator()
        if head := getattr(self.engine, "head", None):
            head.estimators = [ChanceEstimator() for _ in head.estimators]

    def choose(self, decoding: Sequence[Request], num_tokens: int) -> list[Admitted]:
        if not self.waits:
            return super().choose(decoding, num_tokens)
        return [self._await_chain(one) if one.max_draft_depth else {} for one in decoding]

    def _await_chain(self, request: Request) -> Admitted:
        deadline = time.monotonic() + _PATIENCE_S
        while not request.tree.num_nodes and not request.finish_reason:
            if time.monotonic() > deadline:
                raise TimeoutError("no chain arrived")
            time.sleep(0.0005)
            request.merge_drafts()
        return dict.fromkeys(request.tree.root.descendants()[: request.max_draft_depth], 1.0)


class Chain(NamedTuple):
    """A length of chain, and the time that it would take."""

    seconds: float
    """For the whole reply."""
    length: int


def best_chain(hits: Sequence[bool], verify: PassCost, draft_s: float, rtt_s: float) -> Chain:
    """Return, with hindsight, the length that would finish this very reply soonest.

    `hits` says of each token after the first whether it was the draft model's best guess.
    """

    def seconds(length: int) -> float:
        done = rounds = 0
        while done < len(hits):
            done += [*hits[done : done + length], False].index(False) + 1
            rounds += 1
        return rounds * (length * draft_s + rtt_s + verify.seconds(length + 1))

    return min(Chain(seconds(n), n) for n in range(1, min(verify.max_size, _MAX_LENGTH + 1)))
