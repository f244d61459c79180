"""A packed pass in plain numbers: the rows of all sequences in one line, and what each may see.

One rule covers trunks, trees and windows: a row sees the slots of its sequence whose position is
not after its own, nor a whole window before it. A trunk slot's position is its number. A node's is
its real one for the rows below it, and `HIDDEN` for all others.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edgespec_engines.interface import SequenceInput
from edgespec_engines.kv.sequence import KVSequence
from edgespec_engines.states.walk import Walk

HIDDEN = 2**30


class Segment(NamedTuple):
    """One sequence's rows in a pass. They belong in its last slots."""

    sequence: KVSequence
    rows: range
    first_page: int
    """Where its page tables begin in the layout's `pages`, one group's after the other's."""


class Layout:
    """The tokens, positions and segments of one pass, for any backend to run."""

    def __init__(
        self, inputs: Sequence[SequenceInput], sequences: Sequence[KVSequence], walks: list[Walk]
    ) -> None:
        """Lay out inputs whose sequences have been extended by them."""
        self.walks = walks
        """Those of the recurrent layers, if the model has any."""
        self.storage = sequences[0].storage
        self.pages = array("i")
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.output_rows: list[int] = []
        self.segments: list[Segment] = []
        shape = (
            sum(seq_input.size for seq_input in inputs),
            max(len(one.nodes) for one in sequences),
        )
        self.node_positions = np.full(shape, HIDDEN)
        """`[rows, nodes]`: where each row sees the nodes of its own sequence."""
        for seq_input, sequence in zip(inputs, sequences, strict=True):
            self._add(seq_input, sequence)

    def locate_rows(self, group: int) -> list[int]:
        """Return each row's slot in the pool."""
        return [
            slot
            for sequence, rows, _ in self.segments
            for slot in sequence.tables[group].locate(sequence.last_slots(len(rows)))
        ]

    def _add(self, seq_input: SequenceInput, sequence: KVSequence) -> None:
        start, trunk_length = len(self.tokens), sequence.trunk_length
        self.tokens += seq_input.tokens
        self.positions += range(trunk_length - len(seq_input.tokens), trunk_length)
        for node in seq_input.nodes:
            seen = self.node_positions[len(self.tokens)]
            for position, above in enumerate(node.path(), trunk_length):
                seen[sequence.nodes[above]] = position
            self.tokens.append(node.token)
            self.positions.append(position)
        end = len(self.tokens)
        self.output_rows += range(end - seq_input.num_outputs, end)
        self.segments.append(Segment(sequence, range(start, end), len(self.pages)))
        for table in sequence.tables:
            self.pages += table.pages
