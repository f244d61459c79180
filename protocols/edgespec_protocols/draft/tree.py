"""The rolling draft tree: guesses that hang below the last committed token.

The drafter grows one, and the verifier rebuilds its own from the blocks that arrive.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import TypeVar

from edgespec_protocols.draft.pooling import Chances, Guesser, pool
from edgespec_protocols.sampling.mask import TokenMask
from edgespec_protocols.wire.block import Block, BlockNode

T = TypeVar("T")

MAX_TREE_NODES = 2048
_LIKELY = 0.5


class _Device:
    """On the verifier, the one source that stands for all those of the device."""

    trust = 1.0


DEVICE = _Device()


@dataclass(eq=False, slots=True)
class Node:
    """A guess at the token that follows its parent."""

    token: int
    chance: float = 1.0
    """That the target picks this token, given that it picks the parent. Pooled over the sources."""
    parent: "Node | None" = field(default=None, repr=False)
    children: "dict[int, Node]" = field(default_factory=dict, repr=False)
    guesses: dict[Guesser, dict[int, float]] = field(default_factory=dict, repr=False)
    """The chances that each source has given to its children."""
    run: int = 0
    """How many tokens in a row were likely guesses, if the reply comes to this one."""

    @property
    def coverage(self) -> float:
        """The chance that the target picks any of its children."""
        return sum([child.chance for child in self.children.values()])

    def path(self) -> "list[Node]":
        """Return the nodes from the root's child down to this one. The root's path is empty."""
        path, node = [], self
        while (parent := node.parent) is not None:
            path.append(node)
            node = parent
        path.reverse()
        return path

    def follow(self, tokens: Iterable[int]) -> "list[Node]":
        """Return the nodes below this one that spell `tokens`, as far as there are any."""
        path, children = [], self.children
        for token in tokens:
            if token not in children:
                break
            path.append(node := children[token])
            children = node.children
        return path

    def verdicts(self, tokens: Sequence[int]) -> "Iterator[tuple[Node, int]]":
        """Yield this node and those that `tokens` run through, each with the token after it."""
        return zip([self, *self.follow(tokens)], tokens, strict=False)

    def descendants(self) -> "list[Node]":
        """Return every node below this one, parents first."""
        nodes = list(self.children.values())
        for node in nodes:
            nodes += node.children.values()
        return nodes


def below(end: Node, cached: Mapping[Node, T]) -> dict[Node, T]:
    """Return the entries for the nodes below `end`, given entries with parents first."""
    kept: dict[Node, T] = {}
    for node, value in cached.items():
        if node.parent is end or node.parent in kept:
            kept[node] = value
    return kept


Correction = Callable[[Node], Iterable[float]]
"""From a node to the chance of each child."""


def _uncorrected(parent: Node) -> Iterable[float]:
    return [child.chance for child in parent.children.values()]


class DraftTree:
    """A reply so far, and all guesses at how it goes on."""

    def __init__(self, vocab_size: int = 2**32) -> None:
        self._vocab_size = vocab_size
        """A token beyond it would fail a pass, and with it other requests."""
        self.committed: list[int] = []
        """The reply so far."""
        self.root = Node(token=-1)
        self._num_nodes: int | None = 0
        self.allowed: Callable[[Node], TokenMask] | None = None
        """If a source follows the reply's grammar: which tokens may come after a node."""
        self.correct_device: Callable[[Chances], Chances] = lambda stated: stated
        """On the verifier: from the chances that the device states to what they have been worth."""

    @property
    def num_nodes(self) -> int:
        """They are counted anew only when asked for, as a pass commits one token after another."""
        if self._num_nodes is None:
            self._num_nodes = len(self.root.descendants())
        return self._num_nodes

    def propose(self, source: Guesser, parent: Node, chances: Chances) -> bool:
        """Hang a source's legal guesses below `parent`, in place of its earlier ones there.

        Returns whether there were any.
        """
        mask = self.allowed(parent) if self.allowed and chances else None
        known = (token for token in chances if 0 <= token < self._vocab_size)
        legal = {token: chances[token] for token in known if mask is None or token in mask}
        parent.guesses[source] = legal
        for token in legal:
            self._child(parent, token)
        self._settle(parent)
        return bool(legal)

    def add(self, parent: Node, token: int, chance: float) -> Node:
        """Hang one guess below `parent`, as if the device had sent it."""
        node = self._receive(parent, token, chance)
        self._settle(parent)
        return node

    def commit(self, *tokens: int) -> None:
        """Move the root down to the last of `tokens`. What was drafted below it stays."""
        self.committed += tokens
        for token in tokens:
            self.root = self.root.children.get(token) or Node(token)
            self.root.parent = None
        self._num_nodes = None

    def by_survival(
        self, chances: Correction = _uncorrected, max_depth: int = MAX_TREE_NODES
    ) -> Iterator[tuple[float, Node]]:
        """Yield each node with its survival, likeliest first.

        Ties go to the shallower node, and no node comes before its parent.
        """
        order = count()
        heap = [(-1.0, 0, next(order), self.root)]
        while heap:
            negated, depth, _, node = heapq.heappop(heap)
            if node is not self.root:
                yield -negated, node
            if node.children and depth < max_depth:
                children = zip(node.children.values(), chances(node), strict=True)
                for child, chance in children:
                    heapq.heappush(heap, (negated * chance, depth + 1, next(order), child))

    def to_block(self, nodes: Iterable[Node]) -> Block:
        """Return a block that holds `nodes` and their ancestors."""
        numbers = {self.root: 0}
        rows = []
        for target in nodes:
            missing, parent = [], target
            while parent not in numbers and parent.parent:
                missing.append(parent)
                parent = parent.parent
            for node in reversed(missing):
                rows.append(BlockNode(numbers[parent], node.token, node.chance))
                numbers[parent := node] = len(rows)
        return Block(len(self.committed), tuple(rows))

    def merge(self, block: Block) -> None:
        """Add the nodes of `block` that can still come true, as far as the tree has room."""
        # Where each node of the block landed: in the tree, on the committed text with so many
        # tokens before its children, or nowhere.
        places: list[Node | int | None] = [self._place(block.position)]
        parents: dict[Node, None] = {}
        for parent, token, chance in block.nodes:
            above = places[parent]
            place: Node | int | None = None
            if isinstance(above, Node):
                has_room = token in above.children or self.num_nodes < MAX_TREE_NODES
                if has_room and token < self._vocab_size:
                    place, parents[above] = self._receive(above, token, chance), None
            elif above is not None and self.committed[above] == token:
                place = self._place(above + 1)
            places.append(place)
        for node in parents:  # once each, or a wide tree would cost the square of its width
            self._settle(node)

    def _settle(self, parent: Node) -> None:
        guesses = parent.guesses
        if stated := guesses.get(DEVICE):
            corrected = self.correct_device(stated)
            chances = pool({**guesses, DEVICE: corrected}) if len(guesses) > 1 else corrected
        else:
            chances = pool(guesses)
        for token, child in parent.children.items():
            child.chance = chances.get(token, 0)
            child.run = parent.run + 1 if child.chance >= _LIKELY else 0

    def _receive(self, parent: Node, token: int, chance: float) -> Node:
        parent.guesses.setdefault(DEVICE, {})[token] = chance
        return self._child(parent, token)

    def _child(self, parent: Node, token: int) -> Node:
        if (child := parent.children.get(token)) is None:
            self._num_nodes = self.num_nodes + 1
            child = parent.children[token] = Node(token, 1.0, parent, {}, {})
        return child

    def _place(self, position: int) -> Node | int | None:
        if position == len(self.committed):
            return self.root
        return position if position < len(self.committed) else None
