"""Which layers share a page.

Layers with a sliding window let their old pages go, and the others do not, so the two kinds need
page tables of their own. To draw on one pool, their pages must be of one size. So the layers of the
larger kind are dealt out to several groups: Gemma 3 has five with a window for each one without.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from edgespec_engines.kv.pages import PAGE_SLOTS

Array = Any
"""Of numpy's or of torch's."""


class Memory(Protocol):
    """A device and a number format. Stages with equal ones share an array."""

    def new_cache(self, shape: tuple[int, ...]) -> Array:
        """Return an array whose memory need not be touched before it is written."""

    def array(self, values: NDArray[Any]) -> Array:
        """Bring values onto the device."""


class Stage(NamedTuple):
    """Layers that cache alike. A page of each is an array `[lines, PAGE_SLOTS, width]`."""

    memory: Memory
    num_layers: int
    width: int
    window: int | None = None
    num_lines: int = 1

    @property
    def layer_size(self) -> int:
        return self.num_lines * PAGE_SLOTS * self.width


class Part(NamedTuple):
    """The layers of one stage that are in one group."""

    stage: int
    group: int
    num_layers: int
    offset: int
    """Where they begin in a page of their memory."""


class Groups:
    """Deals out the layers of some stages, so that all groups need about as much of a page."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = stages
        self.windows: list[int | None] = []
        """Of each group."""
        self.parts: list[list[Part]] = [[] for _ in stages]
        """Of each stage, whose layers go round them in turn."""
        self.page_sizes = Counter[Memory]()
        # A memory without windows, such as a head's, has pages of its own size anyway.
        shared, sizes = {one.memory for one in stages if one.window}, Counter[int | None]()
        for stage in (one for one in stages if one.memory in shared):
            sizes[stage.window] += stage.num_layers * stage.layer_size * _itemsize(stage.memory)
        for window in dict.fromkeys(stage.window for stage in stages):
            most_layers = max(one.num_layers for one in stages if one.window == window)
            ratio = sizes[window] / min(sizes.values()) if window in sizes else 1
            count = min(math.ceil(ratio), most_layers)
            for turn in range(count):
                self._add_group(window, turn, count)

    def __len__(self) -> int:
        return len(self.windows)

    def find(self, stage: int, layer: int) -> tuple[Part, int]:
        """Return the part that has a layer of a stage, and the layer's place in it."""
        place, turn = divmod(layer, len(self.parts[stage]))
        return self.parts[stage][turn], place

    def bytes_per_token(self) -> Counter[str]:
        """Return what a token takes on each device, if it is held in all groups."""
        sizes = Counter[str]()
        for memory, size in self.page_sizes.items():
            device = str(memory.new_cache((0,)).device)
            sizes[device] += len(self) * size * _itemsize(memory) // PAGE_SLOTS
        return sizes

    def _add_group(self, window: int | None, turn: int, num_turns: int) -> None:
        sizes = Counter[Memory]()
        for number, stage in enumerate(self.stages):
            if stage.window == window and (count := len(range(turn, stage.num_layers, num_turns))):
                self.parts[number].append(Part(number, len(self), count, sizes[stage.memory]))
                sizes[stage.memory] += count * stage.layer_size
        self.windows.append(window)
        self.page_sizes |= sizes  # the larger of the two


def _itemsize(memory: Memory) -> int:
    return int(memory.new_cache((0,)).itemsize)
