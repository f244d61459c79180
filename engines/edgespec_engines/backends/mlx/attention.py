"""An attention layer of mlx-lm's, with our positions, mask and cache in place of its own."""

import inspect
from collections.abc import Callable
from typing import Any

import mlx.core as mx

_GROWTH_SLOTS = 512


class Attention:
    """Stands in for one layer's attention, and serves as that attention's cache."""

    def __init__(self, inner: Any, window: int | None) -> None:
        self.window = window
        self.arrays: list[mx.array] = []
        """Keys and values, `[1, kv_heads, slots, head_dim]`."""
        self._inner = inner
        self._names = list(inspect.signature(inner.__call__).parameters)
        if inner.get("rope") is not None:
            inner.rope = _by_row(inner.rope)

    def prepare(self, positions: mx.array, slots: mx.array, span: slice, mask: mx.array) -> None:
        self.offset, self._slots, self._span, self._mask = positions, slots, span, mask

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._names, args, strict=False)) | kwargs | {"mask": self._mask}
        # The last layers of Gemma 4 are handed what an earlier one has fetched.
        given["cache"] = None if given.get("shared_kv") else self
        if (beta := getattr(self._inner, "scaling_beta", None)) is not None:  # Ministral 3's
            periods = self.offset[:, None] // self._inner.original_max_position_embeddings
            given["attn_scale"] = (1 + beta * mx.log1p(periods)).astype(given["x"].dtype)
        return self._inner(**given)

    def update_and_fetch(self, *new: mx.array) -> list[mx.array]:
        self.arrays = self.arrays or [mx.zeros_like(one[:, :, :0]) for one in new]
        if (num_missing := self._span.stop - self.arrays[0].shape[2]) > 0:
            widths = [(0, 0), (0, 0), (0, num_missing + _GROWTH_SLOTS), (0, 0)]
            self.arrays = [mx.pad(array, widths) for array in self.arrays]
        for array, rows in zip(self.arrays, new, strict=True):
            array[:, :, self._slots] = rows
        return [array[:, :, self._span] for array in self.arrays]


def _by_row(rope: Any) -> Callable[..., Any]:
    """MLX takes one offset per batch entry, so each row becomes an entry for the rotation."""
    mx.eval([value for value in rope.values() if isinstance(value, mx.array)])
    return lambda heads, offset: rope(heads.swapaxes(0, 2), offset=offset).swapaxes(0, 2)
