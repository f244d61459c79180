"""Which slot of the KV cache holds which token, in plain numbers.

All sequences share one array of slots, and a mask says which of them a row sees. So keeping a path,
dropping a branch and forking a sequence move no keys or values.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from edgespec_engines.interface import SequenceInput
from edgespec_engines.states.cache import StateCache
from edgespec_engines.states.walk import Walk
from edgespec_protocols.draft.tree import Node, below

_HIDDEN = 2**30


@dataclass(slots=True)
class _Sequence:
    """The slots that hold one sequence's trunk and nodes."""

    trunk: list[int] = field(default_factory=list)
    nodes: dict[Node, int] = field(default_factory=dict)
    """Parents first."""


@dataclass(frozen=True, slots=True)
class Pass:
    """The rows of all inputs in one line."""

    tokens: list[int]
    positions: NDArray[np.int32]
    slots: NDArray[np.intp]
    """Where each row's keys and values go."""
    output_rows: list[int]
    span: slice
    """The slots that any row sees."""
    seen: NDArray[np.int32]
    """`[rows, span]`: the position that each slot has for each row."""
    walks: list[Walk]

    def mask(self, window: int | None) -> NDArray[np.bool_]:
        distance = self.positions[:, None] - self.seen
        return (distance >= 0) & (distance < (window or _HIDDEN))


class Slots:
    """The sequences of an engine whose keys and values share one array. See `Engine`."""

    def __init__(self, states: StateCache) -> None:
        self.states = states
        self.clear()

    def clear(self) -> None:
        self.states.sequences.clear()
        self._num_users = np.zeros(0, np.int32)
        self._sequences: dict[int, _Sequence] = {}

    def extend(self, inputs: Sequence[SequenceInput]) -> Pass:
        slots = self._take(sum(seq_input.size for seq_input in inputs))
        seen = np.full((len(slots), len(self._num_users)), _HIDDEN, np.int32)
        tokens, positions, output_rows = list[int](), list[int](), list[int]()
        for seq_input in inputs:
            sequence, start = (
                self._sequences.setdefault(seq_input.sequence, _Sequence()),
                len(tokens),
            )
            assert not (seq_input.tokens and sequence.nodes), "the trunk has nodes below it"
            sequence.trunk += slots[start : start + len(seq_input.tokens)].tolist()
            length = len(sequence.trunk)
            seen[start : start + seq_input.size, sequence.trunk] = np.arange(length)
            tokens += seq_input.tokens
            positions += range(length - len(seq_input.tokens), length)
            for node in seq_input.nodes:
                row, path = len(tokens), node.path()
                sequence.nodes[node] = int(slots[row])
                seen[row, [sequence.nodes[one] for one in path]] = length + np.arange(len(path))
                tokens.append(node.token)
                positions.append(length + len(path) - 1)
            output_rows += range(len(tokens) - seq_input.num_outputs, len(tokens))
        used = np.flatnonzero((seen != _HIDDEN).any(0))
        span = slice(int(used[0]), int(used[-1]) + 1)
        places = np.array(positions, np.int32), slots, output_rows, span, seen[:, span]
        return Pass(tokens, *places, self.states.extend(inputs))

    def keep(self, sequence: int, path: Sequence[Node]) -> None:
        if path:
            held = self._sequences[sequence]
            held.trunk += [held.nodes.pop(node) for node in path]
            kept = below(path[-1], held.nodes)
            self._release(slot for node, slot in held.nodes.items() if node not in kept)
            held.nodes = kept
            self.states.keep(sequence, path)

    def rewind(self, sequence: int, length: int) -> int:
        length = self.states.rewind(sequence, length)
        if held := self._sequences.pop(sequence, None):
            self._release([*held.trunk[length:], *held.nodes.values()])
            if length:
                self._sequences[sequence] = _Sequence(held.trunk[:length])
        return length

    def fork(self, source: int, target: int, length: int) -> int:
        if length := self.states.fork(source, target, length):
            self._sequences[target] = _Sequence(self._sequences[source].trunk[:length])
            self._num_users[self._sequences[target].trunk] += 1
        return length

    def _take(self, count: int) -> NDArray[np.intp]:
        """The lowest free ones, so that a pass spans few."""
        if (num_missing := count - np.count_nonzero(self._num_users == 0)) > 0:
            self._num_users = np.pad(self._num_users, (0, int(num_missing)))
        slots = np.flatnonzero(self._num_users == 0)[:count]
        self._num_users[slots] = 1
        return slots

    def _release(self, slots: Iterable[int]) -> None:
        self._num_users[list(slots)] -= 1
