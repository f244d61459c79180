"""A chat as templates take it: dictionaries, in the shape that a given template understands."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from edgespec_engines.dialect.jinja import Json
from edgespec_protocols.wire.messages import ChatMessage, ToolCall

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class Shape(NamedTuple):
    """How a template departs from transformers' conventions."""

    has_null_content: bool = False
    """It shows calls only if their turn's content is None."""
    has_text_arguments: bool = False
    has_named_ids: bool = False
    """It shows a tool's name only as a part of the call's id."""
    needs_reasoning: bool = False
    """It refuses an assistant's turn that has no such key."""
    has_thinking_blocks: bool = False
    """It takes reasoning as a block of the content."""


def to_turns(
    messages: Sequence[ChatMessage], shape: Shape, shield: Callable[[Any], Any] = lambda one: one
) -> list[Json]:
    """`shield` goes over the arguments of calls, once their escapes are undone."""
    if shape.has_named_ids:
        messages = _with_ids(messages, lambda call, number: f"functions.{call.name}:{number}")
    turns = []
    for message in messages:
        turn: Json = msgspec.to_builtins(message)  # templates go by which keys there are
        if (reasoning := turn.pop("reasoning", "")) and shape.has_thinking_blocks:
            blocks = {"thinking": reasoning, "text": message.content}
            turn["content"] = [{"type": kind, kind: text} for kind, text in blocks.items()]
        elif reasoning or (shape.needs_reasoning and message.role == "assistant"):
            turn |= dict.fromkeys(_REASONING_KEYS, reasoning)
        if message.tool_calls:
            turn["tool_calls"] = [_to_call(one, shape, shield) for one in message.tool_calls]
            if shape.has_null_content:
                turn["content"] = None
        turns.append(turn)
    return turns


def with_short_ids(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Mistral's templates insist on nine letters and digits."""
    return _with_ids(messages, lambda call, _: hashlib.sha256(call.id.encode()).hexdigest()[:9])


def with_whole_arguments(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """A template that walks through a call's arguments cannot take half an object."""

    def mend(call: ToolCall) -> ToolCall:
        with suppress(ValueError, RecursionError):
            msgspec.json.decode(call.arguments, type=dict)
            return call
        return replace(call, arguments=msgspec.json.encode({"": call.arguments}).decode())

    return [replace(one, tool_calls=tuple(map(mend, one.tool_calls))) for one in messages]


def with_single_calls(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Give each call a turn of its own, with its result right after it."""
    waiting, done = list(reversed(messages)), list[ChatMessage]()
    while waiting:
        message = waiting.pop()
        if len(calls := message.tool_calls) < 2:
            done.append(message)
            continue
        results = list(takewhile(lambda one: one.role == "tool", reversed(waiting)))
        del waiting[len(waiting) - len(results) :]
        order = {call.id: number for number, call in enumerate(calls)}
        results.sort(key=lambda one: order.get(one.tool_call_id, len(calls)))
        for number, call in enumerate(calls):
            turn = ChatMessage(message.role, "") if number else message
            done += [replace(turn, tool_calls=(call,)), *results[number : number + 1]]
        done += results[len(calls) :]
    return done


def with_text_as_reasoning(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """gpt-oss's template has one place for both, in a turn with calls."""
    return [
        replace(one, content="", reasoning=f"{one.reasoning}\n\n{one.content}")
        if one.tool_calls and one.reasoning and one.content
        else one
        for one in messages
    ]


def with_one_system(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Join the system messages that open a chat. Later ones stay in place, as the user's."""
    opening = [one.content for one in takewhile(lambda one: one.role == "system", messages)]
    rest = (
        replace(one, role="user") if one.role == "system" else one
        for one in messages[len(opening) :]
    )
    return [*([ChatMessage("system", "\n\n".join(opening))] if opening else []), *rest]


def with_joined_questions(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Mistral's templates let the user speak only after the assistant, which agents do not heed."""
    joined: list[ChatMessage] = []
    for message in messages:
        if joined and message.role == "user" and joined[-1].role in ("user", "tool"):
            joined[-1] = replace(joined[-1], content=f"{joined[-1].content}\n\n{message.content}")
        else:
            joined.append(message)
    return joined


def _with_ids(
    messages: Sequence[ChatMessage], make_id: Callable[[ToolCall, int], str]
) -> list[ChatMessage]:
    ids, changed, number = dict[str, str](), [], 0
    for message in messages:
        calls = []
        for call in message.tool_calls:
            ids[call.id], number = make_id(call, number), number + 1
            calls.append(replace(call, id=ids[call.id]))
        result_id = ids.get(message.tool_call_id, message.tool_call_id)
        result_id = result_id if message.role == "tool" else ""
        changed.append(replace(message, tool_calls=tuple(calls), tool_call_id=result_id))
    return changed


def _to_call(call: ToolCall, shape: Shape, shield: Callable[[Any], Any]) -> Json:
    arguments: Any = call.arguments or "{}"
    if not shape.has_text_arguments:
        with suppress(ValueError, RecursionError):  # the token limit may have cut them short
            arguments = shield(msgspec.json.decode(arguments))
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


REPAIRS = (with_short_ids, with_whole_arguments, with_single_calls, with_text_as_reasoning)
"""For a chat that a template refuses as it is: each is tried on top of those before it."""
