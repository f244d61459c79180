"""Tool calls and structured replies, from the template to the client and the gateway."""

import json
from dataclasses import dataclass

import openai
import pydantic
import pytest

from edgespec import AsyncClient, Client, ParseError, RequestError, ToolCall
from edgespec_engines.loading import prepare
from edgespec_protocols.reply.format import NAMED_FORMATS
from edgespec_protocols.sampling.options import Options
from tests import tiny
from tests.server.request.schemas import SMALL, WORD, Owner, record

_FRAME = """\
{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}\
{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}\
{% for call in m.tool_calls %}CALL{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n\n"""
_CALL = '{"name": "{{ call.function.name }}", "KEY": {{ call.function.arguments | tojson }}}'
_HERMES = _FRAME.replace("CALL", f"<tool_call>\n{_CALL.replace('KEY', 'arguments')}\n</tool_call>")
TEMPLATES = {
    "hermes": _HERMES,
    "llama3": _FRAME.replace("CALL", _CALL.replace("KEY", "parameters")),
    "smollm2": tiny.TEMPLATE,
}
TOOLS = [
    {"type": "function", "function": {"name": "find", "parameters": record(word=WORD)}},
    {"type": "function", "function": {"name": "find_all", "parameters": record(count=SMALL)}},
]
CALLS = [ToolCall("", "find_all", '{"count": 12}'), ToolCall("", "find", '{"word": "}\\"é a"}')]
ASK = {"model": "any", "messages": [{"role": "user", "content": "Go."}]}


def bare(calls):
    return [(call.name, call.arguments) for call in calls]


@pytest.mark.parametrize("name", TEMPLATES)
def test_calls_and_results_go_through_the_model_s_own_format(serve, name):
    form, calls = NAMED_FORMATS[name], CALLS[:1] if name == "llama3" else CALLS
    url, prompts = serve(TEMPLATES[name], form.spell(calls), "It is <tool here.")
    with Client(url, draft=None) as client:
        reply = client.chat("Go.", tools=TOOLS)
        assert (reply.text, bare(reply.tool_calls)) == ("", bare(calls))
        assert reply.finish_reason == "tool_calls"
        assert '"name": "find_all"' in prompts[0]
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "FOUND"}
        answer = client.chat([*ASK["messages"], reply.message, result], tools=TOOLS)
    assert (answer.text, answer.finish_reason) == ("It is <tool here.", "stop")
    assert prompts[1].index(calls[-1].arguments) < prompts[1].index("FOUND")


@pytest.mark.parametrize("name", TEMPLATES)
def test_even_a_random_model_keeps_to_the_tool_choice(serve, name):
    with Client(serve(TEMPLATES[name])[0], draft=None) as client:
        for seed in range(3):
            options = {"tools": TOOLS, "seed": seed, "parallel_tool_calls": False}
            (call,) = client.chat("Go.", tool_choice="required", **options).tool_calls
            assert json.loads(call.arguments).keys() == {"word" if call.name == "find" else "count"}
            (call,) = client.chat("Go.", tool_choice="find_all", **options).tool_calls
            assert -40 <= json.loads(call.arguments)["count"] <= 300
    with Client(serve(TEMPLATES[name], NAMED_FORMATS[name].spell(CALLS))[0], draft=None) as client:
        reply = client.chat("Go.", tools=TOOLS, tool_choice="none", seed=0)
        assert (reply.tool_calls, reply.text[0] in "<{") == ([], False)


def test_a_second_template_is_used_for_tools(open_engine, tmp_path):
    listed = [
        {"name": "default", "template": tiny.TEMPLATE},
        {"name": "tool_use", "template": _HERMES},
    ]
    folder = tiny.write_model(tmp_path / "tiny", template=listed)
    for engine in ("llama", "torch"):
        model = prepare(str(folder), "f32", engine=engine)
        dialect = open_engine(model).tokenizer.template.dialect(
            Options(seed=0, tools=('{"name": "f"}',))
        )
        assert dialect.reply_format.calls.spell(CALLS[:1]) == NAMED_FORMATS["hermes"].spell(
            CALLS[:1]
        )


def test_only_the_token_limit_cuts_a_call_off(serve):
    with Client(serve(_HERMES, NAMED_FORMATS["hermes"].spell(CALLS))[0], draft=None) as client:
        cut = client.chat("Go.", tools=TOOLS, max_tokens=50)
        whole = client.chat("Go.", tools=TOOLS, stop=["\n", "12"])
    assert (len(cut.tool_calls), cut.finish_reason) == (1, "length")
    assert (bare(whole.tool_calls), whole.finish_reason) == (bare(CALLS), "tool_calls")


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_answer_s_json_is_never_taken_for_a_call(serve, name):
    answer = '{"name": "find", "a": "<tool_call>"}'
    url, _ = serve(TEMPLATES[name], answer, NAMED_FORMATS[name].spell(CALLS[1:]))
    with Client(url, draft=None) as client:
        first, second = (client.chat("Go.", tools=TOOLS, json_schema={}) for _ in range(2))
    assert (first.text, first.tool_calls, bare(second.tool_calls)) == (answer, [], bare(CALLS[1:]))


def test_tools_work_despite_a_strict_template_and_an_odd_schema(serve):
    check = "{{ raise_exception('no') if m.role != ['user', 'assistant'][loop.index0 % 2] }}"
    url, _ = serve(tiny.TEMPLATE.replace("messages %}", "messages %}" + check))
    odd = record(
        a=WORD | {"pattern": "^(?!b)", "format": "new"}, b={"enum": [[]], "uniqueItems": True}
    )
    options = {"tools": [{"name": "f", "parameters": odd}], "tool_choice": "f"}
    with Client(url, draft=None) as client:
        turns = [client.chat("Go.", **options).message, {"role": "tool", "content": "A"}]
        assert client.chat([*ASK["messages"], *turns, *ASK["messages"]], **options).tool_calls


def test_the_gateway_streams_parallel_calls_as_the_sdk_expects(serve, connect):
    url, prompts = serve(_HERMES, "Looking.\n" + NAMED_FORMATS["hermes"].spell(CALLS))
    with connect(url) as api:
        chunks = list(api.chat.completions.create(**ASK, tools=TOOLS, stream=True))
        parts = [part for chunk in chunks for part in chunk.choices[0].delta.tool_calls or ()]
        assert len(parts) > 10
        assert [(one.index, one.function.name) for one in parts if one.id or one.function.name] == [
            (0, "find_all"),
            (1, "find"),
        ]
        with api.chat.completions.stream(**ASK, tools=TOOLS, seed=1) as stream:
            (streamed,) = stream.get_final_completion().choices
        (whole,) = api.chat.completions.create(**ASK, tools=TOOLS, seed=1).choices
        for choice in (streamed, whole):
            assert bare(call.function for call in choice.message.tool_calls) == bare(CALLS)
            assert (choice.message.content, choice.finish_reason) == ("Looking.", "tool_calls")
        ids = [call.id for call in whole.message.tool_calls]
        assert ids == [call.id for call in streamed.message.tool_calls]
        assert len(set(ids)) == 2

        results = [{"role": "tool", "tool_call_id": one, "content": "FOUND"} for one in ids]
        choice = {"type": "function", "function": {"name": "find"}}
        messages = [*ASK["messages"], streamed.message.model_dump(), *results]
        api.chat.completions.create(
            model="any", messages=messages, tools=TOOLS, tool_choice=choice, max_tokens=1
        )
        assert prompts[-1].count("FOUND") == 2
        with pytest.raises(openai.BadRequestError, match="'custom' are not supported"):
            api.chat.completions.create(**ASK, tools=[{"type": "custom"}])


def test_the_gateway_takes_a_response_format(serve, connect):
    with connect(serve(tiny.TEMPLATE)[0]) as api:
        (choice,) = api.chat.completions.parse(**ASK, response_format=Owner, seed=2).choices
        assert isinstance(choice.message.parsed, Owner)
        any_object = {"type": "json_object"}
        reply = api.chat.completions.create(**ASK, response_format=any_object, max_tokens=3)
        assert reply.choices[0].message.content.startswith("{")
        beside = any_object | {
            "schema": {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
        }
        reply = api.chat.completions.create(**ASK, response_format=beside)
        assert reply.choices[0].message.content == '{"a": 1}'
        with pytest.raises(openai.BadRequestError, match=r"json_schema\.schema"):
            api.chat.completions.create(**ASK, response_format={"type": "json_schema"})


@dataclass
class Flags:
    is_on: bool


class Never(pydantic.BaseModel):
    is_on: bool

    @pydantic.model_validator(mode="after")
    def refuse(self):
        raise ValueError("never")


async def test_a_type_goes_in_and_an_instance_comes_out(url):
    with Client(url, draft=None) as client:
        assert isinstance(client.parse("Go.", Owner, seed=1), Owner)
        with pytest.raises(ParseError, match="token limit"):
            client.parse("Go.", Owner, max_tokens=3)
        with pytest.raises(ParseError, match="never") as caught:
            client.parse("Go.", Never)
        assert caught.value.reply.text in ('{"is_on": true}', '{"is_on": false}')
        with pytest.raises(RequestError, match="no JSON Schema"):
            client.parse("Go.", Client)
    async with AsyncClient(url, draft=None) as client:
        assert isinstance(await client.parse("Go.", set[bool], seed=1), set)
        assert await client.parse("Go.", Flags) in (Flags(True), Flags(False))
