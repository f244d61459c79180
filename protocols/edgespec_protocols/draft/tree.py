"""The rolling draft tree: guesses that hang below the last committed token.

The drafter grows one, and the verifier rebuilds its own from the blocks that arrive.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count

from edgespec_protocols.wire.block import Block, BlockNode

MAX_TREE_NODES = 2048

_MIN_CHANCE = 0.004  # the wire's smallest step
_MIN_PROPOSED_SHARE = 0.5


@dataclass(eq=False, slots=True)
class Node:
    token: int
    chance: float = 1.0
    parent: "Node | None" = field(default=None, repr=False)
    children: "dict[int, Node]" = field(default_factory=dict, repr=False)
    claim: float = field(default=0.0, repr=False)
    """Its confidence before any hints are mixed in."""
    hints: Mapping[int, float] | None = field(default=None, repr=False)
    """The chances that a second source gives to some of its children."""
    proposals: Mapping[int, float] = field(default_factory=dict, repr=False)
    """Those that a model beside the target gives."""

    def path(self) -> "list[Node]":
        """Return the nodes from the root's child down to this one. The root's path is empty."""
        path, node = [], self
        while node.parent is not None:
            path.append(node)
            node = node.parent
        return path[::-1]

    def follow(self, tokens: Iterable[int]) -> "list[Node]":
        """Return the nodes below this one that spell `tokens`, as far as there are any."""
        path = [self]
        for token in tokens:
            if token not in path[-1].children:
                break
            path.append(path[-1].children[token])
        return path[1:]

    def descendants(self) -> "list[Node]":
        """Return every node below this one, parents first."""
        nodes = list(self.children.values())
        for node in nodes:
            nodes.extend(node.children.values())
        return nodes


Chances = Callable[[Node, int], Iterable[float]]
"""From a node and the depth of its children to the chance of each child."""


def _as_claimed(parent: Node, _depth: int) -> Iterable[float]:
    return (child.chance for child in parent.children.values())


def _mix(parent: Node) -> None:
    """Settle the children's confidences, if there are hints as well as claims.

    A hint raises its token to the mean of both log-odds, so either source can cast doubt on it.
    It never lowers a claim: a model has seen all that a weak hint goes by. A proposal is a hint
    from another model, which may be the better one, so no claim can take more than half of it.
    """
    hints, proposals, children = parent.hints or {}, parent.proposals, parent.children
    if not (hints or proposals):
        return
    pooled = {one: max(hints.get(one, 0), proposals.get(one, 0)) for one in (*hints, *proposals)}
    if any(child.claim for child in children.values()):
        for token, chance in pooled.items():
            claim = children[token].claim
            odds = math.sqrt(_odds(chance) * _odds(claim))
            least = _MIN_PROPOSED_SHARE * proposals.get(token, 0)
            pooled[token] = max(claim, odds / (1 + odds), least)
    claimed = sum(children[token].claim for token in pooled)
    scale = max(1 - sum(pooled.values()), 0) / max(1 - claimed, _MIN_CHANCE)
    for token, child in children.items():
        child.chance = pooled.get(token, min(scale, 1) * child.claim)


def _odds(chance: float) -> float:
    return max(chance, _MIN_CHANCE) / max(1 - chance, _MIN_CHANCE)


class DraftTree:
    def __init__(self) -> None:
        self.committed: list[int] = []
        """The reply so far."""
        self.root = Node(token=-1)
        self.num_nodes = 0

    def add(self, parent: Node, token: int, chance: float) -> Node:
        """Hang a guess below `parent`, or update the confidence of the same guess."""
        node = self._claim(parent, token, chance)
        _mix(parent)
        return node

    def hint(self, parent: Node, chances: Mapping[int, float]) -> None:
        """Hang the guesses of a second source below `parent`. Their chances sum to at most 1."""
        parent.hints = chances
        for token in chances:
            self._child(parent, token)
        _mix(parent)

    def propose(self, parent: Node, chances: Mapping[int, float]) -> None:
        """As `hint`, for a model beside the target. These replace its earlier guesses there."""
        parent.proposals = chances
        for token in chances:
            self._child(parent, token)
        _mix(parent)

    def commit(self, *tokens: int) -> None:
        """Move the root down to the last of `tokens`. What was drafted below it stays."""
        self.committed += tokens
        for token in tokens:
            self.root = self.root.children.get(token) or Node(token)
            self.root.parent = None
        self.num_nodes = len(self.root.descendants())

    def by_survival(
        self, chances: Chances = _as_claimed, max_depth: int = MAX_TREE_NODES
    ) -> Iterator[tuple[float, Node]]:
        """Yield each node with the chance that the reply runs through it, likeliest first.

        Ties go to the shallower node, and no node comes before its parent.
        """
        order = count()
        heap = [(-1.0, 0, next(order), self.root)]
        while heap:
            negated, depth, _, node = heapq.heappop(heap)
            if node is not self.root:
                yield -negated, node
            if node.children and depth < max_depth:
                children = zip(node.children.values(), chances(node, depth + 1), strict=True)
                for child, chance in children:
                    heapq.heappush(heap, (negated * chance, depth + 1, next(order), child))

    def to_block(self, nodes: Iterable[Node]) -> Block:
        """Return a block that holds `nodes` and their ancestors."""
        numbers = {self.root: 0}
        rows = []
        for target in nodes:
            parent = self.root
            for node in target.path():
                if node not in numbers:
                    rows.append(BlockNode(numbers[parent], node.token, node.chance))
                    numbers[node] = len(rows)
                parent = node
        return Block(len(self.committed), tuple(rows))

    def merge(self, block: Block, vocab_size: int) -> None:
        """Add the nodes of `block` that can still come true, as far as the tree has room."""
        # Where each node of the block landed: in the tree, on the committed text with so many
        # tokens before its children, or nowhere.
        places: list[Node | int | None] = [self._place(block.position)]
        for parent, token, chance in block.nodes:
            above, place = places[parent], None
            if isinstance(above, int) and self.committed[above] == token:
                place = self._place(above + 1)
            elif isinstance(above, Node) and token < vocab_size:
                has_room = token in above.children or self.num_nodes < MAX_TREE_NODES
                place = self._claim(above, token, chance) if has_room else None
            places.append(place)
        for above in {place.parent for place in places if isinstance(place, Node)}:
            if above:  # once each, or a wide tree would cost the square of its width
                _mix(above)

    def _claim(self, parent: Node, token: int, chance: float) -> Node:
        node = self._child(parent, token)
        node.claim = node.chance = chance
        return node

    def _child(self, parent: Node, token: int) -> Node:
        if token not in parent.children:
            parent.children[token] = Node(token, parent=parent)
            self.num_nodes += 1
        return parent.children[token]

    def _place(self, position: int) -> Node | int | None:
        if position == len(self.committed):
            return self.root
        return position if position < len(self.committed) else None
