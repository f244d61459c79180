"""Thinking and calls in a model's own markup, from the verifier to the client and the gateway."""

import json
import time

import httpx2
import openai
import pytest

from edgespec import Client, ParseError, RequestError, Toolbox, ToolCall
from edgespec_engines.grammar.lark_writer import write_grammar
from edgespec_engines.tokenizer.chat_template import ChatTemplate
from edgespec_protocols.reply.format import NAMED_FORMATS
from edgespec_protocols.wire.messages import Generate, Started
from tests import tiny
from tests.harness import CHAT, always_wrong, at_random, converse, make_verifier, perfect, script
from tests.server.request.schemas import SMALL, WORD, record
from tests.styles import STYLES

SPECIAL = dict.fromkeys(["<muse>", "</muse>", "<use>", "</use>", "</arg>"], True)
LANES = dict.fromkeys(["<|lane|>", "<|body|>", "<|next|>"], True)
TOOLS = [{"name": "find", "parameters": record(["n"], n=SMALL, zip=WORD)}]
USE = "<use>\n<tool=find>\n<arg=zip>\n007\n</arg>\n<arg=n>\n7\n</arg>\n</tool>\n</use>"
ARGUMENTS = '{"zip": "007", "n": 7}'
USER = {"role": "user", "content": "Go."}
LONG_THOUGHT = "é" * 40


def parts(reply):
    calls = [(call.name, call.arguments) for call in reply.tool_calls]
    return reply.reasoning, reply.text, calls, reply.finish_reason


def interrupted(client, chat, after, **options):
    """Return a reply whose connection is cut once it has some tokens."""
    stream, session = client.stream(chat, **options), client._device.session
    while len(stream.reply.token_ids) < after:
        time.sleep(0.001)
    session._loop.call_soon_threadsafe(session.connection.abort)
    list(stream)
    assert stream.reply.stats.reconnects == 1
    return stream.reply


@pytest.mark.parametrize("added", [None, SPECIAL], ids=["plain", "special"])
def test_a_turn_is_parsed_and_goes_back_as_it_came(serve, added):
    said = f"<muse>Hm.</muse>Looking.\n{USE}\n{USE}"
    url, prompts = serve(STYLES["tagged"], said, "Found.", added=added)
    with Client(url, draft=None) as client:
        reply = client.chat("Go.", tools=TOOLS)
        assert parts(reply) == ("Hm.", "Looking.", [("find", ARGUMENTS)] * 2, "tool_calls")
        results = [
            {"role": "tool", "tool_call_id": one.id, "content": "A"} for one in reply.tool_calls
        ]
        answer = client.chat([USER, reply.message, *results], tools=TOOLS)
    assert (answer.text, prompts[1].startswith(prompts[0] + said)) == ("Found.", True)
    assert answer.stats.cached_tokens >= reply.usage.total_tokens - 1


def test_a_model_that_quotes_a_special_marker_begins_no_call(open_engine, make_gguf, start_daemon):
    verifier = make_verifier(
        open_engine(
            make_gguf(template=STYLES["tagged"], added=SPECIAL, max_position_embeddings=2048), 2048
        )
    )
    tokenizer, quoted = verifier.engine.tokenizer, f"<muse>{USE}\ufdd0"
    script(verifier, quoted)
    encode = tokenizer.encode
    tokenizer.encode = lambda text: (
        tokenizer.encode_bytes(text.encode()) if text == quoted else encode(text)
    )
    with Client(start_daemon(verifier), draft=None) as client:
        assert parts(client.chat("Go.", tools=TOOLS)) == ("", f"<muse>{USE}\ufffd", [], "stop")


def test_channels_stay_out_of_the_text_and_a_constraint_is_for_the_answer(serve):
    url, _ = serve(
        STYLES["channels"], "<|lane|>plan<|body|>Hm.<|next|><|lane|>say<|body|>42", added=LANES
    )
    with Client(url, draft=None) as client:
        for options in (
            {},
            {"regex": r"\d\d"},
            {"tools": TOOLS},
            {"tools": TOOLS, "tool_choice": "none"},
        ):
            assert parts(client.chat("Go.", **options)) == ("Hm.", "42", [], "stop")


@pytest.mark.parametrize("style", STYLES)
def test_even_a_random_model_writes_valid_calls_with_the_same_tokens_under_drafts(
    serve, make_gguf, style
):
    added = SPECIAL | LANES if style in ("tagged", "channels") else None
    url, _ = serve(STYLES[style], added=added)
    draft = make_gguf(noise=0.08, added=added, max_position_embeddings=2048)
    options = {"tools": TOOLS, "tool_choice": "find", "max_thinking_tokens": 3, "seed": 1}
    with Client(url, draft=None) as plain, Client(url, draft=str(draft)) as drafting:
        truth, reply = plain.chat("Go.", **options), drafting.chat("Go.", **options)
    assert (reply.token_ids, reply.stats.draft_problem) == (truth.token_ids, None)
    (call,) = reply.tool_calls
    assert (reply.finish_reason, len(json.loads(call.arguments)["zip"]) <= 6) == (
        "tool_calls",
        True,
    )


def test_a_call_in_special_tokens_is_foreseen_in_a_draft(serve, make_gguf):
    def find(zip: str, n: int = 0) -> str:  # noqa: A002
        return f"{zip!r} {n!r}"

    url, _ = serve(STYLES["tagged"], USE + "\n" + "And so on. " * 9, "Done.", added=SPECIAL)
    with Client(url, draft=str(make_gguf(added=SPECIAL, max_position_embeddings=2048))) as client:
        transcript = client.act("Go.", Toolbox([find], early=["find"]))
    assert [(one.content, one.predictor) for one in transcript.results] == [("'007' 7", "draft")]


@pytest.mark.parametrize(
    ("style", "added", "said", "name"),
    [
        ("tagged", SPECIAL, f"<muse>Hm.</muse>So.\n{USE}\n{USE}", "hermes"),
        (
            "json",
            None,
            "Hm.\n</think>\n\nSo."
            + NAMED_FORMATS["hermes"].spell([ToolCall("", "find", ARGUMENTS)] * 2),
            "hermes",
        ),
    ],
)
def test_a_client_of_the_first_release_gets_markup_that_it_knows(
    open_engine, make_gguf, style, added, said, name
):
    verifier = make_verifier(
        open_engine(
            make_gguf(template=STYLES[style], added=added, max_position_embeddings=2048), 2048
        )
    )
    script(verifier, said)
    transcript = converse(verifier, tools=[json.dumps(TOOLS[0])])
    (started,) = transcript.of(Started)
    calls = NAMED_FORMATS[name].spell([ToolCall("", "find", ARGUMENTS)] * 2)
    assert (started.tool_format, started.reply_format) == (name, None)
    assert (
        "<think>\n" * started.is_thinking + transcript.text
        == f"<think>\nHm.\n</think>\n\nSo.{calls}"
    )


@pytest.mark.parametrize("cap", [0, 4, 5])
def test_the_cap_closes_thinking_at_the_same_token_under_any_drafts(open_engine, make_gguf, cap):
    verifier = make_verifier(open_engine(make_gguf(template=STYLES["json"])))
    script(verifier, LONG_THOUGHT)
    options = {"max_thinking_tokens": cap, "max_tokens": 30, "seed": 1}
    truth = converse(verifier, **options)
    assert truth.text.startswith("é" * ((cap + 1) // 2) + "\n</think>\n\n")
    for drafter in (perfect, always_wrong, at_random):
        transcript = converse(verifier, drafter(truth.tokens), **options)
        assert transcript.tokens == truth.tokens
        assert drafter is not perfect or transcript.num_accepted > 15


def test_the_cap_completes_a_marker_that_the_model_has_begun(serve):
    url, _ = serve(STYLES["json"], "Hm</thXXXXXX42")
    with Client(url, draft=None) as client:
        reply = client.chat("Go.", max_thinking_tokens=6, regex=r"\d+", max_tokens=40)
    assert (reply.reasoning, reply.text.isdecimal()) == ("Hm", True)


@pytest.mark.parametrize("after", [3, 9])
def test_a_capped_reply_resumes_before_and_within_the_closing(serve, after):
    url, _ = serve(STYLES["json"], LONG_THOUGHT, delay_s=0.01)
    options = {"max_thinking_tokens": 8, "max_tokens": 40, "seed": 1}
    with Client(url, draft=None) as client:
        truth, reply = client.chat("Go.", **options), interrupted(client, "Go.", after, **options)
    assert (parts(reply), reply.token_ids) == (parts(truth), truth.token_ids)
    assert reply.reasoning == "é" * 4


def test_a_continued_message_keeps_to_its_schema_also_across_a_reconnect(serve):
    url, _ = serve(tiny.TEMPLATE, delay_s=0.01)
    begun, schema = '{\n  "a": "x', record(a=WORD, b={"const": "a long way to go"})
    chat = [USER, {"role": "assistant", "content": begun}]
    options = {"json_schema": schema, "continue_final_message": True, "seed": 1}
    with Client(url, draft=None) as client:
        truth = client.chat(chat, **options)
        assert json.loads(begun + truth.text)["a"][0] == "x"
        assert interrupted(client, chat, 3, **options).text == truth.text
        with pytest.raises(RequestError, match="does not begin as its schema"):
            client.chat([USER, {"role": "assistant", "content": "No"}], **options)
        with pytest.raises(RequestError, match="ends with an assistant's message"):
            client.chat("Go.", **options)


@pytest.mark.parametrize(
    ("begun", "said", "expected"),
    [
        ({"reasoning_content": "Hm,"}, " so.</think>Yes", (" so.", "Yes", [], "stop")),
        ({"content": "One, "}, "two", ("", "two", [], "stop")),
        (
            {"content": '<tool_call>\n{"name": "find", "arguments": {"zip": "0'},
            '07", "n": 7}}\n</tool_call>',
            ("", "", [("find", ARGUMENTS)], "tool_calls"),
        ),
    ],
)
def test_the_parser_picks_up_where_a_message_stands(serve, begun, said, expected):
    url, prompts = serve(STYLES["json"], said)
    with Client(url, draft=None) as client:
        chat = [USER, {"role": "assistant", **begun}]
        assert parts(client.chat(chat, tools=TOOLS, continue_final_message=True)) == expected
    assert prompts[0].endswith(*begun.values())


def test_thinking_that_is_begun_in_the_content_goes_on_even_if_its_marker_is_special(serve):
    url, prompts = serve(STYLES["tagged"], " so.</muse>Yes", added=SPECIAL)
    with Client(url, draft=None) as client:
        chat = [USER, {"role": "assistant", "content": "<muse>Hm,"}]
        reply = client.chat(chat, continue_final_message=True, think=False)
    assert (parts(reply), prompts[0][-10:]) == ((" so.", "Yes", [], "stop"), "\n<muse>Hm,")


def test_the_gap_after_thinking_that_the_prompt_has_closed_is_no_text(serve):
    with Client(serve(STYLES["json"], "\n\nYes")[0], draft=None) as client:
        assert client.chat("Go.", think=False).text == "Yes"


def test_only_a_client_that_reads_the_format_gets_slack_around_calls(roomy_verifier):
    roomy_verifier.engine.tokenizer.template = ChatTemplate(STYLES["json"], eos_token="<|im_end|>")
    call = NAMED_FORMATS["hermes"].spell([ToolCall("", "find", ARGUMENTS)])
    options = {
        "tools": [json.dumps(TOOLS[0])],
        "tool_choice": "required",
        "think": "off",
        "seed": 0,
    }
    for reads_format in (False, True):
        message = Generate(0, CHAT, options, reads_format=reads_format)
        request = roomy_verifier.make_request(message, roomy_verifier.calibration, None)
        grammar = write_grammar(request.prompt.grammar_spec).text
        for text in (f"\n\n{call}", f"{call}\nSo."):
            ids = roomy_verifier.engine.tokenizer.encode(text)
            assert (
                roomy_verifier.compiler.start(grammar).allowed_after(ids).is_empty != reads_format
            )


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("<|im_start|>", "One.\n"),
        ("\n<|im_start|>user", "One."),
        ("<|im_start|>x", "One.\nuser im"),
    ],
)
def test_a_stop_string_may_spell_a_special_token(serve, stop, text):
    url, _ = serve(tiny.TEMPLATE, "One.\n<|im_start|>user im")
    with Client(url, draft=None) as client:
        assert client.chat("Go.", stop=stop).text == client.complete("Go.", stop=stop).text == text


@pytest.mark.parametrize(
    ("fields", "thought"),
    [
        ({"reasoning_effort": "none"}, None),
        ({"chat_template_kwargs": {"enable_thinking": False}}, None),
        ({"think": False, "reasoning_effort": "high"}, None),
        ({"thinking": {"type": "disabled"}}, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 2}}, "é"),
        ({"reasoning": {"effort": "xhigh", "max_tokens": 4}}, "éé"),
        ({"reasoning_effort": "minimal", "reasoning_budget": -1}, "é" * 10),
    ],
)
def test_the_gateway_takes_each_spelling_of_thinking(serve, connect, fields, thought):
    with connect(serve(STYLES["json"], LONG_THOUGHT)[0]) as api:
        reply = api.chat.completions.create(
            model="any", messages=[USER], max_tokens=20, extra_body=fields
        )
    assert getattr(reply.choices[0].message, "reasoning_content", None) == thought


def test_the_gateway_shows_the_prompt_that_a_chat_would_get(serve, connect):
    url, prompts = serve(STYLES["json"], "Yes")
    earlier = {"role": "assistant", "content": "No", "reasoning_content": "Hm"}
    body = {"messages": [USER, earlier, USER], "reasoning_effort": "none"}
    body["tools"] = [{"type": "function", "function": TOOLS[0]}]
    with connect(url) as api, httpx2.Client(trust_env=False) as http:
        address = str(api.base_url).replace("v1/", "apply-template")
        shown = http.post(address, json=body).json()["prompt"]
        assert prompts == []
        api.chat.completions.create(model="any", **body)
        closed = http.post(address, json=body | {"add_generation_prompt": False}).json()["prompt"]
        assert http.post(address, json={"messages": []}).status_code == 400
    assert ([shown], "<think>\nHm\n</think>\n\nNo" in shown) == (prompts, True)
    assert closed.endswith("Go.<|im_end|>\n")


def test_a_finished_reply_that_breaks_its_schema_is_never_passed_off_as_valid(serve, connect):
    url, _ = serve(tiny.TEMPLATE, "[1, 1]")
    schema = {"type": "array", "uniqueItems": True}
    with Client(url, draft=None) as client:
        with pytest.raises(ParseError, match="non-unique") as caught:
            client.chat("Go.", json_schema=schema)
        assert (caught.value.reply.text, caught.value.reply.finish_reason) == ("[1, 1]", None)
    asked = {
        "model": "any",
        "messages": [USER],
        "response_format": {"type": "json_object", "schema": schema},
    }
    with connect(url) as api:
        for is_stream in (False, True):
            with pytest.raises(openai.APIError, match="does not fit its schema"):
                list(api.chat.completions.create(**asked, stream=is_stream))


def test_a_client_that_checks_nothing_is_refused_what_cannot_be_enforced(verifier):
    with pytest.raises(RequestError, match="uniqueItems"):
        converse(verifier, json_schema='{"uniqueItems": true}')


def test_a_call_that_breaks_its_schema_fails_only_a_strict_tool(serve, caplog):
    url, _ = serve(STYLES["bare json"], '{"name": "f", "parameters": {"a": "bad"}}')
    tool = {"name": "f", "parameters": record(a={"type": "string", "pattern": "^(?!b)"})}
    with Client(url, draft=None) as client:
        assert client.chat("Go.", tools=[tool]).finish_reason == "tool_calls"
        assert "A call of f does not fit" in caplog.text
        with pytest.raises(ParseError, match="A call of f does not fit"):
            client.chat("Go.", tools=[tool | {"strict": True}])


def test_the_log_names_a_tool_with_an_odd_schema(serve, caplog):
    odd = {"name": "open_note", "parameters": record(note={"$ref": "#/$defs/Missing"})}
    with Client(serve(STYLES["json"])[0], draft=None) as client:
        client.chat("Go.", tools=[*TOOLS, odd], max_tokens=2)
    assert ("tool open_note" in caplog.text, "tool find" in caplog.text) == (True, False)
