import numpy as np
import pytest
from scipy.special import log_softmax

from edgespec_engines.interface import SequenceInput
from edgespec_protocols.errors import BusyError, RequestError
from edgespec_protocols.wire.messages import ChatMessage, Commit, Refused, Started
from edgespec_server.verify.batching.queue import MAX_QUEUED_REQUESTS
from tests import tiny
from tests.harness import (
    CHAT,
    Scripted,
    at_random,
    chain,
    converse,
    make_verifier,
    perfect,
    plain_reply,
    spy_on,
    submit,
)

OPTIONS = {"temperature": 0.8, "max_tokens": 40}
LONG_CHAT = [ChatMessage("user", "abc " * 40)]


@pytest.fixture
def truth(verifier):
    return plain_reply(verifier.engine, **OPTIONS)


def one_shot(verifier, tokens):
    return b"".join(map(verifier.engine.tokenizer.reply_bytes, tokens)).decode(errors="replace")


def test_an_end_token_inside_an_accepted_run_ends_text_counts_and_cache(verifier, truth):
    assert truth.index(truth[4]) == 4
    verifier.engine.tokenizer.end_tokens = frozenset({tiny.END_TOKEN, truth[4]})
    transcript = converse(verifier, perfect(truth), **OPTIONS)
    assert (transcript.tokens, transcript.reason) == (truth[:5], "stop")
    assert (transcript.num_accepted, transcript.num_drafted) == (4, 6)
    assert transcript.text == one_shot(verifier, truth[:4])

    cached = [*transcript.of(Started)[0].prompt_ids, *truth[:4]]
    (warm,) = verifier.engine.forward([SequenceInput(0, [9])])
    (cold,) = verifier.engine.forward([SequenceInput(1, [*cached, 9])])
    np.testing.assert_allclose(warm.logits, cold.logits, atol=2e-4)


def test_a_rejected_end_token_ends_nothing(verifier, truth):
    drafter = Scripted(lambda reply: chain(len(reply), [tiny.END_TOKEN]))
    transcript = converse(verifier, drafter, **OPTIONS)
    assert (transcript.tokens, transcript.reason) == (truth, "length")
    assert transcript.num_drafted > 30


@pytest.mark.parametrize("max_tokens", range(1, 10))
def test_max_tokens_is_never_overshot(verifier, truth, max_tokens):
    transcript = converse(verifier, perfect(truth), **OPTIONS | {"max_tokens": max_tokens})
    assert (transcript.tokens, transcript.reason) == (truth[:max_tokens], "length")


def test_a_full_context_ends_with_length(open_engine, target_path, truth):
    transcript = converse(make_verifier(open_engine(target_path, 50)), perfect(truth), **OPTIONS)
    room = 50 - len(transcript.of(Started)[0].prompt_ids)
    assert (transcript.tokens, transcript.reason) == (truth[:room], "length")


def test_deltas_join_to_the_one_shot_decoding(verifier, truth):
    assert converse(verifier, at_random(truth), **OPTIONS).text == one_shot(verifier, truth)


def test_a_stop_string_ends_the_reply_at_the_same_token_with_and_without_drafts(verifier, truth):
    text = one_shot(verifier, truth)
    for start in range(5, 15):
        stop = text[start : start + 4]
        plain = converse(verifier, **OPTIONS, stop=[stop])
        drafted = converse(verifier, perfect(truth), **OPTIONS, stop=[stop])
        assert (drafted.text, drafted.reason) == (text[: text.index(stop)], "stop")
        assert drafted.tokens == plain.tokens


def test_logprobs_are_the_target_s_for_every_token(verifier, truth):
    transcript = converse(verifier, perfect(truth), **OPTIONS, logprobs=3)
    reported = [one for commit in transcript.of(Commit) for one in commit.logprobs]
    pending = transcript.of(Started)[0].prompt_ids
    for token, one in zip(truth, reported, strict=True):
        expected = log_softmax(verifier.engine.forward([SequenceInput(1, pending)])[0].logits[0])
        assert one.logprob == pytest.approx(expected[token], abs=1e-3)
        assert [other.token_id for other in one.top] == np.argsort(-expected)[:3].tolist()
        pending = [token]


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        ([ChatMessage("user", "x" * 300)], "has 318 tokens, and the context holds 256"),
        ([ChatMessage("user", "x" * 10**6)], "has 1000004 characters"),
        ([ChatMessage("", "")] * 4097, "4097 messages"),
        ([], "empty"),
    ],
)
def test_an_unusable_prompt_is_refused(verifier, chat, message):
    with pytest.raises(RequestError, match=message):
        submit(verifier, chat)


@pytest.mark.parametrize(
    "second_chat",
    [CHAT, [*CHAT, ChatMessage("assistant", "Noon."), *CHAT], [ChatMessage("user", "Tell us.")]],
    ids=["regenerated", "continued", "edited"],
)
def test_a_warm_reply_equals_a_cold_one_and_skips_the_shared_prefix(verifier, truth, second_chat):
    first = converse(verifier, perfect(truth), **OPTIONS).of(Started)[0].prompt_ids
    cold = plain_reply(verifier.engine, second_chat, **OPTIONS)
    inputs = spy_on(verifier.engine)
    warm = converse(verifier, None, second_chat, **OPTIONS)
    (started,) = warm.of(Started)
    shared = next((i for i, t in enumerate(first) if t != started.prompt_ids[i]), len(first))
    assert warm.tokens == cold
    assert started.num_cached == min(shared, len(started.prompt_ids) - 1) > 5
    assert inputs[0].tokens[:4] == list(started.prompt_ids[started.num_cached :][:4])


@pytest.mark.parametrize("num_steps", [0, 1, 12], ids=["queued", "prefill", "decoding"])
def test_a_cancel_costs_no_further_pass_and_spares_the_next_request(verifier, truth, num_steps):
    request, cancelled = submit(verifier, LONG_CHAT, **OPTIONS)
    for _ in range(num_steps):
        verifier.step()
    assert bool(cancelled.tokens) == (num_steps == 12)
    inputs = spy_on(verifier.engine)
    request.cancel()
    assert not verifier.step()
    assert (cancelled.reason, inputs) == ("cancelled", [])
    assert converse(verifier, **OPTIONS).tokens == truth


def test_a_failing_pass_fails_its_request_alone(verifier, truth, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(verifier.engine, "keep", lambda *_: 1 / 0)
        (refusal,) = converse(verifier, perfect(truth), **OPTIONS).of(Refused)
    assert refusal.code == "internal"
    assert "division" not in refusal.message
    assert converse(verifier, **OPTIONS).tokens == truth


def test_the_queue_is_bounded(verifier):
    for _ in range(MAX_QUEUED_REQUESTS):
        submit(verifier)
    with pytest.raises(BusyError):
        submit(verifier)


def test_the_next_turn_reuses_the_accepted_drafts_of_the_last_reply(verifier, truth):
    first = converse(verifier, at_random(truth), **OPTIONS).of(Started)[0].prompt_ids
    # A random model's bytes do not survive being text, so the next prompt is given as ids.
    verifier.engine.tokenizer.encode_chat = lambda *_: [*first, *truth, *first]
    cold = plain_reply(verifier.engine, **OPTIONS)
    warm = converse(verifier, **OPTIONS)
    assert (warm.tokens, warm.of(Started)[0].num_cached) == (cold, len(first) + len(truth) - 1)


def test_a_token_that_only_the_tokenizer_knows_is_refused(verifier):
    verifier.engine.tokenizer.encode_chat = lambda *_: [5, tiny.VOCAB_SIZE]
    with pytest.raises(RequestError, match=f"no token {tiny.VOCAB_SIZE}"):
        submit(verifier)
