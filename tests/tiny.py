"""Tiny seeded Llama models in the hub's layout, with a byte-level tokenizer."""

import json

import numpy as np
from gguf.vocab import bytes_to_unicode
from safetensors.numpy import save_file

SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MERGES = ["Ġ t", "h e", "i n", "Ġt he", "e r"]
VOCAB_SIZE = len(SPECIALS) + 256 + len(MERGES)
END_TOKEN = 2
CONTEXT_LENGTH = 256
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}


def write_model(
    folder, *, seed=0, noise=0.0, merges=MERGES, template=TEMPLATE, added=None, **overrides
):
    """`noise` disturbs the weights of `seed`, which makes a drafter that often agrees with them.

    `added` has further tokens, each with whether it is special.
    """
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCAB_SIZE + len(added or ()),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT_LENGTH,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5000.0,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": END_TOKEN,
    } | overrides
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(_weights(config, seed, noise), folder / "model.safetensors")
    write_tokenizer(folder, merges, template, added)
    return folder


def _weights(config, seed, noise):
    width, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    kv_width = width * config["num_key_value_heads"] // config["num_attention_heads"]
    shapes = {"model.embed_tokens": (vocab, width), "model.norm": (width,)}
    for layer in range(config["num_hidden_layers"]):
        for name, shape in {
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
            "self_attn.q_proj": (width, width),
            "self_attn.k_proj": (kv_width, width),
            "self_attn.v_proj": (kv_width, width),
            "self_attn.o_proj": (width, width),
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
        }.items():
            shapes[f"model.layers.{layer}.{name}"] = shape
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = (vocab, width)

    weights = {}
    for index, (name, shape) in enumerate(shapes.items()):
        # A generator per tensor, so that padding the vocabulary leaves the other rows as they are.
        values = np.random.default_rng([seed, index]).normal(size=shape)
        values += noise * np.random.default_rng([seed, index, 1]).normal(size=shape)
        if len(shape) == 1:
            values = 1 + 0.1 * values
        elif name != "model.embed_tokens":
            values *= (3 if name == "lm_head" else 1.5) / np.sqrt(shape[1])
        if name == "lm_head":
            values[END_TOKEN] = 0  # replies run to their limit, unless a test picks an end token
        weights[f"{name}.weight"] = values.astype(np.float32)
    return weights


def write_tokenizer(folder, merges=MERGES, template=TEMPLATE, added=None):
    pieces = [*SPECIALS, *bytes_to_unicode().values(), *(m.replace(" ", "") for m in merges)]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    pieces += added or ()
    kinds = dict.fromkeys(SPECIALS, True) | (added or {})
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": pieces.index(text), "content": text, "special": is_special, **flags}
            for text, is_special in kinds.items()
        ],
        "pre_tokenizer": BYTE_LEVEL,
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": {p: i for i, p in enumerate(pieces)}, "merges": merges},
    }
    settings = {"bos_token": SPECIALS[1], "eos_token": SPECIALS[2], "chat_template": template}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
