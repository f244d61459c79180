"""Tools for a chat template that knows none, such as SmolLM2's: they go into plain turns."""

import json
from collections.abc import Sequence
from itertools import groupby

import msgspec

from edgespec_protocols.tools import ToolFormat, ToolSpec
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


def as_plain_turns(
    messages: Sequence[ChatMessage],
    tools: Sequence[ToolSpec],
    tool_format: ToolFormat,
    brief_role: str,
) -> list[ChatMessage]:
    def spell(message: ChatMessage) -> str:
        return message.content + (
            tool_format.spell(message.tool_calls) if message.tool_calls else ""
        )

    turns = []
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            results = (f"Result: {one.content}" for one in group)
            turns.append(ChatMessage("user", "\n".join(results)))
        else:
            turns += (ChatMessage(one.role, spell(one)) for one in group)
    if tools:
        listed = json.dumps(msgspec.to_builtins(tools), ensure_ascii=False)
        own = [turns.pop(0).content] if turns[0].role == "system" else []
        brief = _BRIEF.format(
            tools=listed, first=tool_format.spell([_FIRST]), second=tool_format.spell([_SECOND])
        )
        turns.insert(0, ChatMessage(brief_role, "\n\n".join([*own, brief])))
    # Many templates insist that roles alternate.
    return [
        ChatMessage(role, "\n\n".join(one.content for one in group))
        for role, group in groupby(turns, lambda turn: turn.role)
    ]
