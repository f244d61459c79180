"""An mlx-lm model, with our attention and recurrences in place of its own."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module

from edgespec_engines.backends.mlx.attention import Attention
from edgespec_engines.backends.mlx.recurrences import Recurrences, written_by
from edgespec_engines.backends.mlx.slots import Pass, Slots
from edgespec_engines.interface import SequenceInput
from edgespec_engines.states.cache import StateCache

_FINAL_NORMS = ("norm", "norm_f", "embedding_norm", "final_layernorm")


class Network:
    """Runs a pass through an mlx-lm model whose layers we have wrapped."""

    def __init__(self, module: Any, windows: Sequence[int | None], embedding_scale: float) -> None:
        """Raises `NotImplementedError` with the reason, if the model cannot be run in this way."""
        self._module = module
        self._embedding_scale = embedding_scale
        self._layers = []
        for layer, window in zip(module.layers, windows, strict=True):
            for name in attention_names(layer):
                self._layers.append(Attention(layer[name], window))
                setattr(layer, name, self._layers[-1])
        self._recurrences = Recurrences(module)
        self._body = next(one for _, one in module.named_modules() if "layers" in one)
        final = next((name for name in _FINAL_NORMS if name in self._body), None)
        if not (self._layers and final):
            raise NotImplementedError("its layers are not arranged in the usual way")
        # The final norm is the one place, in all families, before which rows can be left out.
        norm = self._body[final]
        setattr(self._body, final, lambda hidden: norm(hidden[:, self._output_rows]))
        # MLX is lazy, so this pass only shows the recurrences, and computes nothing.
        self._trace(Slots(StateCache([], ())).extend([SequenceInput(0, [0])]))
        self.state_stages = self._recurrences.stages
        self.clear()

    def run(self, rows: Pass) -> mx.array | None:
        """Return the logits `[outputs, vocab]`, if there are outputs."""
        logits = self._trace(rows)
        # Nothing may stay lazy, since the next pass may come from another thread.
        caches = [layer.arrays for layer in self._layers]
        mx.eval(caches, written_by(rows.walks), [logits] if rows.output_rows else [])
        return logits if rows.output_rows else None

    def clear(self) -> None:
        for layer in self._layers:
            layer.arrays = []

    def _trace(self, rows: Pass) -> mx.array:
        positions, slots = mx.array(rows.positions), mx.array(rows.slots)
        windows = {layer.window for layer in self._layers}
        masks = {one: mx.array(rows.mask(one)) for one in windows}  # type: ignore[arg-type]
        for layer in self._layers:
            layer.prepare(positions, slots, rows.span, masks[layer.window])
        self._recurrences.prepare(rows.walks)
        self._output_rows = mx.array(rows.output_rows or [0])
        tokens, given = mx.array([rows.tokens]), {}
        if self._embedding_scale != 1:
            given["input_embeddings"] = self._body.embed_tokens(tokens) * self._embedding_scale
        logits: mx.array = self._module(tokens, **given)[0].astype(mx.float32)
        return logits


def attention_names(layer: Any) -> list[str]:
    """Return under which names a layer has attention. Families differ in that, but not in this."""
    children = (item for item in layer.items() if isinstance(item[1], Module))
    return [name for name, child in children if "Attention" in type(child).__name__]
