"""What is particular to the Responses API."""

import asyncio

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from edgespec._gateway.apis.responses import store
from tests.edgespec.gateway.sdks import WEATHER, Responses, post

TOOL = {"type": "function", **WEATHER}
THOUGHT = "Hm.\n</think>\n\n"


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def test_events_come_in_order_and_fit_the_sdk_s_types(scripted):
    port, _ = scripted(THOUGHT + "I look.\n" + call("weather", '{"city": "Oslo"}'))
    events = post(port, "/v1/responses", input="Go.", tools=[TOOL], stream=True, top_logprobs=1)
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in events] == [*range(len(events))]
    kinds = [event["type"].removeprefix("response.") for event in events]
    steps = [kind for kind, before in zip(kinds, ["", *kinds], strict=False) if kind != before]

    def item(name, part=("content_part.added", "content_part.done")):
        texts = f"{name}.delta", f"{name}.done"
        return ["output_item.added", *part[:1], *texts, *part[1:], "output_item.done"]

    assert steps == [
        *("created", "in_progress", *item("reasoning_text"), *item("output_text")),
        *(*item("function_call_arguments", ()), "completed"),
    ]
    response = Response.model_validate(events[-1]["response"])
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    assert "".join(one.token for one in response.output[1].content[0].logprobs) == "I look."
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < 20


def test_a_chat_goes_on_from_a_stored_response_without_its_instructions(scripted):
    port, prompts = scripted(THOUGHT + "One.", THOUGHT + "Two.")
    api = Responses(port).api
    first = api.responses.create(model="any", instructions="Rhyme.", input="Count.")
    with api.responses.stream(model="any", input="On.", previous_response_id=first.id) as stream:
        second = stream.get_final_response()
    user = [{"role": "user", "content": text} for text in ("Count.", "On.")]
    api.responses.create(model="any", input=[user[0], *first.output, user[1]])
    references = [{"type": "item_reference", "id": one.id} for one in first.output]
    counted = api.responses.input_tokens.count(input=[user[0], *references, user[1]])
    assert ("Rhyme." in prompts[0], "Rhyme." in prompts[1], "One." in prompts[1]) == (1, 0, 1)
    assert (prompts[1], counted.input_tokens) == (prompts[2], second.usage.input_tokens)
    assert api.responses.retrieve(second.id).output_text == "Two."
    api.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError, match="keeps only recent responses"):
        api.responses.retrieve(first.id)
    api.responses.create(model="any", input="On.", previous_response_id=second.id)
    assert prompts[-1].count("On.") == 2


def test_the_store_is_bounded_and_takes_only_what_it_may(scripted, monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", 4000)
    api = Responses(scripted(THOUGHT + "Yes.")[0]).api
    ids = [api.responses.create(model="any", input="Go.").id for _ in range(5)]
    unstored = api.responses.create(model="any", input="Go.", store=False).id
    api.responses.create(model="any", input="On.", previous_response_id=ids[-1])
    for gone in (ids[0], unstored):
        with pytest.raises(openai.BadRequestError) as caught:
            api.responses.create(model="any", input="On.", previous_response_id=gone)
        assert caught.value.code == "previous_response_not_found"


def test_the_kinds_of_tools_that_codex_sends(scripted, caplog):
    calls = call("sky__weather", '{"city": "Oslo"}'), call("patch", '{"input": "+ a\\n"}')
    port, prompts = scripted(THOUGHT + "\n".join(calls), THOUGHT + "Done.")
    tools = [
        {"type": "namespace", "name": "sky", "description": "", "tools": [TOOL]},
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "a: /./"}},
        {"type": "web_search_of_a_new_kind"},
    ]
    chat = [{"role": "developer", "content": [{"type": "input_text", "text": "Patch it."}]}]
    more = {"tools": tools, "field_of_next_year": 1, "include": ["reasoning.encrypted_content"]}
    *events, last = post(port, "/v1/responses", input=chat, stream=True, **more)
    _, first, second = output = last["response"]["output"]
    assert (first["type"], first["namespace"], first["name"]) == ("function_call", "sky", "weather")
    assert (second["type"], second["input"]) == ("custom_tool_call", "+ a\n")
    assert [one["delta"] for one in events if "tool_call_input.delta" in one["type"]] == ["+ a\n"]
    results = [
        {"type": f"{one['type']}_output", "call_id": one["call_id"], "output": result}
        for one, result in [(first, "rain"), (second, [{"type": "input_text", "text": "patched"}])]
    ]
    post(port, "/v1/responses", input=[*chat, *output, *results], **more)
    assert all(text in prompts[1] for text in (*calls, "rain", "patched", "a: /./"))
    assert all(name in caplog.text for name in ("of_a_new_kind", "field_of_next_year"))


def test_what_it_cannot_do_is_refused_by_name(port):
    image = [{"role": "user", "content": [{"type": "input_image", "image_url": "data:"}]}]
    for change, words in [
        ({"input": []}, "input is empty"),
        ({"input": image}, "'input_image' is not supported"),
        ({"input": [{"type": "computer_call"}]}, "'computer_call' are not supported"),
        ({"input": [{"id": "msg_1_0"}]}, "'msg_1_0' was not found"),
        ({"tools": [{"type": "web_search"}]}, "'web_search' are not supported"),
        ({"background": True}, "'background' is not supported"),
        ({"conversation": "conv_1"}, "'conversation' is not supported"),
        ({"temperture": 1}, "Did you mean temperature?"),
        ({"text": {"format": {"type": "json_schema"}}}, "needs a schema"),
    ]:
        assert (
            words in post(port, "/responses", 400, **{"input": "Go."} | change)["error"]["message"]
        )


def test_pydantic_ai_finishes_a_task_with_a_tool(scripted):
    port, prompts = scripted(THOUGHT + call("weather", '{"city": "Oslo"}'), THOUGHT + "Wet.")
    provider = OpenAIProvider(base_url=f"http://127.0.0.1:{port}/v1", api_key="key")
    agent = Agent(OpenAIResponsesModel("any", provider=provider))

    @agent.tool_plain
    def weather(city: str) -> str:
        return f"rain in {city}"

    assert asyncio.run(agent.run("Is it wet?")).output == "Wet."
    assert "rain in Oslo" in prompts[1]
