"""An mlx-lm model, with our positions, masks and cache in place of its own."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from edgespec_engines.backends.mlx.slots import Pass

_GROWTH_SLOTS = 512


class _Attention:
    """Stands in for one layer's attention, and serves as that attention's cache."""

    def __init__(self, inner: Any, window: int | None) -> None:
        self.window = window
        self.arrays: list[mx.array] = []
        """Keys and values, `[1, kv_heads, slots, head_dim]`."""
        self._inner = inner
        inner.rope = _by_row(inner.rope)

    def prepare(self, positions: mx.array, slots: mx.array, span: slice, mask: mx.array) -> None:
        self.offset, self._slots, self._span, self._mask = positions, slots, span, mask

    def __call__(self, hidden: mx.array, *_: object, **__: object) -> Any:
        return self._inner(hidden, self._mask, self)

    def update_and_fetch(self, *new: mx.array) -> list[mx.array]:
        self.arrays = self.arrays or [mx.zeros_like(one[:, :, :0]) for one in new]
        if (num_missing := self._span.stop - self.arrays[0].shape[2]) > 0:
            widths = [(0, 0), (0, 0), (0, num_missing + _GROWTH_SLOTS), (0, 0)]
            self.arrays = [mx.pad(array, widths) for array in self.arrays]
        for array, rows in zip(self.arrays, new, strict=True):
            array[:, :, self._slots] = rows
        return [array[:, :, self._span] for array in self.arrays]


class Network:
    """Runs a pass through an mlx-lm model whose attention layers we have wrapped."""

    def __init__(self, module: Any, windows: Sequence[int | None], embedding_scale: float) -> None:
        self._module = module
        self._embedding_scale = embedding_scale
        self._layers = []
        for layer, window in zip(module.layers, windows, strict=True):
            layer.self_attn = _Attention(layer.self_attn, window)
            self._layers.append(layer.self_attn)
        # The final norm is the one place, in all families, before which rows can be left out.
        norm = module.model.norm
        module.model.norm = lambda hidden: norm(hidden[:, self._output_rows])

    def run(self, rows: Pass) -> mx.array | None:
        """Return the logits `[outputs, vocab]`, if there are outputs."""
        positions, slots = mx.array(rows.positions), mx.array(rows.slots)
        windows = {layer.window for layer in self._layers}
        masks = {one: mx.array(rows.mask(one)) for one in windows}  # type: ignore[arg-type]
        for layer in self._layers:
            layer.prepare(positions, slots, rows.span, masks[layer.window])
        self._output_rows = mx.array(rows.output_rows or [0])
        tokens, given = mx.array([rows.tokens]), {}
        if self._embedding_scale != 1:
            given["input_embeddings"] = (
                self._module.model.embed_tokens(tokens) * self._embedding_scale
            )
        logits: mx.array = self._module(tokens, **given)[0].astype(mx.float32)
        # Nothing may stay lazy, since the next pass may come from another thread.
        mx.eval([layer.arrays for layer in self._layers], [logits] if rows.output_rows else [])
        return logits if rows.output_rows else None

    def clear(self) -> None:
        for layer in self._layers:
            layer.arrays = []


def _by_row(rope: Any) -> Callable[..., Any]:
    """MLX takes one offset per batch entry, so each row becomes an entry for the rotation."""
    mx.eval([value for value in rope.values() if isinstance(value, mx.array)])
    return lambda heads, offset: rope(heads.swapaxes(0, 2), offset=offset).swapaxes(0, 2)
