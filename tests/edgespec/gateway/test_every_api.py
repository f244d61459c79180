"""What must hold in every API, through its maker's SDK and a gateway that drafts."""

import json

import pytest

from edgespec import Client
from edgespec._gateway import answer, backend
from edgespec_server.verify.batching import queue
from tests.daemons import run_daemon
from tests.edgespec.gateway.sdks import SCHEMA, SDKS, Chat, Messages, Ollama, Responses, fetch
from tests.harness import spy_on, wait_until

QUESTION = "Tell me the time."
CALLS = "".join(
    f'\n<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
    for city in ("Oslo", "Köln")
)
WAYS = [(kind, stream) for kind in SDKS for stream in (False, True)]


def test_the_same_request_gives_the_same_tokens_with_drafts(port, url, verifier):
    options = {"seed": 3, "temperature": 0.8, "top_k": 20, "max_tokens": 30}
    with Client(url, draft=None) as client:
        truth = client.chat(QUESTION, **options)
    inputs = spy_on(verifier.engine, delay_s=0.02)  # the drafter rests unless it is the faster
    for kind, stream in WAYS:
        said = kind(port).say(QUESTION).ask(stream, **options)
        assert said == (truth.text, "", [], True, 30)
        assert len(inputs) < 30 < len(inputs) + sum(len(one.nodes) for one in inputs)
        inputs.clear()


def test_a_tool_loop_gives_the_same_prompts(scripted):
    port, prompts = scripted(
        *[f"Hm.\n</think>\n\nI look.{CALLS}\nWait.", "So.\n</think>\n\nWet."] * 8
    )
    for kind, stream in WAYS:
        sdk = kind(port).say("Where is it wet?")
        first = sdk.ask(stream, tools=True, max_tokens=400)
        assert (first.text, first.reasoning, first.is_cut) == ("I look.Wait.", "Hm.", False)
        assert [call[1:] for call in first.calls] == [
            ("weather", {"city": city}) for city in ("Oslo", "Köln")
        ]
        sdk.answer(first.calls, ["rain", "sun"])
        assert sdk.ask(stream, tools=True)[:4] == ("Wet.", "So.", [], False)
    assert prompts[1].index("Hm.") < prompts[1].index("Köln") < prompts[1].index("rain")
    assert prompts == prompts[:2] * 8


def test_a_reply_keeps_to_its_schema(port):
    schema = SCHEMA | {"properties": {"city": {"enum": ["Oslo"]}}, "additionalProperties": False}
    for kind, stream in WAYS:
        said = kind(port).say(QUESTION).ask(stream, schema=schema)
        assert json.loads(said.text) == {"city": "Oslo"}


@pytest.mark.parametrize("kind", SDKS)
def test_closing_a_stream_frees_the_verifier(port, verifier, kind):
    inputs = spy_on(verifier.engine, delay_s=0.02)
    stream = kind(port).say(QUESTION).open()
    next(stream)
    stream.close()
    wait_until(lambda: not verifier.batch.running)
    assert 0 < len(inputs) < 100


def failures(port, question=QUESTION, key="key", **options):
    for kind, stream in WAYS:
        with pytest.raises(kind.error) as caught:
            kind(port, key).say(question).ask(stream, **options)
        yield kind, caught.value


def code_of(kind, error):
    if kind is Ollama:
        return error.status_code, None
    if kind is Messages:
        return error.status_code, error.body["error"]["type"]
    return error.status_code, error.code


def test_each_refusal_has_its_status_and_its_code(port, monkeypatch):
    def check(found, status, words, openai_code, anthropic_type):
        for kind, error in found:
            assert words in str(error)
            codes = {Chat: openai_code, Responses: openai_code, Messages: anthropic_type}
            assert code_of(kind, error) == (status, codes.get(kind))

    check(failures(port, key="no"), 401, "key is wrong", "invalid_api_key", "authentication_error")
    invalid = "invalid_request_error"
    check(failures(port, temperature=-1), 400, "temperature is -1", None, invalid)
    check(failures(port, mirostat=2), 400, "mirostat", "unsupported_parameter", invalid)
    check(failures(port, "x" * 300), 400, "318 tokens", "context_length_exceeded", invalid)
    check(failures(port, "x" * 5000), 400, "5004 characters", "context_length_exceeded", invalid)
    for kind, error in failures(port, "x" * 300):
        words = {Messages: "prompt is too long: 318 tokens > 255 maximum", Ollama: "exceeds the"}
        assert words.get(kind, "maximum context length is 256 tokens") in str(error)
    monkeypatch.setattr(queue, "MAX_QUEUED_REQUESTS", 0)
    check(failures(port), 429, "Try again later", "rate_limit_exceeded", "rate_limit_error")


def test_an_unknown_route_and_a_large_body_are_refused_in_the_api_s_shape(port):
    for path, status, body, kind in [
        ("/v1/messages/batches", 404, "{}", "not_found_error"),
        ("/v1/messages", 413, bytes(2**23 + 1), "request_too_large"),
    ]:
        found, data, _ = fetch(port, "POST", path, body)
        assert (found, json.loads(data)["error"]["type"]) == (status, kind)
    assert "no POST /api/pull" in json.loads(fetch(port, "POST", "/api/pull", "{}")[1])["error"]


def test_a_failure_mid_reply_is_raised(port, verifier):
    forward = verifier.engine.forward
    verifier.engine.forward = lambda batch: 1 / 0 if batch[0].reply[5:] else forward(batch)
    for _, error in failures(port):
        assert "failed on this request" in str(error)


@pytest.fixture
def hurried(monkeypatch):
    for name in ("HEARTBEAT_S", "WHOLE_PREFILL_S", "_POLL_S"):
        monkeypatch.setattr(answer, name, 0.01)
    monkeypatch.setattr(backend, "REACH_S", 0.2)


def hold_prefills(verifier, release):
    forward = verifier.engine.forward

    def held(inputs):
        if any(one.sampler and not one.reply for one in inputs):
            release()
        return forward(inputs)

    verifier.engine.forward = held


@pytest.mark.usefixtures("hurried")
def test_heartbeats_fill_a_long_prefill_and_leave_the_reply_as_it_is(port, verifier, monkeypatch):
    truth, sent, add = Chat(port).say(QUESTION).ask(seed=1, max_tokens=5), [], answer._Body.add

    async def noting(body, data):
        sent.append(data)
        await add(body, data)

    monkeypatch.setattr(answer._Body, "add", noting)
    hold_prefills(verifier, lambda: wait_until(lambda: len(sent) > 3))
    for kind, stream in WAYS:
        sent.clear()
        assert kind(port).say(QUESTION).ask(stream, seed=1, max_tokens=5) == truth
        assert all(sent[1:4])


@pytest.mark.usefixtures("hurried")
def test_a_failure_after_heartbeats_is_never_taken_for_a_reply(port, verifier, monkeypatch):
    begun, begin = [], answer._Body.begin

    async def noting(*arguments):
        await begin(*arguments)
        begun.append(True)

    monkeypatch.setattr(answer._Body, "begin", noting)
    hold_prefills(verifier, lambda: wait_until(lambda: begun) or 1 / 0)
    for kind in (Chat, Messages):
        begun.clear()
        with pytest.raises(kind.error, match="Connection"):
            kind(port).say(QUESTION).ask()


@pytest.mark.usefixtures("hurried")
def test_with_the_verifier_down_only_a_reply_under_way_waits(start_gateway, target_path):
    with run_daemon(target_path, delay_s=0.02) as daemon:
        port = start_gateway(f"ws://127.0.0.1:{daemon.port}", "key")
        truth = Chat(port).say(QUESTION).ask(seed=1, max_tokens=100).text
        stream = Chat(port).say(QUESTION).open(seed=1, max_tokens=100)
        chunks = [next(stream), next(stream)]
        assert fetch(port, "GET", "/health")[0] == 200
    for _, error in failures(port):
        assert (error.status_code, f"127.0.0.1:{daemon.port}" in str(error)) == (502, True)
    assert fetch(port, "GET", "/health")[0] == 503
    with run_daemon(target_path, port=daemon.port, delay_s=0):
        assert "".join(one.choices[0].delta.content or "" for one in [*chunks, *stream]) == truth
        assert fetch(port, "GET", "/health")[0] == 200
