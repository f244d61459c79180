import json

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models

from edgespec import Client
from edgespec_engines.backends.torch import survey, weights
from edgespec_engines.interface import SequenceInput
from edgespec_engines.models.config.families import FAMILIES
from edgespec_engines.tokenizer.folder_tokenizer import FolderTokenizer
from edgespec_protocols.errors import ModelError
from tests import tiny
from tests.engines.families import on_torch, write_family
from tests.harness import (
    CHAT,
    at_random,
    converse,
    make_verifier,
    plain_reply,
)


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(weights, "_device_map", lambda: None)


def test_the_embedded_verifier_runs_on_torch(open_engine, target_folder, target_path):
    folder = str(target_folder)
    with Client(
        model=folder, engine="torch", dtype="f32", draft=folder, draft_engine="torch"
    ) as client:
        reply = client.chat(CHAT[0].content, seed=0, max_tokens=30)
    assert reply.token_ids == plain_reply(open_engine(target_path), max_tokens=30)
    assert reply.stats.draft_problem is None


@pytest.mark.parametrize("family", FAMILIES["mlx"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("bf16", 0.03), ("q8", 0.15)])
def test_packed_weights_lose_no_more_than_their_precision(
    open_engine, on_cpu, tmp_path, family, dtype, tolerance
):
    # Rounding errors grow with depth, and the tolerances are for two layers.
    kinds = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
    reference = write_family(
        tmp_path, family, **kinds if family.startswith(("qwen3_5", "qwen3_n")) else {}
    )
    for parameter in reference.parameters():
        parameter.data = parameter.data.bfloat16().float()
    prompts = torch.arange(40, 100).reshape(5, -1)
    expected = reference(prompts).logits[:, -1].detach().numpy()
    inputs = [SequenceInput(number, tokens) for number, tokens in enumerate(prompts.tolist())]
    logits = [one.logits[0] for one in open_engine(on_torch(tmp_path, dtype)).forward(inputs)]
    errors = np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.median(errors) < tolerance  # rounding may flip a near-tie between experts


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_in_int8_a_request_s_logits_do_not_depend_on_the_others(open_engine, tmp_path, family):
    write_family(tmp_path, family)
    engine = open_engine(on_torch(tmp_path, "q8"))
    (alone,) = engine.forward([SequenceInput(0, [5, 6, 7])])
    _, in_company, _ = engine.forward(
        [SequenceInput(1, range(9, 40)), SequenceInput(2, [5, 6, 7]), SequenceInput(3, [200])]
    )
    np.testing.assert_allclose(alone.logits, in_company.logits, atol=1e-3)


def test_without_a_compiler_bf16_runs_plainly_and_q8_says_why_not(
    open_engine, on_cpu, target_folder, monkeypatch, caplog
):
    monkeypatch.setenv("CXX", "no-such-compiler")
    engines = [open_engine(on_torch(target_folder, dtype)) for dtype in ("f32", "bf16")]
    exact, rounded = (
        one.forward([SequenceInput(0, range(40, 90))])[0].logits[0] for one in engines
    )
    assert 0.99 < np.corrcoef(exact, rounded)[0, 1] < 1
    assert "Passes will be slow" in caplog.text
    with pytest.raises(ModelError, match=r"no-such-compiler.*Install a C\+\+ compiler"):
        open_engine(on_torch(target_folder, "q8"))


def test_a_model_that_accelerate_has_spread_gives_the_same_reply(
    open_engine, target_folder, target_path, monkeypatch
):
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], "cpu")
    places |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], "disk")
    monkeypatch.setattr(weights, "_device_map", lambda: places)
    count_in = survey._count_in  # a stage each, as if the second "cpu" were another device
    monkeypatch.setattr(
        survey,
        "_count_in",
        lambda kinds, kind: count_in(kinds, (torch.device("cpu", len(kinds)), *kind[1:])),
    )
    engine = open_engine(on_torch(target_folder))
    truth = plain_reply(open_engine(target_path), max_tokens=30)
    assert converse(make_verifier(engine), at_random(truth), max_tokens=30).tokens == truth
    assert len(engine.storage.groups.stages) == 2


def test_a_step_neither_moves_nor_pads_a_cache(open_engine, target_folder):
    engine = open_engine(on_torch(target_folder), cache_tokens=2000)
    engine.forward([SequenceInput(0, [5] * 60), SequenceInput(1, [6])])
    before = [list(one.tables[0].pages) for one in engine.sequences.values()]
    for _ in range(20):
        engine.forward([SequenceInput(0, [7]), SequenceInput(1, [8])])
    assert before == [[0, 1], [2]]
    assert [list(one.tables[0].pages) for one in engine.sequences.values()] == [[0, 1, 3], [2]]


def test_a_trunk_too_large_for_the_pool_fails_its_pass_alone(open_engine, target_folder):
    engine = open_engine(on_torch(target_folder))
    (expected,) = engine.forward([SequenceInput(0, [5, 6])])
    with pytest.raises(ModelError, match=r"A pass of tiny failed.*pages of the KV cache"):
        engine.forward([SequenceInput(1, [5] * 400)])
    engine.rewind(1, 0)
    np.testing.assert_array_equal(
        engine.forward([SequenceInput(1, [5, 6])])[0].logits, expected.logits
    )


def test_the_cache_survives_growing_and_shrinking(open_engine, target_folder):
    engine = open_engine(on_torch(target_folder), cache_tokens=500)
    tokens = [*range(3, 250), *range(3, 250)]
    for start in range(0, len(tokens), 50):
        engine.forward([SequenceInput(0, tokens[start : start + 50])])
    engine.rewind(0, 10)
    warm, cold = engine.forward([SequenceInput(0, [7]), SequenceInput(1, [*tokens[:10], 7])])
    np.testing.assert_allclose(warm.logits, cold.logits, atol=2e-4)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "bloom"}, "architecture is 'bloom'"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "under dynamic RoPE"),
    ],
)
def test_a_model_that_would_be_inexact_is_refused(open_engine, tmp_path, config, reason):
    with pytest.raises(ModelError, match=reason):
        open_engine(on_torch(tiny.write_model(tmp_path / "tiny", **config)))


def test_missing_weights_are_not_made_up(open_engine, tmp_path):
    path = tiny.write_model(tmp_path / "tiny") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_hidden_layers": 3}))
    with pytest.raises(ModelError, match=r"lacks the weights model\.layers\.2"):
        open_engine(on_torch(path.parent))


def test_sentencepiece_vocabularies_give_their_bytes(tmp_path):
    tokenizer = Tokenizer(models.BPE({"<0xE2>": 0, "▁é": 1, "</s>": 2}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text('{"vocab_size": 4}')
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "</s>"}}')
    ours = FolderTokenizer(tmp_path)
    assert [ours.reply_bytes(token) for token in range(4)] == [b"\xe2", " é".encode(), b"", b""]
    assert ours.end_tokens == {2}


def test_a_fused_path_that_does_not_start_leaves_the_plain_one(
    open_engine, target_folder, monkeypatch, caplog
):
    (expected,) = open_engine(on_torch(target_folder)).forward([SequenceInput(0, [5, 6])])
    monkeypatch.setattr("edgespec_engines.backends.torch.engine._can_fuse", lambda _: True)
    monkeypatch.setattr(
        "edgespec_engines.backends.torch.fused.runner.FusedRunner.__init__", lambda *_: 1 / 0
    )
    (output,) = open_engine(on_torch(target_folder)).forward([SequenceInput(0, [5, 6])])
    np.testing.assert_allclose(output.logits, expected.logits, atol=2e-4)
    assert "did not start" in caplog.text
