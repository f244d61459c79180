"""Random EAGLE-3 checkpoints in the released layouts, and the model written out the slow way."""

import json

import torch
from safetensors.torch import save_file

from tests import tiny

TARGET_DEPTH, HEAD_DIM, DRAFT_VOCAB = 9, 8, 100
USUAL_INPUTS = [2, 4, 6]
"""The layers 2, `depth // 2` and `depth - 3`, whose inputs the paper's code reads."""


def random_tensors(shapes):
    torch.manual_seed(0)
    return {
        f"{name}.weight": (len(shape) == 1) + 2 * torch.randn(shape) / shape[-1] ** 0.5
        for name, shape in shapes.items()
    }


def make_tensors(width=64, num_features=3, more_shapes=()):
    """They have the names of the paper's own checkpoints."""
    layer = {
        "hidden_norm": (width,),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (4 * HEAD_DIM, 2 * width),
        "self_attn.k_proj": (2 * HEAD_DIM, 2 * width),
        "self_attn.v_proj": (2 * HEAD_DIM, 2 * width),
        "self_attn.o_proj": (width, 4 * HEAD_DIM),
        "mlp.gate_proj": (80, width),
        "mlp.up_proj": (80, width),
        "mlp.down_proj": (width, 80),
    }
    shapes = {"fc": (width, num_features * 64), "norm": (width,), "lm_head": (DRAFT_VOCAB, width)}
    shapes |= {f"midlayer.{name}": shape for name, shape in layer.items()}
    tensors = random_tensors(shapes | dict(more_shapes))
    if len(tensors["lm_head.weight"]) == DRAFT_VOCAB:
        tokens = torch.randperm(tiny.VOCAB_SIZE)[:DRAFT_VOCAB].sort().values
        tensors["d2t"] = tokens - torch.arange(DRAFT_VOCAB)
        tensors["t2d"] = torch.isin(torch.arange(tiny.VOCAB_SIZE), tokens)
    return tensors


LAYER_CONFIG = {
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": HEAD_DIM,
    "num_hidden_layers": 1,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "vocab_size": tiny.VOCAB_SIZE,
}
CONFIG = LAYER_CONFIG | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": DRAFT_VOCAB}


def write_checkpoint(folder, tensors, config=CONFIG, *, layer="midlayer", is_pickled=False):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    named = {name.replace("midlayer", layer): one for name, one in tensors.items()}
    if is_pickled:
        torch.save(named, folder / "pytorch_model.bin")
    else:
        save_file(named, folder / "model.safetensors")
    return folder


@torch.no_grad()
def reference(tensors, target, tokens, path, inputs=USUAL_INPUTS, norm_before_residual=False):
    """Return the logits after the tokens and then a path of guesses. Nothing is cached."""
    w = {name.removesuffix(".weight").removeprefix("midlayer."): t for name, t in tensors.items()}
    embedding = w.get("embed_tokens", target.get_input_embeddings().weight)

    def norm(x, name):
        return w[name] * x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt()

    def turn(x, name):
        x = norm(x, name) if name in w else x
        rates = 10000.0 ** (-torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        angles = torch.outer(torch.arange(len(x)), rates)[:, None]
        turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat((turned.real, turned.imag), -1)

    def layer(hidden, next_tokens):
        normed = norm(hidden, "hidden_norm")
        both = torch.cat((norm(embedding[next_tokens], "input_layernorm"), normed), -1)
        q, k, v = ((both @ w[f"self_attn.{n}_proj"].T).unflatten(1, (-1, HEAD_DIM)) for n in "qkv")
        q, k = turn(q, "self_attn.q_norm"), turn(k, "self_attn.k_norm")
        scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)) / HEAD_DIM**0.5
        scores += torch.full(scores.shape[1:], -torch.inf).triu(1)
        mixed = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v.repeat_interleave(2, 1))
        x = normed if norm_before_residual else hidden
        x = x + mixed.flatten(1) @ w["self_attn.o_proj"].T
        inner = norm(x, "post_attention_layernorm")
        gate, up = (inner @ w[f"mlp.{name}_proj"].T for name in ("gate", "up"))
        return x + (torch.nn.functional.silu(gate) * up) @ w["mlp.down_proj"].T

    states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    hidden = torch.cat([states[number][0] for number in inputs], -1) @ w["fc"].T
    for count in range(len(path) + 1):
        hidden = torch.cat((hidden, layer(hidden, [*tokens[1:], *path[:count]])[-1:]))
    known = norm(hidden[-1], "norm") @ w["lm_head"].T
    if "t2d" not in w:
        return known.numpy()
    return torch.full((tiny.VOCAB_SIZE,), -torch.inf).masked_scatter(w["t2d"], known).numpy()
