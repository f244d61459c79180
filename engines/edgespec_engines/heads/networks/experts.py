"""The mixture of experts in the MTP layer of Qwen3.5's larger models."""

import numpy as np

from edgespec_engines.heads.arrays import Array, NumpyArrays
from edgespec_engines.heads.checkpoint import Checkpoint
from edgespec_engines.heads.networks.layers import Mlp, sigmoid, softmax
from edgespec_engines.models.config.architecture import Config


class Experts:
    """Each row goes to a few routed experts and to a shared one. The host does the routing."""

    def __init__(self, checkpoint: Checkpoint, name: str, config: Config) -> None:
        self._arrays, self._num_chosen = checkpoint.arrays, config["num_experts_per_tok"]
        count, width = config["num_experts"], config["hidden_size"]
        self._router = checkpoint.linear(f"{name}.gate", count, width)
        inner, shared_inner = (config[f"{n}_intermediate_size"] for n in ("moe", "shared_expert"))
        self._shared = Mlp.named(checkpoint, f"{name}.shared_expert", width, shared_inner)
        self._shared_gate = checkpoint.linear(f"{name}.shared_expert_gate", 1, width)
        self._experts = _read_experts(checkpoint, f"{name}.experts", count, inner, width)

    def __call__(self, rows: Array) -> Array:
        arrays, scores = self._arrays, self._arrays.fetch(self._router(rows))
        chosen = np.argsort(-scores)[:, : self._num_chosen]
        shares = softmax(NumpyArrays(), np.take_along_axis(scores, chosen, 1))
        output = sigmoid(arrays, self._shared_gate(rows)) * self._shared(rows)
        for expert in np.unique(chosen):
            assigned, ranks = np.nonzero(chosen == expert)
            indices, weights = arrays.array(assigned), arrays.array(shares[assigned, ranks, None])
            output[indices] += weights * self._experts[expert](rows[indices])
        return output


def _read_experts(
    checkpoint: Checkpoint, name: str, count: int, inner: int, width: int
) -> list[Mlp]:
    """Checkpoints have a tensor for each expert's each matrix, or two for all of them."""
    if not checkpoint.has(f"{name}.gate_up_proj"):
        return [Mlp.named(checkpoint, f"{name}.{n}", width, inner) for n in range(count)]
    arrays = checkpoint.arrays
    gate_ups = checkpoint.read(f"{name}.gate_up_proj", count, 2 * inner, width)
    downs = checkpoint.read(f"{name}.down_proj", count, width, inner)
    return [
        Mlp(arrays, *(arrays.linear(one, None) for one in (gate_up[:inner], gate_up[inner:], down)))
        for gate_up, down in zip(gate_ups, downs, strict=True)
    ]
