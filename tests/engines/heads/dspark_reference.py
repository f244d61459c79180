"""Random DSpark checkpoints in the released layout, and the model written out the slow way."""

import json

import torch
from safetensors.torch import load_file, save_file

HEAD_DIM, LAYER_IDS, MASK, BLOCK, RANK = 8, [-1, 0, 1], 5, 4, 6


def write_checkpoint(folder, target_folder, *, has_heads=True, **overrides):
    target = json.loads((target_folder / "config.json").read_text())
    width, vocab = target["hidden_size"], target["vocab_size"]
    config = target | {
        "architectures": ["Qwen3DSparkModel"],
        "model_type": "qwen3",
        "head_dim": HEAD_DIM,
        "layer_types": ["full_attention"] * 2,
        "num_target_layers": target["num_hidden_layers"],
        "block_size": BLOCK,
        "mask_token_id": MASK,
        "target_layer_ids": LAYER_IDS,
        "num_anchors": 512,
        "markov_rank": RANK * has_heads,
        "enable_confidence_head": has_heads,
    }
    shapes = {"fc": (width, 3 * width), "hidden_norm": (width,), "norm": (width,)}
    for number in range(2):
        for name, shape in {
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
            "self_attn.q_proj": (4 * HEAD_DIM, width),
            "self_attn.k_proj": (2 * HEAD_DIM, width),
            "self_attn.v_proj": (2 * HEAD_DIM, width),
            "self_attn.o_proj": (width, 4 * HEAD_DIM),
            "self_attn.q_norm": (HEAD_DIM,),
            "self_attn.k_norm": (HEAD_DIM,),
            "mlp.gate_proj": (96, width),
            "mlp.up_proj": (96, width),
            "mlp.down_proj": (width, 96),
        }.items():
            shapes[f"layers.{number}.{name}"] = shape
    if has_heads:
        config |= {"markov_head_type": "vanilla", "confidence_head_with_markov": True}
        shapes |= dict.fromkeys(["markov_head.markov_w1", "markov_head.markov_w2"], (vocab, RANK))
        shapes["confidence_head.proj"] = (1, width + RANK)
    torch.manual_seed(0)
    tensors = {
        f"{name}.weight": (len(shape) == 1) + 2 * torch.randn(shape) / shape[-1] ** 0.5
        for name, shape in shapes.items()
    }
    if has_heads:
        tensors["confidence_head.proj.bias"] = torch.ones(1)
    own = load_file(target_folder / "model.safetensors")
    tensors["embed_tokens.weight"] = own["model.embed_tokens.weight"]
    tensors["lm_head.weight"] = own["lm_head.weight"]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | overrides))
    save_file(tensors, folder / "model.safetensors")
    return folder


@torch.no_grad()
def reference(folder, target, tokens, previous):
    """Return each row's log-probabilities and confidence, for the block at the last token."""
    saved = load_file(folder / "model.safetensors")
    w = {name.removesuffix(".weight"): tensor for name, tensor in saved.items()}

    def norm(x, name):
        return w[name] * x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt()

    def turn(x, first):
        rates = 5000.0 ** (-torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        angles = torch.outer(torch.arange(first, first + len(x)), rates)[:, None]
        turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat((turned.real, turned.imag), -1)

    states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    features = torch.cat([states[number + 1][0] for number in LAYER_IDS], -1)
    context = norm(features @ w["fc"].T, "hidden_norm")
    x = w["embed_tokens"][[tokens[-1], *[MASK] * (BLOCK - 1)]]
    for layer in ("layers.0.", "layers.1."):
        block, at = norm(x, layer + "input_layernorm"), layer + "self_attn."
        q, k, v = (
            (rows @ w[f"{at}{name}_proj"].T).unflatten(1, (-1, HEAD_DIM))
            for name, rows in (("q", block), *((n, torch.cat((context, block))) for n in "kv"))
        )
        q, k = turn(norm(q, at + "q_norm"), len(context)), turn(norm(k, at + "k_norm"), 0)
        scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)) / HEAD_DIM**0.5
        mixed = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v.repeat_interleave(2, 1))
        x = x + mixed.flatten(1) @ w[at + "o_proj"].T
        inner = norm(x, layer + "post_attention_layernorm")
        gate, up = (inner @ w[f"{layer}mlp.{name}_proj"].T for name in ("gate", "up"))
        x = x + (torch.nn.functional.silu(gate) * up) @ w[layer + "mlp.down_proj"].T
    hidden = norm(x, "norm")
    logits = hidden @ w["lm_head"].T
    if "confidence_head.proj" not in w:
        return logits.log_softmax(-1), [None] * BLOCK
    state = w["markov_head.markov_w1"][previous]
    trust = torch.cat((hidden, state), -1) @ w["confidence_head.proj"][0] + 1
    return (logits + state @ w["markov_head.markov_w2"].T).log_softmax(-1), trust.sigmoid().tolist()
