"""What is reported per token spells the text that it goes out with, and nothing else."""

import pytest

from edgespec import Client
from tests.edgespec.gateway.sdks import WEATHER, post
from tests.styles import STYLES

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


@pytest.mark.parametrize(
    ("said", "more", "places"),
    [
        ("\n</think>\n\nd", {}, [10]),
        ("k\n</think>k<|im_start|>kk!", {"stop": "k!"}, [9, 11]),
        (f"\n</think>\n\ncall\n{CALL}", {"tools": [WEATHER]}, [10, 11, 12, 13]),
    ],
)
def test_each_is_that_of_the_token_that_wrote_the_text(serve, start_gateway, said, more, places):
    url, _ = serve(STYLES["json"], said, delay_s=0.002)
    ask = {"messages": [{"role": "user", "content": said}], **more}
    with Client(url, draft=None) as client:
        every = client.chat(ask["messages"], logprobs=2, **more).logprobs
    (choice,) = post(start_gateway(url), "/chat/completions", **ask, logprobs=2)["choices"]
    rivals = [one["top_logprobs"][1]["logprob"] for one in choice["logprobs"]["content"]]
    assert rivals == pytest.approx([every[i].top[1].logprob for i in places], abs=1e-3)


def test_markup_in_special_tokens_has_none(scripted):
    added = dict.fromkeys(["<|lane|>", "<|body|>", "<|next|>"], True)
    said = "<|lane|>plan<|body|>say<|next|><|lane|>say<|body|>say"
    port, _ = scripted(said, template=STYLES["channels"], added=added)
    ask = {"messages": [{"role": "user", "content": "Go."}], "logprobs": True}
    (choice,) = post(port, "/chat/completions", **ask)["choices"]
    assert choice["message"]["content"] == spelled(choice["logprobs"]) == "say"
