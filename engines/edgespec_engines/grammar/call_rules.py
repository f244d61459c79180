"""Rules for a reply's tool calls, in the model's own format."""

from collections.abc import Sequence
from typing import Any

from edgespec_engines.grammar.member_rules import Notation, write_members
from edgespec_engines.grammar.rules import ANY_TEXT, GAP, Rules, quoted
from edgespec_engines.grammar.value_rules import Types, ValueRules, alternatives, one_of
from edgespec_protocols.reply.format import JSON_TYPES, CallFormat, first_tag
from edgespec_protocols.reply.literals import to_json
from edgespec_protocols.reply.schemas import Schema, branches, choices, types_of
from edgespec_protocols.tools import ToolSpec

_WORDS = {"boolean": ("true", "false", "True", "False"), "null": ("null", "None")}


class CallRules:
    """Holds each call to a tool's name and schema."""

    def __init__(
        self,
        rules: Rules,
        spelling: CallFormat,
        tools: Sequence[ToolSpec],
        *,
        is_single: bool,
        allows_text_after: bool,
    ) -> None:
        self.loose_tools: list[str] = []
        """Those of whose schema a part was too odd to enforce."""
        self._rules, self._spelling = rules, spelling
        self._arguments = {tool.name: self._write_arguments(tool) for tool in tools}
        self._rest = self._write_rest(
            "" if is_single else spelling.next_head or "", allows_text_after
        )

    def calls(self, heads: Sequence[str], *, is_like_json: bool = False) -> str:
        """Return a rule for all calls, of which the first has one of these heads."""
        first = self._rules.rule(*(self._call(head, is_like_json=is_like_json) for head in heads))
        return f"{first} {self._rest}"

    def _write_rest(self, next_head: str, allows_text_after: bool) -> str:
        """Return a rule for all that follows the first call."""
        rules, spelling = self._rules, self._spelling
        more = ""
        if first_tag(next_head):
            more = f"({GAP} {self._call(next_head.lstrip())})*"
        elif next_head:
            more = f"{self._call(next_head)}*"
        end = spelling.ending.rstrip()
        ending = rules.optional(end) if spelling.may_omit_ending else rules.marker(end)
        after = rules.optional(spelling.ending.removeprefix(end))
        # A model that breaks the line to write on would otherwise have to call again, for ever.
        if allows_text_after and (spelling.has_text_after or (first_tag(next_head) and not end)):
            text = f"/[^\\s{_first_char(spelling.heads[0])}](?s:.*)/"
            if spelling.trigger:
                text += f" & ~({ANY_TEXT} {quoted(spelling.trigger)} {ANY_TEXT})"
            after = f"{GAP} {rules.terminal(text)}?"
        return f"{more} {ending} {after}"

    def _call(self, head: str, *, is_like_json: bool = False) -> str:
        rules = self._rules
        return rules.rule(
            *(
                f"{rules.marker(head, name, is_like_json=is_like_json)} {arguments}"
                for name, arguments in self._arguments.items()
            )
        )

    def _write_arguments(self, tool: ToolSpec) -> str:
        rules, spelling, root = self._rules, self._spelling, tool.parameters
        values = ValueRules(rules, spelling, root)
        markers = spelling.first_key, spelling.next_key, spelling.closing, spelling.empty
        first_key, next_key, closing, empty = (rules.marker(one, tool.name) for one in markers)

        def assign(schema: Any) -> str:
            if spelling.value_end:
                return self._tagged(values, schema, root)
            return f"{rules.marker(spelling.assignments[0])} {values.value(schema)}"

        notation = Notation(first_key, next_key, closing, empty, spelling.has_json_keys, assign)
        ways = []
        for schema in alternatives(root) or [root]:
            is_closed = not root or any("properties" in one for one in branches(schema, root))
            ways.append(write_members(rules, notation, schema, root, is_closed=is_closed))
        values.finish()
        self.loose_tools += [tool.name] * values.is_loose
        return rules.rule(*ways)

    def _tagged(self, values: ValueRules, schema: Any, root: Schema) -> str:
        """Return a rule for an assignment, a value and the marker that ends it."""
        rules, spelling, ways = self._rules, self._spelling, []
        for assignment in dict.fromkeys(spelling.assignments):
            types = types_of(schema, root) & spelling.types_after(assignment)
            if "string" in types:
                value = rules.until(spelling.value_end, _raw_value(values, schema, root, types))
            elif types:
                value = f"{values.value(schema, types)} {rules.marker(spelling.value_end)}"
            else:
                continue
            ways.append(f"{rules.marker(assignment)} {value}")
        return rules.rule(*ways)


def _raw_value(values: ValueRules, schema: Any, root: Schema, types: Types) -> str:
    """Return one terminal for a string and its alternatives, since it would hide them."""
    texts, words = [], [word for kind in sorted(types) for word in _WORDS.get(kind, ())]
    for one in branches(schema, root):
        if listed := choices(one):
            words += [word if isinstance(word, str) else to_json(word) for word in listed]
        elif "type" in one:
            named = types & types_of({"type": one["type"]}, root)
            texts += [values.raw_text(one)] if "string" in named else []
            texts += [ANY_TEXT] if named - {"string", *_WORDS} else []
    if types_of(schema, root) == frozenset(JSON_TYPES):
        values.value(schema)  # which notes a reference that points nowhere
        return ANY_TEXT
    return (
        ANY_TEXT if ANY_TEXT in texts else f"({' | '.join(filter(None, [*texts, one_of(words)]))})"
    )


def text_without(marker: str) -> str:
    """Return a terminal for any text that does not begin as a marker does."""
    return f"/\\s*([^\\s{_first_char(marker)}](?s:.*))?/"


def _first_char(marker: str) -> str:
    return f"\\x{{{ord(marker.lstrip()[0]):x}}}"
