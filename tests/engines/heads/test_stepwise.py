"""MTP and EAGLE-3 against plain references of their published forward passes."""

from functools import partial

import numpy as np
import pytest
import transformers

from edgespec_engines.heads.stepwise import StepwiseHead
from edgespec_engines.interface import SequenceInput
from edgespec_engines.kv.sequence import KVSequence
from tests import tiny
from tests.engines.heads import eagle3_reference as eagle3
from tests.engines.heads.driving import TOKENS, TOLERANCE, beside, guess_by_levels, take_a_detour
from tests.engines.heads.mtp_reference import write_with_mtp
from tests.engines.models.test_released_forms import add_vision

PATHS = [(), (7,), (200,), (7, 31), (200, 31), (200, 9), (200, 9, 100)]
CHATS = {0: TOKENS, 1: [1, 1, 1, 1, 77]}


def guess_and_expect(engine, reference):
    """Two requests share each of the head's passes."""
    trees = {0: (TOKENS[-1], PATHS), 1: (CHATS[1][-1], PATHS[:4])}
    guesses = guess_by_levels(take_a_detour(engine), trees)
    expected = [reference(CHATS[sequence], path) for sequence, path in guesses]
    return np.stack([guess.logits for guess in guesses.values()]), np.stack(expected)


def compare(engine, reference):
    found, expected = guess_and_expect(engine, reference)
    np.testing.assert_allclose(found, expected, rtol=0, atol=TOLERANCE, err_msg="logits differ")


@pytest.fixture(scope="module")
def deep_target(deep_folder):
    return transformers.AutoModelForCausalLM.from_pretrained(deep_folder)


@pytest.fixture
def open_eagle3(open_engine, deep_folder, deep_target, tmp_path):
    """Returns an engine with the head of the paper's layout, and its reference."""

    def open_(dtype="f32", engine="cpu"):
        folder = eagle3.write_checkpoint(tmp_path / "head", tensors := eagle3.make_tensors())
        reference = partial(eagle3.reference, tensors, deep_target)
        return open_engine(beside(deep_folder, folder, dtype, engine)), reference

    return open_


@pytest.mark.parametrize("has_vision", [False, True], ids=["text only", "as released"])
def test_mtp_is_qwen3_5_s(open_engine, tmp_path, engine_name, has_vision):
    reference = write_with_mtp(tmp_path)
    if has_vision:
        add_vision(tmp_path, "qwen3_5")
    compare(open_engine(beside(tmp_path, "auto", engine=engine_name)), reference)


@pytest.mark.parametrize("splits_experts", [False, True], ids=["fused", "split"])
def test_mtp_with_experts_is_qwen3_5_s_on_torch(open_engine, tmp_path, splits_experts):
    reference = write_with_mtp(tmp_path, "qwen3_5_moe_text", splits_experts=splits_experts)
    compare(open_engine(beside(tmp_path, "mtp", engine=None)), reference)


def test_eagle3_is_the_paper_s(open_eagle3, engine_name):
    compare(*open_eagle3(engine=engine_name))


LAYOUTS = {
    "pickled, with its own embedding and width": {
        "tensors": {"width": 48, "more_shapes": {"embed_tokens": (tiny.VOCAB_SIZE, 48)}},
        "config": eagle3.CONFIG | {"hidden_size": 48, "target_hidden_size": 64},
        "file": {"is_pickled": True},
    },
    "SpecForge": {
        "config": eagle3.CONFIG
        | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 4, 7]},
        },
        "reference": {"inputs": [1, 5, 8]},
    },
    "speculators": {
        "config": {
            "architectures": ["Eagle3DraftModel"],
            "draft_vocab_size": eagle3.DRAFT_VOCAB,
            "eagle_aux_hidden_state_layer_ids": [0, 4, 7],
            "norm_before_residual": True,
            "target_hidden_size": None,
            "transformer_layer_config": eagle3.LAYER_CONFIG,
        },
        "file": {"layer": "layers.0"},
        "reference": {"inputs": [0, 4, 7], "norm_before_residual": True},
    },
    "DeepSpec": {
        "tensors": {
            "num_features": 5,
            "more_shapes": {
                "lm_head": (tiny.VOCAB_SIZE, 64),
                "midlayer.self_attn.q_norm": (eagle3.HEAD_DIM,),
                "midlayer.self_attn.k_norm": (eagle3.HEAD_DIM,),
            },
        },
        "config": eagle3.LAYER_CONFIG
        | {
            "architectures": ["Qwen3Eagle3Model"],
            "model_type": "qwen3",
            "num_target_layers": eagle3.TARGET_DEPTH,
            "target_layer_ids": [0, 1, 3, 5, 7],
        },
        "file": {"layer": "layers.0"},
        "reference": {"inputs": [1, 2, 4, 6, 8]},
    },
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_eagle3_is_read_in_each_released_layout(
    open_engine, deep_folder, deep_target, tmp_path, layout
):
    tensors = eagle3.make_tensors(**layout.get("tensors", {}))
    folder = tmp_path / "head"
    eagle3.write_checkpoint(folder, tensors, layout["config"], **layout.get("file", {}))
    reference = partial(eagle3.reference, tensors, deep_target, **layout.get("reference", {}))
    compare(open_engine(beside(deep_folder, folder)), reference)


@pytest.mark.parametrize(("dtype", "bound"), [("bf16", 0.05), ("q8", 0.15)])
def test_in_fewer_bits_only_rounding_differs(open_eagle3, engine_name, dtype, bound):
    found, expected = guess_and_expect(*open_eagle3(dtype, engine_name))
    found, expected = (logits[np.isfinite(expected)] for logits in (found, expected))
    assert 0 < np.linalg.norm(found - expected) < bound * np.linalg.norm(expected)


def test_its_cache_grows_with_the_target_s(open_eagle3):
    """The cpu engine rounds its own room up, and the head does not."""
    (engine, reference), tokens = open_eagle3(), list(range(3, 93))
    for token in tokens[:-1]:
        engine.forward([SequenceInput(0, [token])])
    (guess,) = guess_by_levels(engine, {0: (tokens[-1], [()])}).values()
    np.testing.assert_allclose(guess.logits, reference(tokens, ()), rtol=0, atol=TOLERANCE)


def plant_parent_by_slot(monkeypatch):
    """A node is joined to the hidden state of the slot before it, which may be a sibling's."""

    def slots_before(sequence, count):
        return [max(slot - 1, 0) for slot in sequence.last_slots(count)]

    monkeypatch.setattr(KVSequence, "parent_slots", slots_before)


def plant_visible_siblings(monkeypatch):
    context = StepwiseHead._context
    monkeypatch.setattr(StepwiseHead, "_context", lambda *some: context(*some)._replace(sees=None))


@pytest.mark.parametrize("plant", [plant_parent_by_slot, plant_visible_siblings])
def test_the_comparison_catches_a_planted_error(open_eagle3, monkeypatch, plant):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match="logits differ"):
        compare(*open_eagle3())
