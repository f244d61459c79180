"""Rules for the values of a tool's arguments, in the model's own notation.

Objects and arrays are written here, since llguidance would fix the order of keys: a model that
begins with a later one could never come back for an earlier. Its schemas do the rest.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from edgespec_engines.grammar import enforceable
from edgespec_engines.grammar.rules import ANY_TEXT, Rules, quoted
from edgespec_protocols.reply.format import JSON_TYPES, CallFormat, JsonType
from edgespec_protocols.reply.literals import escaped, to_json
from edgespec_protocols.reply.schemas import (
    Schema,
    as_list,
    branches,
    properties_of,
    resolve,
    type_of,
    types_of,
)

Types = frozenset[JsonType]

_ALL: Types = frozenset(JSON_TYPES)
_MAX_COUNTED_KEYS = 64  # the bits of a rule's parameter
_MAX_COUNTED_ITEMS = 1000
_JSON_KEY = r'/([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})+/'
_BARE_KEY = "/[A-Za-z0-9_.-]+/"
_PYTHON_STRING = r"""/'([^'\\]|\\(?s:.))*'|"([^"\\]|\\(?s:.))*"/"""
_SETTINGS = (
    enforceable.ONE_LINE | enforceable.FORGIVING | {"json_allow_general_unicode_escapes": True}
)
_ONLY_IN_JSON = {"patternProperties", "minProperties", "maxProperties", "prefixItems", "allOf"}


class Punctuation(NamedTuple):
    """The rules that stand around an object's members."""

    first_key: str
    next_key: str
    closing: str
    empty: str
    has_json_keys: bool


class ValueRules:
    """Writes the values of one tool."""

    def __init__(self, rules: Rules, spelling: CallFormat, root: Schema) -> None:
        self.is_loose = False
        """Whether a part of the schema was too odd to enforce."""
        self._rules, self._spelling, self._root = rules, spelling, root
        self._references: dict[tuple[str, Types], str] = {}
        space = '" "' if spelling.is_json else '" "?'
        self._comma, self._colon = f'"," {space}', f'":" {space}'

    def value(self, schema: Any, types: Types = _ALL) -> str:
        """Return a rule for those of a schema's values that have these types, if any have."""
        schema = schema if isinstance(schema, dict) else {}
        if not (types := types & types_of(schema, self._root)):
            return ""
        if "$ref" in schema:
            return self._reference(schema["$ref"], types)
        if parts := self.alternatives(schema):
            return self._rules.rule(*filter(None, (self.value(one, types) for one in parts)))
        if listed := choices(schema):
            return self._rules.rule(
                *(self._constant(one) for one in listed if type_of(one) in types)
            )
        if types == _ALL and not schema.keys() & {"properties", "items", *_ONLY_IN_JSON}:
            return self._reference(None, types)
        return self._rules.rule(*(self._typed(schema, kind) for kind in sorted(types)))

    def alternatives(self, schema: Schema) -> list[Any]:
        """Return the schemas between which one is just a choice."""
        parts = as_list(schema.get("anyOf") or schema.get("oneOf"))
        only = as_list(schema.get("allOf"))
        return [] if "properties" in schema else parts or (only if len(only) == 1 else [])

    def members(
        self, schema: Schema, around: Punctuation, assign: Callable[[Any], str], *, is_closed: bool
    ) -> str:
        """Return a rule for an object's members, each once and in any order.

        `assign` writes what follows a key. `is_closed` holds if the schema is silent on other keys.
        """
        rules, listed = self._rules, properties_of(schema, self._root)
        required = self._required(schema)
        others = schema.get("additionalProperties", "patternProperties" in schema or not is_closed)
        keys = list(
            dict.fromkeys([*required, *(key for key in listed if listed[key] is not False)])
        )
        spelled = [quoted(escaped(key) if around.has_json_keys else key) for key in keys]
        members = [
            rules.rule(f"{text} {assign(listed.get(key, others))}")
            for key, text in zip(keys, spelled, strict=True)
        ]
        counted, free = members[:_MAX_COUNTED_KEYS], members[_MAX_COUNTED_KEYS:]
        if others is not False:
            any_key = _JSON_KEY if around.has_json_keys else _BARE_KEY
            taken = " | ".join(filter(None, spelled))
            other_key = rules.terminal(f"{any_key} & ~({taken})" if taken else any_key)
            free.append(rules.rule(f"{other_key} {assign(others)}"))
        ways = [] if required else [around.empty]
        if not counted:
            more = [f"{one} ({around.next_key} {one})* {around.closing}" for one in free]
            return rules.rule(*ways, *(f"{around.first_key} {one}" for one in more))
        # The parameter has a bit for each key that has been written.
        rest, num_required = rules.new_name(), min(len(required), len(counted))
        onward = [around.closing + (f" %if is_ones([0:{num_required}])" if required else "")]
        for bit, one in enumerate(counted):
            ways.append(f"{around.first_key} {one} {rest}::{1 << bit:#x}")
            onward.append(f"{around.next_key} {one} {rest}::set_bit({bit}) %if bit_clear({bit})")
        ways += (f"{around.first_key} {one} {rest}::0x0" for one in free)
        onward += (f"{around.next_key} {one} {rest}::_" for one in free)
        rules.lines.append(f"{rest}::_ : {' | '.join(onward)}")
        return rules.rule(*ways)

    def raw_text(self, schema: Schema) -> str:
        """Return a terminal for a string that is written with no quotes or escapes."""
        low, high = _bounds(schema, "minLength", "maxLength")
        parts = [f"/(?s:.){{{low},{high}}}/"] if low or high != "" else []
        if isinstance(pattern := schema.get("pattern"), str):
            regex = enforceable.whole_match(pattern)
            self.is_loose |= regex is None
            parts += [regex] if regex else []
        return f"({' & '.join(parts)})" if parts else ANY_TEXT

    def _required(self, schema: Schema) -> list[str]:
        parts = [schema, *as_list(schema.get("allOf"))]
        parts += [resolve(one.get("$ref"), self._root) for one in parts if isinstance(one, dict)]
        lists = (one.get("required") for one in parts if isinstance(one, dict))
        keys = (key for keys in lists if isinstance(keys, list) for key in keys)
        return list(dict.fromkeys(key for key in keys if isinstance(key, str)))

    def _reference(self, reference: object, types: Types) -> str:
        """No reference stands for any value, which recurs too."""
        if (key := (str(reference), types)) not in self._references:
            self._references[key] = name = self._rules.new_name()
            target = resolve(reference, self._root)
            # One that points nowhere, or only to itself, says nothing.
            is_empty = all("$ref" in one for one in branches(target, self._root))
            self.is_loose |= is_empty and reference is not None
            ways = [self._typed({}, kind) for kind in sorted(types)] if is_empty else []
            self._rules.lines.append(f"{name}: {' | '.join(ways) or self.value(target, types)}")
        return self._references[key]

    def _typed(self, schema: Schema, kind: JsonType) -> str:
        rules, spelling = self._rules, self._spelling
        if kind in ("boolean", "null"):
            return rules.rule(*map(self._constant, [None] if kind == "null" else [True, False]))
        if kind == "string" and spelling.quote:
            return self._between(spelling.quote, schema)
        is_scalar = kind in ("string", "number")
        if is_scalar or (spelling.is_json and _is_intricate(schema)):
            whole = self._by_llguidance(schema, kind)
            if whole and kind == "string" and not spelling.is_json:
                is_free = self.raw_text(schema) == ANY_TEXT
                return _PYTHON_STRING if is_free else rules.rule(whole, self._between("'", schema))
            if whole or is_scalar:
                return whole or self._typed({}, kind)
        return self._array(schema) if kind == "array" else self._object(schema)

    def _between(self, quote: str, schema: Schema) -> str:
        return f"{self._rules.marker(quote)} {self._rules.until(quote, self.raw_text(schema))}"

    def _by_llguidance(self, schema: Schema, kind: JsonType) -> str:
        named = as_list(schema.get("type"))
        is_integer = kind == "number" and "integer" in named and "number" not in named
        schema = schema | {"type": "integer" if is_integer else kind}
        if "$ref" in json.dumps(schema):
            schema |= {
                key: self._root[key] for key in ("$defs", "definitions") if key in self._root
            }
        relaxed = enforceable.relax(schema, self._root)
        self.is_loose |= enforceable.has_lost(schema, relaxed)
        if enforceable.can_enforce(relaxed):
            return self._rules.rule(enforceable.to_rule(relaxed, _SETTINGS))
        self.is_loose = True
        return ""

    def _array(self, schema: Schema) -> str:
        low, high = _bounds(schema, "minItems", "maxItems", _MAX_COUNTED_ITEMS)
        item = self.value(None if "prefixItems" in schema else schema.get("items"))
        more = f"({self._comma} {item}){{{max(low - 1, 0)},{high and int(high) - 1}}}"
        items = item if high == 1 else f"{item} {more}"
        return '"[" "]"' if high == 0 else f'"[" ({items}){"" if low else "?"} "]"'

    def _object(self, schema: Schema) -> str:
        rules, is_bare = self._rules, bool(self._spelling.quote)
        ways = []
        for quote in [""] if is_bare else ['"'] if self._spelling.is_json else "\"'":
            mark = quoted(quote)
            around = Punctuation(mark, f"{self._comma} {mark}", '"}"', '"}"', quote == '"')

            def assign(one: Any, mark: str = mark) -> str:
                return f"{mark} {self._colon} {self.value(one)}"

            is_closed = bool(properties_of(schema, self._root))
            ways.append(self.members(schema, around, assign, is_closed=is_closed))
        return f'"{{" {rules.rule(*ways)}'

    def _constant(self, value: Any) -> str:
        rules, spelling = self._rules, self._spelling
        if isinstance(value, str) and (quote := rules.marker(spelling.quote)):
            return f"{quote} {quoted(value)} {quote}"
        # Between tags, templates print a boolean or None as Python does, even amid JSON.
        is_word = value is None or isinstance(value, bool)
        has_twin = not spelling.is_json or (is_word and spelling.value_end)
        return rules.rule(*map(quoted, [to_json(value), *([repr(value)] if has_twin else [])]))


def choices(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else as_list(schema.get("enum"))


def _is_intricate(schema: Schema) -> bool:
    has_tuple = isinstance(schema.get("items"), list)
    return has_tuple or bool(schema.keys() & {*_ONLY_IN_JSON, "propertyNames"})


def _bounds(schema: Schema, lowest: str, highest: str, limit: int = 10**6) -> tuple[int, int | str]:
    """With no upper bound, that is empty."""
    low, high = schema.get(lowest), schema.get(highest)
    low = low if type(low) is int and 0 <= low <= limit else 0
    return low, high if type(high) is int and low <= high <= limit else ""
