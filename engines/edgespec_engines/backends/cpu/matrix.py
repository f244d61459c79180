"""Weights in the layout that the kernel's products read."""

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec_engines.backends.cpu.kernel import Kernel, address, fields
from edgespec_engines.machine.cores import num_cores
from edgespec_engines.models.catalog import Dtype

_BLOCK = 64  # as in formats.h
_BLOCK_BYTES = {"f32": 4 * _BLOCK, "bf16": 2 * _BLOCK, "q8": _BLOCK + 2}
_ALIGNMENT = 64


class Matrix(ctypes.Structure):
    """A packed weight matrix, as matmul.h reads it."""

    _fields_ = fields(pointers="panels biases", integers="num_outputs num_inputs")

    @property
    def width(self) -> int:
        """The length of a row of its product, which is padded."""
        return _padded(self.num_outputs)


class Arena:
    """Holds matrices end to end, so that fetching ahead runs on into the next one.

    numpy asks the system for huge pages for a large array, and those stream faster.
    """

    def __init__(self, kernel: Kernel, dtype: Dtype, shapes: Iterable[tuple[int, ...]]) -> None:
        self._kernel, self._dtype, self._threads = kernel, dtype, num_cores()
        self._arrays: list[NDArray[Any]] = []
        size = sum(map(self._num_bytes, shapes))
        self._next = self.keep(np.empty(size + _ALIGNMENT, np.uint8))
        self._next += -self._next % _ALIGNMENT
        self._end = self._next + size

    def keep(self, array: NDArray[Any]) -> int:
        """Return the address of an array, which lives as long as the arena from now on."""
        self._arrays.append(array)
        return address(array)

    def pack(self, weights: NDArray[Any], bias: NDArray[np.float32] | None) -> Matrix:
        """Take `[outputs, inputs]`: floats for f32, and otherwise the bits of bf16 numbers."""
        assert weights.dtype == (np.float32 if self._dtype == "f32" else np.uint16)
        biases = np.zeros(_padded(len(weights)), np.float32)
        biases[: len(weights)] = 0 if bias is None else bias
        matrix = Matrix(self._next, self.keep(biases), *weights.shape)
        self._next += self._num_bytes(weights.shape)
        assert self._next <= self._end
        self._kernel.call("pack", self._dtype, self._threads, matrix, weights)
        return matrix

    def _num_bytes(self, shape: tuple[int, ...]) -> int:
        return _padded(shape[0]) * _padded(shape[1]) // _BLOCK * _BLOCK_BYTES[self._dtype]


def _padded(count: int) -> int:
    return count + -count % _BLOCK
