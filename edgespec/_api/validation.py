"""Checking a finished reply against its schemas, of which a grammar enforces only a part."""

import json
import logging
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import regex

from edgespec._api.reply import Reply
from edgespec_protocols.sampling.options import Options

logger = logging.getLogger("edgespec")

_PATTERN_TIMEOUT_S = 1


def find_fault(reply: Reply, options: Options, begun: str) -> str | None:
    """Return why a whole reply is not valid, if it is not. `begun` is the text that it continues.

    A tool checks its own arguments, and can tell the model. So only a strict one fails the reply.
    """
    if options.json_schema is not None and not reply.tool_calls:
        cause = _check(begun + reply.text, options.json_schema)
        return (
            cause
            and f"The reply does not fit its schema: {cause}. Ask again, and say so in the prompt."
        )
    tools = {tool.name: tool for tool in options.offered_tools} if reply.tool_calls else {}
    for call in reply.tool_calls:
        if (tool := tools.get(call.name)) and (
            cause := _check(call.arguments, json.dumps(tool.parameters))
        ):
            fault = f"A call of {call.name} does not fit that tool's schema: {cause}."
            if tool.strict:
                return f"{fault} Ask again, or take strict off the tool."
            logger.warning("%s", fault)
    return None


def _check(instance: str, schema_text: str) -> str | None:
    # These take a tenth of a second to import, and most programs never need them.
    from jsonschema import Draft202012Validator, ValidationError, validators
    from jsonschema.exceptions import best_match
    from referencing import Registry

    def pattern(_validator: object, wanted: str, value: object, _schema: object) -> Iterator[Any]:
        """`re` knows no `\\p{L}`, and has no time limit."""
        if isinstance(value, str) and not regex.search(wanted, value, timeout=_PATTERN_TIMEOUT_S):
            yield ValidationError(f"{value!r} does not match {wanted!r}")

    try:
        # As floats, 0.3 would be no multiple of 0.1.
        value, schema = (json.loads(one, parse_float=Decimal) for one in (instance, schema_text))
        kind = validators.validator_for(schema, Draft202012Validator)
        kind = validators.extend(kind, {"pattern": pattern})  # type: ignore[no-untyped-call]
        # With a registry of its own, it fetches no reference from the network.
        validator = kind(schema, registry=Registry())
        error = best_match(validator.iter_errors(value))
    except Exception as failure:  # an odd schema can raise anything
        return f"it could not be checked ({str(failure)[:200]})"
    return error and f"{error.message[:200]}, at {error.json_path[:200]}"
