"""What a head caches of each token. It lies in further stages of the target's own pages.

A slot there depends on no later token, so it is kept, cut and shared with the target's.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edgespec_engines.heads.arrays import Array, Arrays
from edgespec_engines.kv.groups import Stage
from edgespec_engines.kv.layout import Layout
from edgespec_engines.kv.pages import pages_for
from edgespec_engines.kv.sequence import KVSequence


class HeadCache(NamedTuple):
    """An array of some shape for each slot."""

    arrays: Arrays
    number: int
    """That of its stage, counted from the end."""
    shape: tuple[int, ...]

    @property
    def stage(self) -> Stage:
        return Stage(self.arrays, num_layers=1, width=math.prod(self.shape))

    def write(self, layout: Layout, rows: Array) -> None:
        """Store `[rows, *shape]` in the slots of a pass."""
        array, group = layout.storage.layer(self.number)
        pages, places = layout.storage.split(self.number, layout.locate_rows(group))
        array[pages, 0, places] = self.arrays.cast(rows, array).reshape(len(rows), -1)

    def read(self, sequence: KVSequence, slots: Sequence[int]) -> Array:
        """Return `[slots, *shape]`."""
        sequence.storage.settle()
        array, group = sequence.storage.layer(self.number)
        pages, places = sequence.storage.split(self.number, sequence.tables[group].locate(slots))
        return array[pages, 0, places].reshape(-1, *self.shape)

    def read_trunk(self, sequence: KVSequence) -> Array:
        """As `read`, but a page at a time."""
        sequence.storage.settle()
        array, group = sequence.storage.layer(self.number)
        pages = np.array(sequence.tables[group].pages[: pages_for(sequence.trunk_length)], np.int64)
        return array[self.arrays.array(pages)].reshape(-1, *self.shape)[: sequence.trunk_length]
