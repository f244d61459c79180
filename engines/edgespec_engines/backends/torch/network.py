"""A transformers model, with our attention in place of its own."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from edgespec_protocols.errors import ModelError

_ATTENTION = "edgespec"


class TensorStage(NamedTuple):
    """A `Stage`: a run of layers on one device, whose keys and values share a tensor."""

    device: torch.device
    dtype: torch.dtype
    num_kv_heads: int
    head_dim: int
    num_layers: int

    def new_array(self, num_slots: int) -> Tensor:
        shape = (self.num_layers, 2, self.num_kv_heads, num_slots, self.head_dim)
        return torch.empty(shape, dtype=self.dtype, device=self.device)


class Layer(NamedTuple):
    """What attention must know of one layer: where its cache lies, and how it scores."""

    stage: int
    index_in_stage: int
    scaling: float
    window: int | None
    softcap: float | None


Attention = Callable[[Layer, Tensor, Tensor, Tensor], Tensor]
"""Caches keys and values `[kv_heads, rows, dim]`, and takes queries `[heads, rows, dim]` to
outputs `[rows, heads, dim]`."""


class Network:
    """Runs packed rows through a transformers model, with the attention that the caller gives."""

    def __init__(self, module: Any, precision: str) -> None:
        """Take a transformers model whose `attn_implementation` is `register_attention()`."""
        self._module, self.config = module, module.config
        self.precision = precision
        self.context_limit: int = module.config.max_position_embeddings
        self.stages = self._find_stages()
        self.device = self.stages[0].device
        self._places = [
            (number, index)
            for number, stage in enumerate(self.stages)
            for index in range(stage.num_layers)
        ]

    @property
    def is_replayable(self) -> bool:
        """Whether all passes of one size launch the same kernels, and on one device."""
        devices = {parameter.device for parameter in self._module.parameters()}
        has_experts = any(name.endswith(".experts") for name, _ in self._module.named_modules())
        return devices == {self.device} and not has_experts

    def run(
        self, tokens: Tensor, positions: Tensor, attention: Attention, output_rows: Tensor | None
    ) -> Tensor:
        """Return the logits `[outputs, vocab]` of some rows, or of all."""

        def attend(number: int, heads: list[Tensor], *settings: Any) -> Tensor:
            return attention(Layer(*self._places[number], *settings), *heads)

        return self._run(tokens, positions, attend, output_rows)

    def embed(self, tokens: Tensor) -> Tensor:
        embedded: Tensor = self._module.get_input_embeddings()(tokens)
        return embedded.to(self.device)

    def unembed(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._module.get_output_embeddings()(hidden)
        return logits.to(self.device)

    @torch.inference_mode()
    def tap(self, layer_ids: Sequence[int], max_rows: int) -> Tensor:
        """Return `[max_rows, layers * width]`, whose first rows each later pass fills.

        It stays in place, so that a recorded graph can fill it too. As in transformers' hidden
        states, -1 is the embedding, and the last layer's output is normalised.
        """
        body, width = self._module.base_model, self.config.hidden_size
        features = torch.zeros(
            max_rows, len(layer_ids), width, dtype=self.stages[0].dtype, device=self.device
        )

        def keep(index: int, _module: object, _inputs: object, output: Tensor) -> None:
            if output.dim() == 3:  # not when `embed` is called
                features[: output.shape[1], index] = output[0]

        for index, number in enumerate(layer_ids):
            if not hasattr(body, "layers"):
                raise ModelError("A DSpark head cannot read this model's layers. Leave it out.")
            source = [*body.layers[:-1], body.norm, body.embed_tokens][number]
            source.register_forward_hook(partial(keep, index))
        return features.flatten(1)

    def _run(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Callable[..., Tensor],
        output_rows: Tensor | None,
    ) -> Tensor:
        logits: Tensor = self._module(
            input_ids=tokens[None],
            position_ids=positions[None],
            logits_to_keep=0 if output_rows is None else output_rows,
            use_cache=False,
            attend=attend,
        ).logits
        return logits[0]

    @torch.inference_mode()
    def _find_stages(self) -> list[TensorStage]:
        """Watch a token go through, since accelerate decides where each layer runs."""
        kinds = []

        def watch(_number: int, heads: list[Tensor], *_: object) -> Tensor:
            query, key, _value = heads
            kinds.append((key.device, key.dtype, key.shape[0], key.shape[2]))
            return query.transpose(0, 1)

        zero = torch.zeros(1, dtype=torch.long, device=self._module.device)
        self._run(zero, zero, watch, None)
        return [TensorStage(*kind, len(list(layers))) for kind, layers in groupby(kinds)]


def register_attention() -> str:
    """Return the name under which transformers hands attention over to `Network.run`'s caller."""
    transformers.AttentionInterface.register(_ATTENTION, _hook)
    return _ATTENTION


def _hook(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    attend: Callable[..., Tensor],
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    heads = [query[0], key[0], value[0]]
    return attend(module.layer_idx, heads, scaling, sliding_window, softcap)[None], None
