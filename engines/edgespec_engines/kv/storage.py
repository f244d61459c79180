"""The numbers in the KV cache: one array of pages in each memory, which is never moved or grown."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from edgespec_engines.kv.groups import Array, Groups, Part
from edgespec_engines.kv.pages import PAGE_SLOTS


class LayerPages(NamedTuple):
    """One layer's view of the whole pool. Only the pages of its group hold its numbers."""

    array: Array
    """`[pages, lines, PAGE_SLOTS, width]`"""
    group: int


class Storage:
    """Holds the pages. Slots go by their numbers in the pool."""

    def __init__(self, groups: Groups, num_pages: int) -> None:
        self.groups = groups
        self.arrays = {
            memory: memory.new_cache((num_pages, size))
            for memory, size in groups.page_sizes.items()
        }
        self._views = {part: self._view(part) for parts in groups.parts for part in parts}
        self._layers = [
            [self._layer(number, layer) for layer in range(stage.num_layers)]
            for number, stage in enumerate(groups.stages)
        ]
        self._copies: list[dict[int, int]] = [{} for _ in groups.windows]

    def layer(self, stage: int, layer: int = 0) -> LayerPages:
        return self._layers[stage][layer]

    def copy_later(self, group: int, copies: Mapping[int, int]) -> None:
        """Fill each of some slots from another. On a card, one launch then serves all sequences."""
        due = self._copies[group]
        due |= {target: due.get(source, source) for target, source in copies.items()}

    def settle(self) -> None:
        """Make the copies that are due. That must precede any other use of the pages."""
        if not any(self._copies):
            return
        copies, self._copies = self._copies, [{} for _ in self._copies]
        for part, view in self._views.items():
            if due := copies[part.group]:
                target_pages, targets = self.split(part.stage, [*due])
                source_pages, sources = self.split(part.stage, [*due.values()])
                view[target_pages, :, :, targets] = view[source_pages, :, :, sources]

    def split(self, stage: int, slots: Sequence[int]) -> Array:
        """Return `[2, slots]` on a stage's device: the page of each slot, and its place there."""
        parts = np.divmod(np.asarray(slots, np.int64), PAGE_SLOTS)
        return self.groups.stages[stage].memory.array(np.stack(parts))

    def free(self) -> None:
        self.arrays, self._views, self._layers = {}, {}, []

    def _view(self, part: Part) -> Array:
        """Return `[pages, layers, lines, PAGE_SLOTS, width]`."""
        stage = self.groups.stages[part.stage]
        array, end = self.arrays[stage.memory], part.offset + part.num_layers * stage.layer_size
        shape = len(array), part.num_layers, stage.num_lines, PAGE_SLOTS, stage.width
        return array[:, part.offset : end].reshape(shape)

    def _layer(self, stage: int, layer: int) -> LayerPages:
        part, place = self.groups.find(stage, layer)
        return LayerPages(self._views[part][:, place], part.group)
