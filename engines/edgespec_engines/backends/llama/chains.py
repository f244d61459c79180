"""Drafts for a model with recurrent layers, whose state llama.cpp cannot take back.

It can let a second lane share a state, and copies that only once one of the two moves on. So a
*backup* lane stays on the trunk while the working lane runs ahead into a chain of nodes. If some
are rejected, the working lane starts from the backup again, and the tokens between *ride* along
with the next pass. That costs a few rows, where a pass of their own would read all the weights.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import llama_cpp

from edgespec_engines.backends.llama.lanes import Row
from edgespec_engines.interface import SequenceInput
from edgespec_engines.states.checkpoints import Checkpoints
from edgespec_protocols.draft.tree import Node

MAX_SEQUENCES = 4
"""llama.cpp sets a state aside for every lane, at the start."""
_MAX_MESSAGE_CHECKPOINTS = 3
LANES_PER_SEQUENCE = 3 + _MAX_MESSAGE_CHECKPOINTS  # with the working lane, backup and stride
MAX_RIDING_TOKENS = 12
"""Judged. They add up while each pass has a rejection, and then get a pass of their own."""


class _Lane(NamedTuple):
    """One of llama.cpp's sequences, and how many tokens it has taken in."""

    number: int
    length: int


class Chain:
    """The lanes of one sequence of such a model. It has the methods of `Lanes`."""

    def __init__(
        self, memory: llama_cpp.llama_memory_t, free_lanes: list[int], end_tokens: Collection[int]
    ) -> None:
        self._memory, self._free_lanes, self._end_tokens = memory, free_lanes, end_tokens
        self._trunk: list[int] = []
        self._nodes: list[Node] = []
        self._working = _Lane(free_lanes.pop(), 0)
        self._backup: _Lane | None = None
        self._checkpoints = Checkpoints[_Lane](end_tokens, _MAX_MESSAGE_CHECKPOINTS)

    def extend(self, seq_input: SequenceInput) -> Iterator[list[Row]]:
        assert not (seq_input.tokens and self._nodes), "the trunk has nodes below it"
        start, had_nodes = len(self._trunk), bool(self._nodes)
        self._trunk += seq_input.tokens
        self._nodes += seq_input.nodes
        assert not self._nodes or self._nodes[-1].path() == self._nodes, "the nodes are no chain"
        end = len(self._trunk) + len(self._nodes)
        first_output = end - seq_input.num_outputs
        if not had_nodes:
            self._drop_backup()
            for length in self._plan_checkpoints():
                yield from self._run_to(length, first_output)
                self._checkpoints.saved[length] = self._copy(self._working)
        if self._nodes and not had_nodes:
            if len(self._trunk) - self._working.length > MAX_RIDING_TOKENS:
                yield from self._run_to(start, first_output)
            self._backup = self._copy(self._working)
        yield from self._run_to(end, first_output)

    def keep(self, path: Sequence[Node]) -> None:
        assert self._nodes[: len(path)] == list(path), "the path is not cached"
        self._trunk += [node.token for node in path]
        del self._nodes[: len(path)]

    def rewind(self, length: int) -> int:
        source, length = self._resumable(length)
        if source is not self._working:
            self._release(self._working)
            self._working = self._copy(source) if source else self._working
        self._drop_backup()
        self._keep_checkpoints(self._checkpoints.up_to(length))
        self._trunk, self._nodes = self._trunk[:length], []
        return length

    def fork_trunk(self, length: int) -> "tuple[Chain, int] | None":
        source, length = self._resumable(length)
        if source is None:
            return None
        forked = Chain(self._memory, self._free_lanes, self._end_tokens)
        self._release(forked._working)
        forked._trunk, forked._working = self._trunk[:length], self._copy(source)
        forked._checkpoints = kept = self._checkpoints.up_to(length)
        kept.saved = {end: self._copy(lane) for end, lane in kept.saved.items()}
        return forked, length

    def _resumable(self, length: int) -> tuple[_Lane | None, int]:
        """Return the lane from which a trunk of up to `length` can go on, and its length."""
        for lane in (self._working, self._backup):
            if lane and lane.length <= length > 0:
                return lane, length
        length = max(self._checkpoints.up_to(length).saved, default=0)
        return self._checkpoints.saved.get(length), length

    def _run_to(self, end: int, first_output: int) -> Iterator[list[Row]]:
        lane, start = self._working
        tokens = [*self._trunk[start:], *(node.token for node in self._nodes)]
        tokens = tokens[max(start - len(self._trunk), 0) :]
        if start < end:
            self._working = _Lane(lane, end)
            places = zip(tokens, range(start, end), strict=False)
            yield [Row(token, place, [lane], place >= first_output) for token, place in places]

    def _plan_checkpoints(self) -> list[int]:
        start, planned = self._working.length, self._checkpoints.up_to(len(self._trunk))
        lengths = planned.plan(start, self._trunk[start:])
        self._keep_checkpoints(planned)
        return [length for length in lengths if length not in planned.saved]

    def _keep_checkpoints(self, kept: Checkpoints[_Lane]) -> None:
        for length in self._checkpoints.saved.keys() - kept.saved.keys():
            self._release(self._checkpoints.saved[length])
        self._checkpoints = kept

    def _drop_backup(self) -> None:
        if self._backup:
            self._release(self._backup)
        self._backup = None

    def _copy(self, source: _Lane) -> _Lane:
        copy = _Lane(self._free_lanes.pop(), source.length)
        llama_cpp.llama_memory_seq_cp(self._memory, source.number, copy.number, -1, -1)
        return copy

    def _release(self, lane: _Lane) -> None:
        llama_cpp.llama_memory_seq_rm(self._memory, lane.number, -1, -1)
        self._free_lanes.append(lane.number)
