"""JSON Schemas for llguidance: as much of each as it can enforce."""

from functools import cache
from typing import Any

import msgspec
import regex
from llguidance import LLMatcher, regex_to_lark

from edgespec_protocols.reply.schemas import Schema, branches, choices, has_properties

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

SCALAR_KEYWORDS = (
    *("pattern", "format", "minLength", "maxLength", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)

# These it knows, but fails on for some values, such as a look-ahead or a bound of 64 bits.
_FRAGILE = (*SCALAR_KEYWORDS, "patternProperties", "minProperties", "maxProperties")
_UUID = "^[0-9a-fA-F]{8}-[0-9a-fA-F]{4}-%s[0-9a-fA-F]{3}-%s[0-9a-fA-F]{3}-[0-9a-fA-F]{12}$"
# For where its own formats do not reach: keys, strings between tags, and versions of UUIDs.
_FORMAT_PATTERNS = {
    "date": "^[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])$",
    "uuid": _UUID % ("[0-9a-fA-F]", "[0-9a-fA-F]"),
    **{f"uuid{version}": _UUID % (version, "[89abAB]") for version in range(1, 9)},
}
_GROUP = regex.compile(r"\\.|\[(?:\\.|[^\]])*\]|\((?:(?R)|[^()])*+\)")
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_ANNOTATIONS = {"description", "title", "default", "examples", "$schema"}


def to_rule(schema: Schema, settings: dict[str, Any]) -> str:
    return f"%json {msgspec.json.encode(schema | {'x-guidance': settings}).decode()}"


def can_enforce(schema: Schema) -> bool:
    return _compiles(to_rule(schema, FORGIVING))


def pattern_of(schema: Schema) -> str | None:
    pattern = schema.get("pattern", _FORMAT_PATTERNS.get(str(schema.get("format"))))
    return pattern if isinstance(pattern, str) else None


def whole_match(pattern: str) -> str | None:
    """Return a terminal for the strings in which a pattern is found, if llguidance has one."""
    if "|" in _GROUP.sub("", pattern):  # each side has anchors of its own
        return None
    before = "" if pattern.startswith("^") else "(?s:.*)"
    after = "" if pattern.endswith("$") else "(?s:.*)"
    core = regex_to_lark(pattern.removeprefix("^").removesuffix("$"), "dw")
    return terminal if _compiles(terminal := f"/{before}({core}){after}/") else None


def relax(schema: Any, root: Schema) -> Any:
    """Return a schema without what llguidance would fail on. It allows no less than before."""
    if not isinstance(schema, dict):
        return [relax(one, root) for one in schema] if isinstance(schema, list) else schema
    kept = {key: one for key, one in reworded(schema, root).items() if key not in _ANNOTATIONS}
    if kept.get("required", []) is None:  # as Go writes an empty list
        del kept["required"]
    kept |= {key: relax(kept[key], root) for key in _SUBSCHEMAS if key in kept}
    for key in (key for key in _NAMED_SUBSCHEMAS if isinstance(kept.get(key), dict)):
        kept[key] = {name: relax(one, root) for name, one in kept[key].items()}
    for key in (key for key in _FRAGILE if key in kept):
        if not can_enforce(_alone(kept, key)):
            del kept[key]
            if key == "patternProperties":  # whose keys would count as additional
                kept.pop("additionalProperties", None)
    if "pattern" in kept:  # which says more. zod's for a time has no zone, and the format needs one
        kept.pop("format", None)
    return kept


def reworded(schema: Schema, root: Schema) -> Schema:
    """Say what pydantic and zod mean in words that llguidance knows."""
    if str(schema.get("format")).startswith("uuid") and (pattern := pattern_of(schema)):
        return schema | {"pattern": pattern}
    if "properties" in schema or "patternProperties" in schema:
        return schema
    # A map with typed keys. Each branch of their schema either lists some, or is one rule.
    names = [*branches(schema.get("propertyNames"), root)]
    names = [one for one in names if not one.keys() & {"$ref", "anyOf", "oneOf"}]
    closed, values = (
        schema | {"additionalProperties": False},
        schema.get("additionalProperties", {}),
    )
    if names and all(map(choices, names)):
        keys = (key for one in names for key in choices(one) if isinstance(key, str))
        return closed | {"properties": dict.fromkeys(keys, values)}
    if len(names) == 1 and (pattern := pattern_of(names[0])) and can_enforce({"pattern": pattern}):
        return closed | {"patternProperties": {pattern: values}}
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
