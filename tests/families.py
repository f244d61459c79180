"""Tiny seeded models of every family that the torch engine runs, each with its quirks turned on."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from edgespec_engines.loading import prepare
from tests import tiny

WINDOW = {"sliding_window": 8}
MIXED_LAYERS = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
SETTINGS = {
    "llama": {},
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
    "gemma2": MIXED_LAYERS | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 8.0},
    "gemma3_text": MIXED_LAYERS,
}


def write_family(folder, family):
    """Returns the model as transformers runs it."""
    config = AutoConfig.for_model(
        family,
        vocab_size=tiny.VOCAB_SIZE,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        max_position_embeddings=tiny.CONTEXT_LENGTH,
        initializer_range=0.2,
        tie_word_embeddings=False,
        eos_token_id=tiny.END_TOKEN,
        **SETTINGS[family],
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        model.lm_head.weight[tiny.END_TOKEN] = 0
    model.save_pretrained(folder)
    tiny.write_tokenizer(folder)
    return model


def on_torch(folder, dtype="f32"):
    return prepare(str(folder), dtype, engine="torch")
