"""A draft head's arithmetic beside this engine: numpy, with the kernel's matrix products."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec_engines.backends.cpu.kernel import Format, Kernel
from edgespec_engines.backends.cpu.matrix import Arena, Matrix
from edgespec_engines.heads.arrays import Linear, NumpyArrays
from edgespec_engines.models.weights import as_bf16, as_floats

_OWN_THREADS = ctypes.c_void_p()  # in place of a team that another library has


class KernelArrays(NumpyArrays):
    """`Arrays` whose matrices are packed in the target's precision."""

    def __init__(self, kernel: Kernel, form: Format, threads: int) -> None:
        self._kernel, self._format, self._threads = kernel, form, threads

    def linear(self, weights: NDArray[Any], bias: NDArray[np.float32] | None) -> Linear:
        arena = Arena(self._kernel, [(self._format, weights.shape)])
        stored = as_floats(weights) if self._format == "f32" else as_bf16(weights)
        return self.packed(arena.pack(self._format, stored, bias), arena)

    def packed(self, matrix: Matrix, owner: object) -> Linear:
        """Return the product with a matrix whose memory is `owner`'s."""
        return _Product(self._kernel, self._threads, matrix, owner)


@dataclass(frozen=True, slots=True)
class _Product:
    """A `Linear` on the kernel."""

    kernel: Kernel
    threads: int
    matrix: Matrix
    owner: object
    """Keeps the matrix's memory alive."""

    def __call__(self, inputs: NDArray[np.float32]) -> NDArray[np.float32]:
        matrix, rows = self.matrix, np.ascontiguousarray(inputs)
        assert rows.dtype == np.float32
        assert rows.shape[1:] == (matrix.num_inputs,)
        outputs = np.empty((len(rows), matrix.width), np.float32)
        arguments = matrix, rows, len(rows), outputs, _OWN_THREADS
        self.kernel.call("multiply", self.threads, *arguments)
        return outputs[:, : matrix.num_outputs]
