"""The Responses API's tools, as the plain functions that a model can be offered."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from msgspec import Struct

from edgespec._gateway.parameters import keep_own_tools
from edgespec._gateway.request import Json

CUSTOM_KEY = "input"
"""A custom tool takes free text, which the model passes as this one argument."""


class Tool(Struct):
    """One of a body's `tools`, with the fields of all kinds that we read."""

    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: Any = None
    strict: bool | None = None
    format: Json | None = None
    tools: list["Tool"] = []


class Origin(NamedTuple):
    """What a function stands for."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


class Functions:
    """The functions for a request's tools, and the way back from their names."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        own, hosted = list[Json](), list[str]()
        self._origins: dict[str, Origin] = {}
        for tool, namespace in _leaves(tools):
            if tool.type in ("function", "custom"):
                name = flat_name(tool.name, namespace)
                self._origins[name] = Origin(tool.name, namespace, tool.type == "custom")
                own.append({"name": name, **_describe(tool)})
            else:
                hosted.append(tool.type)
        self.offered = keep_own_tools(own, hosted)

    def origin_of(self, name: str) -> Origin:
        return self._origins.get(name, Origin(name))


def _leaves(tools: Iterable[Tool]) -> Iterator[tuple[Tool, str | None]]:
    for tool in tools:
        if tool.type == "namespace":
            yield from ((one, tool.name) for one in tool.tools)
        else:
            yield tool, None


def _describe(tool: Tool) -> Json:
    if tool.type == "function":
        return {
            "description": tool.description,
            "parameters": tool.parameters,
            "strict": tool.strict,
        }
    text = {"type": "string"}
    if grammar := (tool.format or {}).get("definition"):
        text["description"] = f"It must follow this grammar:\n{grammar}"
    parameters = {"type": "object", "properties": {CUSTOM_KEY: text}, "required": [CUSTOM_KEY]}
    return {"description": tool.description, "parameters": parameters}
