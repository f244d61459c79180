"""Whatever a config.json says, each engine either follows it as transformers does, or refuses."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig

from edgespec_engines.interface import SequenceInput
from edgespec_engines.loading import prepare
from edgespec_engines.machine.installed import is_installed
from edgespec_engines.models.config.families import FAMILIES
from edgespec_protocols.errors import ModelError
from tests.engines.families import SETTINGS, write_family

VARIED = FAMILIES["mlx"]  # only transformers itself runs the others
TOKENS = list(range(40, 70))
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
PLAIN = {"rope_type": "default", "rope_theta": 500.0}
UNUSUAL = {
    "hidden_act": ["gelu", "swish"],
    "hidden_activation": ["silu"],
    "attention_bias": [True],
    "mlp_bias": [True],
    "hidden_size": [32],  # narrower than the heads together
    "rms_norm_eps": [0.1],
    "tie_word_embeddings": [True, False],
    "query_pre_attn_scalar": [5],
    "attn_logit_softcapping": [None, 0.5],
    "final_logit_softcapping": [None, 0.5],
    "sliding_window": [5],
    "layer_types": [["full_attention", "sliding_attention"]],
    "num_experts_per_tok": [1],
    "norm_topk_prob": [True, False],
    "norm_eps": [0.1],
    "layer_norm_epsilon": [0.1],
    "swiglu_alpha": [1.0],
    "swiglu_limit": [1.0],
    "routed_scaling_factor": [2.0],
    "q_lora_rank": [None],
    "rope_interleave": [False],
    "use_qk_norm": [False],
    "mlp_hidden_act": ["silu"],
    "mamba_hidden_act": ["gelu"],
    "use_bias": [True],
    "use_conv_bias": [False],
    "mamba_proj_bias": [True],
    "mamba_conv_bias": [False],
    "mamba_n_groups": [2],
    "moe_latent_size": [32],
    "time_step_limit": [[0.3, 0.6]],
    "position_embedding_type": ["rope", None],
    "attention_k_eq_v": [False],
    "use_double_wide_mlp": [True],
    "enable_moe_block": [False],
    "block_auto_adjust_ff_dim": [True],
    "decoder_sparse_step": [2],
    "mlp_only_layers": [[0]],
    "rope_parameters": [LINEAR, YARN | {"beta_slow": 0.1}, YARN | {"mscale": 3.0}],
}
GEMMA3_ROPES = [
    {"full_attention": LINEAR, "sliding_attention": PLAIN},
    {"full_attention": PLAIN, "sliding_attention": LINEAR},
]
# Sizes, which the weights would contradict; what only training reads; and what other tests cover.
NOT_VARIED = {
    *("vocab_size", "intermediate_size", "moe_intermediate_size", "num_hidden_layers", "head_dim"),
    *("num_attention_heads", "num_key_value_heads", "num_local_experts", "max_position_embeddings"),
    *("initializer_range", "attention_dropout", "pretraining_tp", "use_cache"),
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "use_bidirectional_attention"),
    *("use_sliding_window", "max_window_layers", "_sliding_window_pattern"),
    *("n_shared_experts", "num_nextn_predict_layers", "mtp_layers_block_type", "full_attn_idxs"),
    *("embd_pdrop", "resid_pdrop", "hidden_dropout", "rescale_prenorm_residual"),
    *("time_step_min", "time_step_max", "time_step_floor", "no_rope_layer_interval"),
    *("block_multiple_of", "block_ffn_dim_multiplier", "conv_L_cache", "per_layer_config"),
    *("linear_conv_kernel_dim", "conv_kernel", "mamba_d_conv", "expand", "mamba_expand"),
    *("qk_head_dim", "n_group", "topk_group", "num_logits_to_keep", "use_mamba_kernels"),
    *("mamba_ssm_cache_dtype", "moe_shared_expert_overlap", "residual_in_fp32"),
}


def settings_of(family):
    return AutoConfig.for_model(family).to_dict().keys() - PretrainedConfig().to_dict().keys()


def unusual_values(family, name):
    if name == "rope_parameters" and family in ("gemma3_text", "gemma4_text"):
        return GEMMA3_ROPES
    if name == "rope_parameters" and family in ("phi3", "ministral3"):  # need more, or allow less
        return []
    if name == "layer_types" and "sliding_window" not in SETTINGS[family]:
        return []
    is_fixed = (family, name) in (
        ("gemma4_text", "layer_types"),  # by the layers that it shares
        ("phi3", "hidden_size"),
        ("granitemoehybrid", "hidden_size"),
    )
    return [] if is_fixed else UNUSUAL[name]


CASES = [
    (family, {name: value})
    for family in VARIED
    for name in sorted(settings_of(family) & UNUSUAL.keys())
    for value in unusual_values(family, name)
]


def reference_logits(folder):
    reference = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    return reference(torch.tensor([TOKENS]), use_cache=False).logits[0, -1].detach()


def edit_config(folder, edit):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))


@pytest.fixture
def engines_that_run(open_engine):
    """Returns those that do not refuse a folder, having checked their logits."""

    def check(folder):
        expected, found = reference_logits(folder), set()
        for name in filter(is_installed, FAMILIES):
            try:
                model = prepare(str(folder), "f32", engine=name)
            except ModelError as error:
                if "engine cannot run" not in str(error):
                    raise
                continue
            (output,) = open_engine(model).forward([SequenceInput(0, TOKENS)])
            np.testing.assert_allclose(output.logits[0], expected, atol=1e-3, err_msg=name)
            found.add(name)
        return found

    return check


@pytest.mark.parametrize("family", VARIED)
def test_every_setting_that_transformers_knows_is_accounted_for(family):
    assert settings_of(family) - UNUSUAL.keys() - SETTINGS[family].keys() - NOT_VARIED == set()


@pytest.mark.parametrize(("family", "change"), CASES, ids=str)
def test_an_unusual_setting_is_followed_or_refused(engines_that_run, tmp_path, family, change):
    write_family(tmp_path, family, **json.loads(json.dumps(change)))
    assert "torch" in engines_that_run(tmp_path)


@pytest.mark.parametrize("family", FAMILIES["mlx"])
def test_a_setting_that_is_left_out_has_transformers_default(engines_that_run, tmp_path, family):
    write_family(tmp_path, family)
    config = json.loads((tmp_path / "config.json").read_text())
    for name in ("rope_parameters", "query_pre_attn_scalar", "hidden_act", "hidden_activation"):
        config.pop(name, None)
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = ["torch"] if family in ("gpt_oss", "ministral3") else ["torch", "mlx"]
    assert engines_that_run(tmp_path) >= set(filter(is_installed, expected))


@pytest.mark.parametrize(
    ("family", "edit"),
    [
        ("llama", {"original_max_position_embeddings": 8}),
        ("qwen2", {"rope_parameters": YARN, "original_max_position_embeddings": 8}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("mixtral", {"layer_types": ["full_attention"] * 2}),
        ("qwen3_moe", {"layer_types": ["full_attention"] * 2}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("gemma2", {"layer_types": None, "sliding_window_pattern": 1}),
        ("gemma3_text", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    ],
    ids=str,
)
def test_a_config_that_was_edited_by_hand_is_read_as_transformers_reads_it(
    engines_that_run, tmp_path, family, edit
):
    write_family(tmp_path, family)
    edit_config(tmp_path, edit)
    assert engines_that_run(tmp_path) >= set(filter(is_installed, ("torch", "mlx")))


@pytest.mark.parametrize("engine", ["cpu", "llama"])
def test_biases_that_the_config_does_not_ask_for_are_left_out(open_engine, tmp_path, engine):
    write_family(tmp_path, "llama", attention_bias=True, mlp_bias=True)
    edit_config(tmp_path, {"attention_bias": False, "mlp_bias": False})
    model = prepare(str(tmp_path), "f32", engine=engine)
    (output,) = open_engine(model).forward([SequenceInput(0, TOKENS)])
    np.testing.assert_allclose(output.logits[0], reference_logits(tmp_path), atol=1e-3)


@pytest.mark.parametrize(
    "family",
    [*FAMILIES["cpu"], "mixtral", "qwen3_moe", "gemma3_text", "gemma4_text", "phi3", "granite"],
)
def test_an_output_layer_in_the_weights_wins_over_a_config_that_says_tied(
    engines_that_run, tmp_path, family
):
    write_family(tmp_path, family, tie_word_embeddings=True)
    weights = load_file(tmp_path / "model.safetensors")
    weights["lm_head.weight"] = torch.randn_like(weights["model.embed_tokens.weight"])
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    expected = {"torch", "mlx", *(["cpu", "llama"] if family == "llama" else [])}
    assert engines_that_run(tmp_path) >= set(filter(is_installed, expected))
