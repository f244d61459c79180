"""From the Responses API's items to the turns of a chat."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

from edgespec._api.arguments import parse_text
from edgespec._gateway.apis.responses.tools import CUSTOM_KEY, flat_name
from edgespec._gateway.apis.turn_fields import ContentPart
from edgespec._gateway.parameters.decoding import convert
from edgespec._gateway.request import Json, to_call
from edgespec_protocols.errors import RequestError

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text")


class _Item(Struct):
    """An item, with the fields of all kinds that we read."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | list[ContentPart] | None = None
    summary: list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str = ""
    output: Any = None


class _Input(Struct):
    """It gives an error the name of the place."""

    input: list[_Item]


def to_turns(items: Iterable[Json]) -> list[Json]:
    """One reply is several items: its thinking, its text and each call. They make one turn."""
    turns: list[Json] = []

    def reply_without(*keys: str) -> Json:
        if not turns or turns[-1]["role"] != "assistant" or any(map(turns[-1].get, keys)):
            turns.append({"role": "assistant", "content": "", "tool_calls": []})
        return turns[-1]

    for item in convert({"input": [*items]}, _Input).input:
        call_id = item.call_id or ""
        match item.type:
            case "message" if item.role == "assistant":
                reply_without()["content"] += _text(item.content)
            case "message":
                turns.append({"role": item.role, "content": _text(item.content)})
            case "reasoning":
                if thought := _text(item.content or item.summary):
                    reply_without("reasoning", "content", "tool_calls")["reasoning"] = thought
            case "function_call" | "custom_tool_call":
                name = flat_name(item.name or "", item.namespace)
                is_custom = item.type == "custom_tool_call"
                arguments = {CUSTOM_KEY: item.input} if is_custom else item.arguments or "{}"
                reply_without()["tool_calls"].append(to_call(call_id, name, arguments))
            case "function_call_output" | "custom_tool_call_output":
                output = item.output if isinstance(item.output, str) else _parts(item.output)
                turns.append({"role": "tool", "tool_call_id": call_id, "content": _text(output)})
            case other:
                raise RequestError(f"Items of type {other[:64]!r} are not supported. Leave it out.")
    return turns


def _parts(output: object) -> list[ContentPart]:
    return convert(output or [], list[ContentPart])


def _text(content: str | list[ContentPart] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    return parse_text([part.to_part(_TEXT_TYPES) for part in content], "content")
