"""A model's weights, laid out for the pass in pass.h, whose structures these mirror."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgespec_engines.backends.cpu.kernel import Kernel, fields
from edgespec_engines.backends.cpu.matrix import Arena, Matrix
from edgespec_engines.backends.cpu.weights import Weights, as_bf16, as_floats
from edgespec_engines.kv.layout import HIDDEN
from edgespec_engines.models import architecture
from edgespec_engines.models.architecture import Config
from edgespec_engines.models.catalog import Dtype

_MATRICES = ("query", "key", "value", "output", "gate", "up", "down")


class _Layer(ctypes.Structure):
    """One layer's weights, as pass.h reads them."""

    _fields_ = (
        *((name, Matrix) for name in _MATRICES),
        *fields(pointers="attention_norm mlp_norm query_norm key_norm", integers="window"),
    )


class _Network(ctypes.Structure):
    """All layers and the output head, as pass.h reads them."""

    _fields_ = (
        ("layers", ctypes.POINTER(_Layer)),
        ("unembedding", Matrix),
        *fields(
            pointers="norm frequencies",
            integers="num_layers num_heads num_kv_heads head_size",
            floats="epsilon",
        ),
    )


class Network:
    """Packs a model's weights for the kernel, and owns the memory that it reads them from."""

    def __init__(self, kernel: Kernel, folder: Path, config: Config, dtype: Dtype) -> None:
        self._weights, self._config, self._dtype = Weights(folder), config, dtype
        width, inner = config["hidden_size"], config["intermediate_size"]
        num_heads, num_kv_heads = config["num_attention_heads"], architecture.num_kv_heads(config)
        size, windows = architecture.head_size(config), architecture.windows(config)
        if (
            size % 2
            or num_heads % num_kv_heads
            or not 0 < len(windows) == config["num_hidden_layers"]
        ):
            raise ValueError("its heads or layers make no sense")
        shapes = {
            "self_attn.q_proj": (num_heads * size, width),
            "self_attn.k_proj": (num_kv_heads * size, width),
            "self_attn.v_proj": (num_kv_heads * size, width),
            "self_attn.o_proj": (width, num_heads * size),
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
        }
        norms = {"input_layernorm": width, "post_attention_layernorm": width}
        if config["model_type"] == "qwen3":
            norms |= {"self_attn.q_norm": size, "self_attn.k_norm": size}
        vocabulary = config["vocab_size"], width
        ends = ["model.embed_tokens", "lm_head"]
        if config.get("tie_word_embeddings"):  # either may then stand for both
            ends = [name for name in ends if f"{name}.weight" in self._weights] or ends
        self._embeddings = self._weights.read(f"{ends[0]}.weight", *vocabulary)
        self._arena = Arena(kernel, dtype, [*shapes.values()] * len(windows) + [vocabulary])
        layers = [
            _Layer(
                *(self._pack(f"model.layers.{n}.{name}", shape) for name, shape in shapes.items()),
                *(self._norm(f"model.layers.{n}.{name}", count) for name, count in norms.items()),
                window=window or HIDDEN,
            )
            for n, window in enumerate(windows)
        ]
        self.structure = _Network(
            (_Layer * len(layers))(*layers),
            self._pack(ends[-1], vocabulary),
            self._norm("model.norm", width),
            self._arena.keep(_frequencies(config, size)),
            *(len(layers), num_heads, num_kv_heads, size, config.get("rms_norm_eps", 1e-6)),
        )

    def embed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        return as_floats(self._embeddings[tokens])

    def _pack(self, name: str, shape: tuple[int, int]) -> Matrix:
        weights = self._weights.read(f"{name}.weight", *shape)
        has_bias = architecture.has_bias(self._config, name)
        return self._arena.pack(
            as_floats(weights) if self._dtype == "f32" else as_bf16(weights),
            as_floats(self._weights.read(f"{name}.bias", shape[0])) if has_bias else None,
        )

    def _norm(self, name: str, size: int) -> int:
        return self._arena.keep(as_floats(self._weights.read(f"{name}.weight", size)))


def _frequencies(config: Config, size: int) -> NDArray[np.float32]:
    rope = architecture.read_rope(config)
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, size, 2) / size)
    divisors = architecture.rope_divisors(rope, size)
    return np.asarray(frequencies if divisors is None else frequencies / divisors, np.float32)
