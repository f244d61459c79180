"""Checking a finished reply against its schemas, of which a grammar enforces only a part."""

import json
import logging

from edgespec._api.reply import Reply
from edgespec_protocols.sampling.options import Options

logger = logging.getLogger("edgespec")


def find_fault(reply: Reply, options: Options, begun: str) -> str | None:
    """Return why a whole reply is not valid, if it is not. `begun` is the text that it continues.

    A tool checks its own arguments, and can tell the model. So only a strict one fails the reply.
    """
    if options.json_schema is not None and not reply.tool_calls:
        cause = _check(begun + reply.text, options.json_schema)
        return (
            cause
            and f"The reply does not fit its schema: {cause}. Ask again, or change the schema."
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


def _check(instance: str, schema: str) -> str | None:
    # It takes a tenth of a second to import, and most programs never need it.
    from edgespec._api.schema_check import find_misfit

    try:
        return find_misfit(instance, schema)
    except Exception as error:
        return f"it could not be checked ({str(error)[:200]})"
