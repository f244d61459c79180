"""Each family on each engine, against transformers, and each engine drafting for each other."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from edgespec_engines.interface import SequenceInput
from edgespec_engines.loading import prepare
from edgespec_engines.models.config.families import FAMILIES
from edgespec_protocols.draft.tree import DraftTree
from edgespec_protocols.errors import ModelError
from edgespec_protocols.wire.messages import ChatMessage, Started
from tests import tiny
from tests.engines.families import logits_of, write_family
from tests.engines.ggufs import write_gguf
from tests.engines.test_engine import grow, tokens_of
from tests.harness import (
    always_wrong,
    at_random,
    converse,
    make_drafter,
    make_verifier,
    plain_reply,
    submit,
)

ENGINES = ["cpu", "llama", "torch", "mlx"]
# As these families are released: with no window, which llama.cpp does not apply to them.
UNWINDOWED = {"use_sliding_window": False, "layer_types": ["full_attention"] * 2}
AS_GGUF = {
    "qwen3_5_text": {
        "linear_num_key_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
    "lfm2": {"conv_bias": False},
}
CASES = [
    *((family, engine, {}) for engine in ("cpu", "torch", "mlx") for family in FAMILIES[engine]),
    ("llama", "cpu", {"attention_bias": True, "mlp_bias": True, "hidden_size": 72}),
    ("qwen2", "cpu", {"tie_word_embeddings": True}),
    ("qwen3_5_text", "cpu", {"linear_value_head_dim": 72, "attention_bias": True}),
    ("gemma3_text", "mlx", {"hidden_size": 72}),  # whose root bf16 cannot hold
    *((family, "llama", {}) for family in ("llama", "gemma2", "gemma3_text")),
    *((family, "llama", UNWINDOWED) for family in ("qwen2", "qwen3")),
    *((family, "llama", changes) for family, changes in AS_GGUF.items()),
    ("mistral", "llama", {"sliding_window": None}),
    ("mamba", "llama", {"intermediate_size": 128}),  # which has no attention at all
]


def write_for(folder, family, engine, **changes):
    """Returns the library's model, and the same prepared for an engine."""
    reference = write_family(folder, family, **changes)
    is_gguf = engine == "llama" and family not in FAMILIES["llama"]
    return reference, prepare(str(write_gguf(folder) if is_gguf else folder), "f32", engine=engine)


def grow_for(engine, tree, count, rng):
    if engine.capacity.has_branches:
        return grow(tree, count, rng)
    nodes = [[tree.root, *tree.root.descendants()][-1]]
    for _ in range(count):
        nodes.append(tree.add(nodes[-1], rng.randrange(tiny.VOCAB_SIZE), 1))
    return nodes[1:]


def assert_trees_score_as_their_paths(engine, reference, tolerance=1e-3):
    """Two sequences longer than any window, each with a tree, of which a part is accepted."""
    rng, trunks = random.Random(0), [[], []]
    for lengths in ([13, 18], [1, 1]):
        inputs = [
            SequenceInput(
                n, rng.choices(range(200), k=length), grow_for(engine, DraftTree(), 6, rng)
            )
            for n, length in enumerate(lengths)
        ]
        for trunk, one, output in zip(trunks, inputs, engine.forward(inputs), strict=True):
            trunk += one.tokens
            for leaf in (node for node in one.nodes if not node.children):
                rows = [0, *(1 + one.nodes.index(node) for node in leaf.path())]
                expected = logits_of(reference, trunk + tokens_of(leaf))[-len(rows) :]
                np.testing.assert_allclose(output.logits[rows], expected, atol=tolerance)
            engine.keep(one.sequence, one.nodes[3].path())
            trunk += tokens_of(one.nodes[3])
            assert engine.rewind(one.sequence, len(trunk)) == len(trunk)
    for sequence in (0, 1):
        engine.rewind(sequence, 0)


@pytest.mark.parametrize(("family", "engine", "changes"), CASES, ids=str)
def test_a_family_is_exact_past_its_window_after_preemption_and_in_company(
    open_engine, tmp_path, family, engine, changes
):
    reference, model = write_for(tmp_path, family, engine, **changes)
    # llama.cpp takes Gemma's GELU from a table of 16-bit floats.
    tolerance = 2e-2 if engine == "llama" and "gemma" in family else 1e-3
    engine, options = open_engine(model), {"temperature": 0, "max_tokens": 20}
    assert_trees_score_as_their_paths(engine, reference, tolerance)

    verifier = make_verifier(engine)
    plain = converse(verifier, **options)
    truth, prompt_ids = plain.tokens, plain.of(Started)[0].prompt_ids
    assert logits_of(reference, [*prompt_ids, *truth[:-1]])[-20:].argmax(-1).tolist() == truth
    assert converse(verifier, always_wrong(truth), **options).tokens == truth

    submit(verifier, [ChatMessage("user", "Hi")], max_tokens=10)
    (request, transcript), drafter = submit(verifier, **options), at_random(truth)
    while verifier.step():
        if not request.finish_reason and request.tree.committed:
            request.receive(drafter._draft(request.tree.committed))
            if len(request.tree.committed) > 4 * (1 + verifier.batch.num_preemptions):
                verifier.batch.preempt(request)
                if verifier.batch.num_preemptions == 2:  # as when another needs its room
                    verifier.forget()
    assert transcript.tokens == truth
    assert verifier.batch.num_preemptions >= 2
    assert transcript.num_drafted > transcript.num_accepted > 0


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


@pytest.mark.parametrize("engine", ["cpu", "torch", "mlx"])
@pytest.mark.parametrize("family", ["mamba", "jamba"])
def test_elsewhere_mamba_1_is_refused_by_its_config_with_advice_that_works(
    tmp_path, family, engine
):
    AutoConfig.for_model(family).save_pretrained(folder := tiny.write_model(tmp_path / "tiny"))
    with pytest.raises(ModelError, match=r"cannot run .*GGUF file of it"):
        prepare(str(folder), engine=engine)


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
