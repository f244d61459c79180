"""What is reported per token spells the text that it goes out with, and nothing else."""

import pytest

from edgespec import Chunk, Logprobs
from edgespec._gateway.text_logprobs import TextLogprobs
from tests.edgespec.gateway.sdks import WEATHER, post

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "the in"}}\n</tool_call>'


def spelled(logprobs):
    return b"".join(bytes(one["bytes"]) for one in (logprobs or {}).get("content", ())).decode()


@pytest.mark.parametrize(
    ("said", "more", "text"),
    [
        ("think\n</think>\n\nthink é😀", {}, "think é😀"),
        ("t\n</think>\n\nt<|im_start|>t", {}, "tt"),
        ("\n</think>\n\nin the other", {"stop": ["inner", "e ot"]}, "in th"),
        (f"the\n</think>\n\nthe <tool\n{CALL}", {"tools": [WEATHER]}, "the <tool"),
        (f"the\n</think>\n\n{CALL}", {"tools": [WEATHER]}, ""),
    ],
)
def test_whole_and_in_each_chunk(scripted, said, more, text):
    port, _ = scripted(said, delay_s=0.002)
    ask = {"messages": [{"role": "user", "content": said}], "logprobs": True, **more}
    (whole,) = post(port, "/v1/chat/completions", **ask)["choices"]
    assert (whole["message"]["content"] or "") == spelled(whole["logprobs"]) == text
    choices = [one["choices"][0] for one in post(port, "/v1/chat/completions", **ask, stream=True)]
    assert [spelled(one["logprobs"]) for one in choices] == [
        one["delta"].get("content", "") for one in choices
    ]
    assert "".join(spelled(one["logprobs"]) for one in choices) == text


def test_offsets_count_characters(scripted):
    port, _ = scripted("aéb")
    (choice,) = post(port, "/v1/completions", prompt="x", logprobs=0)["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("aéb", [0, 1, 1, 2])


def test_a_run_that_crosses_from_thinking_to_text_keeps_the_text_s_own_tokens():
    pieces = [b"Yes", b"</think>", b"\n\nYes", b"<|x|>", b" sir", b"<|end|>"]
    tokens = tuple(Logprobs(number, piece, 0, ()) for number, piece in enumerate(pieces))
    chunk = TextLogprobs().align(Chunk("Yes sir", "Yes", logprobs=tokens), is_last=True)
    assert [(one.token_id, one.piece) for one in chunk.logprobs] == [(2, b"Yes"), (4, b" sir")]
