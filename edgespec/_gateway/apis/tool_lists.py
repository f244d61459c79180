"""Which of a request's tools the model is offered."""

from collections.abc import Collection

from edgespec._gateway.parameters.body import warn_once
from edgespec._gateway.request import Json
from edgespec_protocols.errors import RequestError


def keep_own_tools(own: list[Json], hosted: list[str]) -> list[Json]:
    """Tools that a maker's servers would run are left out, unless the request is about them."""
    if hosted and not own:
        raise RequestError(f"Tools of type {hosted[0][:64]!r} are not supported. Use functions.")
    for kind in hosted:
        warn_once(f"Tools of type {kind[:64]!r} are not supported, and are left out.")
    return own


def keep_allowed(tools: list[Json], names: Collection[str]) -> list[Json]:
    """For OpenAI's `allowed_tools`. A tool may be in its wrapping."""
    functions = (tool.get("function", tool) for tool in tools)
    return [one for one in functions if isinstance(one, dict) and one.get("name") in names]
