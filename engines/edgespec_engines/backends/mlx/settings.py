"""A model's config, under the names and with the defaults that mlx-lm needs to run that model.

mlx-lm passes over some keys without a word, such as the newer spelling of RoPE's settings, and has
other defaults than transformers. What it cannot be told is in `mlx_limits`, and refused.
"""

import math

from edgespec_engines.models.config import DELTA_FAMILIES, architecture
from edgespec_engines.models.config.architecture import Config
from edgespec_engines.models.config.families import is_tested
from edgespec_engines.models.config.rope import read_rope

_TIED_AS_A_RULE = ("gemma", "smollm3", "lfm2")
_GRANITE_LAYERS = {"linear_attention": "mamba", "full_attention": "attention"}
_GEMMA4_DEFAULTS = {
    "final_logit_softcapping": None,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
}


def overrides(config: Config, *, has_output_layer: bool) -> Config:
    """Take the language model's config, and return what to lay over the whole checkpoint's."""
    family = config["model_type"]
    is_tied = config.get("tie_word_embeddings", family.startswith(_TIED_AS_A_RULE))
    rope = _rope(config) if is_tested("mlx", config) else _older_spelling(config)
    found = config | rope | _of_family(config)
    found["tie_word_embeddings"] = is_tied and not has_output_layer  # the weights win, as elsewhere
    if config["wrapper"]:
        return {"text_config": found, "vocab_size": config["vocab_size"]}
    return found


def _older_spelling(config: Config) -> Config:
    """An untested family scales its RoPE itself, in the layers that it chooses."""
    rope = read_rope(config)
    scaling = config.get("rope_scaling") or (None if rope["rope_type"] == "default" else rope)
    return {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}


def _rope(config: Config) -> Config:
    """Without its scaling, which `scaled_rope.py` adds, unless a family reads more from that."""
    family, rope = config["model_type"], read_rope(config)
    found = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor")}
    if family == "gemma4_text":  # which reads the newer spelling as it is
        return {}
    if family == "gemma3_text":
        found["rope_local_base_freq"] = read_rope(config, "sliding_attention")["rope_theta"]
    is_read = family == "deepseek_v3" and rope["rope_type"] == "yarn"
    plain = rope | {"rope_type": "default"}
    return found | {"rope_scaling": rope if is_read else None, "rope_parameters": plain}


def _of_family(config: Config) -> Config:
    match family := config["model_type"]:
        case "llama" | "mistral" | "smollm3" | "ministral3":
            return {"layer_types": None}  # we apply the windows ourselves
        case "ministral":
            return {"model_type": "mistral", "layer_types": None}
        case "gemma2":
            return {"query_pre_attn_scalar": config.get("query_pre_attn_scalar", 256)}
        case "gemma3_text":
            return {"sliding_window_pattern": architecture.window_period(config)}
        case "qwen3_moe":
            return {"num_experts": config.get("num_experts", config.get("num_local_experts"))}
        case _ if family in DELTA_FAMILIES:
            period = architecture.attention_period(config)
            return {"model_type": family.removesuffix("_text"), "full_attention_interval": period}
        case "nemotron_h":
            return _step_limits(config)
        case "granitemoehybrid":
            return _step_limits(config) | _granite(config)
        case "lfm2":
            return {"block_dim": config["hidden_size"]}
        case "gemma4_text":
            return _global_heads(config) | {
                key: config.get(key, usual) for key, usual in _GEMMA4_DEFAULTS.items()
            }
    return {}


def _granite(config: Config) -> Config:
    found = {
        "layer_types": [_GRANITE_LAYERS.get(kind, kind) for kind in config["layer_types"]],
        "position_embedding_type": config.get("position_embedding_type") or "nope",
    }
    has_experts = config.get("num_local_experts")
    return found | (
        {} if has_experts else {"intermediate_size": config["shared_intermediate_size"]}
    )


def _step_limits(config: Config) -> Config:
    low, high = config.get("time_step_limit") or (0, math.inf)
    # JSON has no infinity, so transformers writes an object for it.
    return {"time_step_limit": (low, math.inf if isinstance(high, dict) else high)}


def _global_heads(config: Config) -> Config:
    """transformers now lists them by layer, where Gemma 4 came with a key for each."""
    layer: Config = next(iter((config.get("per_layer_config") or {}).values()), {})
    names = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
    return {names[key]: value for key, value in layer.items() if key in names}
