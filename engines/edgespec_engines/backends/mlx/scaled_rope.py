"""Scaled RoPE as transformers has it. mlx-lm scales in only some families, by some settings."""

from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module

from edgespec_engines.backends.mlx.network import attention_names
from edgespec_engines.models.config.architecture import Config
from edgespec_engines.models.config.rope import (
    SCALINGS,
    frequencies,
    has_rope_by_layer_type,
    read_rope,
)


class _ScaledRope(Module):
    """Turns the same pairs as the RoPE that it replaces, by other angles."""

    def __init__(self, own: Any, settings: Config, size: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._size, self._is_traditional = size, getattr(own, "traditional", False)
        angles, self._factor = frequencies(settings, size)
        self._periods = mx.array((1 / angles).tolist())

    def __call__(self, heads: mx.array, offset: int | mx.array = 0) -> mx.array:
        if self._factor != 1:
            heads = heads.at[..., : self._size].multiply(self._factor)
        return mx.fast.rope(
            heads,
            self._size,
            traditional=self._is_traditional,
            base=None,
            scale=1,
            offset=offset,
            freqs=self._periods,
        )


def scale_rope(module: Any, config: Config, windows: list[int | None]) -> None:
    for layer, window in zip(module.layers, windows, strict=True):
        is_apart = window and has_rope_by_layer_type(config)
        settings = read_rope(config, "sliding_attention" if is_apart else "full_attention")
        for attention in (layer[name] for name in attention_names(layer)):
            own = attention.get("rope")
            size = getattr(own, "dims", None) or getattr(own, "dim", None)  # none without RoPE
            if size and settings["rope_type"] in SCALINGS:
                attention.rope = _ScaledRope(own, settings, size)
