"""One sequence's slots: those of its trunk, and then those of its draft nodes."""

import copy
from collections.abc import Collection, Sequence
from typing import Self

from edgespec_engines.interface import SequenceInput
from edgespec_engines.kv.pages import PagePool, PageTable
from edgespec_engines.kv.storage import Storage
from edgespec_engines.kv.windows import Windows, WindowTables, resumable_length
from edgespec_protocols.draft.tree import Node, below


class KVSequence:
    """The cache of one sequence, with a page table for each group of layers."""

    def __init__(self, pool: PagePool, storage: Storage, end_tokens: Collection[int]) -> None:
        self.storage = storage
        self.tables = [PageTable(pool) for _ in storage.groups.windows]
        self.trunk_length = 0
        self.nodes: dict[Node, int] = {}
        """The cached nodes, parents first, numbered by their slots after the trunk."""
        self._windows = Windows(end_tokens) if any(storage.groups.windows) else None

    @property
    def num_slots(self) -> int:
        return self.trunk_length + len(self.nodes)

    def last_slots(self, count: int) -> range:
        return range(self.num_slots - count, self.num_slots)

    def parent_slots(self, count: int) -> list[int]:
        """Return the slot of the token before each of the last `count`. The first has its own."""
        trunk_length, first = self.trunk_length, self.num_slots - count
        nodes = list(self.nodes)[max(first - trunk_length, 0) :]
        places = (self.nodes.get(node.parent, -1) if node.parent else -1 for node in nodes)
        slots = *range(first - 1, trunk_length - 1), *(trunk_length + one for one in places)
        return [max(slot, 0) for slot in slots]

    def slide_windows(self) -> None:
        if self._windows:
            self._windows.slide(self._window_tables())

    def extend(self, seq_input: SequenceInput) -> None:
        """Give the input's rows the last slots. Raises `MemoryError` if the pool is used up."""
        assert not (seq_input.tokens and self.nodes), "the trunk has nodes below it"
        start = self.num_slots
        for group, table in enumerate(self.tables):
            if copies := table.grow(start, start + seq_input.size):
                self.storage.copy_later(group, copies)
        self._add_to_trunk(seq_input.tokens)
        for node in seq_input.nodes:
            self.nodes[node] = len(self.nodes)

    def keep(self, path: Sequence[Node]) -> None:
        """See `Engine.keep`. It writes only past the trunk's end, where no fork reads."""
        kept = below(path[-1], self.nodes)
        sources = (self.trunk_length + self.nodes[node] for node in (*path, *kept))
        moves = {to: source for to, source in enumerate(sources, self.trunk_length) if to != source}
        self._add_to_trunk([node.token for node in path])
        self.nodes = {node: slot for slot, node in enumerate(kept)}
        for group, table in enumerate(self.tables):
            if moves:
                located = zip(table.locate(moves), table.locate(moves.values()), strict=True)
                self.storage.copy_later(group, dict(located))
            table.cut(self.num_slots)

    def resumable_length(self, length: int) -> int:
        """Return the most of the trunk's first `length` tokens from which it can go on."""
        assert length <= self.trunk_length
        if length == self.trunk_length:
            return length
        return resumable_length(self._window_tables(), length)

    def rewind(self, length: int) -> None:
        if self._windows and length < self.trunk_length:
            self._windows = self._windows.up_to(length)
        self.trunk_length, self.nodes = length, {}
        for table in self.tables:
            table.cut(length)

    def fork_trunk(self, length: int) -> Self:
        forked = copy.copy(self)
        forked.tables = [table.fork(length) for table in self.tables]
        forked.trunk_length, forked.nodes = length, {}
        forked._windows = self._windows.up_to(length) if self._windows else None
        return forked

    def _add_to_trunk(self, tokens: Sequence[int]) -> None:
        self.trunk_length += len(tokens)
        if self._windows:
            self._windows.new_tokens += tokens

    def _window_tables(self) -> WindowTables:
        tables = zip(self.storage.groups.windows, self.tables, strict=True)
        return [(window, table) for window, table in tables if window]
