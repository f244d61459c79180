"""The experts' products with fixed shapes, so that a graph can replay them.

torch's grouped product reads the groups' sizes on the host, except on Hopper cards in bf16. Here
the assignments are sorted on the card, and a program looks up how many its expert has. Most have
none, and read no weights.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from edgespec_engines.backends.torch.experts import matrices, run_experts

_TILE_OUTPUTS, _TILE_INPUT_BYTES = 64, 256


def run_fused_experts(experts: Any, inputs: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """An implementation for transformers' `ExpertsInterface`."""
    num_experts = len(experts.down_proj)
    ids, order = chosen.flatten().sort()
    bounds = torch.searchsorted(ids, torch.arange(num_experts + 1, device=ids.device))

    def multiply(name: str, assigned: Tensor) -> Tensor:
        weights = matrices(experts, name)
        _, num_outputs, num_inputs = weights.shape
        products = assigned.new_empty(len(assigned), num_outputs)
        with torch.cuda.device(weights.get_device()):
            multiply_groups[num_experts, triton.cdiv(num_outputs, _TILE_OUTPUTS)](
                *(bounds, order, assigned.contiguous(), weights, products, *weights.stride()),
                OUTPUTS=num_outputs,
                INPUTS=num_inputs,
                TILE_ROWS=16 if len(ids) <= 16 * num_experts else 64,
                TILE_OUTPUTS=_TILE_OUTPUTS,
                TILE_INPUTS=_TILE_INPUT_BYTES // weights.itemsize,
            )
        return products

    return run_experts(experts, inputs, chosen, shares, multiply)


@triton.jit
def multiply_groups(
    bounds: tl.tensor, order: tl.tensor, inputs: tl.tensor, weights: tl.tensor, products: tl.tensor,
    EXPERT_STRIDE: tl.constexpr, OUTPUT_STRIDE: tl.constexpr, INPUT_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """Compute some outputs of one expert, for the assignments in its stretch of `order`."""
    expert = tl.program_id(0).to(tl.int64)
    first, end = tl.load(bounds + expert).to(tl.int32), tl.load(bounds + expert + 1).to(tl.int32)
    columns = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[None, :]
    matrix = weights + expert * EXPERT_STRIDE + columns * OUTPUT_STRIDE
    for start in range(first, end, TILE_ROWS):
        places = start + tl.arange(0, TILE_ROWS)[:, None]
        rows = tl.load(order + places, places < end, other=0)
        sums = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
        for offset in range(0, INPUTS, TILE_INPUTS):
            some = offset + tl.arange(0, TILE_INPUTS)
            left = tl.load(
                inputs + rows * INPUTS + some[None, :], some[None, :] < INPUTS, other=0.0
            )
            is_weight = (some[:, None] < INPUTS) & (columns < OUTPUTS)
            right = tl.load(matrix + some[:, None] * INPUT_STRIDE, is_weight, other=0.0)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        is_used = (places < end) & (columns < OUTPUTS)
        tl.store(products + rows * OUTPUTS + columns, sums.to(products.dtype.element_ty), is_used)
