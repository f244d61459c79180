"""What a model's config means for MLX. This module stays light, so that choosing is quick.

mlx-lm passes over some keys without a word, such as most sliding windows and the newer spelling of
RoPE's settings. The result would be another model than the one that the other engines run.
"""

from typing import Any

from edgespec_engines.catalog import FAMILIES

Config = dict[str, Any]

_UNSCALED = ("mixtral", "qwen3_moe", "gemma2")  # mlx-lm knows only plain RoPE for these


def why_unfit(config: Config) -> str | None:
    if (family := config.get("model_type")) not in FAMILIES:
        return f"its architecture is {family!r}, not one of {', '.join(FAMILIES)}"
    if config.get("quantize_activations") or (
        "quantization_config" in config and "quantization" not in config
    ):
        return "it is quantised in another way than MLX's own, for weights"
    if config.get("use_bidirectional_attention") or config.get("model_file"):
        return "it does not write left to right, or needs code of its own"
    rope = _rope(config, "full_attention")
    known = ("default",) if family in _UNSCALED else ("default", "linear", "llama3", "yarn")
    if (
        rope["rope_type"] not in known
        or rope.get("attention_factor")
        or rope.get("truncate") is False
    ):
        return f"it scales RoPE by the {rope['rope_type']!r} method, in a way that mlx-lm does not"
    return None


def windows(config: Config) -> list[int | None]:
    """Return how far back each layer sees."""
    family, layers = config["model_type"], range(config["num_hidden_layers"])
    window = config.get("sliding_window", 4096 if family in ("gemma2", "mistral") else None)
    if family == "llama" or (family.startswith("qwen") and not config.get("use_sliding_window")):
        window = None
    if kinds := config.get("layer_types"):
        slides = [kind == "sliding_attention" for kind in kinds]
    elif family.startswith("gemma"):
        period = config.get("sliding_window_pattern", 2 if family == "gemma2" else 6)
        slides = [(layer + 1) % period != 0 for layer in layers]
    else:
        first = config.get("max_window_layers", 28) if family in ("qwen2", "qwen3") else 0
        slides = [layer >= first for layer in layers]
    return [window if slide else None for slide in slides]


def overrides(config: Config) -> Config:
    """Return the config's facts under the names that mlx-lm reads."""
    family, rope = config["model_type"], _rope(config, "full_attention")
    found: Config = {
        "tie_word_embeddings": config.get("tie_word_embeddings", family.startswith("gemma")),
        "layer_types": None,  # we apply the windows ourselves
    }
    if theta := rope.pop("rope_theta", None):
        found["rope_theta"] = theta
    found |= {
        "rope_scaling": None if rope["rope_type"] == "default" else rope,
        "rope_parameters": None,
    }
    if family == "gemma3_text" and None in (layers := windows(config)):
        found["sliding_window_pattern"] = layers.index(None) + 1
        if theta := _rope(config, "sliding_attention").get("rope_theta"):
            found["rope_local_base_freq"] = theta
    if family == "qwen3_moe":
        found["num_experts"] = config.get("num_experts", config.get("num_local_experts"))
    return found


def _rope(config: Config, layer_type: str) -> Config:
    """Both spellings as one. Where they differ the older wins, as it does in transformers."""
    newer: Config = config.get("rope_parameters") or {}
    older = (config.get("rope_scaling") or {}) if layer_type == "full_attention" else {}
    rope: Config = {**newer.get(layer_type, newer), **older}
    rope["rope_type"] = older.get("type") or rope.get("rope_type") or rope.get("type", "default")
    rope.setdefault("original_max_position_embeddings", config.get("max_position_embeddings"))
    return rope
