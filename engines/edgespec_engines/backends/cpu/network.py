"""A model's weights, laid out for the pass in pass.h, whose structures these mirror."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgespec_engines.backends.cpu.kernel import Format, Kernel, fields
from edgespec_engines.backends.cpu.matrix import Arena, Matrix
from edgespec_engines.kv.layout import HIDDEN
from edgespec_engines.models.catalog import Dtype
from edgespec_engines.models.config import architecture, rope
from edgespec_engines.models.config.architecture import Config
from edgespec_engines.models.weights import Weights, as_bf16, as_floats
from edgespec_engines.states.recurrence import Convolution, Recurrence, Scan

_SENSITIVE = {"embed_tokens", "lm_head", "v_proj", "in_proj_a", "in_proj_b"}
"""These have 8 bits in q4. The first three lose most for their size, and the others are tiny."""


def _matrices(names: str) -> list[tuple[str, type]]:
    return [(name, Matrix) for name in names.split()]


class _Attention(ctypes.Structure):
    """The weights of a layer's attention, but for its output."""

    _fields_ = (
        *_matrices("query key value gate"),
        *fields(pointers="query_norm key_norm", integers="window rotates"),
    )


class _DeltaNet(ctypes.Structure):
    """The weights of a layer's Gated DeltaNet, but for its output."""

    _fields_ = (
        *_matrices("channels gate decay rate"),
        *fields(pointers="convolution decay_scales decay_biases norm"),
    )


class _Layer(ctypes.Structure):
    """One layer's weights. It uses one of its first two fields."""

    _fields_ = (
        ("attention", _Attention),
        ("delta_net", _DeltaNet),
        *_matrices("output gate up down"),
        *fields(pointers="mixer_norm mlp_norm", integers="has_state index"),
    )


class _Network(ctypes.Structure):
    """All layers and the output head."""

    _fields_ = (
        ("layers", ctypes.POINTER(_Layer)),
        ("unembedding", Matrix),
        ("delta", ctypes.c_int64 * 5),
        *fields(
            pointers="norm frequencies",
            integers="num_layers num_heads num_kv_heads head_size rotary_size",
            floats="epsilon rotary_factor",
        ),
    )


class Network:
    """Packs a model's weights for the kernel, and owns the memory that it reads them from."""

    def __init__(self, kernel: Kernel, folder: Path, config: Config, dtype: Dtype) -> None:
        self._weights, self._config, self._dtype = Weights(folder), config, dtype
        self._is_qwen3_5 = config["model_type"] == "qwen3_5_text"
        self._width, self._head_size = config["hidden_size"], architecture.head_size(config)
        heads = config["num_attention_heads"], architecture.num_kv_heads(config)
        num_layers, self._windows = config["num_hidden_layers"], architecture.windows(config) or ()
        if self._head_size % 2 or heads[0] % heads[1] or not 0 < len(self._windows) == num_layers:
            raise ValueError("its heads or layers make no sense")
        self._rotates = architecture.rotating_layers(config)
        has_states = (
            architecture.recurrent_layers(config) if self._is_qwen3_5 else [False] * num_layers
        )
        self.num_recurrent_layers = sum(has_states)
        self.recurrences: list[Recurrence] = []
        """The stages of recurrence.h, if there are such layers."""
        pairs = zip(self._windows, has_states, strict=True)
        self.attention_windows = [window for window, has_state in pairs if not has_state]
        delta = self._shape_recurrences() if any(has_states) else ()

        vocabulary, ends = (config["vocab_size"], self._width), ["model.embed_tokens", "lm_head"]
        if config.get("tie_word_embeddings", config["model_type"] == "smollm3"):
            ends = [name for name in ends if f"{name}.weight" in self._weights] or ends  # either
        self._embeddings = self._weights.read(f"{ends[0]}.weight", *vocabulary)
        shapes = [*self._weights.shapes("model.layers.").items(), (ends[-1], vocabulary)]
        if self._is_qwen3_5:  # each gate is split from its queries, and padded by itself
            shapes += [("q_proj", (1, self._width))] * num_layers
        self._arena = Arena(kernel, [(self._format_of(name), shape) for name, shape in shapes])
        layers = [self._layer(n, has_states) for n in range(num_layers)]
        settings = rope.read_rope(config)
        rotary_size = int(self._head_size * (settings["partial_rotary_factor"] or 1))
        angles, factor = rope.frequencies(settings, rotary_size)
        self.structure = _Network(
            (_Layer * num_layers)(*layers),
            self._pack(ends[-1], *vocabulary),
            (ctypes.c_int64 * 5)(*delta),
            self._norm("model.norm", self._width),
            self._arena.keep(angles.astype(np.float32)),
            *(num_layers, *heads, self._head_size, 2 * len(angles)),
            *(config.get("rms_norm_eps", 1e-6), factor),
        )

    def embed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        return as_floats(self._embeddings[tokens])

    def _shape_recurrences(self) -> tuple[int, ...]:
        names = (
            "num_key_heads",
            "key_head_dim",
            "num_value_heads",
            "value_head_dim",
            "conv_kernel_dim",
        )
        key_heads, key_size, heads, value_size, length = (
            self._config[f"linear_{n}"] for n in names
        )
        if heads % key_heads:
            raise ValueError("its heads make no sense")
        self._scan = Scan(key_heads, key_size, heads, value_size, is_delta=True)
        self._convolution = Convolution(sum(self._scan.input_sizes[:3]), length)
        self.recurrences += self._convolution, self._scan
        return key_heads, key_size, heads, value_size, length

    def _layer(self, number: int, has_states: list[bool]) -> _Layer:
        """Its matrices are packed in the order in which a pass reads them."""
        name, width, inner = (
            f"model.layers.{number}",
            self._width,
            self._config["intermediate_size"],
        )
        has_state = has_states[number]
        layer = _Layer(has_state=has_state, index=has_states[:number].count(has_state))
        if has_state:
            layer.delta_net = self._delta_net(f"{name}.linear_attn")
            layer.output = self._pack(f"{name}.linear_attn.out_proj", width, self._scan.num_outputs)
        else:
            layer.attention = self._attention(f"{name}.self_attn", number)
            num_mixed = layer.attention.query.num_outputs
            layer.output = self._pack(f"{name}.self_attn.o_proj", width, num_mixed)
        layer.gate = self._pack(f"{name}.mlp.gate_proj", inner, width)
        layer.up = self._pack(f"{name}.mlp.up_proj", inner, width)
        layer.down = self._pack(f"{name}.mlp.down_proj", width, inner)
        layer.mixer_norm = self._norm(f"{name}.input_layernorm", width)
        layer.mlp_norm = self._norm(f"{name}.post_attention_layernorm", width)
        return layer

    def _attention(self, name: str, number: int) -> _Attention:
        config, size = self._config, self._head_size
        attention = _Attention(
            window=self._windows[number] or HIDDEN, rotates=self._rotates[number]
        )
        # Qwen3.5 keeps a gate behind each head's query.
        rows = np.arange(config["num_attention_heads"] * size * (1 + self._is_qwen3_5))
        is_gate = self._is_qwen3_5 & (rows // size % 2 == 1)
        queries = f"{name}.q_proj", len(rows), self._width
        num_keys = architecture.num_kv_heads(config) * size
        attention.query = self._pack(*queries, rows=rows[~is_gate])
        attention.key = self._pack(f"{name}.k_proj", num_keys, self._width)
        attention.value = self._pack(f"{name}.v_proj", num_keys, self._width)
        if self._is_qwen3_5:
            attention.gate = self._pack(*queries, rows=rows[is_gate])
        if config["model_type"].startswith("qwen3"):
            attention.query_norm = self._norm(f"{name}.q_norm", size)
            attention.key_norm = self._norm(f"{name}.k_norm", size)
        return attention

    def _delta_net(self, name: str) -> _DeltaNet:
        scan, (num_channels, length), keep = self._scan, self._convolution, self._arena.keep
        taps = self._floats(f"{name}.conv1d.weight", num_channels, 1, length)
        return _DeltaNet(
            channels=self._pack(f"{name}.in_proj_qkv", num_channels, self._width),
            decay=self._pack(f"{name}.in_proj_a", scan.num_heads, self._width),
            rate=self._pack(f"{name}.in_proj_b", scan.num_heads, self._width),
            gate=self._pack(f"{name}.in_proj_z", scan.num_outputs, self._width),
            convolution=keep(np.ascontiguousarray(taps[:, 0].T)),
            decay_scales=keep(np.exp(self._floats(f"{name}.A_log", scan.num_heads))),
            decay_biases=keep(self._floats(f"{name}.dt_bias", scan.num_heads)),
            norm=keep(self._floats(f"{name}.norm.weight", scan.value_size)),
        )

    def _pack(self, name: str, *shape: int, rows: NDArray[np.intp] | slice = slice(None)) -> Matrix:
        weights = self._weights.read(f"{name}.weight", *shape)[rows]
        has_bias = architecture.has_bias(self._config, name)
        return self._arena.pack(
            self._format_of(name),
            as_floats(weights) if self._dtype == "f32" else as_bf16(weights),
            self._floats(f"{name}.bias", shape[0])[rows] if has_bias else None,
        )

    def _format_of(self, matrix: str) -> Format:
        if self._dtype == "bf16":
            return "quick bf16"
        is_sensitive = not _SENSITIVE.isdisjoint(matrix.split("."))
        return "q8" if self._dtype == "q4" and is_sensitive else self._dtype

    def _norm(self, name: str, size: int) -> int:
        """Qwen3.5 stores how far each weight is from 1."""
        return self._arena.keep(self._floats(f"{name}.weight", size) + self._is_qwen3_5)

    def _floats(self, name: str, *shape: int) -> NDArray[np.float32]:
        return as_floats(self._weights.read(name, *shape))
