"""One sequence's keys and values: the trunk, then its draft nodes, side by side in memory.

Attention reads them in place, so a pass copies no cache and pads no sequence to another's length.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol, Self

from edgespec_engines.interface import SequenceInput
from edgespec_protocols.draft.tree import Node, below

NO_MEMORY = (MemoryError, RuntimeError)
"""As numpy and torch say it."""

_MIN_SPARE_SLOTS = 64
_GROWTH = 1.25  # rare enough to copy little, small enough to waste little


class Stage(Protocol):
    """A part of the cache that lies in one array, of torch's or of numpy's."""

    def new_array(self, num_slots: int) -> Any:
        """Return an array whose fourth axis has at least so many slots."""


class KVSequence:
    """The cache of one sequence, in an array for each stage of the model."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._stages = stages
        self.arrays = [stage.new_array(0) for stage in stages]
        self.trunk_length = 0
        self.nodes: dict[Node, int] = {}
        """The cached nodes, parents first, numbered by their slots after the trunk."""

    @property
    def num_slots(self) -> int:
        return self.trunk_length + len(self.nodes)

    @property
    def room(self) -> int:
        return int(self.arrays[0].shape[3])

    def last_slots(self, count: int) -> slice:
        return slice(self.num_slots - count, self.num_slots)

    def parent_slots(self, count: int) -> list[int]:
        """Return the slot of the token before each of the last `count`, or -1 if there is none."""
        trunk_length, first = self.trunk_length, self.num_slots - count
        nodes = list(self.nodes)[max(first - trunk_length, 0) :]
        places = (self.nodes.get(node.parent, -1) if node.parent else -1 for node in nodes)
        return [*range(first - 1, trunk_length - 1), *(trunk_length + one for one in places)]

    def extend(self, seq_input: SequenceInput) -> None:
        """Give the input's rows the last slots."""
        assert not (seq_input.tokens and self.nodes), "the trunk has nodes below it"
        # A stage may round its room up, so the first need not have the least.
        if any(self.num_slots + seq_input.size > array.shape[3] for array in self.arrays):
            self.arrays = self._copy_arrays(self.num_slots, self.num_slots + seq_input.size)
        self.trunk_length += len(seq_input.tokens)
        for node in seq_input.nodes:
            self.nodes[node] = len(self.nodes)

    def keep(self, path: Sequence[Node]) -> None:
        """See `Engine.keep`."""
        kept = below(path[-1], self.nodes)
        sources = [self.trunk_length + self.nodes[node] for node in (*path, *kept)]
        moved = [slot for target, slot in enumerate(sources, self.trunk_length) if slot != target]
        end = self.trunk_length + len(sources)
        for array in self.arrays if moved else ():  # sources ascend, so only the first can stay
            array[:, :, :, end - len(moved) : end] = array[:, :, :, moved]
        self.trunk_length += len(path)
        self.nodes = {node: slot for slot, node in enumerate(kept)}

    def rewind(self, length: int) -> None:
        """See `Engine.rewind`. Memory goes back once much of it lies unused."""
        assert length <= self.trunk_length
        was_cut = length < self.trunk_length
        self.trunk_length, self.nodes = length, {}
        if was_cut and self.room > 2 * length + 2 * _MIN_SPARE_SLOTS:
            with suppress(*NO_MEMORY):  # no memory for the smaller copy
                self.arrays = self._copy_arrays(length, length)

    def fork_trunk(self, length: int) -> Self:
        assert length <= self.trunk_length
        forked = type(self)(self._stages)
        forked.arrays, forked.trunk_length = self._copy_arrays(length, length), length
        return forked

    def _copy_arrays(self, num_kept: int, num_needed: int) -> list[Any]:
        room = int(_GROWTH * num_needed) + _MIN_SPARE_SLOTS
        copies = [stage.new_array(room) for stage in self._stages]
        for copy, array in zip(copies, self.arrays, strict=True):
            copy[:, :, :, :num_kept] = array[:, :, :, :num_kept]
        return copies
