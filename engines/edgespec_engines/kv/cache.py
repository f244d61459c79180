"""The sequences of an engine whose keys and values lie in one pool of pages. See `Engine`."""

from collections.abc import Sequence

from edgespec_engines.interface import Capacity, Extent, SequenceInput
from edgespec_engines.kv import budget
from edgespec_engines.kv.groups import Groups
from edgespec_engines.kv.layout import Layout
from edgespec_engines.kv.pages import PagePool
from edgespec_engines.kv.sequence import KVSequence
from edgespec_engines.kv.storage import Storage
from edgespec_engines.states.cache import StateCache
from edgespec_protocols.draft.tree import Node


class KVCache:
    """The base of such an engine. It supplies all of `Engine` that runs no model."""

    def __init__(
        self, groups: Groups, capacity: Capacity, states: StateCache | None = None
    ) -> None:
        self.capacity, self.states = capacity, states or StateCache([], ())
        self.pool = PagePool(budget.count_pages(capacity, groups))
        self.storage = Storage(groups, self.pool.num_pages)
        self.sequences: dict[int, KVSequence] = {}

    def extend(self, inputs: Sequence[SequenceInput]) -> Layout:
        """Give the inputs their slots, for a pass to fill. Raises `MemoryError`."""
        self.storage.settle()  # before any page that was let go is taken again
        sequences = [self._find(seq_input.sequence) for seq_input in inputs]
        for sequence in sequences:
            sequence.slide_windows()
        for sequence, seq_input in zip(sequences, inputs, strict=True):
            sequence.extend(seq_input)
        self.storage.settle()
        return Layout(inputs, sequences, self.states.extend(inputs))

    def keep(self, sequence: int, path: Sequence[Node]) -> None:
        if path:
            self.sequences[sequence].keep(path)
            self.states.keep(sequence, path)

    def rewind(self, sequence: int, length: int) -> int:
        held = self.sequences.get(sequence)
        if held and length < held.trunk_length:
            length = self._resumable_length(sequence, length)
        length = self.states.rewind(sequence, length)
        if held:
            held.rewind(length)
            if length == 0:
                del self.sequences[sequence]
        return length

    def fork(self, source: int, target: int, length: int) -> int:
        if length := self.states.fork(source, target, self._resumable_length(source, length)):
            assert target not in self.sequences
            self.sequences[target] = self.sequences[source].fork_trunk(length)
        return length

    def footprint(self, extents: Sequence[Extent]) -> int:
        groups = self.storage.groups
        return budget.footprint(extents, self.sequences, groups, self.capacity.max_batch)

    def clear(self) -> None:
        for sequence in list(self.sequences):
            self.rewind(sequence, 0)

    def _find(self, sequence: int) -> KVSequence:
        if sequence not in self.sequences:
            self.sequences[sequence] = KVSequence(self.pool, self.storage, self.states.end_tokens)
        return self.sequences[sequence]

    def _resumable_length(self, sequence: int, length: int) -> int:
        """Windows and states each have their own places to resume from, and must agree on one."""
        while length:
            by_windows = self.sequences[sequence].resumable_length(length)
            if (length := self.states.resumable_length(sequence, by_windows)) == by_windows:
                break
        return length
