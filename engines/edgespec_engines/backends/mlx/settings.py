"""A model's config, under the names and with the defaults that mlx-lm needs to run that model.

mlx-lm passes over some keys without a word, such as the newer spelling of RoPE's settings, and has
other defaults than transformers. What it cannot be told is in `traits`, and refused.
"""

from edgespec_engines.models.architecture import Config, read_rope, window_period


def overrides(config: Config, *, has_output_layer: bool) -> Config:
    family, rope = config["model_type"], read_rope(config)
    is_tied = config.get("tie_word_embeddings", family.startswith("gemma"))
    found: Config = {
        "tie_word_embeddings": is_tied and not has_output_layer,  # the weights win, as elsewhere
        "layer_types": None,  # we apply the windows ourselves
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": None if rope["rope_type"] == "default" else rope,
        "rope_parameters": None,
    }
    if family == "gemma2":
        found["query_pre_attn_scalar"] = config.get("query_pre_attn_scalar", 256)
    if family == "gemma3_text":
        found["sliding_window_pattern"] = window_period(config)
        found["rope_local_base_freq"] = read_rope(config, "sliding_attention")["rope_theta"]
    if family == "qwen3_moe":
        found["num_experts"] = config.get("num_experts", config.get("num_local_experts"))
    return found
