"""Handing a bf16 model's matrices over to the CPU kernel. All else then runs in float32."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from edgespec_engines.backends.cpu.kernel import Kernel
from edgespec_engines.backends.torch.experts import is_experts, matrices, projections, run_experts
from edgespec_engines.backends.torch.matmul import PackedLinear
from edgespec_engines.models.catalog import Dtype


def pack_weights(model: Any, kernel: Kernel, dtype: Dtype) -> None:
    linear = partial(PackedLinear, kernel, dtype=dtype)
    # No list keeps the old weights alive. Children come first, so that their names still hold.
    for name in reversed([name for name, _ in model.named_modules()]):
        module = model.get_submodule(name)
        if type(module) is nn.Linear:  # a subclass may do more
            model.set_submodule(name, linear(module.weight.bfloat16(), module.bias))
        elif isinstance(module, Conv1D):  # GPT-2's name for a transposed one
            model.set_submodule(name, linear(module.weight.T.contiguous(), module.bias))
        elif is_experts(module):
            model.set_submodule(name, _PackedExperts(module, linear))
        elif isinstance(module, nn.Embedding):  # large, and a pass reads few of its rows
            module.register_forward_hook(lambda _module, _tokens, rows: rows.float())
        else:
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.float()


class _PackedExperts(nn.Module):
    """A mixture-of-experts layer whose products run on the CPU kernel."""

    def __init__(self, experts: Any, linear: "partial[PackedLinear]") -> None:
        super().__init__()
        self._experts = experts
        self._matrices = {}
        for name in projections(experts):
            self._matrices[name] = [linear(one, None) for one in matrices(experts, name)]
            delattr(experts, name)

    def forward(self, inputs: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        ids, order = chosen.flatten().sort()
        used, counts = (one.tolist() for one in torch.unique_consecutive(ids, return_counts=True))

        def multiply(name: str, assigned: Tensor) -> Tensor:
            groups = zip(used, torch.split(assigned[order], counts), strict=True)
            products = torch.cat([self._matrices[name][expert](rows) for expert, rows in groups])
            return products[order.argsort()]

        return run_experts(self._experts, inputs, chosen, shares, multiply)
