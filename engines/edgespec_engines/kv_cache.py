"""The sequences of an engine that keeps its keys and values in arrays. See `Engine`."""

from collections.abc import Sequence
from contextlib import suppress

from edgespec_engines.interface import Feed
from edgespec_engines.layout import Layout
from edgespec_engines.sequence import NO_MEMORY, KVSequence, Stage
from edgespec_protocols.tree import Node


class KVCache:
    def __init__(self, stages: Sequence[Stage]) -> None:
        self._stages = stages
        self.sequences: dict[int, KVSequence] = {}

    def extend(self, feeds: Sequence[Feed]) -> Layout:
        """Give the feeds their slots, for a pass to fill."""
        for feed in feeds:
            if feed.sequence not in self.sequences:
                self.sequences[feed.sequence] = KVSequence(self._stages)
            self.sequences[feed.sequence].extend(feed)
        return Layout(feeds, [self.sequences[feed.sequence] for feed in feeds])

    def keep(self, sequence: int, path: Sequence[Node]) -> None:
        if path:
            self.sequences[sequence].keep(path)

    def rewind(self, sequence: int, length: int) -> int:
        if length == 0:
            self.sequences.pop(sequence, None)
        else:
            self.sequences[sequence].rewind(length)
        return length

    def fork(self, source: int, target: int, length: int) -> int:
        with suppress(*NO_MEMORY):
            if length:
                self.sequences[target] = self.sequences[source].fork_trunk(length)
            return length
        return 0
