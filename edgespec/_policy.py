"""Where the drafter spends its time, and what it sends. No clocks, sockets or tensors here."""

import heapq
from collections.abc import Callable
from typing import Protocol

from edgespec_engines.cost import StepCost
from edgespec_protocols.tree import DraftTree, Node

# A deep node is as likely to be right as its survival says, but less urgent: the next pass may not
# reach it, and then there is time to draft it later, knowing more.
_URGENCY_PER_LEVEL = 0.85
_MIN_VALUE = 0.005
# A verifier would not score a less likely node. It still goes up with its children, if it gets any.
_MIN_SENT_CONFIDENCE = 0.08


class Policy(Protocol):
    def begin(self, tree: DraftTree, can_expand: Callable[[Node], bool]) -> None:
        """Start on a reply. The drafter keeps `tree` up to date."""

    def to_expand(self) -> list[Node]:
        """Return the leaves for the draft model's next pass, or none to rest until a commit."""

    def to_send(self, children: list[Node]) -> list[Node]:
        """Return the nodes to send, now that a pass has added `children`."""


class TreePolicy:
    """Expands the most valuable leaves, as many at once as gives the most value per second.

    Value makes no difference between the main line and a side branch, so the tree prepares for a
    rejection just as far as one is likely.
    """

    def __init__(self, cost: StepCost) -> None:
        self._cost = cost

    def begin(self, tree: DraftTree, can_expand: Callable[[Node], bool]) -> None:
        self._tree, self._can_expand = tree, can_expand

    def to_expand(self) -> list[Node]:
        values = {}
        for survival, node in self._tree.by_survival():
            if survival < _MIN_VALUE:
                break
            if self._can_expand(node):
                values[node] = survival * _URGENCY_PER_LEVEL ** len(node.path())
        best = heapq.nlargest(self._cost.max_size, values, key=values.__getitem__)
        leaves = [node for node in best if values[node] >= _MIN_VALUE]
        return leaves[: self._cost.best_size(map(values.__getitem__, leaves))] if leaves else []

    def to_send(self, children: list[Node]) -> list[Node]:
        return [node for node in children if node.confidence >= _MIN_SENT_CONFIDENCE]
