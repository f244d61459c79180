"""A packed pass in plain numbers: the rows of all sequences in one line, and what each may see.

One rule covers trunks, trees and windows: a row sees the slots of its sequence whose position is
not after its own, nor a whole window before it. A trunk slot's position is its number. A node's is
its real one for the rows below it, and `HIDDEN` for all others.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edgespec_engines.interface import Feed
from edgespec_engines.sequence import KVSequence

HIDDEN = 2**30


class Segment(NamedTuple):
    """One sequence's rows in a pass. They belong in its last slots."""

    sequence: KVSequence
    rows: range


class Layout:
    def __init__(self, feeds: Sequence[Feed], sequences: Sequence[KVSequence]) -> None:
        """Lay out feeds whose sequences have been extended by them."""
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.output_rows: list[int] = []
        self.segments: list[Segment] = []
        shape = sum(feed.size for feed in feeds), max(len(one.nodes) for one in sequences)
        self.node_positions = np.full(shape, HIDDEN)
        """`[rows, nodes]`: where each row sees the nodes of its own sequence."""
        for feed, sequence in zip(feeds, sequences, strict=True):
            self._add(feed, sequence)

    def _add(self, feed: Feed, sequence: KVSequence) -> None:
        start, trunk_length = len(self.tokens), sequence.trunk_length
        self.tokens += feed.tokens
        self.positions += range(trunk_length - len(feed.tokens), trunk_length)
        for node in feed.nodes:
            seen = self.node_positions[len(self.tokens)]
            for position, above in enumerate(node.path(), trunk_length):
                seen[sequence.nodes[above]] = position
            self.tokens.append(node.token)
            self.positions.append(position)
        end = len(self.tokens)
        self.output_rows += range(end - feed.num_outputs, end)
        self.segments.append(Segment(sequence, range(start, end)))
