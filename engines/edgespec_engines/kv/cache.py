"""The sequences of an engine that keeps its keys and values in arrays. See `Engine`."""

from collections.abc import Sequence
from contextlib import suppress

from edgespec_engines.interface import SequenceInput, unshared_footprint
from edgespec_engines.kv.layout import Layout
from edgespec_engines.kv.sequence import NO_MEMORY, KVSequence, Stage
from edgespec_engines.states.cache import StateCache
from edgespec_protocols.draft.tree import Node


class KVCache:
    """The base of such an engine. It supplies all of `Engine` that runs no model."""

    footprint = staticmethod(unshared_footprint)

    def __init__(self, stages: Sequence[Stage], states: StateCache) -> None:
        self._stages, self.states = stages, states
        self.sequences: dict[int, KVSequence] = {}

    def extend(self, inputs: Sequence[SequenceInput]) -> Layout:
        """Give the inputs their slots, for a pass to fill."""
        for seq_input in inputs:
            if seq_input.sequence not in self.sequences:
                self.sequences[seq_input.sequence] = KVSequence(self._stages)
            self.sequences[seq_input.sequence].extend(seq_input)
        sequences = [self.sequences[seq_input.sequence] for seq_input in inputs]
        return Layout(inputs, sequences, self.states.extend(inputs))

    def keep(self, sequence: int, path: Sequence[Node]) -> None:
        if path:
            self.sequences[sequence].keep(path)
            self.states.keep(sequence, path)

    def rewind(self, sequence: int, length: int) -> int:
        length = self.states.rewind(sequence, length)
        if length == 0:
            self.sequences.pop(sequence, None)
        else:
            self.sequences[sequence].rewind(length)
        return length

    def fork(self, source: int, target: int, length: int) -> int:
        with suppress(*NO_MEMORY):
            if length := self.states.fork(source, target, length):
                self.sequences[target] = self.sequences[source].fork_trunk(length)
            return length
        return self.rewind(target, 0)

    def clear(self) -> None:
        self.sequences.clear()
        self.states.sequences.clear()
