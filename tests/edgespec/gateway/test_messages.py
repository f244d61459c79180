"""What is particular to Anthropic's Messages API."""

import anthropic
import pydantic
import pytest
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent

from tests.edgespec.gateway.sdks import SCHEMA, Messages, post

GO = [{"role": "user", "content": "Go."}]
ASK = {"model": "any", "max_tokens": 200, "messages": GO}
TOOL = {"name": "weather", "input_schema": SCHEMA}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
OFF = {"thinking": {"type": "disabled"}}


def test_events_come_in_order_and_fit_the_sdk_s_types(scripted):
    port, _ = scripted(f"Hm.\n</think>\n\nI look.\n{CALL}")
    events = post(port, "/v1/messages?beta=true", **ASK, tools=[TOOL], stream=True)
    events = [event for event in events if event["type"] != "ping"]
    for event in events:
        pydantic.TypeAdapter(RawMessageStreamEvent).validate_python(event)
    steps = [(one["type"], one.get("index")) for one in events]
    blocks = [(f"content_block_{k}", i) for i in range(3) for k in ("start", "delta", "stop")]
    assert [*dict.fromkeys(steps)] == [
        ("message_start", None),
        *blocks,
        ("message_delta", None),
        ("message_stop", None),
    ]
    whole = Message.model_validate(post(port, "/v1/messages", **ASK, tools=[TOOL]))
    assert [block.type for block in whole.content] == ["thinking", "text", "tool_use"]
    assert whole.stop_reason == events[-2]["delta"]["stop_reason"] == "tool_use"
    assert ModelInfo.model_validate(Messages(port).api.models.list().data[0].to_dict()).id == "tiny"


def test_a_stop_sequence_is_named_and_a_begun_reply_goes_on(scripted):
    port, prompts = scripted(" two, three")
    begun = [*GO, {"role": "assistant", "content": "One,"}]
    reply = Messages(port).api.messages.create(
        **ASK | {"messages": begun}, stop_sequences=["x", ","]
    )
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", ",")
    assert (prompts[0][-4:], reply.content[0].text) == ("One,", " two")


def test_the_choice_of_tool_holds_and_a_call_that_is_cut_has_no_input(scripted):
    api = Messages(scripted(CALL)[0]).api
    ask, named = ASK | OFF | {"tools": [TOOL]}, {"type": "tool", "name": "weather"}
    for choice in ({"type": "any"}, named):
        reply = api.messages.create(**ask | {"max_tokens": 55}, tool_choice=choice)
        assert (reply.stop_reason, reply.content[0].input) == ("max_tokens", {})
    reply = api.messages.create(**ask, tool_choice={"type": "none"})
    assert "tool_use" not in [block.type for block in reply.content]
    with pytest.raises(anthropic.BadRequestError, match="no such tool"):
        api.messages.create(**ask, tool_choice=named | {"name": "other"})


def test_claude_code_s_bookkeeping_does_not_defeat_the_cache(scripted):
    port, prompts = scripted("Yes.")
    note = {"role": "system", "content": [{"type": "text", "text": "It is Monday."}]}
    for checksum in ("0a1b2", "ffff3"):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: v=1; cch={checksum};"}
        system = [billing, {"type": "text", "text": "Be brief.", "cache_control": {}}]
        more = {"system": system, "metadata": {"user_id": checksum}, "context_management": {}}
        usage = post(port, "/v1/messages", **ASK | {"messages": [*GO, note]}, **more)["usage"]
    assert (prompts[0] == prompts[1], "billing" in prompts[0], "Monday" in prompts[0]) == (1, 0, 1)
    assert (usage["input_tokens"], usage["cache_read_input_tokens"] > 40) == (1, True)


def test_tokens_are_counted_as_a_reply_counts_them_and_past_the_context(scripted):
    api = Messages(scripted("Yes.")[0]).api
    ask = {"model": "any", "messages": GO, "system": "Be brief.", "tools": [TOOL], **OFF}
    usage = api.messages.create(**ask, max_tokens=1).usage
    assert api.messages.count_tokens(**ask).input_tokens == usage.input_tokens
    longer = ask | {"system": "Be brief." + "x" * 50_000}
    assert api.messages.count_tokens(**longer).input_tokens == usage.input_tokens + 50_000


def test_results_may_be_blocks_and_images_are_refused_by_name(scripted):
    port, prompts = scripted("Yes.")
    use = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}}

    def ask(*blocks):
        result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": blocks}
        after = {"role": "user", "content": [result, {"type": "text", "text": "And?"}]}
        chat = [*GO, {"role": "assistant", "content": [use]}, after]
        Messages(port).api.messages.create(**ASK | {"messages": chat}, tools=[TOOL])

    ask({"type": "text", "text": "rain"}, {"type": "tool_reference", "tool_name": "weather"})
    assert (
        "tool\nrain\nThe tool weather can be called.<|im_end|>\n<|im_start|>user\nAnd?"
        in prompts[0]
    )
    with pytest.raises(anthropic.BadRequestError, match="'image' is not supported"):
        ask({"type": "image", "source": {}})
