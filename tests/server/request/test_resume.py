"""A verifier goes on from ids alone."""

import shutil

import pytest

from edgespec_engines.loading import prepare
from edgespec_protocols.errors import RequestError
from edgespec_protocols.wire.messages import Generate, Infill, Started
from edgespec_server.request.request import Request
from tests import tiny
from tests.harness import Transcript, converse, make_verifier, script

OPTIONS = {"seed": 0, "temperature": 1.5, "max_tokens": 24, "presence_penalty": 1.0}


def resume(verifier, prompt_ids, reply_ids, **options):
    transcript, engine = Transcript([]), verifier.engine
    message = Generate(0, (), OPTIONS | options, tuple(prompt_ids), tuple(reply_ids))
    length, calibration = engine.capacity.context_length, verifier.calibration.fork()
    verifier.submit(
        Request(message, engine.tokenizer, length, calibration, transcript.messages.append)
    )
    while verifier.step():
        pass
    return transcript


@pytest.mark.parametrize("stops", [False, True])
def test_a_reply_resumes_after_any_token_with_no_text_lost_or_doubled(verifier, stops):
    text = converse(verifier, **OPTIONS).text
    options = {"stop": [text[3:7] + "never", *([text[12:16]] if stops else [])]}
    whole = converse(verifier, **OPTIONS, **options)
    assert whole.reason == ("stop" if stops else "length")
    for count in range(len(whole.tokens) + 1):
        verifier.forget()
        before = Transcript(whole.messages[: count + 1])
        rest = resume(verifier, whole.of(Started)[0].prompt_ids, before.tokens, **options)
        assert before.tokens + rest.tokens == whole.tokens
        assert (before.text + rest.text, rest.reason) == (whole.text, whole.reason)


@pytest.mark.parametrize(
    ("prompt_ids", "reply_ids", "complaint"),
    [
        ([5, 9999], [], "no token 9999"),
        ([5], [9999], "no token 9999"),
        ([5], [5] * 25, "ends after 24"),
        ([5], [tiny.END_TOKEN, 5], "ends after 1"),
        ([5] * 300, [], "300 tokens"),
        ([], [5], "empty"),
    ],
)
def test_ids_that_no_reply_could_have_are_refused(verifier, prompt_ids, reply_ids, complaint):
    with pytest.raises(RequestError, match=complaint):
        resume(verifier, prompt_ids, reply_ids)


def test_a_fingerprint_follows_the_weights_and_not_their_place(target_folder, tmp_path):
    def of(folder, dtype="f32", engine="torch"):
        return prepare(str(folder), dtype, engine=engine).fingerprint

    copy = shutil.copytree(target_folder, tmp_path / "copy")
    assert of(target_folder) == of(copy) == of(copy, engine="llama")
    tuned = tiny.write_model(tmp_path / "tiny", noise=1e-3)
    assert (
        len({of(copy), of(tuned), of(copy, "bf16"), of(copy, "q8"), of(copy, "q8", "llama")}) == 5
    )


def test_a_gap_that_is_being_filled_still_ends_at_a_marker(open_engine, make_gguf):
    markers = dict.fromkeys(["<PRE>", "<SUF>", "<MID>"], False)
    verifier, transcript = make_verifier(open_engine(make_gguf(added=markers))), Transcript([])
    script(verifier, "ab<PRE>cd")
    begun = tuple(verifier.engine.tokenizer.encode("a"))
    message = Generate(0, (), {"seed": 0}, (5, 6), begun, "", infill=Infill())
    verifier.submit(
        verifier.make_request(message, verifier.calibration, transcript.messages.append)
    )
    while verifier.step():
        pass
    assert (transcript.text, transcript.reason) == ("b", "stop")
