"""Retrieval at either end, and the draft model that a verifier recommends."""

import json
from unittest.mock import patch

import pytest

from edgespec import Client
from edgespec._draft.drafter import Drafter
from edgespec._draft.sources import make_sources
from edgespec._runtime import device, pairing
from edgespec_engines.draft.draft_model import DraftModel
from edgespec_engines.loading import prepare
from edgespec_engines.models.catalog import recommend_draft
from edgespec_protocols.draft.retrieval import History, Retrieval
from edgespec_protocols.wire.messages import ChatMessage, Commit
from tests import tiny
from tests.harness import (
    FlatCost,
    converse,
    make_drafter,
    make_timeless_verifier,
    make_verifier,
    plain_reply,
    script,
    spy_on,
)
from tests.pretend import pretend_missing

TEXT = "A quick brown fox jumps over my lazy dog, 0123456789 ABCDEFGHIJKLMNOPQRSTUVWXYZ!"
LOOPING = {"temperature": 0.05, "max_tokens": 200, "presence_penalty": -2}


@pytest.mark.parametrize("has_model", [False, True])
def test_retrieval_changes_no_token(verifier, open_engine, draft_path, has_model):
    drafter = Drafter([Retrieval()])
    if has_model:
        drafter = make_drafter(open_engine(draft_path), retrieves=True)
    transcript = converse(verifier, drafter, **LOOPING)
    assert transcript.tokens == plain_reply(verifier.engine, **LOOPING)
    assert 10 < transcript.num_accepted < transcript.num_drafted


@pytest.mark.parametrize(
    ("draft", "on_verifier"), [("retrieval", False), ("./missing", False), (None, True)]
)
def test_an_edit_takes_few_passes_without_any_model(start_daemon, verifier, draft, on_verifier):
    verifier = make_verifier(verifier.engine, ["retrieval"] * on_verifier)
    script(verifier, edited := TEXT.replace("lazy", "idle"))
    spy_on(verifier.engine, delay_s=0.02)
    with Client(start_daemon(verifier), draft=draft) as client:
        stream = client.stream(TEXT)
        states = {stream.reply.stats.state for _ in stream}
    assert (stream.reply.text, "retrieving" in states) == (edited, True)
    assert stream.reply.stats.verify_passes < len(edited) / 2


@pytest.mark.parametrize("on_verifier", [False, True])
def test_a_prediction_with_a_mistake_is_drafted_and_changes_no_token(
    start_daemon, verifier, on_verifier
):
    verifier = make_timeless_verifier(verifier.engine, ["retrieval"] * on_verifier)
    script(verifier, TEXT)
    spy_on(verifier.engine, delay_s=0.06)  # in which a busy device still gets its drafts there
    with Client(start_daemon(verifier), draft=None if on_verifier else "retrieval") as client:
        reply = client.chat("Hi", prediction=TEXT.replace("lazy", "very sleepy"))
    assert reply.token_ids == [*verifier.engine.tokenizer.encode(TEXT), tiny.END_TOKEN]
    assert reply.stats.verify_passes < len(TEXT) / 3


def test_a_client_repeats_its_earlier_reply_in_few_passes_and_no_other_does(url, verifier):
    spy_on(verifier.engine, delay_s=0.02)
    options = {"temperature": 0, "max_tokens": 60}
    with Client(url, draft="retrieval") as client, Client(url, draft="retrieval") as other:
        first, again, apart = (one.chat("Hi", **options) for one in (client, client, other))
    plain = plain_reply(verifier.engine, [ChatMessage("user", "Hi")], **options)
    assert first.token_ids == again.token_ids == apart.token_ids == plain
    assert again.stats.accepted_tokens > 30
    assert max(first.stats.accepted_tokens, apart.stats.accepted_tokens) < 20


def test_a_client_remembers_even_the_last_tokens_of_a_reply(url, verifier):
    script(verifier, TEXT)
    with Client(url, draft="retrieval") as client, patch.object(History, "add_reply") as add_reply:
        spy_on(verifier.engine, delay_s=0.01)
        reply = client.chat(TEXT)
    (_, text), _ = add_reply.call_args
    assert text[-len(reply.token_ids) :] == reply.token_ids


@pytest.mark.parametrize("side", ["verifier", "device", "device with another tokenizer"])
def test_a_file_that_comes_back_escaped_is_drafted(
    verifier, open_engine, draft_path, make_gguf, side
):
    file = "".join(f'{one}="{one.upper()}"\n\t' for one in "abcdefghijkl")
    chat, escaped = [ChatMessage("user", file)], json.dumps(file)
    verifier = make_timeless_verifier(verifier.engine, ["retrieval"] * (side == "verifier"))
    script(verifier, escaped)
    path = draft_path if side == "device" else make_gguf(merges=["Ġ t", "o r", "a n", "e e", "h e"])
    model = DraftModel(open_engine(path), FlatCost(3))

    def run():
        own = [one for one in make_sources(model) if isinstance(one, Retrieval)]
        return converse(verifier, None if side == "verifier" else Drafter(own), chat)

    with patch("edgespec_protocols.draft.retrieval.history.respell", return_value=()):
        without = run()
    verifier.sources.history = History()
    transcript = run()
    assert transcript.tokens == without.tokens
    assert transcript.text == escaped
    assert 2 * len(transcript.of(Commit)) < len(without.of(Commit))


def test_nothing_is_drafted_unless_it_is_asked_for(url, verifier):
    script(verifier, TEXT)
    with Client(url, draft=None) as client:
        assert client.chat(TEXT).stats.drafted_tokens == 0


@pytest.fixture
def fetched(monkeypatch, draft_path):
    names = []

    def fetch(name, *_, **__):
        names.append(name)
        return prepare(str(draft_path))

    monkeypatch.setattr(device, "prepare", fetch)
    monkeypatch.setattr(pairing, "find_cached", lambda name: name == "owner/cached")
    return names


@pytest.mark.parametrize(
    ("name", "answer", "problem"),
    [
        ("owner/cached", None, None),
        ("owner/new:Q8_0", True, None),
        ("owner/new", False, "not downloaded"),
        ("owner/new", None, "not downloaded"),
        ("/models/x.gguf", True, "not a model on the hub"),
        ("../x", True, "not a model on the hub"),
    ],
)
def test_a_recommended_model_is_downloaded_only_with_consent(
    start_daemon, verifier, fetched, name, answer, problem
):
    url = start_daemon(make_verifier(verifier.engine, recommended_draft=name))
    with Client(
        url, confirm=None if answer is None else lambda asked: asked == name and answer
    ) as client:
        assert fetched == ([] if problem else [name])
        assert problem in client.draft_problem if problem else client.draft_problem is None
        assert client.chat("Hi", max_tokens=2).finish_reason == "length"


@pytest.mark.parametrize(
    ("name", "stand_in"),
    [
        ("Qwen/Qwen3-0.6B-GGUF:Q8_0", "Qwen/Qwen3-0.6B"),
        ("ggml-org/gemma-3-270m-it-GGUF:Q8_0", None),  # whose safetensors need torch or MLX
        ("owner/unknown:Q8_0", None),
    ],
)
def test_without_llama_a_recommended_gguf_file_gives_way(
    start_daemon, verifier, fetched, monkeypatch, caplog, name, stand_in
):
    url, asked = start_daemon(make_verifier(verifier.engine, recommended_draft=name)), []
    monkeypatch.setattr(pairing, "is_installed", lambda _: False)
    pretend_missing(monkeypatch, "torch", "mlx")
    with Client(url, confirm=lambda model: not asked.append(model)) as client:
        assert asked == fetched == ([stand_in] if stand_in else [])
        assert "Install it with: " in (caplog.text if stand_in else client.draft_problem)
        assert client.chat("Hi", max_tokens=2).finish_reason == "length"


def test_a_stand_in_that_is_here_is_kept_once_llama_is_installed(monkeypatch):
    gguf, stand_in = "Qwen/Qwen3-0.6B-GGUF:Q8_0", "Qwen/Qwen3-0.6B"
    monkeypatch.setattr(pairing, "is_installed", lambda _: True)
    for downloaded, chosen in ([], gguf), ([stand_in], stand_in), ([stand_in, gguf], gguf):
        monkeypatch.setattr(pairing, "find_cached", downloaded.__contains__)
        assert pairing.runnable_form(gguf) == chosen


def test_a_vocabulary_is_recognised_whatever_the_model_is_called():
    pieces = [b""] * 151_936
    assert recommend_draft(pieces) is recommend_draft([]) is None
    pieces[151644] = b"<|im_start|>"
    assert "Qwen2.5" in recommend_draft(pieces)
    pieces[151667] = b"<think>"
    assert "Qwen3" in recommend_draft(pieces)
    assert "gemma-3" in recommend_draft([b"a", b"<|turn>"])  # bridged, so at any id


def test_a_grammar_may_allow_nothing_that_the_draft_model_can_write(
    verifier, open_engine, make_gguf
):
    drafter = make_drafter(open_engine(make_gguf(merges=["Ġ t", "h e", "o r", "a n", "e e"])))
    options = {"grammar": "start: /[a-z]{3}/ <[263]> /[a-z]{10}/", "top_p": 0.9, "max_tokens": 20}
    transcript = converse(verifier, drafter, **options)
    assert transcript.tokens == converse(verifier, **options).tokens
    assert transcript.num_drafted > 0
