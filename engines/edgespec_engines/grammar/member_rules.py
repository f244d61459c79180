"""Rules for an object's members, each once and in any order.

llguidance's own schemas fix the order, so a model that began with a later key could never come back
for an earlier one. Here a rule's parameter has a bit for each key that has been written. For a
required `a` and an optional `b`, that is:

    object: first_key a rest::0x1 | first_key b rest::0x2
    rest::_ : closing                        %if is_ones([0:1])
            | next_key a rest::set_bit(0)    %if bit_clear(0)
            | next_key b rest::set_bit(1)    %if bit_clear(1)
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from edgespec_engines.grammar.rules import Rules, quoted
from edgespec_protocols.reply.literals import escaped
from edgespec_protocols.reply.schemas import Schema, as_list, properties_of, resolve

_MAX_COUNTED_KEYS = 64  # the bits of a parameter
_JSON_KEY = r'/([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})+/'
_BARE_KEY = r"""/[^\s:=,(){}\[\]<>"'][^\n:=,(){}\[\]<>"']*/"""


class Notation(NamedTuple):
    """The rules that stand around an object's keys."""

    first_key: str
    next_key: str
    closing: str
    empty: str
    has_json_keys: bool
    assign: Callable[[Any], str]
    """Writes what follows a key, given the schema of its value."""


def write_members(
    rules: Rules, notation: Notation, schema: Schema, root: Schema, *, is_closed: bool
) -> str:
    """Return the rule. `is_closed` holds if the schema is silent on keys that it does not list."""
    listed, required = properties_of(schema, root), _required(schema, root)
    others = _other_values(schema, is_closed=is_closed)
    keys = dict.fromkeys([*required, *(key for key in listed if listed[key] is not False)])
    spelled = {key: quoted(escaped(key) if notation.has_json_keys else key) for key in keys}
    members = [
        rules.rule(f"{spelled[key]} {notation.assign(listed.get(key, others))}") for key in keys
    ]
    counted, uncounted = members[:_MAX_COUNTED_KEYS], members[_MAX_COUNTED_KEYS:]
    if others is not False:
        other_key = _JSON_KEY if notation.has_json_keys else _BARE_KEY
        if taken := " | ".join(filter(None, spelled.values())):
            other_key += f" & ~({taken})"
        uncounted.append(f"{rules.terminal(other_key)} {notation.assign(others)}")

    first_key, next_key, closing = notation.first_key, notation.next_key, notation.closing
    rest = rules.new_name()
    ways = [] if required else [notation.empty]
    ways += (f"{first_key} {one} {rest}::{1 << bit:#x}" for bit, one in enumerate(counted))
    any_more = ""  # a repetition, since each recursion would make the next token slower
    if uncounted:
        any_more = rules.rule(f"({next_key} {rules.rule(*uncounted)})*")
        after = f"{rest}::0x0" if counted else f"{any_more} {closing}"
        ways.append(f"{first_key} {rules.rule(*uncounted)} {after}")
    if counted:
        is_whole = f" %if is_ones([0:{min(len(required), len(counted))}])" if required else ""
        onward = [f"{any_more} {closing}{is_whole}"]
        for bit, one in enumerate(counted):
            onward.append(
                f"{any_more} {next_key} {one} {rest}::set_bit({bit}) %if bit_clear({bit})"
            )
        rules.lines.append(f"{rest}::_ : {' | '.join(onward)}")
    return rules.rule(*ways)


def _required(schema: Schema, root: Schema) -> list[str]:
    parts = [schema, *as_list(schema.get("allOf"))]
    parts += [resolve(one.get("$ref"), root) for one in parts if isinstance(one, dict)]
    lists = (one.get("required") for one in parts if isinstance(one, dict))
    keys = (key for keys in lists if isinstance(keys, list) for key in keys)
    return list(dict.fromkeys(key for key in keys if isinstance(key, str)))


def _other_values(schema: Schema, *, is_closed: bool) -> Any:
    """Return the schema for the values of keys that are not listed, or False if there are none."""
    others = schema.get("additionalProperties", not is_closed)
    if isinstance(by_pattern := schema.get("patternProperties"), dict) and by_pattern:
        return {"anyOf": [*by_pattern.values(), *([] if others is False else [others])]}
    return others
