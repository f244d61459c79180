"""A draft head's arithmetic beside this engine: torch, on the target's first device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edgespec_engines.backends.cpu.kernel import load_kernel
from edgespec_engines.backends.torch.matmul import PackedLinear
from edgespec_engines.backends.torch.memory import TensorMemory
from edgespec_engines.backends.torch.network import Network
from edgespec_engines.backends.torch.ranking import apply_masks
from edgespec_engines.heads.arrays import Linear
from edgespec_engines.heads.head import Host
from edgespec_engines.models.catalog import Dtype
from edgespec_protocols.sampling.mask import TokenMask
from edgespec_protocols.sampling.sampler import Logits


class TorchArrays:
    """`Arrays` with matrices and caches in `dtype`, or matrices that the CPU kernel has packed."""

    xp = torch

    def __init__(
        self, device: torch.device, dtype: torch.dtype = torch.float32, packing: Dtype | None = None
    ) -> None:
        self._device, self._dtype, self._packing = device, dtype, packing
        self._kernel = load_kernel() if packing else None

    def array(self, values: NDArray[Any]) -> Tensor:
        return torch.as_tensor(values, device=self._device)

    def cast(self, array: Tensor, like: Tensor) -> Tensor:
        return array.to(like.dtype)

    def new_cache(self, shape: tuple[int, ...]) -> Tensor:
        return TensorMemory(self._device, self._dtype).new_cache(shape)

    def linear(self, weights: NDArray[Any], bias: NDArray[np.float32] | None) -> Linear:
        matrix = torch.from_numpy(weights.copy())  # out of the file, where it may be unaligned
        matrix = matrix.view(torch.bfloat16) if weights.dtype == np.uint16 else matrix
        biases = None if bias is None else self.array(bias).to(self._dtype)
        if self._kernel and self._packing:
            return PackedLinear(self._kernel, matrix.bfloat16(), biases, self._packing)
        matrix = matrix.to(self._device, self._dtype)
        return lambda rows: torch.nn.functional.linear(rows.to(matrix), matrix, biases).float()

    def fetch(self, array: Tensor) -> NDArray[np.float32]:
        return array.detach().cpu().numpy()

    def fetch_best(self, logits: Tensor, count: int, masks: Sequence[TokenMask | None]) -> Logits:
        best, tokens = apply_masks(logits, masks).topk(min(count, logits.shape[1]))
        fetched = np.full(logits.shape, -np.inf, np.float32)
        np.put_along_axis(fetched, tokens.cpu().numpy(), self.fetch(best), 1)
        return fetched


def make_host(target: Network, max_sequences: int) -> Host:
    """A head runs in its target's precision."""
    device, dtype = target.device, target.stages[0].dtype
    is_packed = dtype == torch.float32 and target.precision != "f32"  # see packing.py
    packing: Dtype = "q8" if target.precision == "q8" else "bf16"

    @torch.inference_mode()
    def embed(tokens: Sequence[int]) -> Tensor:
        return target.embed(torch.tensor(tokens, device=device)).float()

    @torch.inference_mode()
    def unembed(hidden: Tensor) -> Tensor:
        return target.unembed(hidden.to(dtype)).float()

    arrays = TorchArrays(device, dtype, packing if is_packed else None)
    return Host(arrays, embed, unembed, max_sequences)
