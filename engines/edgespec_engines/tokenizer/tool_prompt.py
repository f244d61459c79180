"""Tools for a template that cannot show calls, or knows no tools: they go into plain turns."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby

from msgspec.structs import replace

from edgespec_engines.dialect.control_tokens import Shield
from edgespec_engines.dialect.jinja import Json
from edgespec_engines.dialect.written_out import OWN_CALLS
from edgespec_protocols.reply.format import CallFormat
from edgespec_protocols.wire.messages import ChatMessage, ToolCall

# Without the example, SmolLM2 makes results up, and never stops calling.
_BRIEF = """\
You can call functions to answer the user. You have access to the following tools:
<tools>{tools}</tools>

Write calls in exactly the format of this example, which uses other functions. Once you have the \
results that you need, answer in plain text.

user: How warm is it where Kim lives?
assistant: {first}
user: Result: {{"city": "Lima"}}
assistant: {second}
user: Result: {{"degrees": 21}}
assistant: It is 21 degrees in Lima, where Kim lives."""
_FIRST = ToolCall("", "find_city", '{"person": "Kim"}')
_SECOND = ToolCall("", "get_weather", '{"city": "Lima"}')


def with_written_calls(
    messages: Sequence[ChatMessage], spelling: CallFormat, shield: Shield
) -> list[ChatMessage]:
    """Put each turn's calls after its text."""

    def unescaped(call: ToolCall) -> ToolCall:
        """Any notation but JSON undoes its escapes, behind which a control token could hide."""
        with suppress(ValueError, RecursionError):
            return replace(call, arguments=json.dumps(shield.value(json.loads(call.arguments))))
        return call

    def write(message: ChatMessage) -> ChatMessage:
        calls = message.tool_calls if spelling.has_json_keys else map(unescaped, message.tool_calls)
        return replace(message, content=message.content + spelling.spell(calls), tool_calls=())

    return [write(one) if one.tool_calls else one for one in messages]


def with_results_from_user(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    turns: list[ChatMessage] = []
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            results = (f"Result: {one.content}" for one in group)
            turns.append(ChatMessage("user", "\n".join(results)))
        else:
            turns += group
    return _alternating(turns)


def with_brief(
    messages: Sequence[ChatMessage], tools: Sequence[Json], role: str
) -> list[ChatMessage]:
    """Tell a model that knows no tools what there are, and how to call them."""
    keys = ("name", "description", "parameters")
    listed = [{key: tool[key] for key in keys if tool.get(key)} for tool in tools]
    brief = _BRIEF.format(
        tools=json.dumps(listed, ensure_ascii=False),
        first=OWN_CALLS.spell([_FIRST]),
        second=OWN_CALLS.spell([_SECOND]),
    )
    own = [one.content for one in messages[:1] if one.role == "system"]
    return _alternating([ChatMessage(role, "\n\n".join([*own, brief])), *messages[len(own) :]])


def _alternating(turns: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Many templates insist that roles alternate."""
    groups = (list(group) for _, group in groupby(turns, lambda turn: turn.role))
    return [replace(some[0], content="\n\n".join(one.content for one in some)) for some in groups]
