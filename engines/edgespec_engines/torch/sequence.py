"""One sequence's keys and values: the trunk, then its draft nodes, side by side in memory.

Attention reads them in place, so a pass copies no cache and pads no sequence to another's length.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from edgespec_engines.interface import Feed
from edgespec_protocols.tree import Node

_MIN_SPARE_SLOTS = 64
_GROWTH = 1.25  # rare enough to copy little, small enough to waste little


@dataclass(frozen=True, slots=True)
class Stage:
    """A run of layers on one device, whose keys and values share a tensor."""

    device: torch.device
    dtype: torch.dtype
    num_kv_heads: int
    head_dim: int
    num_layers: int

    def new_block(self, num_slots: int) -> Tensor:
        shape = (self.num_layers, 2, self.num_kv_heads, num_slots, self.head_dim)
        return torch.empty(shape, dtype=self.dtype, device=self.device)


class KVSequence:
    def __init__(self, stages: Sequence[Stage]) -> None:
        self._stages = stages
        self.blocks = [stage.new_block(0) for stage in stages]
        """For each stage, `[layers, 2, kv_heads, room, head_dim]`."""
        self.trunk_length = 0
        self.nodes: dict[Node, int] = {}
        """The cached nodes, parents first, numbered by their slots after the trunk."""

    @property
    def num_slots(self) -> int:
        return self.trunk_length + len(self.nodes)

    @property
    def room(self) -> int:
        return self.blocks[0].shape[3]

    def extend(self, feed: Feed) -> None:
        """Give the feed's rows the last slots."""
        assert not (feed.tokens and self.nodes), "the trunk has nodes below it"
        if self.num_slots + feed.size > self.room:
            self.blocks = self._copy_blocks(self.num_slots, self.num_slots + feed.size)
        self.trunk_length += len(feed.tokens)
        for node in feed.nodes:
            self.nodes[node] = len(self.nodes)

    def keep(self, path: Sequence[Node]) -> None:
        """See `Engine.keep`."""
        below: dict[Node, int] = {}
        for node in self.nodes:
            if node.parent is path[-1] or node.parent in below:
                below[node] = len(below)
        sources = [self.trunk_length + self.nodes[node] for node in (*path, *below)]
        for target, source in enumerate(sources, self.trunk_length):
            if source != target:  # sources ascend, so none is overwritten before it has moved
                for block in self.blocks:
                    block[:, :, :, target] = block[:, :, :, source]
        self.trunk_length += len(path)
        self.nodes = below

    def rewind(self, length: int) -> None:
        """See `Engine.rewind`. Memory goes back once much of it lies unused."""
        assert length <= self.trunk_length
        was_cut = length < self.trunk_length
        self.trunk_length, self.nodes = length, {}
        if was_cut and self.room > 2 * length + 2 * _MIN_SPARE_SLOTS:
            with suppress(RuntimeError):  # no memory for the smaller copy
                self.blocks = self._copy_blocks(length, length)

    def fork_trunk(self, length: int) -> Self:
        assert length <= self.trunk_length
        forked = type(self)(self._stages)
        forked.blocks, forked.trunk_length = self._copy_blocks(length, length), length
        return forked

    def _copy_blocks(self, num_kept: int, num_needed: int) -> list[Tensor]:
        room = int(_GROWTH * num_needed) + _MIN_SPARE_SLOTS
        copies = [stage.new_block(room) for stage in self._stages]
        for copy, block in zip(copies, self.blocks, strict=True):
            copy[:, :, :, :num_kept] = block[:, :, :, :num_kept]
        return copies
