"""The states of an engine's sequences. It follows the KV cache, and limits where that can resume.

Nothing here touches a number. Accepting a path only queues its records, which the sequence's next
pass replays on its way. States are shared until one is written, so a fork copies none.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from edgespec_engines.interface import Capacity, SequenceInput
from edgespec_engines.states.checkpoints import Checkpoints
from edgespec_engines.states.walk import REPLAYED, Record, State, Step, Walk
from edgespec_protocols.draft.tree import Node, below

_MAX_MESSAGE_CHECKPOINTS = 5
MAX_CHECKPOINTS = 64
"""Of all sequences together, since a state may be over 100 MB."""


class StateStage(Protocol):
    """Recurrent layers of one kind and shape, whose states share an array."""

    def new_state(self) -> Any:
        """Return zeros `[layers, *state_shape]`."""

    def new_records(self, num_nodes: int) -> Any:
        """Return an array `[layers, nodes, inputs]`."""


@dataclass(slots=True)
class _Sequence:
    """One sequence's state, and what leads from there to its trunk's end and its nodes."""

    state: State
    length: int
    """The trunk tokens that the state has taken in."""
    checkpoints: Checkpoints[State]
    accepted: list[tuple[int, Record]] = field(default_factory=list)
    """The rest of the trunk: each token and its record."""
    nodes: dict[Node, Record] = field(default_factory=dict)
    """Parents first."""
    owns_state: bool = False
    """Whether nothing else refers to the state, so that a pass may overwrite it."""


class StateCache:
    """Does for states what `Engine` asks. Without stages, a sequence can resume from anywhere."""

    def __init__(self, stages: Sequence[StateStage], end_tokens: Collection[int]) -> None:
        self._stages, self.end_tokens = stages, end_tokens
        self._zeros = self._new_state()
        self.sequences: dict[int, _Sequence] = {}
        """In the order of their last pass."""

    def extend(self, inputs: Sequence[SequenceInput]) -> list[Walk]:
        """Return each input's walk. The pass that follows must take them all."""
        walks, row = [], 0
        for seq_input in inputs if self._stages else ():
            sequence = self.sequences.pop(seq_input.sequence, None) or self._new_sequence()
            self.sequences[seq_input.sequence] = sequence
            start, steps = sequence.state, self._walk_trunk(sequence, seq_input.tokens, row)
            walks.append(Walk(start, steps, len(steps)))
            self._walk_nodes(sequence, seq_input.nodes, row + len(seq_input.tokens), steps)
            row += seq_input.size
        self._limit_checkpoints()
        return walks

    def keep(self, sequence: int, path: Sequence[Node]) -> None:
        if path and (held := self.sequences.get(sequence)):
            held.accepted += [(node.token, held.nodes[node]) for node in path]
            held.nodes = below(path[-1], held.nodes)

    def rewind(self, sequence: int, length: int) -> int:
        held = self.sequences.get(sequence)
        if held and length >= held.length > 0:
            del held.accepted[length - held.length :]
            held.nodes = {}
            return length
        return self.fork(sequence, sequence, length)

    def fork(self, source: int, target: int, length: int) -> int:
        if (length := self.resumable_length(source, length)) == 0:
            self.sequences.pop(target, None)
        elif held := self.sequences.get(source):
            checkpoints = held.checkpoints.up_to(length)
            if length >= held.length:
                held.owns_state = False
                accepted = held.accepted[: length - held.length]
                self.sequences[target] = _Sequence(held.state, held.length, checkpoints, accepted)
            else:
                self.sequences[target] = _Sequence(checkpoints.saved[length], length, checkpoints)
        return length

    def resumable_length(self, sequence: int, length: int) -> int:
        """Return the most of a trunk's first `length` tokens from which it can go on."""
        if (held := self.sequences.get(sequence)) is None:
            return 0 if self._stages else length
        if length >= held.length:
            return length
        return max((one for one in held.checkpoints.saved if one <= length), default=0)

    def most_bytes(self, capacity: Capacity) -> Counter[str]:
        """Return what states and records may take on each device."""
        sizes = Counter[str]()
        for stage, state in zip(self._stages, self._zeros, strict=True):
            sizes[str(state.device)] += (capacity.max_sequences + MAX_CHECKPOINTS) * state.nbytes
            # Those of one pass's nodes are kept until the next has replayed them.
            sizes[str(state.device)] += 2 * capacity.max_nodes * stage.new_records(1).nbytes
        return sizes

    def _walk_trunk(self, sequence: _Sequence, tokens: Sequence[int], first_row: int) -> list[Step]:
        """Return the steps to the trunk's new end, where the state will be from now on."""
        sources: list[tuple[int, Record | None]] = [(REPLAYED, one) for _, one in sequence.accepted]
        sources += [(row, None) for row in range(first_row, first_row + len(tokens))]
        if not sources:
            return []
        start, end = sequence.length, sequence.length + len(sources)
        taken = [*(token for token, _ in sequence.accepted), *tokens]
        saves = {length: self._new_state() for length in sequence.checkpoints.plan(start, taken)}
        sequence.checkpoints.saved |= saves
        if end not in saves:
            saves[end] = sequence.state if sequence.owns_state else self._new_state()
        sequence.state, sequence.length, sequence.accepted = saves[end], end, []
        sequence.owns_state = end not in sequence.checkpoints.saved
        return [
            Step(index - 1, row, record, saves.get(start + index + 1))
            for index, (row, record) in enumerate(sources)
        ]

    def _walk_nodes(
        self, sequence: _Sequence, nodes: Sequence[Node], first_row: int, steps: list[Step]
    ) -> None:
        """Add the steps of new nodes, after those of the cached nodes above them."""
        if not nodes:
            return
        arrays = [stage.new_records(len(nodes)) for stage in self._stages]
        rows = {
            above: REPLAYED for node in nodes for above in node.path() if above in sequence.nodes
        }
        for place, node in enumerate(nodes):
            sequence.nodes[node], rows[node] = Record(arrays, place), first_row + place
        trunk_end, indices = len(steps) - 1, dict[Node | None, int]()
        for node, row in rows.items():
            indices[node] = len(steps)
            steps.append(Step(indices.get(node.parent, trunk_end), row, sequence.nodes[node]))

    def _limit_checkpoints(self) -> None:
        """All sequences keep their most useful one before any keeps a second."""
        if sum(len(one.checkpoints.saved) for one in self.sequences.values()) <= MAX_CHECKPOINTS:
            return
        ranked = [
            (rank, sequence.checkpoints, length)
            for sequence in reversed(self.sequences.values())
            for rank, length in enumerate(sequence.checkpoints.by_use())
        ]
        for _, checkpoints, length in sorted(ranked, key=lambda one: one[0])[MAX_CHECKPOINTS:]:
            del checkpoints.saved[length]

    def _new_sequence(self) -> _Sequence:
        return _Sequence(self._zeros, 0, Checkpoints(self.end_tokens, _MAX_MESSAGE_CHECKPOINTS))

    def _new_state(self) -> State:
        return [stage.new_state() for stage in self._stages]
