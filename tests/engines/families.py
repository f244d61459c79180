"""Tiny seeded models of every family that the engines run, each with its quirks turned on."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from edgespec_engines.loading import prepare
from tests import tiny

WINDOW = {"sliding_window": 8}
MIXED_LAYERS = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA = MIXED_LAYERS | {"query_pre_attn_scalar": 16, "tie_word_embeddings": True}
SETTINGS = {
    "llama": {
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        }
    },
    "gpt2": {"bos_token_id": 1},
    "mistral": WINDOW,
    "mixtral": WINDOW | {"num_local_experts": 4},
    "qwen2": MIXED_LAYERS | {"use_sliding_window": True},
    "qwen3": MIXED_LAYERS | {"use_sliding_window": True},
    "qwen3_moe": WINDOW
    | {
        "use_sliding_window": True,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
    },
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 8.0},
    "gemma3_text": GEMMA,
}


def write_family(folder, family, **changes):
    """Returns the model as transformers runs it."""
    config = AutoConfig.for_model(
        family,
        vocab_size=tiny.VOCAB_SIZE,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        max_position_embeddings=tiny.CONTEXT_LENGTH,
        initializer_range=0.2,
        eos_token_id=tiny.END_TOKEN,
        **{"tie_word_embeddings": False, "hidden_size": 64} | SETTINGS[family] | changes,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(("_proj.bias", "q_norm.weight", "k_norm.weight")):
                parameter += 0.2 * torch.randn_like(parameter)  # they start out as no change
        model.lm_head.weight[tiny.END_TOKEN] = 0
        if config.tie_word_embeddings:  # or each token would only predict itself
            model.lm_head.weight *= 0.1
    model.save_pretrained(folder)
    tiny.write_tokenizer(folder)
    return model


def on_torch(folder, dtype="f32"):
    return prepare(str(folder), dtype, engine="torch")
