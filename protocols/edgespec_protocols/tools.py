"""Tools as a request describes them, and the ways in which models write calls."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from edgespec_protocols.errors import RequestError
from edgespec_protocols.wire.messages import ToolCall

TOOL_CHOICES = ("auto", "required", "none")
TOOL_NAME = r"[A-Za-z0-9_./-]{1,128}"


class ToolSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a model is told of a tool."""

    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    """A JSON Schema."""


class ToolFormat(NamedTuple):
    """What stands around a reply's calls, each of which is one JSON object."""

    trigger: str
    """Ends the reply's text. Without one, a reply is either all text or a call."""
    opening: str
    separator: str | None
    """None if there can be only one call."""
    closing: str
    arguments_key: str

    def head(self, name: str) -> str:
        """Return a call up to its arguments."""
        return f'{{"name": {json.dumps(name)}, "{self.arguments_key}": '

    def spell(self, calls: Sequence[ToolCall]) -> str:
        objects = (f"{self.head(call.name)}{call.arguments}}}" for call in calls)
        return self.trigger + self.opening + (self.separator or "").join(objects) + self.closing


TOOL_FORMATS = {
    "hermes": ToolFormat(
        "<tool_call>", "\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>", "arguments"
    ),
    "llama3": ToolFormat("", "", None, "", "parameters"),
    "smollm2": ToolFormat("<tool_call>", "[", ", ", "]</tool_call>", "arguments"),
}


def parse_tools(texts: Sequence[str]) -> list[ToolSpec]:
    """Read the `tools` option, or raise `RequestError`."""
    tools: dict[str, ToolSpec] = {}
    for number, text in enumerate(texts, 1):
        try:
            tool = msgspec.json.decode(text, type=ToolSpec)
        except (ValueError, RecursionError) as error:
            raise RequestError(
                f"Tool {number} needs a name, and perhaps a description and parameters: {error}."
            ) from None
        if tool.name in (*tools, *TOOL_CHOICES) or not re.fullmatch(TOOL_NAME, tool.name):
            raise RequestError(
                f"A tool cannot be called {tool.name[:200]!r}. Give each its own name of up to 128 "
                f"letters, digits and _./-, other than {', '.join(TOOL_CHOICES)}."
            )
        tools[tool.name] = tool
    return list(tools.values())
