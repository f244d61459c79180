"""Each head on a verifier. Its weights are random, so its guesses are mostly wrong."""

import numpy as np
import pytest

from edgespec_engines.heads.head import HeadInput
from edgespec_engines.heads.tuning import HeadTuning
from edgespec_engines.interface import SequenceInput
from edgespec_protocols.wire.messages import ChatMessage, Commit, Started
from tests.engines.heads.driving import TOLERANCE, beside, make_eager_verifier
from tests.harness import (
    at_random,
    converse,
    make_timeless_verifier,
    plain_reply,
    submit,
)

CHATS = [[ChatMessage("user", f"Count to {number}.")] for number in range(3)]


@pytest.fixture
def serve_head(open_engine, pair, caplog):
    """Returns a verifier whose head always pays, and the inputs of each of the head's passes."""

    def serve(engine_name="cpu"):
        engine = open_engine(beside(*pair, engine=engine_name))
        passes, guess = [], engine.head.guess
        engine.head.guess = lambda inputs: passes.append(inputs) or guess(inputs)
        return make_eager_verifier(engine), passes

    yield serve
    assert [one.getMessage() for one in caplog.get_records("call") if one.exc_info] == []


def run_all(verifier, chats, **options):
    transcripts = [submit(verifier, chat, **options)[1] for chat in chats]
    while verifier.step():
        pass
    return transcripts


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_requests_share_its_passes_and_get_plain_decoding_s_tokens(
    serve_head, engine_name, temperature
):
    verifier, passes = serve_head(engine_name)
    options = {"temperature": temperature, "max_tokens": 8, "presence_penalty": 0.2}
    for chat, transcript in zip(CHATS, run_all(verifier, CHATS, **options), strict=True):
        assert transcript.tokens == plain_reply(verifier.engine, chat, **options)
        assert transcript.num_drafted > 0
    assert max(map(len, passes)) == len(CHATS)


def test_it_guesses_below_the_device_s_nodes_too(serve_head):
    (verifier, passes), options = serve_head(), {"temperature": 0, "max_tokens": 24}
    truth = plain_reply(verifier.engine, **options)
    assert converse(verifier, at_random(truth), **options).tokens == truth
    assert any(node.parent for inputs in passes for one in inputs for node in one.nodes)


def test_it_follows_a_grammar_that_forbids_its_best_tokens(serve_head, engine_name, monkeypatch):
    monkeypatch.setattr(HeadTuning, "NUM_FETCHED", 1)
    verifier, _ = serve_head(engine_name)
    options = {"temperature": 0, "max_tokens": 12, "regex": "[ -/]{20}"}
    plain = converse(make_timeless_verifier(verifier.engine, ()), **options)
    drafted = converse(verifier, **options)
    assert (drafted.tokens, plain.num_drafted) == (plain.tokens, 0)
    # The first token goes without drafts, and so does the last.
    assert all(commit.report.expected_accepted > 0.3 for commit in drafted.of(Commit)[1:-1])


def test_from_a_cached_prefix_and_after_a_preemption_it_guesses_as_from_a_fresh_start(
    serve_head, open_engine, pair
):
    (verifier, _), fresh = serve_head(), open_engine(beside(*pair))
    engine, batch, options = verifier.engine, verifier.batch, {"temperature": 0, "max_tokens": 12}
    opening = [ChatMessage("system", "Be brief.")]
    converse(verifier, chat=opening + CHATS[0], **options)
    request, transcript = submit(verifier, opening + CHATS[1], **options)
    guess, found, expected = engine.head.guess, [], []

    def beside_a_fresh_one(inputs):
        guesses, root = guess(inputs), request.tree.root
        if inputs[0].nodes[0] is root:
            fresh.forward([SequenceInput(0, request.token_ids[:-1])])
            expected.extend(fresh.head.guess([HeadInput(fresh.sequences[0], [root], {})]))
            found.append(guesses[0])
            fresh.rewind(0, 0)
        return guesses

    engine.head.guess = beside_a_fresh_one
    while len(found) < 3:
        verifier.step()
    batch.preempt(request)  # between two of the head's passes
    verifier.forget()
    while verifier.step():
        pass
    assert transcript.of(Started)[0].num_cached > 0
    assert transcript.tokens == plain_reply(engine, opening + CHATS[1], **options)
    assert len(found) > 5
    found, expected = ([one.logits for one in guesses] for guesses in (found, expected))
    np.testing.assert_allclose(found, expected, rtol=0, atol=TOLERANCE)
