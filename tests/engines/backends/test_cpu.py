import json
import random

import numpy as np
import pytest
import torch

from edgespec_engines.interface import Capacity, SequenceInput
from edgespec_engines.loading import load, prepare
from edgespec_engines.models.config.families import FAMILIES
from edgespec_protocols.draft.tree import DraftTree
from edgespec_protocols.errors import ModelError
from tests import tiny
from tests.engines.families import write_family
from tests.engines.test_engine import grow, tokens_of


def on_cpu(folder, dtype="f32"):
    return prepare(str(folder), dtype, engine="cpu")


@pytest.mark.parametrize("dtype", ["f32", "bf16", "q8", "q4"])
@pytest.mark.parametrize("family", ["llama", "smollm3", "qwen3", "qwen3_5_text"])
def test_a_token_s_logits_are_the_same_to_the_bit_in_any_pass(
    kernel, monkeypatch, tmp_path, family, dtype
):
    monkeypatch.setattr("edgespec_engines.backends.cpu.engine.load_kernel", lambda: kernel)
    write_family(tmp_path, family)
    capacity, rng = Capacity(256, 0, 4, 64, 256), random.Random(0)
    crowded, plain = (load(on_cpu(tmp_path, dtype), capacity, threads) for threads in (3, 1))

    def decode(tokens):
        plain.rewind(0, 0)
        return [plain.forward([SequenceInput(0, [token])]) for token in tokens][-1][0].logits[0]

    inputs = [
        SequenceInput(number, rng.choices(range(200), k=length), grow(DraftTree(), count, rng))
        for number, (length, count) in enumerate([(70, 30), (1, 0), (31, 9)])
    ]
    for seq_input, output in zip(inputs, crowded.forward(inputs), strict=True):
        for path, row in zip([[], *map(tokens_of, seq_input.nodes)], output.logits, strict=True):
            np.testing.assert_array_equal(row, decode([*seq_input.tokens, *path]))
    deepest = max(inputs[0].nodes, key=lambda node: len(node.path()))
    crowded.keep(0, deepest.path())
    (output,) = crowded.forward([SequenceInput(0, [7])])
    expected = decode([*inputs[0].tokens, *tokens_of(deepest), 7])
    np.testing.assert_array_equal(output.logits[0], expected)


@pytest.mark.parametrize("family", FAMILIES["cpu"])
def test_each_precision_loses_no_more_than_it_must(
    kernel, open_engine, monkeypatch, tmp_path, family
):
    monkeypatch.setattr("edgespec_engines.backends.cpu.engine.load_kernel", lambda: kernel)
    reference, tokens = write_family(tmp_path, family), list(range(40, 90))
    reference.bfloat16().save_pretrained(tmp_path)
    exact = type(reference).from_pretrained(tmp_path, dtype=torch.float32)
    expected = exact(torch.tensor([tokens])).logits[0, -1].detach().numpy()
    for dtype, tolerance in (("f32", 1e-4), ("bf16", 0.03), ("q8", 0.15), ("q4", 0.6)):
        (output,) = open_engine(on_cpu(tmp_path, dtype)).forward([SequenceInput(0, tokens)])
        assert np.linalg.norm(output.logits[0] - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 3}, r"lacks the weights model\.layers\.2"),
        ({"intermediate_size": 128}, r"gate_proj.* \(96, 64\), where config.json implies"),
        ({"num_key_value_heads": 3}, "damaged or incomplete"),
        ({"hidden_size": None}, "damaged or incomplete"),
        ({"rope_scaling": {"rope_type": "proportional"}}, "scales RoPE by the 'proportional'"),
        ({"layer_types": ["full_attention"]}, "layers make no sense"),
        ({"rope_scaling": "linear"}, "RoPE settings that are no object"),
        ({"hidden_act": "gelu"}, "not SiLU"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(open_engine, tmp_path, change, message):
    path = tiny.write_model(tmp_path / "tiny") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ModelError, match=message):
        open_engine(on_cpu(path.parent))


def test_only_the_panels_of_wanted_tokens_get_logits(open_engine, target_folder):
    engine = open_engine(on_cpu(target_folder, "q4"))

    def logits(*masks):
        inputs = [SequenceInput(at, [5, 6], wanted_tokens=one) for at, one in enumerate(masks)]
        outputs = engine.forward(inputs)
        for seq_input in inputs:
            engine.rewind(seq_input.sequence, 0)
        return outputs[0].logits[0]

    whole = logits(None)
    first, last = (np.arange(len(whole)) == token for token in (3, len(whole) - 1))
    some = logits(first, last)
    is_scored = some > -np.inf
    assert is_scored[first | last].all()
    assert is_scored.sum() <= 64
    np.testing.assert_array_equal(some[is_scored], whole[is_scored])
    np.testing.assert_array_equal(logits(first, None), whole)


@pytest.mark.parametrize(("width", "dtype"), [(576, "q8"), (960, "q4")])
def test_a_draft_model_has_4_bits_if_it_is_large_enough(tmp_path, width, dtype):
    path = tiny.write_model(tmp_path / "tiny") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"hidden_size": width}))
    assert prepare(str(path.parent), engine="cpu", is_draft=True).dtype == dtype


@pytest.mark.parametrize("keep_bytes", [0, 100, 100_000])
def test_weights_that_are_cut_short_are_refused(open_engine, tmp_path, keep_bytes):
    path = tiny.write_model(tmp_path / "tiny") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:keep_bytes])
    with pytest.raises(ModelError, match="damaged or incomplete"):
        open_engine(on_cpu(path.parent))


def test_a_trunk_too_large_for_the_pool_fails_its_pass_alone(open_engine, target_folder):
    engine = open_engine(on_cpu(target_folder))
    (expected,) = engine.forward([SequenceInput(0, [5, 6])])
    with pytest.raises(ModelError, match="pages of the KV cache are in use"):
        engine.forward([SequenceInput(1, [5] * 400)])
    engine.rewind(1, 0)
    np.testing.assert_array_equal(
        engine.forward([SequenceInput(1, [5, 6])])[0].logits, expected.logits
    )
