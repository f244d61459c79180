"""Weights in the layout that the kernel's products read."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec_engines.backends.cpu.kernel import FORMATS, Format, Kernel, address, fields
from edgespec_engines.machine.cores import num_cores

BLOCK = 64  # as in formats.h
_NUM_STRIPES = 8  # as in matrix.h
_BITS = {"f32": 32, "bf16": 16, "q8": 8, "q4": 4, "quick bf16": 16}
_SCALE_BYTES = 2
_LINE_BYTES, _PAGE_BYTES = 64, 4096
_PIECE_BYTES = 512  # with the widest vectors

Shape = tuple[int, ...]


class Matrix(ctypes.Structure):
    """A packed weight matrix, as matrix.h has it."""

    _fields_ = fields(
        pointers="weights scales biases", integers="format stripe_size num_outputs num_inputs"
    )

    @property
    def width(self) -> int:
        """The length of a row of its product, which is padded."""
        return _round_up(self.num_outputs, BLOCK)


class Arena:
    """Holds matrices end to end in each stripe, so that fetching ahead runs on into the next one.

    Their scales follow the last stripe. numpy asks the system for huge pages for a large array,
    and those stream faster.
    """

    def __init__(self, kernel: Kernel, matrices: Sequence[tuple[Format, Shape]]) -> None:
        self._kernel, self._threads = kernel, num_cores()
        self._arrays: list[NDArray[Any]] = []
        share = sum(_stripe_bytes(*one) for one in matrices)
        # At the same place in their pages, the stripes would compete for one set of the cache.
        self._stride = _round_up(share, _PAGE_BYTES) + _PAGE_BYTES // _NUM_STRIPES
        size = _NUM_STRIPES * self._stride + sum(self._scale_bytes(*one) for one in matrices)
        start = _round_up(self.keep(np.empty(size + _LINE_BYTES, np.uint8)), _LINE_BYTES)
        self._weights, self._weights_end = start, start + share
        self._scales, self._scales_end = start + _NUM_STRIPES * self._stride, start + size

    def keep(self, array: NDArray[Any]) -> int:
        """Return the address of an array, which lives as long as the arena from now on."""
        self._arrays.append(array)
        return address(array)

    def pack(self, form: Format, weights: NDArray[Any], bias: NDArray[np.float32] | None) -> Matrix:
        """Take `[outputs, inputs]`: floats for f32, and otherwise the bits of bf16 numbers."""
        assert weights.dtype == (np.float32 if form == "f32" else np.uint16)
        biases = np.zeros(_round_up(len(weights), BLOCK), np.float32)
        biases[: len(weights)] = 0 if bias is None else bias
        places = self._weights, self._scales, self.keep(biases)
        stripe_size = self._stride // (4 * self._kernel.lanes)
        matrix = Matrix(*places, FORMATS.index(form), stripe_size, *weights.shape)
        self._weights += _stripe_bytes(form, weights.shape)
        self._scales += self._scale_bytes(form, weights.shape)
        assert self._weights <= self._weights_end
        assert self._scales <= self._scales_end
        self._kernel.call("pack", self._threads, matrix, weights)
        return matrix

    def _scale_bytes(self, form: Format, shape: Shape) -> int:
        span = self._kernel.scale_span(form)
        return _num_weights(shape) // span * _SCALE_BYTES if span else 0


def _stripe_bytes(form: Format, shape: Shape) -> int:
    return _round_up(_num_weights(shape) * _BITS[form] // 8 // _NUM_STRIPES, _PIECE_BYTES)


def _num_weights(shape: Shape) -> int:
    return _round_up(shape[0], BLOCK) * _round_up(shape[1], BLOCK)


def _round_up(count: int, unit: int) -> int:
    return count + -count % unit
