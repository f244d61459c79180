"""Each family on each engine, against transformers, and each engine drafting for each other."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from edgespec_engines.interface import SequenceInput
from edgespec_engines.loading import prepare
from edgespec_engines.models.traits import FAMILIES
from edgespec_protocols.errors import ModelError
from edgespec_protocols.wire.messages import Started
from tests import tiny
from tests.engines.families import write_family
from tests.engines.ggufs import write_gguf
from tests.harness import (
    always_wrong,
    at_random,
    converse,
    make_drafter,
    make_verifier,
    plain_reply,
)

ENGINES = ["cpu", "llama", "torch", "mlx"]
# As these families are released: with no window, which llama.cpp does not apply to them.
UNWINDOWED = {"use_sliding_window": False, "layer_types": ["full_attention"] * 2}
CASES = [
    *((family, engine, {}) for engine in ("cpu", "torch", "mlx") for family in FAMILIES[engine]),
    ("llama", "cpu", {"attention_bias": True, "mlp_bias": True, "hidden_size": 72}),
    ("qwen2", "cpu", {"tie_word_embeddings": True}),
    ("gemma3_text", "mlx", {"hidden_size": 72}),  # whose root bf16 cannot hold
    (
        "qwen2",
        "mlx",
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0}},
    ),
    *((family, "llama", {}) for family in ("llama", "gemma2", "gemma3_text")),
    *((family, "llama", UNWINDOWED) for family in ("qwen2", "qwen3")),
    ("mistral", "llama", {"sliding_window": None}),
]


@pytest.mark.parametrize(("family", "engine", "changes"), CASES)
def test_a_family_decodes_as_in_transformers_far_past_its_window(
    open_engine, tmp_path, family, engine, changes
):
    reference = write_family(tmp_path, family, **changes)
    is_gguf = engine == "llama" and family not in ("llama", "mistral")
    model = prepare(str(write_gguf(tmp_path) if is_gguf else tmp_path), "f32", engine=engine)
    engine, options = open_engine(model), {"temperature": 0, "max_tokens": 30}
    truth, verifier = plain_reply(engine, **options), make_verifier(engine)
    for drafter in (always_wrong, at_random):  # the second rewinds the first's cache
        transcript = converse(verifier, drafter(truth), **options)
        assert transcript.tokens == truth
        assert transcript.num_drafted > 30

    ids = [*transcript.of(Started)[0].prompt_ids, *truth[:-1]]
    expected = reference(torch.tensor([ids])).logits[0].detach()
    assert expected[-30:].argmax(-1).tolist() == truth
    # llama.cpp takes Gemma's GELU from a table of 16-bit floats.
    tolerance = 2e-2 if is_gguf and "gemma" in family else 1e-3
    (output,) = engine.forward([SequenceInput(50, ids)])
    np.testing.assert_allclose(output.logits[0], expected[-1], atol=tolerance)


@pytest.mark.parametrize("draft_engine", ENGINES)
def test_any_engine_drafts_for_any_other(
    open_engine, target_model, target_path, tmp_path, draft_engine
):
    draft = prepare(str(tiny.write_model(tmp_path / "d", noise=0.08)), "f32", engine=draft_engine)
    options = {"temperature": 0.8, "max_tokens": 100}
    verifier, drafter = make_verifier(open_engine(target_model)), make_drafter(open_engine(draft))
    assert drafter.model.engine.tokenizer.digest == verifier.engine.tokenizer.digest
    transcript = converse(verifier, drafter, **options)
    assert transcript.tokens == plain_reply(open_engine(target_path), **options)
    assert transcript.num_accepted > 30


def test_an_engine_may_change_threads_between_passes(open_engine, target_model):
    engine = open_engine(target_model)
    (whole,) = engine.forward([SequenceInput(0, [3, 4, 5])])
    for token in (3, 4, 5):
        with ThreadPoolExecutor(1) as thread:
            (output,) = thread.submit(engine.forward, [SequenceInput(1, [token])]).result()
    np.testing.assert_allclose(output.logits, whole.logits, atol=2e-4)


@pytest.mark.parametrize(
    ("engine", "message"),
    [("llama", "recurrent layers"), *((one, "is 'mamba'") for one in ("cpu", "torch", "mlx"))],
)
def test_a_recurrent_model_is_refused_with_the_reason(open_engine, tmp_path, engine, message):
    sizes = {"vocab_size": tiny.VOCAB_SIZE, "hidden_size": 32, "num_hidden_layers": 1}
    AutoModelForCausalLM.from_config(AutoConfig.for_model("mamba", **sizes)).save_pretrained(
        tmp_path
    )
    tiny.write_tokenizer(tmp_path)
    with pytest.raises(ModelError, match=message):
        open_engine(
            prepare(str(write_gguf(tmp_path) if engine == "llama" else tmp_path), engine=engine)
        )


def test_a_split_gguf_file_loads_from_any_part_if_all_are_there(open_engine, tmp_path):
    reference = write_family(tmp_path, "qwen3", **UNWINDOWED)
    write_gguf(tmp_path, split_max_tensors=10)
    *_, last = sorted(tmp_path.glob("m-*.gguf"))
    (output,) = open_engine(prepare(str(last))).forward([SequenceInput(0, [5, 6, 7])])
    expected = reference(torch.tensor([[5, 6, 7]])).logits[0, -1].detach()
    np.testing.assert_allclose(output.logits[0], expected, atol=1e-3)
    last.unlink()
    with pytest.raises(ModelError, match=f"{last.name} is missing"):
        prepare(str(min(tmp_path.glob("m-*.gguf"))))
