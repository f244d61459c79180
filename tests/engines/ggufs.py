"""GGUF files of the families that our converter leaves to others, from tiny models."""

import json

import gguf
import numpy as np
from safetensors.numpy import load_file

from edgespec_engines.backends.llama.convert_vocabulary import add_vocabulary

ARCHITECTURES = {
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gemma2": gguf.MODEL_ARCH.GEMMA2,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "qwen3_5_text": gguf.MODEL_ARCH.QWEN35,
    "lfm2": gguf.MODEL_ARCH.LFM2,
    "mamba": gguf.MODEL_ARCH.MAMBA,
}


def write_gguf(folder, **splitting):
    """Write the model in `folder` beside it, and return the path of its first part."""
    config = json.loads((folder / "config.json").read_text())
    family, num_layers = config["model_type"], config["num_hidden_layers"]
    architecture = ARCHITECTURES[family]
    writer = gguf.GGUFWriter(folder / "m.gguf", gguf.MODEL_ARCH_NAMES[architecture], **splitting)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(config.get("max_position_embeddings", 256))
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(num_layers)
    (_add_mamba if family == "mamba" else _add_attention)(writer, config)
    add_vocabulary(writer, folder, config)
    names = gguf.get_tensor_name_map(architecture, num_layers)
    for name, values in load_file(folder / "model.safetensors").items():
        is_offset = family.startswith(("gemma", "qwen3_5")) and "linear_attn" not in name
        if is_offset and name.endswith("norm.weight"):
            values = values + 1
        if name.endswith(("conv1d.weight", "conv.conv.weight")):
            values = values.squeeze()
        if name.endswith("A_log"):
            values = -np.exp(values)
        name = name.replace("dt_bias", "dt_proj.bias").replace("model.language_model.", "model.")
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(folder.glob("m*.gguf"))


def _add_attention(writer, config):
    rope = config["rope_parameters"]
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    num_kv_heads = config["num_key_value_heads"]
    if config["model_type"] == "lfm2":
        num_kv_heads = [num_kv_heads * (kind != "conv") for kind in config["layer_types"]]
        writer.add_shortconv_l_cache(config["conv_L_cache"])
    if config["model_type"] == "qwen3_5_text":
        _add_delta_net(writer, config)
    writer.add_head_count_kv(num_kv_heads)
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps") or config["norm_eps"])
    writer.add_rope_freq_base(rope.get("full_attention", rope)["rope_theta"])
    if config["model_type"].startswith("gemma"):
        writer.add_sliding_window(config["sliding_window"])
        writer.add_sliding_window_pattern(2)
    if config["model_type"] == "gemma2":
        writer.add_attn_logit_softcapping(config["attn_logit_softcapping"])
        writer.add_final_logit_softcapping(config["final_logit_softcapping"])


def _add_delta_net(writer, config):
    """llama.cpp orders heads otherwise, if several share a key. So none may."""
    num_heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
    assert (num_heads, size) == (config["linear_num_key_heads"], config["linear_key_head_dim"])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_inner_size(num_heads * size)
    writer.add_ssm_state_size(size)
    writer.add_ssm_time_step_rank(num_heads)
    writer.add_ssm_group_count(num_heads)
    writer.add_full_attention_interval(2)
    writer.add_rope_dimension_count(config["head_dim"] // 4)
    writer.add_rope_dimension_sections([1, 1, 0, 0])


def _add_mamba(writer, config):
    writer.add_feed_forward_length(0)
    writer.add_head_count(0)
    writer.add_layer_norm_rms_eps(config["layer_norm_epsilon"])
    writer.add_ssm_conv_kernel(config["conv_kernel"])
    writer.add_ssm_inner_size(config["intermediate_size"])
    writer.add_ssm_state_size(config["state_size"])
    writer.add_ssm_time_step_rank(config["time_step_rank"])
