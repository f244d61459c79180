"""The settings that mlx-lm has as the released models have them, whatever a config says."""

from edgespec_engines.models.config import DELTA_FAMILIES, architecture
from edgespec_engines.models.config.architecture import Config

_GELU = {"hidden_activation": "gelu_pytorch_tanh"}
_GEMMA = _GELU | {"attention_bias": False}
_UNTIED = {"tie_word_embeddings": False}
_FIXED: dict[str, Config] = {
    "qwen3": {"attention_bias": False},
    "qwen3_moe": {"attention_bias": False},
    "gemma2": _GEMMA | {"tie_word_embeddings": True},
    "gemma3_text": _GEMMA | {"attn_logit_softcapping": None, "final_logit_softcapping": None},
    "gemma4_text": _GEMMA,
    "gpt_oss": _UNTIED | {"attention_bias": True, "swiglu_alpha": 1.702, "swiglu_limit": 7},
    "glm4": _UNTIED,
    "glm4_moe": _UNTIED,
    "deepseek_v3": _UNTIED | {"rope_interleave": True},
    "lfm2": {"tie_word_embeddings": True},
    "nemotron_h": {"mamba_hidden_act": "silu", "mlp_hidden_act": "relu2"}
    | dict.fromkeys(("attention_bias", "mamba_proj_bias", "use_bias"), False),
    "granitemoehybrid": {"mamba_n_groups": 1},
}
_ROPE_KEYS = ("rope_parameters", "rope_scaling")
_WITHOUT_HEAD_DIM = ("qwen2", "mixtral", "phi3", "granite", "granitemoehybrid", "lfm2")


def why_not_mlx(config: Config) -> str | None:
    family = config["model_type"]
    for key, fixed in _FIXED.get(family, {}).items():
        if config.get(key) not in (None, fixed):
            return f"its {key} is {config[key]!r}"
    caps = "attn_logit_softcapping", "final_logit_softcapping"
    if family == "gemma2" and not all(config.get(key, True) for key in caps):
        return "it does not cap its logits"
    if family in ("gpt_oss", "ministral3") and not any(map(config.get, _ROPE_KEYS)):
        return "it leaves the scaling of its RoPE to transformers' defaults"
    if family == "gemma3_text" and not architecture.window_period(config):
        return "its sliding layers follow no regular pattern"
    if family in DELTA_FAMILIES and not architecture.attention_period(config):
        return "its attention layers follow no regular pattern"
    width = architecture.head_size(config) * config["num_attention_heads"]
    if family in _WITHOUT_HEAD_DIM and width != config["hidden_size"]:
        return "its heads are not as wide together as its layers"
    if config.get("n_routed_experts") and config.get("num_experts_per_tok") == 1:
        return "it sends each token to a single expert"
    return None
