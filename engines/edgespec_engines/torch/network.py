"""A transformers model, with our attention in place of its own."""

from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from edgespec_engines.torch.sequence import Stage

_ATTENTION = "edgespec"


class Layer(NamedTuple):
    stage: int
    index_in_stage: int
    scaling: float
    window: int | None
    softcap: float | None


Attention = Callable[[Layer, Tensor, Tensor, Tensor], Tensor]
"""Caches keys and values `[kv_heads, rows, dim]`, and takes queries `[heads, rows, dim]` to
outputs `[rows, heads, dim]`."""


class Network:
    def __init__(self, module: Any) -> None:
        """Take a transformers model whose `attn_implementation` is `register_attention()`."""
        self._module = module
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
    def _find_stages(self) -> list[Stage]:
        """Watch a token go through, since accelerate decides where each layer runs."""
        kinds = []

        def watch(_number: int, heads: list[Tensor], *_: object) -> Tensor:
            query, key, _value = heads
            kinds.append((key.device, key.dtype, key.shape[0], key.shape[2]))
            return query.transpose(0, 1)

        zero = torch.zeros(1, dtype=torch.long, device=self._module.device)
        self._run(zero, zero, watch, None)
        return [Stage(*kind, len(list(layers))) for kind, layers in groupby(kinds)]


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
