"""Trees in llama.cpp's cache, which knows only linear sequences.

We call its sequences lanes. Every leaf of a tree gets a lane that runs from the first token down to
it, and a cache slot belongs to all the lanes that run through it. A token attends to the slots of
its lane, which are exactly its trunk and its ancestors. Forking a lane copies no keys or values.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import llama_cpp

from edgespec_engines.interface import SequenceInput
from edgespec_protocols.draft.tree import Node


class Row(NamedTuple):
    """One token of a llama.cpp batch, with the lanes that run through it."""

    token: int
    position: int
    lanes: list[int]
    needs_logits: bool


class Lanes:
    """The lanes of one sequence."""

    def __init__(self, memory: llama_cpp.llama_memory_t, free_lanes: list[int]) -> None:
        self._memory = memory
        self._free_lanes = free_lanes  # shared by all sequences
        self._trunk_length = 0
        self._paths: dict[int, list[Node]] = {free_lanes.pop(): []}
        """The nodes on each lane below the trunk. No path is a prefix of another."""

    @property
    def _has_lost_slots(self) -> bool:
        """A sliding-window cache recycles old slots, which a shorter trunk would need again."""
        return bool(llama_cpp.llama_memory_seq_pos_min(self._memory, next(iter(self._paths))) > 0)

    def fork_trunk(self, length: int) -> "tuple[Lanes, int] | None":
        """Return a new sequence with up to `length` of this one's tokens, and how many it has."""
        assert length <= self._trunk_length
        if self._has_lost_slots:
            return None
        forked = Lanes(self._memory, self._free_lanes)
        forked._trunk_length = length
        source, target = next(iter(self._paths)), next(iter(forked._paths))
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, 0, length)
        return forked, length

    def extend(self, seq_input: SequenceInput) -> Iterator[list[Row]]:
        """Yield the rows that put `seq_input` into the cache. Run each part before the next."""
        assert not (seq_input.tokens and any(self._paths.values())), "the trunk has nodes below it"
        cached = dict(self._paths)
        lanes_through: dict[Node, list[int]] = {node: [] for node in seq_input.nodes}
        parents = {node.parent for node in seq_input.nodes}
        for path in (node.path() for node in seq_input.nodes if node not in parents):
            stem = [node for node in path if node not in lanes_through]
            lane = next(lane for lane, nodes in cached.items() if nodes[: len(stem)] == stem)
            if len(self._paths[lane]) > len(stem):
                lane = self._fork(lane, len(stem))
            self._paths[lane] = path
            for node in path[len(stem) :]:
                lanes_through[node].append(lane)

        start, lanes = self._trunk_length, list(self._paths)
        self._trunk_length += len(seq_input.tokens)
        last = self._trunk_length - 1
        rows = [
            Row(token, position, lanes, seq_input.needs_logits and position == last)
            for position, token in enumerate(seq_input.tokens, start)
        ]
        yield rows + [
            Row(node.token, last + len(node.path()), through, True)
            for node, through in lanes_through.items()
        ]

    def keep(self, path: Sequence[Node]) -> None:
        """See `Engine.keep`."""
        paths, depth = self._paths, len(path)
        self._paths = {
            lane: nodes[depth:] for lane, nodes in paths.items() if nodes[:depth] == list(path)
        }
        assert self._paths, "the path is not cached"
        self._trunk_length += depth
        for lane in paths.keys() - self._paths.keys():
            self._release(lane)

    def rewind(self, length: int) -> int:
        """See `Engine.rewind`. Once this returns 0 the sequence has no lanes, and is gone."""
        assert length <= self._trunk_length
        lane, *others = self._paths
        for other in others:
            self._release(other)
        if length == 0 or (length < self._trunk_length and self._has_lost_slots):
            self._release(lane)
            return 0
        llama_cpp.llama_memory_seq_rm(self._memory, lane, length, -1)
        self._paths, self._trunk_length = {lane: []}, length
        return length

    def _fork(self, source: int, depth: int) -> int:
        lane = self._free_lanes.pop()
        llama_cpp.llama_memory_seq_cp(self._memory, source, lane, 0, self._trunk_length + depth)
        return lane

    def _release(self, lane: int) -> None:
        llama_cpp.llama_memory_seq_rm(self._memory, lane, -1, -1)
        self._free_lanes.append(lane)
