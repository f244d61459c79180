"""The verifier's real sources, on tiny models: exact, of use, and kept apart by key."""

import pytest

from edgespec_protocols.errors import ModelError
from edgespec_protocols.wire.messages import ChatMessage, Commit, Generate
from tests.harness import (
    CHAT,
    Transcript,
    converse,
    make_drafter,
    make_timeless_verifier,
    plain_reply,
    spy_on,
    submit,
)

CHATS = [[ChatMessage("user", text)] for text in ("One.", "And then two?", "3 " * 30)]


def drain(verifier):
    while verifier.step():
        pass


def ask_as(verifier, owner, **values):
    transcript, message = Transcript([]), Generate(0, CHAT, {"seed": 0, **values})
    send, calibration = transcript.messages.append, verifier.calibration.fork()
    verifier.submit(verifier.make_request(message, calibration, send, owner))
    drain(verifier)
    return transcript


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_drafts_from_both_sides_change_no_token(open_engine, target_model, draft_path, temperature):
    verifier = make_timeless_verifier(
        open_engine(target_model), draft_engine=open_engine(draft_path)
    )
    options = {"temperature": temperature, "max_tokens": 40, "frequency_penalty": 0.2}
    transcript = converse(verifier, make_drafter(open_engine(draft_path)), lag=2, **options)
    assert transcript.tokens == plain_reply(verifier.engine, **options)
    assert 10 < transcript.num_accepted < transcript.num_drafted


@pytest.mark.parametrize("source", ["recycling", "retrieval"])
def test_what_one_key_has_taught_it_serves_that_key_alone(open_engine, target_path, source):
    verifier = make_timeless_verifier(open_engine(target_path), [source])
    first, again, other = (ask_as(verifier, key, temperature=0, max_tokens=40) for key in "aab")
    assert first.tokens == again.tokens == other.tokens
    assert again.num_accepted > 1.5 * first.num_accepted
    assert other.num_accepted <= first.num_accepted + 1  # calibration is shared, and holds no text


def test_its_draft_model_s_cache_serves_one_key_alone(open_engine, target_path, draft_path):
    draft = open_engine(draft_path)
    verifier, inputs = (
        make_timeless_verifier(open_engine(target_path), ["model"], draft),
        spy_on(draft),
    )
    counts = []
    for key in "aab":
        inputs.clear()
        ask_as(verifier, key, temperature=0, max_tokens=4)
        counts.append(len(inputs[0].tokens))
    assert counts[1] == 1 < 20 < counts[0] == counts[2]


def test_one_pass_of_its_draft_model_serves_all_requests(open_engine, target_path, draft_path):
    draft, widths = open_engine(draft_path, cache_tokens=1024), []
    forward = draft.forward
    draft.forward = lambda inputs: widths.append(len(inputs)) or forward(inputs)
    verifier = make_timeless_verifier(open_engine(target_path, cache_tokens=1024), ["model"], draft)
    transcripts = [submit(verifier, chat, max_tokens=60)[1] for chat in CHATS]
    drain(verifier)
    for chat, transcript in zip(CHATS, transcripts, strict=True):
        assert transcript.tokens == plain_reply(verifier.engine, chat, max_tokens=60)
        assert transcript.num_accepted > 10
    assert widths.count(len(CHATS)) > 5


def test_more_requests_than_it_has_room_for_take_turns(open_engine, target_path, draft_path):
    draft = open_engine(draft_path, max_sequences=1)
    verifier = make_timeless_verifier(open_engine(target_path), ["model"], draft)
    (cancelled, _), (_, transcript) = (submit(verifier, chat, max_tokens=60) for chat in CHATS[:2])
    while len(cancelled.tree.committed) < 10:
        verifier.step()
    assert transcript.num_drafted == 0
    cancelled.cancel()
    drain(verifier)
    assert transcript.tokens == plain_reply(verifier.engine, CHATS[1], max_tokens=60)
    assert transcript.num_accepted > 10


def test_a_failed_pass_of_its_draft_model_costs_no_reply_and_no_later_drafts(
    open_engine, target_path, draft_path
):
    draft = open_engine(draft_path)
    verifier, forward = (
        make_timeless_verifier(open_engine(target_path), ["model"], draft),
        draft.forward,
    )

    def failing(inputs):
        forward(inputs)
        raise ModelError("Out of memory.")

    draft.forward = failing
    failed = converse(verifier, max_tokens=30)
    draft.forward = forward
    later = converse(verifier, max_tokens=30)
    assert failed.tokens == later.tokens == plain_reply(verifier.engine, max_tokens=30)
    assert failed.num_drafted == 0 < later.num_accepted


def test_its_sources_keep_to_the_grammar_and_draft_what_it_forces(
    open_engine, target_path, draft_path
):
    options = {"regex": "[0-9]{3}: that is all there is to say", "max_tokens": 60}
    engine = open_engine(target_path)
    plain = converse(make_timeless_verifier(engine, ()), **options)
    inputs = spy_on(engine)
    drafted = converse(
        make_timeless_verifier(engine, draft_engine=open_engine(draft_path)), **options
    )
    assert drafted.tokens == plain.tokens
    assert len(drafted.of(Commit)) < len(plain.tokens) / 3
    scored = b"".join(
        engine.tokenizer.reply_bytes(node.token) for one in inputs for node in one.nodes
    )
    assert set(scored) <= set(b"0123456789: that is all there is to say")


def test_a_report_says_what_the_verifier_would_have_guessed_by_itself(open_engine, target_path):
    def local_share(verifier, drafter):
        reports = [one.report for one in converse(verifier, drafter, max_tokens=60).of(Commit)]
        return sum(one.local_accepted for one in reports) / sum(
            one.expected_accepted for one in reports
        )

    verifier = make_timeless_verifier(open_engine(target_path))
    assert local_share(verifier, make_drafter(open_engine(target_path))) < 0.5
    assert local_share(verifier, None) == pytest.approx(1)
