"""What a model's config.json says of its layers, in any of the spellings that are about."""

from edgespec_engines.models.config.rope import Config as Config
from edgespec_engines.models.config.rope import read_rope

LANGUAGE_MODEL_PREFIXES = {
    r"^(model\.language_model|language_model\.model|model\.text_model)\.": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
}
"""From the names of a multimodal checkpoint's weights to those in its language model alone."""

_OF_THE_WHOLE = ("quantization", "quantization_config", "model_file", "eos_token_id")
# Released checkpoints of Gemma 3 with vision leave these out.
_GEMMA3_DEFAULTS = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
}
_WINDOWED_AS_A_RULE = (
    "mistral",
    "ministral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "gemma2",
    "gemma3_text",
)
_WINDOW_IN_ALL_LAYERS = ("mixtral", "qwen3_moe", "phi3", "ministral3")


def language_model(whole: Config) -> Config:
    """Return the config of a checkpoint's language model.

    If that has a vision tower beside it, the key `wrapper` has the `model_type` of the whole.
    """
    inner = whole.get("text_config")
    config = dict(inner if isinstance(inner, dict) else whole)
    config |= {key: whole[key] for key in _OF_THE_WHOLE if whole.get(key) is not None}
    config["wrapper"] = str(whole.get("model_type")) if isinstance(inner, dict) else None
    if config["wrapper"] and whole.get("tie_word_embeddings"):
        config["tie_word_embeddings"] = True
    return (_GEMMA3_DEFAULTS if config.get("model_type") == "gemma3_text" else {}) | config


def num_kv_heads(config: Config) -> int:
    return int(config.get("num_key_value_heads") or config["num_attention_heads"])


def head_size(config: Config) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def has_bias(config: Config, layer: str) -> bool:
    """`layer` is a name such as `model.layers.0.mlp.up_proj`. transformers ignores other biases."""
    family = config["model_type"]
    if ".self_attn." not in layer:
        return family in ("llama", "smollm3") and ".mlp." in layer and bool(config.get("mlp_bias"))
    if family == "qwen2":
        return not layer.endswith("o_proj")
    return family != "mistral" and bool(config.get("attention_bias"))


def context_limit(config: Config) -> int:
    """Return how many tokens a sequence can have."""
    limit, rope = config.get("max_position_embeddings") or config["n_positions"], read_rope(config)
    if rope["rope_type"] == "yarn":  # which users switch on without raising the other setting
        limit = max(limit, rope["factor"] * rope["original_max_position_embeddings"])
    # Beyond these, attention goes by chunks or picks its keys, and we follow neither.
    return int(
        min(limit, *(config.get(key) or limit for key in ("attention_chunk_size", "index_topk")))
    )


def num_layers(config: Config) -> int:
    kinds = config.get("layers_block_type") or config.get("hybrid_override_pattern")  # Nemotron-H's
    return len(kinds) if kinds else int(config["num_hidden_layers"])


def recurrent_layers(config: Config) -> list[bool]:
    """For Qwen3.5 and Qwen3-Next: return which layers have a state in place of attention."""
    if kinds := config.get("layer_types"):
        return [kind == "linear_attention" for kind in kinds]
    period = config.get("full_attention_interval", 4)
    return [(layer + 1) % period != 0 for layer in range(num_layers(config))]


def rotating_layers(config: Config) -> list[bool]:
    """Return which layers have RoPE. SmolLM3 leaves it out of some."""
    layers = range(num_layers(config))
    if config["model_type"] != "smollm3":
        return [True for _ in layers]
    period = config.get("no_rope_layer_interval", 4)
    return list(map(bool, config.get("no_rope_layers") or ((n + 1) % period for n in layers)))


def windows(config: Config) -> list[int | None] | None:
    """Return how far back each layer sees, or None if only the family's own code knows."""
    family, layers = config["model_type"], range(num_layers(config))
    window = config.get("sliding_window", 4096 if family in _WINDOWED_AS_A_RULE else None)
    if family == "llama" or (family.startswith("qwen") and not config.get("use_sliding_window")):
        window = None
    if family not in _WINDOW_IN_ALL_LAYERS and (kinds := config.get("layer_types")):
        slides = [kind == "sliding_attention" for kind in kinds]
        if any(slides) and window is None and not family.startswith("qwen"):
            return None
    elif family in ("gemma2", "gemma3_text"):
        period = 2 if family == "gemma2" else config.get("sliding_window_pattern", 6)
        slides = [(layer + 1) % period != 0 for layer in layers]
    elif family in ("qwen2", "qwen3"):
        slides = [layer >= config.get("max_window_layers", 28) for layer in layers]
    elif window is None or family in ("mistral", "ministral", *_WINDOW_IN_ALL_LAYERS):
        slides = [True for _ in layers]
    else:
        return None
    return [window if slide else None for slide in slides]


def _period_of(is_marked: list[bool]) -> int | None:
    """Return n if just every nth layer is marked."""
    period = is_marked.index(True) + 1 if any(is_marked) else 0
    is_regular = period and is_marked == [(n + 1) % period == 0 for n in range(len(is_marked))]
    return period if is_regular else None


def window_period(config: Config) -> int | None:
    """Return n if just every nth layer sees all of the context."""
    return _period_of([window is None for window in windows(config) or ()])


def attention_period(config: Config) -> int | None:
    """Return n if just every nth layer has attention, and the others a state."""
    return _period_of([not has_state for has_state in recurrent_layers(config)])
