"""The CPU kernel's matrix product, as a torch module.

torch's own products do not do the job. Without bf16 instructions, which most desktop CPUs lack,
each further row costs a whole pass; and a row's rounding depends on how many rows there are.
"""

import ctypes
import functools

import torch
from torch import Tensor

from edgespec_engines.backends.cpu.kernel import Kernel
from edgespec_engines.backends.cpu.matrix import Arena
from edgespec_engines.models.catalog import Dtype


class PackedLinear(torch.nn.Module):
    """`nn.Linear` for float32 inputs, made from bf16 weights `[outputs, inputs]`."""

    def __init__(self, kernel: Kernel, weight: Tensor, bias: Tensor | None, dtype: Dtype) -> None:
        super().__init__()
        assert weight.dtype == torch.bfloat16
        self._kernel = kernel
        self._arena = Arena(kernel, [(dtype, weight.shape)])
        self._matrix = self._arena.pack(
            dtype,
            weight.detach().contiguous().view(torch.uint16).numpy(),
            None if bias is None else bias.detach().float().numpy(),
        )

    def forward(self, inputs: Tensor) -> Tensor:
        matrix, threads = self._matrix, torch.get_num_threads()
        assert (inputs.dtype, inputs.shape[-1]) == (torch.float32, matrix.num_inputs)
        outputs = inputs.new_empty(*inputs.shape[:-1], matrix.width)
        rows = inputs.detach().contiguous().numpy().reshape(-1, matrix.num_inputs)
        arguments = matrix, rows, len(rows), outputs.numpy(), _torch_team()
        self._kernel.call("multiply", threads, *arguments)
        return outputs[..., : matrix.num_outputs]


@functools.cache
def _torch_team() -> ctypes.c_void_p:
    """Return the entry to torch's threads, as threads.h takes it, or null if torch has none."""
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return ctypes.cast(entry or 0, ctypes.c_void_p)
