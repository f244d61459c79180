"""What a model's config means for MLX. This module stays light, so that choosing is quick.

mlx-lm passes over some keys without a word, such as most sliding windows and the newer spelling of
RoPE's settings. The result would be another model than the one that the other engines run.
"""

from edgespec_engines.architecture import Config, read_rope, windows
from edgespec_engines.catalog import FAMILIES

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
    rope = read_rope(config)
    known = ("default",) if family in _UNSCALED else ("default", "linear", "llama3", "yarn")
    if (
        rope["rope_type"] not in known
        or rope.get("attention_factor")
        or rope.get("truncate") is False
    ):
        return f"it scales RoPE by the {rope['rope_type']!r} method, in a way that mlx-lm does not"
    return None


def overrides(config: Config) -> Config:
    """Return the config's facts under the names that mlx-lm reads."""
    family, rope = config["model_type"], read_rope(config)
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
        if theta := read_rope(config, "sliding_attention").get("rope_theta"):
            found["rope_local_base_freq"] = theta
    if family == "qwen3_moe":
        found["num_experts"] = config.get("num_experts", config.get("num_local_experts"))
    return found
