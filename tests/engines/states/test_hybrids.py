"""What a state asks of the cache, on every engine: going back, sharing, and little memory."""

import gc
import random
import tracemalloc

import numpy as np
import pytest

from edgespec import Client
from edgespec_engines.backends.llama import chains
from edgespec_engines.interface import SequenceInput
from edgespec_engines.states import cache, checkpoints
from edgespec_engines.tokenizer.folder_tokenizer import FolderTokenizer
from edgespec_protocols.draft.tree import DraftTree
from edgespec_protocols.errors import ModelError
from edgespec_protocols.wire.messages import ChatMessage, Generate, Started
from tests import tiny
from tests.engines.families import logits_of
from tests.engines.test_engine import grow, tokens_of
from tests.engines.test_families import (
    AS_GGUF,
    ENGINES,
    assert_trees_score_as_their_paths,
    grow_for,
    write_for,
)
from tests.harness import CHAT, Transcript, converse, make_drafter, make_verifier, spy_on


@pytest.fixture(scope="module", params=ENGINES)
def hybrid(request, tmp_path_factory):
    """The library's model, and the same on each engine in turn."""
    family, engine = "qwen3_5_text", request.param
    changes = AS_GGUF[family] if engine == "llama" else {}
    return write_for(tmp_path_factory.mktemp("hybrid"), family, engine, **changes)


@pytest.mark.parametrize("seed", range(2))
def test_states_stay_right_as_trees_grow_and_trunks_are_cut_and_forked(
    open_engine, hybrid, monkeypatch, seed
):
    monkeypatch.setattr(checkpoints, "STRIDE", 16)
    monkeypatch.setattr(chains, "MAX_RIDING_TOKENS", 3)
    reference, engine, rng = hybrid[0], open_engine(hybrid[1]), random.Random(seed)
    trunks, trees, num_resumed = [[], []], [DraftTree(), DraftTree()], 0
    for _ in range(120):
        number, action = rng.randrange(2), rng.random()
        trunk, tree, other = trunks[number], trees[number], trunks[1 - number]
        if trunk and (action < 0.15 or len(trunk) > 60):
            wanted = rng.choice([len(trunk), rng.randrange(len(trunk))])
            length = engine.rewind(number, wanted)
            assert length == wanted or length < wanted < len(trunk)
            num_resumed += 0 < length < len(trunk)
            trunks[number], trees[number] = trunk[:length], DraftTree()
        elif other and action < 0.22:
            engine.rewind(number, 0)
            length = engine.fork(1 - number, number, rng.choice([len(other), len(other) - 1]))
            trunks[number], trees[number] = other[:length], DraftTree()
        elif tree.num_nodes and (action < 0.6 or tree.num_nodes > 15):
            path = rng.choice(tree.root.descendants()).path()
            engine.keep(number, path)
            trunk += tokens_of(path[-1])
            tree.commit(*tokens_of(path[-1]))
        else:
            count = 0 if tree.num_nodes else rng.choice([1, 1, 9, *[0] * bool(trunk)])
            tokens = rng.choices([tiny.END_TOKEN, 5, 6, 7, 8, 9], k=count)
            nodes = grow_for(engine, tree, rng.randint(0 if tokens else 1, 4), rng)
            (output,) = engine.forward([SequenceInput(number, tokens, nodes)])
            trunk += tokens
            paths = [[]] * bool(tokens) + list(map(tokens_of, nodes))
            for path, row in zip(paths, output.logits, strict=True):
                np.testing.assert_allclose(row, logits_of(reference, trunk + path)[-1], atol=1e-3)
    assert num_resumed


def test_the_next_turn_does_not_compute_the_earlier_ones_again(open_engine, hybrid):
    """The reply comes back rewritten, as from a template that drops its thinking."""
    engine, chat = (
        open_engine(hybrid[1]),
        [ChatMessage("system", "Be brief, exact and polite, always."), *CHAT],
    )
    verifier, cold = make_verifier(engine), make_verifier(open_engine(hybrid[1]))
    (first,) = converse(verifier, None, chat, max_tokens=12).of(Started)
    ends = [n + 1 for n, token in enumerate(first.prompt_ids) if token == tiny.END_TOKEN]
    for turns, num_cached in (
        ([*chat, ChatMessage("assistant", "Noon."), ChatMessage("user", "Sure?")], ends[1]),
        ([chat[0], ChatMessage("user", "Tell me a joke.")], ends[0]),
    ):
        inputs = spy_on(engine)
        warm = converse(verifier, None, turns, max_tokens=12)
        (started,) = warm.of(Started)
        assert started.num_cached == num_cached
        assert sum(len(one.tokens) for one in inputs) == len(started.prompt_ids) - num_cached + 11
        assert warm.tokens == converse(cold, None, turns, max_tokens=12).tokens


def test_a_reply_resumes_from_before_the_end_of_its_cache(open_engine, hybrid):
    verifier, resumed = make_verifier(open_engine(hybrid[1])), Transcript([])
    whole = converse(verifier, max_tokens=20)
    ids, options = whole.of(Started)[0].prompt_ids, {"seed": 0, "max_tokens": 20}
    message = Generate(1, (), options, ids, tuple(whole.tokens[:8]))
    calibration = verifier.calibration.fork()
    verifier.submit(verifier.make_request(message, calibration, resumed.messages.append))
    while verifier.step():
        pass
    assert resumed.tokens == whole.tokens[8:]
    assert resumed.of(Started)[0].num_cached > 0


def test_a_hybrid_serves_and_drafts_from_a_cold_start(hybrid):
    """That includes the timing of passes, which the other tests leave out."""
    model = hybrid[1]
    path = str(model.path)
    engines = {"engine": model.engine, "draft_engine": model.engine}
    with Client(model=path, dtype="f32", draft=path, **engines) as client:
        reply = client.chat(CHAT[0].content, temperature=0, max_tokens=10)
    ids = [*FolderTokenizer(model.path if model.dtype else model.path.parent).encode_chat(CHAT)]
    expected = logits_of(hybrid[0], ids + reply.token_ids[:-1])[-10:].argmax(-1).tolist()
    assert (reply.token_ids, reply.stats.draft_problem) == (expected, None)


def test_a_hybrid_drafts(open_engine, hybrid):
    """For itself, but sampling: it cannot be wrong, so any miss would be a stale state."""
    verifier, drafter = make_verifier(open_engine(hybrid[1])), make_drafter(open_engine(hybrid[1]))
    options = {"temperature": 1, "max_tokens": 40}
    truth, hits, update = converse(verifier, **options).tokens, [], drafter.update

    def counting(tokens):
        for node, token in drafter.tree.root.verdicts(tokens):
            if children := node.children:
                hits.append(token == max(children, key=lambda one: children[one].chance))
        update(tokens)

    drafter.update = counting
    for lag in (0, 2):
        transcript = converse(verifier, drafter, lag=lag, **options)
        assert transcript.tokens == truth
        assert transcript.num_accepted > 15
    assert sum(hits) > 0.75 * len(hits) > 30


def test_a_planted_error_in_the_rollback_is_caught(open_engine, hybrid, monkeypatch):
    """A rejected node stays in the state, in place of an accepted one or after them."""
    keep = cache.StateCache.keep

    def keep_a_wrong_node(states, sequence, path):
        held = states.sequences[sequence]
        wrong = next(record for node, record in held.nodes.items() if node not in path)
        keep(states, sequence, path)
        held.accepted[-1] = held.accepted[-1][0], wrong

    def go_on_from_the_rejected(chain, length):
        chain._working = chain._working._replace(length=min(chain._working.length, length))
        return chain._working, length

    monkeypatch.setattr(cache.StateCache, "keep", keep_a_wrong_node)
    monkeypatch.setattr(chains.Chain, "_resumable", go_on_from_the_rejected)
    with pytest.raises((AssertionError, ModelError), match=r"Not equal to tolerance|A pass of"):
        assert_trees_score_as_their_paths(open_engine(hybrid[1]), hybrid[0])


@pytest.fixture
def large_states(open_engine, tmp_path):
    """An engine whose arrays Python can count, and the bytes of one state."""
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    _, model = write_for(tmp_path, "qwen3_5_text", "cpu", **sizes)
    engine = open_engine(model)
    tracemalloc.start()
    yield engine, 2 * 4 * 128 * 128 * 4
    tracemalloc.stop()


def test_memory_does_not_grow_by_a_state_for_each_node(large_states):
    engine, state_bytes = large_states
    engine.forward([SequenceInput(0, [5] * 20)])
    before = tracemalloc.get_traced_memory()[0]
    engine.forward([SequenceInput(0, [6], grow(DraftTree(), 40, random.Random(0)))])
    assert tracemalloc.get_traced_memory()[1] - before < 40 * state_bytes / 16


def test_checkpoints_are_bounded_and_go_with_their_sequences(large_states, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CHECKPOINTS", 6)
    engine, state_bytes = large_states
    for sequence in range(4):
        engine.forward([SequenceInput(sequence, [5, tiny.END_TOKEN] * 10 + [5])])
    assert round(tracemalloc.get_traced_memory()[0] / state_bytes) <= 4 + 6 + 1
    assert [engine.rewind(sequence, 20) for sequence in range(4)] == [20] * 4
    assert (engine.rewind(3, 19), engine.rewind(0, 19)) == (18, 0)
    for sequence in range(4):
        engine.rewind(sequence, 0)
    gc.collect()
    assert tracemalloc.get_traced_memory()[0] < state_bytes / 2
