"""Whatever is drafted, and however late, the reply is the one that plain decoding gives."""

import pytest

from tests import tiny
from tests.harness import (
    always_wrong,
    at_random,
    converse,
    make_drafter,
    make_verifier,
    perfect,
    plain_reply,
)

SETTINGS = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 0.8, "seed": 11},
    "truncated": {"temperature": 1.3, "seed": 12, "top_k": 20, "top_p": 0.9, "min_p": 0.02},
    "penalised": {
        "temperature": 0.5,
        "seed": 13,
        "repetition_penalty": 1.5,
        "presence_penalty": 0.7,
        "frequency_penalty": 0.4,
    },
}


@pytest.fixture(params=SETTINGS)
def options(request):
    return SETTINGS[request.param] | {"max_tokens": 100}


@pytest.fixture
def truth(verifier, options):
    reply = plain_reply(verifier.engine, **options)
    assert len(reply) == 100
    assert len(set(reply)) > 10, "a reply that loops would prove little"
    return reply


def test_without_a_drafter(verifier, options, truth):
    transcript = converse(verifier, **options)
    assert (transcript.tokens, transcript.num_drafted) == (truth, 0)


def test_with_a_good_drafter(verifier, open_engine, draft_path, options, truth):
    transcript = converse(verifier, make_drafter(open_engine(draft_path)), **options)
    assert transcript.tokens == truth
    assert 30 < transcript.num_accepted < transcript.num_drafted


def test_with_a_perfect_drafter(verifier, options, truth):
    transcript = converse(verifier, perfect(truth), **options)
    assert transcript.tokens == truth
    assert transcript.num_accepted == transcript.num_drafted > 80


def test_with_a_drafter_that_is_always_wrong(verifier, options, truth):
    transcript = converse(verifier, always_wrong(truth), **options)
    assert transcript.tokens == truth
    assert transcript.num_accepted == 0
    assert transcript.num_drafted > 300


def test_with_a_random_drafter(verifier, options, truth):
    transcript = converse(verifier, at_random(truth), **options)
    assert transcript.tokens == truth
    assert 0 < transcript.num_accepted < transcript.num_drafted


@pytest.mark.parametrize("lag", [1, 3])
def test_with_a_late_drafter(verifier, open_engine, draft_path, options, truth, lag):
    drafter = make_drafter(open_engine(draft_path))
    transcript = converse(verifier, drafter, lag=lag, proposals_per_pass=8, **options)
    assert transcript.tokens == truth
    assert transcript.num_accepted > 0


@pytest.mark.parametrize(("target_padding", "draft_padding"), [(56, 0), (0, 56)])
def test_with_differently_padded_output_layers(
    open_engine, make_gguf, options, target_padding, draft_padding
):
    target = open_engine(make_gguf(vocab_size=tiny.VOCAB_SIZE + target_padding))
    draft = open_engine(make_gguf(vocab_size=tiny.VOCAB_SIZE + draft_padding))
    assert target.tokenizer.digest == draft.tokenizer.digest
    transcript = converse(make_verifier(target), make_drafter(draft), **options)
    assert transcript.tokens == plain_reply(target, **options)
    assert transcript.num_accepted > 0
    assert (max(transcript.tokens) >= tiny.VOCAB_SIZE) == bool(target_padding)
