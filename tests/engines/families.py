"""Tiny seeded models of every family that the engines run, each with its quirks turned on."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from edgespec_engines.loading import prepare
from tests import tiny

WINDOW = {"sliding_window": 8}
MIXED_LAYERS = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA = MIXED_LAYERS | {"query_pre_attn_scalar": 16, "tie_word_embeddings": True}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 16.0,
    "original_max_position_embeddings": 16,
}
ROUTED = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
}
MULTIPLIERS = {
    "embedding_multiplier": 2.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.5,
}
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 12,
}
SHARED_EXPERT = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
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
    "gpt2": {},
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
    "gemma4_text": WINDOW
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": tiny.VOCAB_SIZE,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
        "final_logit_softcapping": 8.0,
        "use_bidirectional_attention": "vision",
    },
    "smollm3": {"no_rope_layers": [1, 0], "rope_parameters": YARN},
    "ministral": MIXED_LAYERS,
    "ministral3": {
        "rope_parameters": YARN
        | {"llama_4_scaling_beta": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0}
    },
    "gpt_oss": MIXED_LAYERS
    | {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": YARN | {"truncate": False},
    },
    "phi3": {
        "sliding_window": 12,
        "original_max_position_embeddings": 8,  # so that transformers takes the long factors too
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 500.0,
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0] * 6,
            "long_factor": [1.0, 1.5, 2.0, 3.0, 5.0, 8.0],
        },
    },
    "glm4": {},
    "glm4_moe": ROUTED | {"use_qk_norm": True},
    "granite": MULTIPLIERS,
    "deepseek_v3": ROUTED
    | {
        "num_key_value_heads": 4,
        "head_dim": 8,
        "kv_lora_rank": 16,
        "q_lora_rank": 24,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | SHARED_EXPERT,
    "qwen3_next": DELTA_NET | SHARED_EXPERT,
    "lfm2": {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "conv_bias": True,
        "tie_word_embeddings": True,
        "block_auto_adjust_ff_dim": False,
    },
    "nemotron_h": {
        "num_hidden_layers": 5,
        "layers_block_type": [
            "linear_attention",
            "moe",
            "full_attention",
            "linear_attention",
            "mlp",
        ],
        "mamba_num_heads": 4,
        "mamba_head_dim": 12,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 16,
        "n_routed_experts": 4,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 32,
    },
    "granitemoehybrid": MULTIPLIERS
    | {
        "layer_types": ["linear_attention", "full_attention"],
        "position_embedding_type": "nope",
        "num_local_experts": 4,
        "shared_intermediate_size": 32,
        "mamba_n_heads": 4,
        "mamba_d_head": 32,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
    },
}
# These start out as no change, or so that a state is forgotten at once.
DISTURBED = ("bias", "q_norm.weight", "k_norm.weight", "attn.norm.weight", "sinks", ".D")


def configure(family, **changes):
    sizes = {
        "vocab_size": tiny.VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": tiny.CONTEXT_LENGTH,
        "initializer_range": 0.2,
        "eos_token_id": tiny.END_TOKEN,
        "bos_token_id": 1,
        "pad_token_id": None,
        "tie_word_embeddings": False,
    }
    return AutoConfig.for_model(family, **copy.deepcopy(sizes | SETTINGS.get(family, {}) | changes))


def write_family(folder, family, **changes):
    """Returns the model as transformers runs it."""
    torch.manual_seed(0)
    config = configure(family, **changes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(DISTURBED):
                parameter += 0.2 * torch.randn_like(parameter)
            if name.endswith("A_log"):
                parameter.uniform_(-4, 0)
            if name.endswith("dt_bias"):
                parameter.normal_()
        head = model.get_output_embeddings().weight
        head[tiny.END_TOKEN] = 0
        if config.tie_word_embeddings:  # or each token would only predict itself
            head *= 0.1
    model.save_pretrained(folder)
    tiny.write_tokenizer(folder)
    return model


def logits_of(reference, tokens):
    """Those after each token, from the library's own forward pass."""
    with torch.no_grad():
        return reference(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def on_torch(folder, dtype="f32"):
    return prepare(str(folder), dtype, engine="torch")
