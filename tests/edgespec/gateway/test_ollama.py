"""What is particular to Ollama's API."""

import json

import ollama
import pytest

from tests.edgespec.gateway.sdks import Ollama, fetch
from tests.harness import script


def test_generate_takes_a_question_or_raw_text(port, verifier):
    prompts, api = script(verifier, "abc"), Ollama(port).api
    whole = api.generate("any", "Go.", system="Be brief.", options={"num_ctx": 9}, keep_alive="5m")
    assert (whole.response, whole.done_reason, whole.eval_count) == ("abc", "stop", 4)
    lines = api.generate(
        "any", "Go.", raw=True, stream=True, options={"stop": ["c"]}, logprobs=True
    )
    assert [one.token for line in lines for one in line.logprobs or ()] == ["a", "b"]
    assert prompts[0].startswith("<|im_start|>system\nBe brief.")
    assert prompts[1] == "Go."
    for limit in (0, -1, -2):
        assert api.generate("any", "Go.", options={"num_predict": limit}).response == "abc"


def test_a_stream_is_the_default_and_an_empty_request_only_loads(port):
    body = {"messages": [{"role": "user", "content": "Go."}], "options": {"num_predict": 3}}
    _, data, headers = fetch(port, "POST", "/api/chat", json.dumps(body))
    assert headers["Content-Type"] == "application/x-ndjson"
    assert json.loads(data.splitlines()[-1])["done_reason"] == "length"
    api = Ollama(port).api
    assert api.chat("any").done_reason == api.generate("any").done_reason == "load"


def test_the_model_is_listed_and_shown(scripted):
    port, _ = scripted(added=dict.fromkeys(["<PRE>", "<SUF>", "<MID>"], True))
    api = Ollama(port).api
    assert [one.model for one in (*api.list().models, *api.ps().models)] == ["tiny", "tiny"]
    shown = api.show("tiny")
    assert shown.capabilities == ["completion", "tools", "thinking", "insert"]
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 2048
    assert json.loads(fetch(port, "GET", "/api/version")[1])["version"].count(".") == 2
    assert fetch(port, "HEAD", "/")[0] == 200


def test_what_it_cannot_do_is_refused_by_name(port):
    api = Ollama(port).api
    assert api.show("tiny").capabilities == ["completion", "tools"]
    for change, words in [
        ({"images": [b"x"]}, "'images' is not supported"),
        ({"context": [1, 2]}, "'context' is not supported"),
        ({"template": "{{ .Prompt }}"}, "'template' is not supported"),
        ({"suffix": "x"}, "no tokens for fill-in-the-middle"),
    ]:
        with pytest.raises(ollama.ResponseError, match=words):
            api.generate("any", "Go.", **change)
    with pytest.raises(ollama.ResponseError, match="'images' is not supported"):
        api.chat("any", [{"role": "user", "content": "See.", "images": [b"x"]}])
