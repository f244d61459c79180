"""Untrained weights for a head's network."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from edgespec_engines.backends.torch.head_arrays import TorchArrays
from edgespec_engines.heads.arrays import Linear
from edgespec_engines.heads.networks.parameters import Embedding

M = TypeVar("M", bound=nn.Module)


class NewParameters(nn.Module):
    """`Parameters` that are made as a network asks for them. Its `state_dict` is a checkpoint."""

    def __init__(self, device: torch.device, token_tables: Mapping[str, Tensor]) -> None:
        """`token_tables` are the tensors that say which tokens the head guesses."""
        super().__init__()
        self.arrays, self._device = TorchArrays(device), device
        for name, table in token_tables.items():
            self.register_buffer(name, table)

    def has(self, tensor: str) -> bool:
        return tensor == "lm_head.weight"

    def linear(
        self, name: str, num_outputs: int, num_inputs: int, *, has_bias: bool = False
    ) -> Linear:
        return self._add(name, nn.Linear(num_inputs, num_outputs, bias=has_bias))

    def scales(self, name: str, size: int) -> Tensor:
        return self._add(name, nn.RMSNorm(size)).weight

    def embedding(self, name: str, num_tokens: int, width: int) -> Embedding:
        table = self._add(name, nn.Embedding(num_tokens, width))
        return lambda tokens: table(torch.tensor(tokens, device=self._device))

    def integers(self, tensor: str, count: int) -> NDArray[np.intp]:
        return self.get_buffer(tensor).cpu().numpy()

    def _add(self, name: str, module: M) -> M:
        *path, last = name.split(".")
        owner: nn.Module = self
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = owner.get_submodule(part)
        owner.add_module(last, module.to(self._device))
        return module
