"""Python functions as tools."""

import asyncio
import inspect
import json
from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from edgespec._api.typed_output import TypedOutput, describe
from edgespec._runtime.background_loop import in_thread
from edgespec._tools.tool import Tool, ToolFailedError
from edgespec_protocols.errors import RequestError
from edgespec_protocols.tools import ToolSpec


def from_function(function: Callable[..., object]) -> Tool:
    """Its annotations give the schema, and convert the arguments. Raises `RequestError`."""
    is_function = inspect.isfunction(function) or inspect.ismethod(function)
    if not is_function or (output := TypedOutput[object](function)).schema.get("type") != "object":
        raise RequestError(f"{function!r} is no tool. Give a function with named arguments.")
    is_async = inspect.iscoroutinefunction(function)

    async def run(arguments: dict[str, Any]) -> str:
        call = partial(output.adapter.validate_json, json.dumps(arguments))  # and calls it
        try:
            value = call() if is_async else await asyncio.wrap_future(in_thread(call, "tool"))
            value = await value if inspect.isawaitable(value) else value
        except ValidationError as error:
            raise ToolFailedError(describe(error)) from None
        except SystemExit:
            raise ToolFailedError("the tool tried to end the program") from None
        if isinstance(value, str):
            return value
        return json.dumps(to_jsonable_python(value, fallback=str), ensure_ascii=False)

    return Tool(ToolSpec(function.__name__, inspect.getdoc(function) or "", output.schema), run)
