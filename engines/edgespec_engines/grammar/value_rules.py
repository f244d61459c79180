"""Rules for the values of a tool's arguments, in the model's own notation.

Objects and arrays are written here, and llguidance's schemas do strings and numbers. What ties
several values together, such as `uniqueItems`, is left to the check of the finished call.
"""

from collections import deque
from typing import Any

from edgespec_engines.grammar import enforceable
from edgespec_engines.grammar.member_rules import Notation, write_members
from edgespec_engines.grammar.rules import ANY_TEXT, Rules, quoted
from edgespec_protocols.reply.format import JSON_TYPES, CallFormat, JsonType
from edgespec_protocols.reply.literals import to_json
from edgespec_protocols.reply.schemas import (
    Schema,
    as_list,
    branches,
    choices,
    properties_of,
    resolve,
    type_of,
    types_of,
)

Types = frozenset[JsonType]

_ALL: Types = frozenset(JSON_TYPES)
_MAX_COUNTED_ITEMS, _MAX_COUNTED_CHARS = 1000, 10**6
_MAX_DEPTH = 24  # a chain of 200 references overflows llguidance's stack
_PYTHON_STRING = r"""/'([^'\\]|\\(?s:.))*'|"([^"\\]|\\(?s:.))*"/"""
_ANY_ESCAPES = {"json_allow_general_unicode_escapes": True}


class ValueRules:
    """Writes the values of one tool."""

    def __init__(self, rules: Rules, spelling: CallFormat, root: Schema) -> None:
        self.is_loose = False
        """Whether a part of the schema was too odd to enforce."""
        self._rules, self._spelling, self._root = rules, spelling, root
        self._references: dict[tuple[str, Types], str] = {}
        self._unwritten: deque[tuple[str, object, Types, int]] = deque()
        self._depth = 0
        """How many references lead to the schema at hand."""
        space = '" "' if spelling.is_json else '" "?'
        self._comma, self._colon = f'"," {space}', f'":" {space}'

    def value(self, schema: Any, types: Types = _ALL) -> str:
        """Return a rule for those of a schema's values that have these types, if any have."""
        schema = enforceable.reworded(schema, self._root) if isinstance(schema, dict) else {}
        if not (types := types & types_of(schema, self._root)):
            return ""
        if "$ref" in schema:
            return self._reference(schema["$ref"], types)
        if ways := [way for one in alternatives(schema) if (way := self.value(one, types))]:
            return self._rules.rule(*ways)
        if listed := choices(schema):
            return self._constants([one for one in listed if type_of(one) in types])
        if types == _ALL and not schema.keys() & {"properties", "items", "allOf"}:
            return self._reference(None, types)
        return self._rules.rule(*(self._typed(schema, kind) for kind in sorted(types)))

    def raw_text(self, schema: Schema) -> str:
        """Return a terminal for a string that is written with no quotes or escapes."""
        low, high = _bounds(schema, "minLength", "maxLength", _MAX_COUNTED_CHARS)
        parts = [f"/(?s:.){_repeat(low, high)}/"] if low or high is not None else []
        if pattern := enforceable.pattern_of(schema):
            regex = enforceable.whole_match(pattern)
            self.is_loose |= regex is None
            parts += [regex] if regex else []
        return f"({' & '.join(parts)})" if parts else ANY_TEXT

    def finish(self) -> None:
        """Write the rules that have been referred to, the nearest first."""
        while self._unwritten:
            name, reference, types, self._depth = self._unwritten.popleft()
            target = resolve(reference, self._root) if self._depth <= _MAX_DEPTH else None
            # One that points nowhere, or only to itself, says nothing.
            is_empty = all("$ref" in one for one in branches(target, self._root))
            self.is_loose |= is_empty and reference is not None
            ways = [self._typed({}, kind) for kind in sorted(types)] if is_empty else []
            self._rules.lines.append(f"{name}: {' | '.join(ways) or self.value(target, types)}")

    def _reference(self, reference: object, types: Types) -> str:
        """No reference stands for any value, which recurs too."""
        if (key := (str(reference), types)) not in self._references:
            self._references[key] = self._rules.new_name()
            self._unwritten.append((self._references[key], reference, types, self._depth + 1))
        return self._references[key]

    def _typed(self, schema: Schema, kind: JsonType) -> str:
        match kind:
            case "string":
                return self._string(schema)
            case "number":
                named = as_list(schema.get("type"))
                is_integer = "integer" in named and "number" not in named
                return self._scalar(schema, "integer" if is_integer else "number")
            case "array":
                return self._array(schema)
            case "object":
                return self._object(schema)
        return self._constants([None] if kind == "null" else [True, False])

    def _string(self, schema: Schema) -> str:
        rules, spelling = self._rules, self._spelling
        if spelling.is_json:
            return self._scalar(schema, "string")
        quote, text = spelling.quote or "'", self.raw_text(schema)
        if text == ANY_TEXT and not spelling.quote:
            return _PYTHON_STRING
        raw = f"{rules.marker(quote)} {rules.until(quote, text)}"
        return raw if spelling.quote else rules.rule(raw, self._scalar(schema, "string"))

    def _scalar(self, schema: Schema, kind: str) -> str:
        wanted = {key: schema[key] for key in enforceable.SCALAR_KEYWORDS if key in schema}
        kept = enforceable.relax(wanted | {"type": kind}, self._root)
        kept = kept if enforceable.can_enforce(kept) else {"type": kind}
        self.is_loose |= bool(wanted.keys() - kept.keys() - {"format"})
        settings = enforceable.FORGIVING | _ANY_ESCAPES
        return self._rules.rule(enforceable.to_rule(kept, enforceable.ONE_LINE | settings))

    def _array(self, schema: Schema) -> str:
        """A tuple's first items have schemas of their own, in the older or the newer spelling."""
        low, high = _bounds(schema, "minItems", "maxItems", _MAX_COUNTED_ITEMS)
        first, others = as_list(schema.get("prefixItems")), schema.get("items")
        if isinstance(others, list):
            first, others = others, schema.get("additionalItems")
        high = min(len(first), len(first) if high is None else high) if others is False else high
        items = [self.value(one) for one in first or [others]][:high]
        rule = ""
        if high is None or high > len(items):
            count = _repeat(max(low - len(items), 0), high and high - len(items))
            rule = f"({self._comma} {self.value(others)}){count}"
        for index, item in reversed([*enumerate(items)]):
            rule = f"({self._comma if index else ''} {item} {rule}){'' if index < low else '?'}"
        return f'"[" {rule} "]"'

    def _object(self, schema: Schema) -> str:
        quotes = [""] if self._spelling.quote else ['"'] if self._spelling.is_json else ['"', "'"]
        is_closed = bool(properties_of(schema, self._root))
        ways = (
            write_members(self._rules, self._notation(one), schema, self._root, is_closed=is_closed)
            for one in quotes
        )
        return f'"{{" {self._rules.rule(*ways)}'

    def _notation(self, key_quote: str) -> Notation:
        mark = quoted(key_quote)
        return Notation(
            first_key=mark,
            next_key=f"{self._comma} {mark}",
            closing='"}"',
            empty='"}"',
            has_json_keys=key_quote == '"',
            assign=lambda schema: f"{mark} {self._colon} {self.value(schema)}",
        )

    def _constants(self, values: list[Any]) -> str:
        """They share a terminal, since the parser can follow only so many rules at once."""
        rules, spelling = self._rules, self._spelling
        within_quotes, spelled = [], []
        for value in values:
            if spelling.quote and isinstance(value, str):
                within_quotes.append(value)
                continue
            spelled.append(to_json(value))
            # Between tags, templates print a boolean or None as Python does, even amid JSON.
            is_word = value is None or isinstance(value, bool)
            if not spelling.is_json or (is_word and spelling.value_end):
                spelled.append(repr(value))
        ways = [rules.terminal(one_of(spelled))] if spelled else []
        if within_quotes:
            quote = rules.marker(spelling.quote)
            ways.append(f"{quote} {rules.terminal(one_of(within_quotes))} {quote}")
        return rules.rule(*ways)


def alternatives(schema: Schema) -> list[Schema]:
    """Return the schemas between which one is just a choice."""
    parts = as_list(schema.get("anyOf") or schema.get("oneOf"))
    if not parts and len(as_list(schema.get("allOf"))) == 1:
        parts = as_list(schema["allOf"])
    listed = [one if isinstance(one, dict) else {} for one in parts if one is not False]
    return [] if "properties" in schema else listed


def one_of(texts: list[str]) -> str:
    return " | ".join(quoted(text) or '""' for text in dict.fromkeys(texts))


def _bounds(schema: Schema, lowest: str, highest: str, limit: int) -> tuple[int, int | None]:
    low, high = schema.get(lowest), schema.get(highest)
    low = low if type(low) is int and 0 <= low <= limit else 0
    return low, high if type(high) is int and low <= high <= limit else None


def _repeat(low: int, high: int | None) -> str:
    return f"{{{low},{'' if high is None else high}}}"
