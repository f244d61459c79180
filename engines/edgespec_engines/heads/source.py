"""A head as a source of drafts: its logits become a tree, under the reply's grammar and noise."""

import math
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, Self

import numpy as np

from edgespec_engines.draft.chance_estimator import ranking_for
from edgespec_engines.heads.blockwise import BlockHead
from edgespec_engines.heads.head import Guess, Head, HeadInput
from edgespec_engines.heads.tuning import HeadTuning as Tuning
from edgespec_engines.kv.sequence import KVSequence
from edgespec_protocols.draft.batched import BatchedSource
from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.pooling import Chances
from edgespec_protocols.draft.source import CanExpand, Demand, DraftContext
from edgespec_protocols.draft.tree import DraftTree, Node
from edgespec_protocols.errors import ModelError
from edgespec_protocols.sampling.sampler import Sampler
from edgespec_protocols.sampling.scores import Candidates

_MAX_CHANCE = 0.999  # which keeps odds finite


class HeadSource(BatchedSource):
    """One reply's share of a head. A pass raises `ModelError` if the head's output is no number."""

    trust = Tuning.TRUST

    def __init__(self, head: Head, sequences: Mapping[int, KVSequence]) -> None:
        """`sequences` are the target's."""
        self._head, self._sequences = head, sequences
        self.cost = head.cost
        self.demand = Demand()
        """The latest, which says where the target caches the reply."""
        self._candidates: dict[Node, Candidates] = {}
        """Of the nodes that it has guessed below, since the root last moved."""
        self._states: dict[Node, Any] = {}

    def begin(self, context: DraftContext, tree: DraftTree) -> None:
        super().begin(context, tree)
        self._sampler = Sampler(context.options, context.prompt_ids)

    def update(self, old_root: Node, tokens: Sequence[int]) -> None:
        """The target's own hidden states now lead to the root, so every guess can be bettered."""
        verdicts = zip(self._head.estimators, old_root.verdicts(tokens), strict=False)
        for estimator, (node, token) in verdicts:
            if node in self._candidates:
                estimator.observe(self._candidates[node], token)
        self.end()

    def end(self) -> None:
        self._candidates, self._states = {}, {}

    def is_open(self, node: Node) -> bool:
        """Return whether a guess below a node is missing, of use, and not too deep for the head."""
        if node in self._candidates or not self.tree.committed:
            return False
        depth = len(node.path())
        length = len(self.tree.committed) + depth
        return depth < self._head.depth and self.context.wants_guess_after(node.token, length)

    @classmethod
    def propose_together(cls, demands: Mapping[Self, Demand]) -> bool:
        for source, demand in demands.items():
            source.demand = demand
        return super().propose_together(demands)

    @classmethod
    def expand(cls, nodes: Mapping[Self, Sequence[Node]]) -> None:
        started = time.perf_counter()
        cls._grow(nodes)
        num_rows = sum(source.num_rows(node) for source in nodes for node in nodes[source])
        next(iter(nodes)).cost.observe(num_rows, time.perf_counter() - started)

    @classmethod
    @abstractmethod
    def _grow(cls, nodes: Mapping[Self, Sequence[Node]]) -> None:
        """The work of `expand`."""

    @classmethod
    def guess_below(cls, nodes: Mapping[Self, Sequence[Node]]) -> None:
        """Run the head once, and propose below just these nodes."""
        inputs = [source._to_input(some) for source, some in nodes.items()]
        rows = [(source, node) for source, some in nodes.items() for node in some]
        for (source, node), guess in zip(rows, rows[0][0]._head.guess(inputs), strict=True):
            source._propose(node, guess)

    def _to_input(self, nodes: Sequence[Node]) -> HeadInput:
        sequence = self._sequences[self.demand.sequence]
        masks = [*map(self.tree.allowed, nodes)] if self.tree.allowed else []
        return HeadInput(sequence, nodes, self._states, masks)

    def _propose(self, node: Node, guess: Guess) -> None:
        best = guess.logits.max()
        if not (np.isfinite(best) or (best < 0 and self.tree.allowed)):  # which may allow nothing
            raise ModelError("The draft head's logits are not finite. Check its weights.")
        tree, path = self.tree, [above.token for above in node.path()]
        allowed = tree.allowed(node) if tree.allowed else None
        self._candidates[node] = self._sampler.rank(
            guess.logits, tree.committed + path, *ranking_for(self._sampler), allowed
        )
        chances = self._head.estimators[len(path)].estimate(self._candidates[node])
        if chances and guess.confidence is not None:
            chances = _heed_confidence(chances, guess.confidence)
        tree.propose(self, node, chances)


class StepwiseSource(HeadSource):
    """For MTP and EAGLE-3. A pass goes one level further down, below the nodes of any source."""

    def can_expand(self, node: Node) -> bool:
        is_reached = node is self.tree.root or node.parent in self._candidates
        return is_reached and self.is_open(node)

    @classmethod
    def propose_together(cls, demands: Mapping[Self, Demand]) -> bool:
        return super().propose_together(
            {
                source: demand._replace(value_nodes=partial(source._value_ways_down, demand))
                for source, demand in demands.items()
            }
        )

    def _value_ways_down(self, demand: Demand, _: CanExpand, cost: PassCost) -> dict[Node, float]:
        """Share a node's value among the passes that lead to it, and return the next one's part.

        Or the head would never get past nodes whose children another source is sure of.
        """
        values = defaultdict[Node, float](float)
        for node, value in demand.value_nodes(self.is_open, cost).items():
            way = [one for one in (self.tree.root, *node.path()) if one not in self._candidates]
            values[way[0]] += value / len(way)
        return values

    @classmethod
    def _grow(cls, nodes: Mapping[Self, Sequence[Node]]) -> None:
        cls.guess_below(nodes)


class BlockSource(HeadSource):
    """For DSpark and DFlash. Only the root's block costs much, so one pass makes a whole tree."""

    def can_expand(self, node: Node) -> bool:
        return not self._states and self.is_open(self.tree.root) and self.is_open(node)

    def num_rows(self, node: Node) -> int:
        return self._head.rows_per_root if node is self.tree.root else 0

    @classmethod
    def _grow(cls, nodes: Mapping[Self, Sequence[Node]]) -> None:
        """Scores children parent by parent (PCTree), below the likeliest nodes of any source."""
        while nodes:
            cls.guess_below(nodes)
            nodes = {source: parents for source in nodes if (parents := source._next_parents())}

    def _next_parents(self) -> list[Node]:
        likely = self.likely_nodes(max(self.demand.price, Tuning.MIN_SURVIVAL), self._head.depth)
        return [node for _, node in islice(likely, Tuning.MAX_PARENTS) if self.is_open(node)]


def source_maker(head: Head, sequences: Mapping[int, KVSequence]) -> Callable[[], HeadSource]:
    """Return an engine's `head_source`."""
    return partial(BlockSource if isinstance(head, BlockHead) else StepwiseSource, head, sequences)


def _heed_confidence(chances: Chances, confidence: float) -> Chances:
    """The confidence head does not see the token, so it only says how sure the best is."""
    (first, best), *others = chances.items()
    best = min(best, _MAX_CHANCE)
    right, wrong = math.sqrt(best * confidence), math.sqrt((1 - best) * (1 - confidence))
    pooled = right / (right + wrong)
    scale = (1 - pooled) / (1 - best)
    return {first: pooled} | {token: min(chance * scale, pooled) for token, chance in others}
