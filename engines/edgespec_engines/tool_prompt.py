"""Tools for a chat template that knows none, such as SmolLM2's: they go into plain turns."""

import json
from collections.abc import Sequence
from itertools import groupby

import msgspec

from edgespec_protocols.messages import ChatMessage, ToolCall
from edgespec_protocols.tools import ToolFormat, ToolSpec

_EXAMPLE = ToolCall("", "function_name", '{"argument": "value"}')
_BRIEF = """\
You can call functions to answer the user. You have access to the following tools:
<tools>{tools}</tools>

To call functions, reply in exactly this format, with no other text:
{example}
Once you have the results that you need, answer in plain text."""


def as_plain_turns(
    messages: Sequence[ChatMessage], tools: Sequence[ToolSpec], form: ToolFormat, brief_role: str
) -> list[ChatMessage]:
    def spell(message: ChatMessage) -> str:
        return message.content + (form.spell(message.tool_calls) if message.tool_calls else "")

    turns = []
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            results = (f"<tool_response>\n{one.content}\n</tool_response>" for one in group)
            turns.append(ChatMessage("user", "\n".join(results)))
        else:
            turns += (ChatMessage(one.role, spell(one)) for one in group)
    if tools:
        listed = json.dumps(msgspec.to_builtins(tools), ensure_ascii=False)
        own = [turns.pop(0).content] if turns[0].role == "system" else []
        brief = _BRIEF.format(tools=listed, example=form.spell([_EXAMPLE]))
        turns.insert(0, ChatMessage(brief_role, "\n\n".join([*own, brief])))
    # Many templates insist that roles alternate.
    return [
        ChatMessage(role, "\n\n".join(one.content for one in group))
        for role, group in groupby(turns, lambda turn: turn.role)
    ]
