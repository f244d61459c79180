"""What a model's config.json says of its attention, in any of the spellings that are about."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec_protocols.errors import ModelError

Config = dict[str, Any]


def num_kv_heads(config: Config) -> int:
    return int(config.get("num_key_value_heads") or config["num_attention_heads"])


def head_size(config: Config) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def has_bias(config: Config, layer: str) -> bool:
    """`layer` is a name such as `model.layers.0.mlp.up_proj`. transformers ignores other biases."""
    family = config["model_type"]
    if ".self_attn." not in layer:
        return family == "llama" and ".mlp." in layer and bool(config.get("mlp_bias"))
    if family == "qwen2":
        return not layer.endswith("o_proj")
    return family != "mistral" and bool(config.get("attention_bias"))


def windows(config: Config) -> list[int | None]:
    """Return how far back each layer sees."""
    family, layers = config["model_type"], range(config["num_hidden_layers"])
    window = config.get("sliding_window", None if family == "mixtral" else 4096)
    if family == "llama" or (family.startswith("qwen") and not config.get("use_sliding_window")):
        window = None
    if family not in ("mixtral", "qwen3_moe") and (kinds := config.get("layer_types")):
        slides = [kind == "sliding_attention" for kind in kinds]
    elif family.startswith("gemma"):
        period = 2 if family == "gemma2" else config.get("sliding_window_pattern", 6)
        slides = [(layer + 1) % period != 0 for layer in layers]
    else:
        first = config.get("max_window_layers", 28) if family in ("qwen2", "qwen3") else 0
        slides = [layer >= first for layer in layers]
    return [window if slide else None for slide in slides]


def window_period(config: Config) -> int | None:
    """Return n if just every nth layer sees all of the context."""
    is_full = [window is None for window in windows(config)]
    period = is_full.index(True) + 1 if any(is_full) else 0
    is_regular = period and is_full == [(n + 1) % period == 0 for n in range(len(is_full))]
    return period if is_regular else None


def read_rope(config: Config, layer_type: str = "full_attention") -> Config:
    """Both spellings as one. Where a config has both, they combine as they do in transformers."""
    newer: Config = config.get("rope_parameters") or {}
    older = (config.get("rope_scaling") or {}) if layer_type == "full_attention" else {}
    if not (isinstance(newer, dict) and isinstance(older, dict)):
        raise ModelError("The model's config.json has RoPE settings that are no object. Check it.")
    if config.get("model_type") == "gemma3_text":
        rope: Config = {**newer.get(layer_type, {"rope_type": "default"}), **older}
    else:
        rope = dict(older or newer)
        if length := config.get("original_max_position_embeddings"):
            rope["original_max_position_embeddings"] = length
    rope["rope_type"] = rope.get("rope_type") or rope.get("type", "default")
    rope.pop("type", None)  # mlx-lm would prefer it
    rope.setdefault("rope_theta", _older_theta(config, layer_type))
    rope.setdefault("original_max_position_embeddings", config.get("max_position_embeddings"))
    return rope


def _older_theta(config: Config, layer_type: str) -> float:
    if layer_type == "sliding_attention":
        return float(config.get("rope_local_base_freq", 1e4))
    usual = 1e6 if config.get("model_type") in ("mixtral", "gemma3_text") else 1e4
    return float(config.get("rope_theta", usual))


def rope_divisors(rope: Config, size: int) -> NDArray[np.float32] | None:
    """Return what Llama 3's scaling divides the frequencies by, or None if there is no scaling."""
    if rope["rope_type"] == "default":
        return None
    assert rope["rope_type"] == "llama3"
    # Slow waves are stretched by the whole factor, fast ones not at all, with a ramp between.
    wavelengths = 2 * math.pi * rope["rope_theta"] ** (np.arange(0, size, 2) / size)
    turns = rope["original_max_position_embeddings"] / wavelengths
    ramp = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return np.asarray(1 / (ramp + (1 - ramp) / rope["factor"]), np.float32)
