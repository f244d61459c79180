"""Handing a bf16 model's matrices over to the CPU kernel. All else then runs in float32."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from edgespec_engines.backends.cpu.kernel import Kernel
from edgespec_engines.backends.torch.matmul import PackedLinear
from edgespec_engines.models.catalog import Dtype


def pack_weights(model: Any, kernel: Kernel, dtype: Dtype) -> None:
    linear = partial(PackedLinear, kernel, dtype=dtype)
    for name in [name for name, _ in model.named_modules()]:  # no list keeps the old weights alive
        module = model.get_submodule(name)
        if isinstance(module, nn.Linear):
            model.set_submodule(name, linear(module.weight, module.bias))
        elif isinstance(module, Conv1D):  # GPT-2's name for a transposed one
            model.set_submodule(name, linear(module.weight.T.contiguous(), module.bias))
        elif name.endswith(".experts"):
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
        self.act_fn = experts.act_fn
        self._gates_and_ups = [linear(weight, None) for weight in experts.gate_up_proj]
        self._downs = [linear(weight, None) for weight in experts.down_proj]

    def forward(self, inputs: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """Take `[rows, width]`, and each row's experts and their shares as `[rows, k]`."""
        outputs = torch.zeros_like(inputs)
        for expert in sorted(set(chosen.flatten().tolist())):
            rows, ranks = torch.where(chosen == expert)
            gate, up = self._gates_and_ups[expert](inputs[rows]).chunk(2, dim=-1)
            outputs[rows] += self._downs[expert](self.act_fn(gate) * up) * shares[rows, ranks, None]
        return outputs
