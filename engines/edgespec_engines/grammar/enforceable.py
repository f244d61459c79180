"""JSON Schemas for llguidance: as much of each as it can enforce."""

import re
from functools import cache
from typing import Any

import msgspec
from llguidance import LLMatcher, regex_to_lark

from edgespec_protocols.reply.schemas import Schema, as_list, branches, has_properties

# Left to choose, a model can write whitespace until its limit. This is also the shortest natural
# layout, and the one that forces the most text.
ONE_LINE = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
}
ANY_LAYOUT = {"whitespace_pattern": r"[ \n\t]{1,40}", "item_separator": ",", "key_separator": ":"}
FORGIVING = {"lenient": True, "coerce_one_of": True}
"""Skips the keywords and formats that llguidance does not know."""

# These it knows, but fails on for some values, such as a look-ahead or a bound of 64 bits.
_FRAGILE = (
    *("pattern", "format", "minLength", "maxLength", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("patternProperties", "minProperties", "maxProperties"),
)
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_ANNOTATIONS = {"description", "title", "default", "examples", "$schema"}


def to_rule(schema: Schema, settings: dict[str, Any]) -> str:
    return f"%json {msgspec.json.encode(schema | {'x-guidance': settings}).decode()}"


def can_enforce(schema: Schema) -> bool:
    return _compiles(to_rule(schema, FORGIVING))


def whole_match(pattern: str) -> str | None:
    """Return a terminal for the strings in which a pattern is found, if llguidance has one."""
    core = pattern.removeprefix("^").removesuffix("$")
    before, after = (
        "" if is_anchored else "(?s:.*)"
        for is_anchored in (pattern[:1] == "^", pattern[-1:] == "$")
    )
    terminal = f"/{before}({regex_to_lark(core, 'dw')}){after}/"
    return terminal if _compiles(terminal) else None


def has_lost(schema: Schema, relaxed: Schema) -> bool:
    return any(key in schema and key not in relaxed for key in _FRAGILE)


def relax(schema: Any, root: Schema) -> Any:
    """Return a schema without what llguidance would fail on. It allows no less than before."""
    if not isinstance(schema, dict):
        return [relax(one, root) for one in schema] if isinstance(schema, list) else schema
    kept = {key: one for key, one in _reworded(schema, root).items() if key not in _ANNOTATIONS}
    kept |= {key: relax(kept[key], root) for key in _SUBSCHEMAS if key in kept}
    for key in (key for key in _NAMED_SUBSCHEMAS if isinstance(kept.get(key), dict)):
        kept[key] = {name: relax(one, root) for name, one in kept[key].items()}
    for key in (key for key in _FRAGILE if key in kept):
        if not can_enforce(_alone(kept, key)):
            del kept[key]
            if key == "patternProperties":  # whose keys would count as additional
                kept.pop("additionalProperties", None)
    return kept


def _reworded(schema: Schema, root: Schema) -> Schema:
    """Say what pydantic and zod mean in words that llguidance knows."""
    if version := re.fullmatch("uuid([1-8])", str(schema.get("format"))):
        digits = "[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}"
        return {"pattern": f"^{digits % version[1]}$"} | schema
    if "properties" in schema or "patternProperties" in schema:
        return schema
    names, values = (
        [*branches(schema.get("propertyNames"), root)],
        schema.get("additionalProperties", {}),
    )
    closed = schema | {"additionalProperties": False}
    if keys := [key for one in names for key in as_list(one.get("enum")) if isinstance(key, str)]:
        return closed | {"properties": dict.fromkeys(keys, values)}
    if len(names) == 1 and isinstance(pattern := names[0].get("pattern"), str):
        return (
            closed | {"patternProperties": {pattern: values}}
            if can_enforce({"pattern": pattern})
            else schema
        )
    return schema


def _alone(schema: Schema, key: str) -> Schema:
    """Return one keyword, with what decides whether llguidance can enforce it."""
    alone = {name: schema[name] for name in ("type", "required", key) if name in schema}
    if has_properties(schema):
        alone["properties"] = dict.fromkeys(schema["properties"], True)
    if schema.get("additionalProperties") is False:
        alone["additionalProperties"] = False
    if key == "patternProperties" and isinstance(schema[key], dict):
        alone[key] = dict.fromkeys(schema[key], True)
    return alone


@cache
def _compiles(rule: str) -> bool:
    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(f"start: {rule}"))
