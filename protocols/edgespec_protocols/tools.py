"""Tools as a request describes them."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from edgespec_protocols.errors import RequestError

TOOL_CHOICES = ("auto", "required", "none")
TOOL_NAME = r"[A-Za-z0-9_./-]{1,128}"


class ToolSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a model is told of a tool."""

    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    """A JSON Schema."""
    strict: bool = False
    """Whether a call that breaks the schema fails its reply."""


class _Given(msgspec.Struct):
    """A tool as it was sent. An odd schema must not fail the other tools."""

    name: str
    description: str | None = None
    parameters: Any = None
    strict: Any = None


def parse_tools(texts: Sequence[str]) -> list[ToolSpec]:
    """Read the `tools` option, or raise `RequestError`."""
    tools: dict[str, ToolSpec] = {}
    for number, text in enumerate(texts, 1):
        try:
            tool = msgspec.json.decode(text, type=_Given)
        except (ValueError, RecursionError) as error:
            raise RequestError(
                f"Tool {number} needs a name, and perhaps a description and parameters: {error}."
            ) from None
        if tool.name in (*tools, *TOOL_CHOICES) or not re.fullmatch(TOOL_NAME, tool.name):
            raise RequestError(
                f"A tool cannot be called {tool.name[:200]!r}. Give each its own name of up to 128 "
                f"letters, digits and _./-, other than {', '.join(TOOL_CHOICES)}."
            )
        schema = tool.parameters if isinstance(tool.parameters, dict) else {}
        tools[tool.name] = ToolSpec(tool.name, tool.description or "", schema, tool.strict is True)
    return list(tools.values())
