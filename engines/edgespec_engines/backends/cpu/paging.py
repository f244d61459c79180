"""Keys and values in the pages of the KV cache, as attention.h lays them out."""

import ctypes
import math
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec_engines.backends.cpu.kernel import fields
from edgespec_engines.backends.cpu.network import Network
from edgespec_engines.kv.groups import Stage
from edgespec_engines.kv.storage import Storage
from edgespec_engines.models.catalog import Dtype

_LINE_WORDS, _BLOCK_WORDS = 16, 1024  # of the CPU's cache, and of the system's memory


class _LayerCache(ctypes.Structure):
    """One layer's view of the pool."""

    _fields_ = fields(pointers="keys values", integers="page_stride group")


class _WordMemory:
    """A `Memory` of the kernel's words. numpy's zeros take no memory until they are written."""

    def new_cache(self, shape: tuple[int, ...]) -> NDArray[np.int32]:
        *leading, size = shape
        # An odd number of blocks, or one head's pages would compete for few sets of the cache.
        stride = _BLOCK_WORDS * (math.ceil(size / _BLOCK_WORDS) | 1)
        count = math.prod(leading) * stride
        words = np.zeros(count + _LINE_WORDS, np.int32)
        aligned = words[-words.ctypes.data // words.itemsize % _LINE_WORDS :]
        return aligned[:count].reshape(*leading, stride)[..., :size]

    def array(self, values: NDArray[Any]) -> NDArray[Any]:
        return values


class Paging:
    """The stages of a network: for each window, one of keys and then one of values."""

    def __init__(self, network: Network, dtype: Dtype, lanes: int) -> None:
        self._windows, shape, memory = network.attention_windows, network.structure, _WordMemory()
        num_words = shape.head_size // (1 if dtype == "f32" else 2)
        self.stages = [
            Stage(memory, num_layers, width, window, shape.num_kv_heads * lines_per_head)
            for window, num_layers in Counter(self._windows).items()
            for lines_per_head, width in ((num_words, 1), (math.ceil(num_words / lanes), lanes))
        ]

    def describe(self, storage: Storage) -> "ctypes.Array[_LayerCache]":
        """Return where each attention layer's pages lie, for the kernel."""
        caches, kinds = (_LayerCache * len(self._windows))(), list(dict.fromkeys(self._windows))
        for number, window in enumerate(self._windows):
            stage, layer = 2 * kinds.index(window), self._windows[:number].count(window)
            (keys, group), (values, _) = (storage.layer(one, layer) for one in (stage, stage + 1))
            stride = keys.strides[0] // keys.itemsize
            caches[number] = _LayerCache(keys.ctypes.data, values.ctypes.data, stride, group)
        return caches
