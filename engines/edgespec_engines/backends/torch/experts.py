"""A mixture-of-experts layer, with the products left to the caller: the CPU kernel, or Triton.

Each row goes to `k` experts. Such a pair of a row and an expert is an *assignment*.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

Multiply = Callable[[str, Tensor], Tensor]
"""Takes the name of a projection and `[assignments, inputs]` to `[assignments, outputs]`."""


def is_experts(module: Any) -> bool:
    """transformers marks the layers that it has brought into a common form."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def projections(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def matrices(experts: Any, name: str) -> Tensor:
    """Return a projection's weights as `[experts, outputs, inputs]`."""
    weights: Tensor = getattr(experts, name)
    return weights.mT if experts.is_transposed else weights


def run_experts(
    experts: Any, inputs: Tensor, chosen: Tensor, shares: Tensor, multiply: Multiply
) -> Tensor:
    """Take `[rows, width]`, and each row's experts and their shares as `[rows, k]`.

    If ranks share the experts, the id after this rank's last stands for all those of the others.
    `multiply` may return anything for such an assignment.
    """
    ids, (up, down) = chosen.flatten(), projections(experts)
    is_elsewhere = None
    if getattr(experts, "_is_expert_parallel", False):
        is_elsewhere = ids == experts.num_experts
        ids = ids.masked_fill(is_elsewhere, 0)

    def project(name: str, assigned: Tensor) -> Tensor:
        product = multiply(name, assigned)
        return product + getattr(experts, f"{name}_bias")[ids] if experts.has_bias else product

    inner = project(up, inputs[:, None].expand(-1, chosen.shape[1], -1).flatten(0, 1))
    outputs = project(down, (experts._apply_gate if experts.has_gate else experts.act_fn)(inner))
    if experts.has_post_expert_norm:
        outputs = experts._apply_post_expert_norm(outputs, ids)
    if is_elsewhere is not None:  # its share is 0, but that would not cancel a NaN
        outputs = outputs.masked_fill(is_elsewhere[:, None], 0)
    return (outputs.view(*chosen.shape, -1) * shares[:, :, None]).sum(1).to(inputs.dtype)
