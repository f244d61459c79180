"""One Lark grammar for all that a request asks of its reply's form."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from llguidance import regex_to_lark

from edgespec_engines.grammar.sandbox import run_sandboxed
from edgespec_protocols.errors import RequestError
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.tools import ToolFormat, ToolSpec
from edgespec_protocols.wire.messages import THINK_CLOSE, THINK_OPEN

# Left to choose, a model can write whitespace until its limit. This is also the shortest natural
# layout, and the one that forces the most text.
_LAYOUT = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
}
# A tool checks its own arguments, and one rare keyword should not make all tools unusable.
_FORGIVING = {"lenient": True, "coerce_one_of": True}
# Forcing would tie the mask to one way of tokenizing, and can take seconds within a pass.
_SETTINGS = '%llguidance {"no_forcing": true}'
_OPEN_ENDED = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}
_UNSUPPORTED_PATTERN = re.compile(r"\(\?<?[=!]|\\[1-9bBk]")
_LEXEME = re.compile(r'"[^"]*"|[:,] |.')


class GrammarSpec(NamedTuple):
    """All that a reply's grammar depends on: what is asked, and how the model writes."""

    options: Options
    """Just the constraints."""
    tool_format: ToolFormat
    is_thinking: bool = False
    """Whether the prompt has opened a block of reasoning."""
    may_think: bool = False
    call_token: int | None = None
    """A special token that may announce a call."""


def write_grammar(spec: GrammarSpec) -> str:
    """Raises `RequestError`."""
    options, trigger = spec.options, spec.tool_format.trigger
    answer, tools = _answer(options), options.offered_tools
    if not (answer or tools):  # the prompt has tools, but none may be called
        answer = _without_calls(trigger)
    # The user's own text comes first, so that errors name its lines.
    rules, body = [f"answer: {answer}"] if answer else [], "answer"
    if tools:
        rules += _calls(spec, tools)
        body = f"{_text(trigger)} calls"
        if options.tool_choice == "auto" and answer:
            body += " | answer"
        elif options.tool_choice == "auto" and trigger:
            rules += ["TEXT: /(?s:.*)/", f"lead[lazy]: TEXT {_text(trigger)}"]
            body = "TEXT | lead calls"
        elif options.tool_choice == "auto":
            body += f" | {_without_calls(trigger)}"
    if spec.is_thinking or spec.may_think:
        rules += [
            f"think[lazy]: {_text(THINK_OPEN)}",
            f"thought[lazy]: /(?s:.*)/ {_text(THINK_CLOSE)}",
        ]
        thought = r"thought /\n{1,2}/?"
        body = f"{thought if spec.is_thinking else f'(think {thought})?'} ({body})"
    return "\n".join([*rules, f"start: {body}", _SETTINGS])


def close_objects(schema: dict[str, Any]) -> dict[str, Any]:
    """Forbid the keys that a schema and its definitions do not list, if they are silent on that."""

    def close(one: Any) -> Any:
        is_silent = isinstance(one, dict) and "properties" in one and not _OPEN_ENDED & one.keys()
        return one | {"additionalProperties": False} if is_silent else one

    if isinstance(definitions := schema.get("$defs"), dict) and "allOf" not in json.dumps(schema):
        schema = schema | {"$defs": {name: close(one) for name, one in definitions.items()}}
    return dict(close(schema))


def _answer(options: Options) -> str | None:
    if options.regex is not None:
        return f"/{regex_to_lark(options.regex, 'dw')}/"
    if options.grammar is not None:
        return f"%lark {{ {run_sandboxed(options.grammar, 'lark')}\n}}"
    if options.json_schema is not None:
        try:
            return _json(msgspec.json.decode(options.json_schema, type=dict[str, Any]))
        except (ValueError, RecursionError) as error:
            raise RequestError(f"json_schema must be a JSON object: {error}.") from None
    return None


def _without_calls(trigger: str) -> str:
    """A model that could begin a call, but not go on with it, would write nonsense."""
    return f"/([^{trigger[:1] or '{'}](?s:.*))?/"


def _calls(spec: GrammarSpec, tools: Sequence[ToolSpec]) -> list[str]:
    options, spelling, rules = spec.options, spec.tool_format, []
    chosen = [tool for tool in tools if tool.name == options.tool_choice]
    for number, tool in enumerate(chosen or tools):
        schema = close_objects((tool.parameters or {"properties": {}}) | {"type": "object"})
        arguments = _json(_without_odd_patterns(schema), **_FORGIVING)
        # The lexer is greedy, so the head is split as an answer in JSON would be.
        head = " ".join(map(_text, _LEXEME.findall(spelling.head(tool.name))))
        rules.append(f'call{number}: {head} {arguments} "}}"')
    is_single = spelling.separator is None or chosen or not options.parallel_tool_calls
    more = "" if is_single else f"({_text(spelling.separator or '')} call)*"
    token = "" if spec.call_token is None else f"<[{spec.call_token}]>?"
    return [
        *rules,
        f"call: {' | '.join(f'call{number}' for number in range(len(rules)))}",
        f"calls: {token} {_text(spelling.opening)} call {more} {_text(spelling.closing)}",
    ]


def _without_odd_patterns(schema: dict[str, Any]) -> Any:
    """Being lenient, llguidance still fails on look-around, word bounds and back-references."""

    def drop(one: dict[str, Any]) -> dict[str, Any]:
        if isinstance(one.get("pattern"), str) and _UNSUPPORTED_PATTERN.search(one["pattern"]):
            del one["pattern"]
        return one

    return json.loads(json.dumps(schema), object_hook=drop)


def _json(schema: dict[str, Any], **settings: bool) -> str:
    return f"%json {msgspec.json.encode(schema | {'x-guidance': _LAYOUT | settings}).decode()}"


def _text(literal: str) -> str:
    return json.dumps(literal) if literal else ""
