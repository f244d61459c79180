"""Building matmul.cpp for this CPU, and calling it.

torch's own products do not do the job. Without bf16 instructions, which most desktop CPUs lack,
each further row costs a whole pass; and a row's rounding depends on how many rows there are.
"""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from edgespec_engines.files import cache_folder

_SOURCE = Path(__file__).with_suffix(".cpp")
_FLAGS = ("-std=c++17", "-O3", "-ffp-contract=off", "-fopenmp", "-fPIC")
_ALIGNMENT = 64


class _Matrix(ctypes.Structure):
    _fields_ = (
        ("panels", ctypes.c_void_p),
        ("scales", ctypes.c_void_p),
        ("num_outputs", ctypes.c_int64),
        ("num_inputs", ctypes.c_int64),
        ("is_int8", ctypes.c_int64),
    )


class PackedLinear(torch.nn.Module):
    """`nn.Linear` for float32 inputs, made from bf16 weights `[outputs, inputs]`."""

    def __init__(
        self, kernel: ctypes.CDLL, weight: Tensor, bias: Tensor | None, is_int8: bool
    ) -> None:
        super().__init__()
        num_outputs, num_inputs = weight.shape
        assert weight.dtype == torch.bfloat16
        assert num_inputs % 2 == 0
        self._kernel = kernel
        self._bias = None if bias is None else bias.detach().float()
        self._num_outputs = num_outputs
        self._width = num_outputs + -num_outputs % kernel.pair_width()
        # numpy asks the system for huge pages, which stream faster.
        self._panels = np.empty(
            self._width * num_inputs * (1 if is_int8 else 2) + _ALIGNMENT, np.uint8
        )
        self._scales = np.empty(self._width, np.float32)
        address = self._panels.ctypes.data + -self._panels.ctypes.data % _ALIGNMENT
        matrix = _Matrix(address, self._scales.ctypes.data, num_outputs, num_inputs, is_int8)
        self._matrix = ctypes.byref(matrix)
        source = weight.contiguous()
        kernel.pack(self._matrix, source.data_ptr())

    def forward(self, inputs: Tensor) -> Tensor:
        assert inputs.dtype == torch.float32
        inputs = inputs.contiguous()
        *rows, num_inputs = inputs.shape
        outputs, scratch = inputs.new_empty(*rows, self._width), torch.empty_like(inputs)
        if num_rows := inputs.numel() // num_inputs:
            self._kernel.multiply(
                self._matrix,
                inputs.data_ptr(),
                num_rows,
                outputs.data_ptr(),
                scratch.data_ptr(),
                torch.get_num_threads(),
            )
        if self._width > self._num_outputs:
            outputs = outputs[..., : self._num_outputs]
        return outputs if self._bias is None else outputs + self._bias


@functools.cache
def load_kernel(target: str = "-march=native") -> ctypes.CDLL:
    """Return the kernel, compiling it on first use. Raises `OSError` if that cannot be done."""
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS, target]
    # The predefined macros name the compiler and the CPU, since machines may share a cache.
    macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    digest = hashlib.sha256(macros + _SOURCE.read_bytes()).hexdigest()[:16]
    path = cache_folder() / "kernels" / f"matmul-{digest}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            _run([*command, "-shared", str(_SOURCE), "-o", f"{folder}/{path.name}"])
            os.replace(f"{folder}/{path.name}", path)
    kernel = ctypes.CDLL(str(path))
    pointer = ctypes.c_void_p
    kernel.pack.argtypes = (pointer, pointer)
    kernel.multiply.argtypes = (pointer, pointer, ctypes.c_int64, pointer, pointer, ctypes.c_int)
    return kernel


def _run(command: list[str]) -> bytes:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        raise OSError(f"{command[0]} failed: {done.stderr.decode(errors='replace')[:300].strip()}")
    return done.stdout
