"""Checkpoints as they are released: multimodal, quantised, or with settings for sampling."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from edgespec import Client
from edgespec_engines.interface import SequenceInput
from edgespec_engines.loading import prepare
from edgespec_engines.models.config import quantisation
from edgespec_protocols.errors import ModelError
from tests import tiny
from tests.engines.families import YARN, logits_of, on_torch, write_family
from tests.engines.models.test_traits import edit_config
from tests.engines.test_families import ENGINES
from tests.harness import CHAT, make_verifier, plain_reply

TOKENS = list(range(40, 70))
OLDER, NEWER = "language_model.model.", "model.language_model."
MULTIMODAL = {
    "gemma3": ("gemma3_text", OLDER, "vision_tower"),
    "mistral3": ("ministral3", OLDER, "vision_tower"),
    "gemma4": ("gemma4_text", NEWER, "model.vision_tower"),
    "qwen3_5": ("qwen3_5_text", NEWER, "model.visual"),
    "qwen3_5_moe": ("qwen3_5_moe_text", NEWER, "model.visual"),
}


def edit_weights(folder, edit):
    path = folder / "model.safetensors"
    save_file(edit(load_file(path)), path, {"format": "pt"})


def add_vision(folder, kind):
    """The tower has a shape that no loader could take, and its config is that of a large one."""
    _, prefix, tower = MULTIMODAL[kind]

    def rename(name):
        name = name.replace(NEWER, "model.")
        if name.startswith("model."):
            return prefix + name.removeprefix("model.")
        return f"language_model.{name}" if prefix == OLDER else name

    extra = {f"{tower}.patch_embed.proj.weight": torch.zeros(1)}
    edit_weights(folder, lambda weights: {rename(k): v for k, v in weights.items()} | extra)
    text = json.loads((folder / "config.json").read_text())
    outer = {key: text.pop(key, None) for key in ("quantization_config", "tie_word_embeddings")}
    whole = {"model_type": kind, "text_config": text} | {
        k: v for k, v in outer.items() if v is not None
    }
    (folder / "config.json").write_text(json.dumps(whole))


@pytest.mark.parametrize(
    ("kind", "engine"),
    [("qwen3_5", "cpu"), *((kind, engine) for kind in MULTIMODAL for engine in ("torch", "mlx"))],
)
def test_a_language_model_loads_without_its_vision_tower(open_engine, tmp_path, kind, engine):
    reference = write_family(tmp_path, MULTIMODAL[kind][0], tie_word_embeddings="gemma" in kind)
    add_vision(tmp_path, kind)
    engine = open_engine(prepare(str(tmp_path), "f32", engine=engine))
    assert len(engine.tokenizer.pieces) == tiny.VOCAB_SIZE
    (output,) = engine.forward([SequenceInput(0, TOKENS)])
    np.testing.assert_allclose(output.logits[0], logits_of(reference, TOKENS)[-1], atol=1e-3)


@pytest.mark.parametrize("engine", ["cpu", "torch", "mlx"])
def test_yarn_gives_its_longer_context(open_engine, tmp_path, engine):
    reference = write_family(tmp_path, "qwen3", max_position_embeddings=16, rope_parameters=YARN)
    engine = open_engine(prepare(str(tmp_path), "f32", engine=engine), context_length=1000)
    assert engine.capacity.context_length == 16 * YARN["factor"]
    (output,) = engine.forward([SequenceInput(0, TOKENS * 2)])
    np.testing.assert_allclose(output.logits[0], logits_of(reference, TOKENS * 2)[-1], atol=1e-3)


@pytest.mark.parametrize("engine", ["torch", "mlx"])
def test_under_longrope_a_long_request_does_not_change_a_short_one(open_engine, tmp_path, engine):
    write_family(tmp_path, "phi3")
    engine = open_engine(prepare(str(tmp_path), "f32", engine=engine))
    (alone,) = engine.forward([SequenceInput(0, TOKENS[:5])])
    beside, _ = engine.forward([SequenceInput(1, TOKENS[:5]), SequenceInput(2, TOKENS)])
    np.testing.assert_allclose(alone.logits, beside.logits, atol=1e-4)


def to_fp8(weight):
    blocks = weight.unflatten(0, (-1, 32)).unflatten(2, (-1, 32))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    stored = (blocks / scales).to(torch.float8_e4m3fn)
    tensors = {"weight": stored.reshape(weight.shape), "weight_scale_inv": scales[:, 0, :, 0]}
    return tensors, (stored.float() * scales).reshape(weight.shape)


def to_groups_of_int4(weight):
    """Returns nibbles `[inputs, outputs]` around a zero of 8, their scales, and their values."""
    groups = weight.T.unflatten(0, (-1, 32))
    scales = (groups.abs().amax(1, keepdim=True) / 7).half()
    stored = (groups / scales).round()
    return (stored + 8).flatten(0, 1), scales[:, 0], (stored * scales).flatten(0, 1).T


def pack_rows(nibbles, order=range(8)):
    eights = nibbles.long().unflatten(1, (-1, 8))[:, :, list(order)]
    return (eights << 4 * torch.arange(8)).sum(2).int()


def to_packed_int4(weight):
    nibbles, scales, rounded = to_groups_of_int4(weight)
    tensors = {"weight_packed": pack_rows(nibbles.T), "weight_scale": scales.T}
    return tensors | {"weight_shape": torch.tensor(weight.shape)}, rounded


def to_gptq(weight):
    nibbles, scales, rounded = to_groups_of_int4(weight)
    zeros = pack_rows(torch.full(scales.shape, 8 - 1))  # the format stores each one lower
    tensors = {"qweight": pack_rows(nibbles.T).T, "qzeros": zeros, "scales": scales}
    return tensors | {"g_idx": torch.arange(len(nibbles)).int() // 32}, rounded


def to_awq(weight):
    nibbles, scales, rounded = to_groups_of_int4(weight)
    packed, zeros = (
        pack_rows(nibbles, (0, 2, 4, 6, 1, 3, 5, 7)),
        pack_rows(torch.full(scales.shape, 8)),
    )
    return {"qweight": packed, "qzeros": zeros, "scales": scales}, rounded


INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
SCHEMES = {
    "fp8": (to_fp8, "modules_to_not_convert", {"weight_block_size": [32, 32]}),
    "compressed-tensors": (
        to_packed_int4,
        "ignore",
        {
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}},
        },
    ),
}


def quantise_layers(folder, reference, quantise, skipped="lm_head"):
    """Rewrites the folder's weights, and gives the reference the same ones, rounded."""
    weights = load_file(folder / "model.safetensors")
    for name, layer in reference.named_modules():
        if name.endswith("_proj") and not name.endswith(skipped):
            tensors, layer.weight.data = quantise(weights.pop(f"{name}.weight"))
            weights |= {f"{name}.{key}": one.contiguous() for key, one in tensors.items()}
    edit_weights(folder, lambda _: weights)


def assert_close_in_bf16(engine, reference):
    (output,) = engine.forward([SequenceInput(0, TOKENS)])
    expected = logits_of(reference, TOKENS)[-1]
    assert np.linalg.norm(output.logits[0] - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize("has_vision", [False, True])
@pytest.mark.parametrize("method", SCHEMES)
def test_a_quantised_checkpoint_gives_what_its_rounded_weights_give(
    open_engine, tmp_path, method, has_vision
):
    quantise, skip_key, settings = SCHEMES[method]
    reference = write_family(tmp_path, "ministral3", initializer_range=0.1)
    quantise_layers(tmp_path, reference, quantise, skipped := "layers.0.self_attn.q_proj")
    skips = {skip_key: ["lm_head", (NEWER if has_vision else "model.") + skipped]}
    edit_config(tmp_path, {"quantization_config": {"quant_method": method} | settings | skips})
    if has_vision:
        add_vision(tmp_path, "mistral3")
    engine = open_engine(prepare(str(tmp_path)))
    assert (engine.placement.engine, engine.placement.precision) == ("torch", method)
    assert_close_in_bf16(engine, reference)
    with pytest.raises(ModelError, match=r"quantised already.*Leave the dtype out"):
        prepare(str(tmp_path), "q8")


@pytest.mark.parametrize(("method", "quantise"), [("gptq", to_gptq), ("awq", to_awq)])
def test_so_do_the_methods_that_gptqmodel_loads(open_engine, tmp_path, method, quantise):
    pytest.importorskip("gptqmodel", reason="needs gptqmodel, which would replace our pinned torch")
    sizes = {
        "hidden_size": 128,
        "intermediate_size": 256,
        "head_dim": 32,
        "initializer_range": 0.07,
    }
    reference = write_family(tmp_path, "llama", **sizes)
    quantise_layers(tmp_path, reference, quantise)
    settings = {"quant_method": method, "bits": 4, "group_size": 32}
    edit_config(tmp_path, {"quantization_config": settings})
    assert_close_in_bf16(open_engine(prepare(str(tmp_path))), reference)


@pytest.mark.parametrize("engine", ["torch", "mlx"])
def test_gpt_oss_loads_in_mxfp4(open_engine, tmp_path, engine):
    reference = write_family(tmp_path, "gpt_oss", initializer_range=0.1, num_experts_per_tok=4)
    weights, sizes = load_file(tmp_path / "model.safetensors"), [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    values = torch.tensor(sizes + [-size for size in sizes])
    for name, parameter in reference.named_parameters():
        if name.endswith("_proj"):
            codes = torch.randint(16, weights.pop(name).mT.shape)
            parameter.data = (values[codes] / 32).mT
            blocks = (codes[..., ::2] | codes[..., 1::2] << 4).byte().unflatten(2, (-1, 16))
            scales = torch.full(blocks.shape[:3], 127 - 5).byte()
            weights |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    edit_weights(tmp_path, lambda _: weights)
    edit_config(tmp_path, {"quantization_config": {"quant_method": "mxfp4"}})
    assert_close_in_bf16(open_engine(prepare(str(tmp_path), engine=engine)), reference)


def activations(**scheme):
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {"a": {"input_activations": scheme}},
    }


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (activations(dynamic=True, strategy="tensor"), "all tokens of a pass"),
        (activations(dynamic=True, strategy="block"), "all tokens of a pass"),
        (activations(dynamic=True, strategy="token"), None),
        (activations(dynamic=False, strategy="tensor"), None),
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, "all tokens of a pass"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, None),
        ({"quant_method": "bitsandbytes"}, "quantised by bitsandbytes, not by one of"),
    ],
)
def test_a_scale_that_tokens_share_is_refused(tmp_path, settings, reason):
    folder = str(tiny.write_model(tmp_path / "tiny", quantization_config=settings))
    if reason is None:
        assert prepare(folder).engine == "torch"
    else:
        with pytest.raises(ModelError, match=f"{reason}.*Use its original weights"):
            prepare(folder)


def test_a_missing_loader_is_named_with_its_command(tmp_path, monkeypatch):
    monkeypatch.setattr(quantisation, "find_spec", lambda _: None)
    folder = tiny.write_model(tmp_path / "tiny", quantization_config={"quant_method": "gptq"})
    with pytest.raises(ModelError, match=r"quantised by gptq.*pip install.* gptqmodel optimum"):
        prepare(str(folder))


RECOMMENDED = {"temperature": 1.5, "top_k": 5, "top_p": 0.95, "repetition_penalty": 1.25}


@pytest.fixture
def recommending(tmp_path):
    folder = tiny.write_model(tmp_path / "tiny")
    unusable = {"min_p": None, "presence_penalty": 9, "do_sample": True, "max_tokens": 3}
    (folder / "generation_config.json").write_text(json.dumps(RECOMMENDED | unusable))
    return folder


@pytest.mark.parametrize("engine", ENGINES)
def test_each_engine_reads_a_model_s_own_sampling(open_engine, recommending, engine):
    model = prepare(str(recommending), "f32", engine=engine)
    assert open_engine(model).tokenizer.sampling == RECOMMENDED


def test_it_applies_to_target_and_drafter_where_the_user_has_set_none(
    open_engine, start_daemon, recommending
):
    model = prepare(str(recommending), "f32", engine="cpu")
    url, plain = start_daemon(make_verifier(open_engine(model))), open_engine(model)
    options = {"seed": 0, "max_tokens": 30}
    with Client(url, draft=None) as client:
        assert client.model_options == RECOMMENDED
        for own in ({}, {"temperature": 0.7, "top_k": 0}):
            stream = client.stream(CHAT[0].content, **options, **own)
            context = stream._request.to_context(client._device.session.target)
            assert context.options.top_k == (RECOMMENDED | own)["top_k"]
            tokens = [token for chunk in stream for token in chunk.token_ids]
            assert tokens == plain_reply(plain, **RECOMMENDED | options | own)
            assert tokens != plain_reply(plain, **options | own)


def test_a_template_that_only_the_processor_has_is_found(open_engine, tmp_path):
    folder = tiny.write_model(tmp_path / "tiny", template=None)
    (folder / "chat_template.json").write_text(
        json.dumps({"chat_template": "[{{ messages[0].content }}]"})
    )
    assert open_engine(on_torch(folder)).tokenizer.template.render(CHAT) == f"[{CHAT[0].content}]"


def test_patterns_for_quantised_layers_lose_the_multimodal_prefix():
    names = [
        r"re:model\.language_model\.layers.*",
        "re:.*language_model.*mlp",
        "language_model.lm_head",
    ]
    renamed = quantisation.for_language_model({"ignore": names})["ignore"]
    assert renamed == [r"re:model\.layers.*", "re:.*model.*mlp", "lm_head"]


def test_mlx_does_not_round_the_biases_that_choose_experts(open_engine, tmp_path):
    import mlx.core as mx

    write_family(tmp_path, "glm4_moe")
    module = open_engine(prepare(str(tmp_path), "bf16", engine="mlx"))._network._module
    gate = module.layers[1].mlp.gate
    assert (gate.weight.dtype, gate.e_score_correction_bias.dtype) == (mx.bfloat16, mx.float32)
