"""Handing a bf16 model's matrices over to the CPU kernel. All else then runs in float32."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface
from transformers.pytorch_utils import Conv1D

from edgespec_engines.backends.cpu.kernel import Kernel
from edgespec_engines.backends.torch.experts import is_experts, matrices, projections, run_experts
from edgespec_engines.backends.torch.matmul import PackedLinear
from edgespec_engines.backends.torch.parallel.plan import is_split, keep_own_share, replace_product
from edgespec_engines.models.catalog import Dtype

_EXPERTS = "edgespec_packed"


def pack_weights(model: Any, kernel: Kernel, dtype: Dtype) -> None:
    linear = partial(PackedLinear, kernel, dtype=dtype)
    # No list keeps the old weights alive. Children come first, so that their names still hold.
    for name in reversed([name for name, _ in model.named_modules()]):
        module = model.get_submodule(name)
        if type(module) is nn.Linear and is_split(module):
            replace_product(model, name, lambda weight: linear(weight.bfloat16(), None))
        elif type(module) is nn.Linear:  # a subclass may do more
            model.set_submodule(name, linear(module.weight.bfloat16(), module.bias))
        elif isinstance(module, Conv1D):  # GPT-2's name for a transposed one
            model.set_submodule(name, linear(module.weight.T.contiguous(), module.bias))
        elif is_experts(module):
            _pack_experts(module, linear)
        elif isinstance(module, nn.Embedding):  # large, and a pass reads few of its rows
            module.register_forward_hook(lambda _module, _tokens, rows: rows.float())
        else:
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.float()


def _pack_experts(experts: Any, linear: "partial[PackedLinear]") -> None:
    """The layer itself stays, since it makes the collectives if ranks share its experts."""
    keep_own_share(experts)
    experts.packed, experts.widths = {}, {}
    for name in projections(experts):
        experts.packed[name] = [linear(one, None) for one in matrices(experts, name)]
        experts.widths[name] = matrices(experts, name).shape[1]
        delattr(experts, name)
    ExpertsInterface.register(_EXPERTS, _run_packed_experts)
    experts.config._experts_implementation = _EXPERTS


def _run_packed_experts(experts: Any, inputs: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    ids, order = chosen.flatten().sort()
    used, counts = (one.tolist() for one in torch.unique_consecutive(ids, return_counts=True))

    def multiply(name: str, assigned: Tensor) -> Tensor:
        packed = experts.packed[name]
        products = [
            packed[expert](rows)
            if expert < len(packed)
            else rows.new_zeros(len(rows), experts.widths[name])  # another rank has that expert
            for expert, rows in zip(used, torch.split(assigned[order], counts), strict=True)
        ]
        return torch.cat(products)[order.argsort()]

    return run_experts(experts, inputs, chosen, shares, multiply)
