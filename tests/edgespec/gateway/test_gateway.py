"""The official `openai` package against the gateway, over a real socket."""

import http.client
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from edgespec import Client
from edgespec_tui.cli import main
from tests.daemons import run_daemon
from tests.edgespec.gateway.sdks import fetch
from tests.harness import CHAT, script, spy_on, wait_until
from tests.tiny import SPECIALS

MESSAGES = [{"role": "user", "content": CHAT[0].content}]
ASK = {"model": "any", "messages": MESSAGES, "seed": 3, "max_tokens": 20}


@pytest.fixture
def api(port):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="key", max_retries=0) as api:
        yield api


def test_whole_and_streamed_replies_are_the_client_s(api, url):
    with Client(url, draft=None) as client:
        truth = client.chat(MESSAGES, seed=3, max_tokens=20, logprobs=2)
    whole = api.chat.completions.create(**ASK, logprobs=True, top_logprobs=2)
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (truth.text, "length")
    assert [bytes(one.bytes) for one in choice.logprobs.content] == [
        one.piece
        for one in truth.logprobs
        if one.token_id >= len(SPECIALS)  # which have no text
    ]
    assert choice.logprobs.content[0].top_logprobs[1].logprob == pytest.approx(
        truth.logprobs[0].top[1].logprob, abs=1e-3
    )
    assert (whole.model, whole.usage.total_tokens) == ("tiny", truth.usage.total_tokens)

    *chunks, last = api.chat.completions.create(
        **ASK, stream=True, stream_options={"include_usage": True}
    )
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(delta.content or "" for delta in deltas) == truth.text
    assert [delta.role for delta in deltas if delta.role] == ["assistant"]
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 20)


@pytest.mark.parametrize("stream", [False, True])
def test_drafts_are_scored_and_accepted_and_leave_the_text_as_it_is(api, url, verifier, stream):
    with Client(url, draft=None) as client:
        truth = client.chat(MESSAGES, seed=3, max_tokens=40)
    inputs = spy_on(verifier.engine, delay_s=0.03)  # the drafter rests unless it is the faster
    answer = api.chat.completions.create(**ASK | {"max_tokens": 40}, stream=stream)
    if stream:
        assert "".join(chunk.choices[0].delta.content or "" for chunk in answer) == truth.text
    else:
        assert answer.choices[0].message.content == truth.text
    num_scored = sum(len(seq_input.nodes) for seq_input in inputs)
    num_accepted = len(truth.token_ids) - len(inputs)  # a pass yields one token of its own
    assert num_scored > num_accepted >= 5


def test_the_streaming_helper_gets_reasoning_apart_from_content(api, verifier):
    script(verifier, "<think>Hm.</think>Yes.")
    with api.chat.completions.stream(**ASK | {"max_tokens": 50}, logprobs=True) as stream:
        streamed = stream.get_final_completion().choices[0]
    whole = api.chat.completions.create(**ASK | {"max_tokens": 50}, logprobs=True).choices[0]
    for message in (streamed.message, whole.message):
        assert (message.role, message.content) == ("assistant", "Yes.")
        assert message.reasoning == message.reasoning_content == "Hm."
    for choice in (streamed, whole):
        assert [one.token for one in choice.logprobs.content] == [*"Yes."]


def test_completions_and_models(api, verifier):
    prompts = script(verifier, "one two three four five six")
    whole = api.completions.create(model="any", prompt="Count:", stop=" three", logprobs=1)
    (choice,) = whole.choices
    assert (prompts, choice.text, choice.finish_reason) == (["Count:"], "one two", "stop")
    assert choice.logprobs.tokens[:2] == ["o", "n"]
    chunks = list(api.completions.create(model="any", prompt=["Count:"], stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == "one two three four"
    assert [model.id for model in api.models.list()] == [api.models.retrieve("tiny").id] == ["tiny"]


def test_the_forms_that_tools_send_are_accepted(api, verifier):
    prompts = script(verifier, "abcdef")
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "assistant", "content": None},
        {"role": "user", "content": parts, "name": "me"},
    ]
    neutral = {"n": 1, "logit_bias": {}, "user": "me", "top_p": None, "seed": -1}
    for limit in ({"max_completion_tokens": 3}, {"stop": "d"}, {"stop": ["x", "d"]}):
        reply = api.chat.completions.create(model="any", messages=messages, **limit, **neutral)
        assert reply.choices[0].message.content == "abc"
    assert re.sub(r"<\|\w+\|>", "", prompts[0]) == (
        "system\nBe brief.\nassistant\n\nuser\none\ntwo\nassistant\n"
    )


@pytest.mark.parametrize("stream", [False, True])
def test_bad_requests_get_a_400_that_names_the_cause(api, stream):
    image = [{"type": "image_url", "image_url": {"url": "data:"}}]
    for change, message in [
        ({"messages": []}, "messages is empty"),
        ({"messages": [{"role": "user", "content": image}]}, "'image_url' is not supported"),
        ({"messages": [{"role": "user", "content": "x" * 300}]}, "318 tokens"),
        ({"n": 129}, "n is 129"),
        ({"functions": [{"name": "f"}]}, "'functions' is not supported"),
        ({"logit_bias": {"5000": 1}}, "no token 5000. Take it out of logit_bias"),
        ({"temperature": -1}, "temperature is -1"),
        ({"max_tokens": "many"}, "max_tokens"),
        ({"top_logprobs": 2}, "needs logprobs"),
    ]:
        with pytest.raises(openai.BadRequestError) as caught:
            api.chat.completions.create(**ASK | change, stream=stream)
        assert message in caught.value.body["message"]
        assert caught.value.type == "invalid_request_error"


def test_a_failure_mid_stream_is_raised(api, verifier):
    inputs, forward = spy_on(verifier.engine), verifier.engine.forward
    verifier.engine.forward = lambda batch: 1 / 0 if batch[0].reply[5:] else forward(batch)
    with pytest.raises(openai.APIError, match="failed on this request"):
        list(api.chat.completions.create(**ASK, stream=True))
    assert len(inputs) > 5


@pytest.mark.parametrize("stream", [False, True])
def test_a_reader_that_leaves_frees_the_verifier(port, verifier, stream):
    inputs = spy_on(verifier.engine, delay_s=0.02)
    connection = http.client.HTTPConnection("127.0.0.1", port)
    body = json.dumps(ASK | {"max_tokens": 200, "stream": stream})
    connection.request("POST", "/v1/chat/completions", body, {"Authorization": "Bearer key"})
    wait_until(lambda: len(inputs) > 4)
    connection.close()
    wait_until(lambda: not verifier.batch.running)
    assert len(inputs) < 100


def test_the_gateway_follows_its_verifier_to_another_model(start_gateway, target_path, draft_path):
    with run_daemon(target_path) as first:
        port = start_gateway(f"ws://127.0.0.1:{first.port}")
    with run_daemon(draft_path, port=first.port):
        statuses = [fetch(port, "POST", "/v1/chat/completions", json.dumps(ASK))[0] for _ in "ab"]
    assert statuses == [502, 200]


def test_only_those_who_may_get_in(port):
    for status, method, path, body, headers in [
        (401, "GET", "/v1/models", None, {"Authorization": "Bearer kéy"}),
        (403, "GET", "/v1/models", None, {"Host": f"localhost.example:{port}"}),
        (403, "POST", "/v1/completions", "{}", {"Origin": "null"}),
        (404, "POST", "/v1/embeddings", "{}", {}),
        (400, "POST", "/v1/completions", "[" * 10**5, {}),
        (413, "POST", "/v1/completions", bytes(2**23 + 1), {}),
    ]:
        answer = fetch(port, method, path, body, **headers)
        assert (answer[0], list(json.loads(answer[1]))) == (status, ["error"])
    status, _, headers = fetch(port, "GET", "/v1/models", Origin="app://editor")
    assert (status, headers["Access-Control-Allow-Origin"]) == (200, "app://editor")


def test_the_command_serves_with_its_flags_as_defaults(url, verifier):
    script(verifier, "abcdef")
    command = [Path(sys.executable).with_name("edgespec"), "gateway", "--server", url]
    flags = ["--draft", "none", "--port", "0", "--max-tokens", "2"]
    with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as gateway:
        try:
            base_url = re.search(r"http://\S+", gateway.stderr.readline())[0]
            api = openai.OpenAI(base_url=base_url, api_key="unused")
            reply = api.chat.completions.create(model="any", messages=MESSAGES)
        finally:
            gateway.send_signal(signal.SIGINT)
        assert gateway.wait() == 130
        assert re.fullmatch(
            r"[\d:]{8} POST /v1/chat/completions 200 \d+ tokens in \(0 cached\), first after "
            r"[\d.]+ s, 2 out( at [\d.]+ tokens/s, [\d.]+x plain streaming)?\n",
            gateway.stderr.read(),
        )
    assert reply.choices[0].message.content == "ab"


def test_beyond_loopback_it_answers_to_any_name_but_to_no_page_and_not_without_its_key(
    start_gateway, url
):
    port = start_gateway(url, "key", is_public=True)
    name = {"Host": f"host.docker.internal:{port}"}
    for status, path, headers in [
        (200, "/v1/models", {}),
        (200, "/api/tags", {"Authorization": "", "x-api-key": "key"}),
        (401, "/v1/models", {"Authorization": ""}),
        (403, "/v1/models", {"Origin": f"http://host.docker.internal:{port}"}),
        (200, "/health", {"Authorization": ""}),
    ]:
        assert fetch(port, "GET", path, **name, **headers)[0] == status


def test_the_command_needs_a_key_beyond_loopback(capsys):
    assert main(["gateway", "--host", "0.0.0.0", "--port", "0"]) != 0
    assert (
        "anyone who reaches this machine could use the model. Add --key." in capsys.readouterr().err
    )


@pytest.mark.parametrize("path", ["/models", "/v1/models/", "/v1/v1/models", "//v1//models"])
def test_a_base_url_may_have_the_version_or_not(port, path):
    assert json.loads(fetch(port, "GET", path)[1])["data"][0]["id"] == "tiny"
