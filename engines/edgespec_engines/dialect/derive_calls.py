"""How a template spells calls: what stays the same as their names, keys and values vary."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from edgespec_engines.dialect.probes import IDS, KEYS, NAMES, Prober, to_calls
from edgespec_protocols.reply.calls import CallParser
from edgespec_protocols.reply.format import ID, JSON_TYPES, NAME, CallFormat, Span
from edgespec_protocols.tools import ToolSpec
from edgespec_protocols.wire.messages import ToolCall

Spell = Callable[[Sequence[ToolCall]], str]
"""Returns a reply that is nothing but these calls, as the template writes it."""

_WORDS = {KEYS[0]: "Qzone", KEYS[1]: "Qztwo"}
_AWKWARD = "Qzone <\nQztwo"
_VALUES: dict[str, Any] = {
    "string": "Qzone",
    "number": 7391,
    "boolean": True,
    "null": None,
    "array": [7391],
    "object": {KEYS[1]: ["Qztwo", True]},
}
_VALUE_STARTS = {
    "string": "Qzone",
    "number": "7391",
    "boolean": "[Tt]rue(?![\"'])",
    "null": "(null|None)(?![\"'])",
    "array": r"\[7391",
    "object": rf"{{\W*{KEYS[1]}",
}
_TWO_WORDS = re.compile("(.*){}(.*){}(.*){}(.*){}(.*)".format(*sum(_WORDS.items(), ())), re.DOTALL)


def derive_calls(prober: Prober, spell: Spell) -> CallFormat | None:
    """Return None if the template shows no calls, or none that the description can express."""

    def marked(*arguments: Mapping[str, Any]) -> str:
        return _with_holes(spell(to_calls(*arguments)))

    if not (parts := _TWO_WORDS.fullmatch(marked(_WORDS))) or NAME not in parts[1]:
        return None
    start, assignment, between, _, end = parts.groups()
    typed = {kind: marked({KEYS[0]: one}).partition(KEYS[0])[2] for kind, one in _VALUES.items()}
    bare_assignment, _, bare_end = typed["number"].partition("7391")
    quote = assignment.removeprefix(bare_assignment)
    if quote and end == quote + bare_end:
        assignments = [bare_assignment] * len(JSON_TYPES)
        value_end, next_key, end = "", between.removeprefix(quote), bare_end
    else:
        starts = (re.search(_VALUE_STARTS[kind], typed[kind]) for kind in JSON_TYPES)
        assignments = [one.string[: one.start()] if one else bare_assignment for one in starts]
        quote, value_end = "", prober.common_start(between, end).rstrip()
        next_key, end = between.removeprefix(value_end), end.removeprefix(value_end)

    head = prober.common_start(start, keyless := marked({})).rstrip()
    first_key = start.removeprefix(head)
    # What lies between two calls is the end of one, as far as that goes with the end of the last.
    _, *after = marked(_WORDS, _WORDS).split(_WORDS[KEYS[1]] + quote + value_end)
    joint, has_second, _ = "".join(after[:1]).partition(first_key + KEYS[0])
    closing = prober.common_start(joint if has_second else end, end).rstrip()
    ending = end.removeprefix(closing)
    ending_of_two = after[-1].removeprefix(closing) if has_second else ending
    wrapped = marked({KEYS[0]: _AWKWARD}).partition(KEYS[0] + assignment)[2]
    before, is_raw, wrapped = wrapped.partition(_AWKWARD)
    is_json = json.dumps(_VALUES["object"]) in typed["object"] and quote in ("", '"')
    spelling = CallFormat(
        heads=(head,),
        next_head=joint.removeprefix(closing) if has_second else None,
        first_key=first_key,
        next_key=next_key,
        assignments=tuple(assignments),
        value_end=value_end,
        closing=closing,
        empty=keyless.removeprefix(head).removesuffix(ending),
        ending=ending_of_two,
        may_omit_ending=ending != ending_of_two,
        wrapper=Span(before, wrapped.partition(value_end)[0]) if value_end and is_raw else Span(),
        is_json=is_json and bool(value_end or first_key == '"'),
        quote="" if quote in "\"'" else quote,
    )
    try:
        msgspec.convert(msgspec.to_builtins(spelling), CallFormat)  # by the limits of the wire
    except msgspec.ValidationError:
        return None
    if not all(_reads_back(spelling, spell, {KEYS[0]: one}) for one in (7391, _VALUES["object"])):
        return None
    return (
        spelling if _reads_back(spelling, spell, {}, _WORDS) else replace(spelling, next_head=None)
    )


def _with_holes(text: str) -> str:
    """A small number that stands alone is a call's position."""
    text = re.sub("|".join(NAMES), lambda _: NAME, text)
    return re.sub("|".join([*IDS, r"(?<![\w.])[0-2](?![\w.])"]), lambda _: ID, text)


def _reads_back(spelling: CallFormat, spell: Spell, *arguments: Mapping[str, Any]) -> bool:
    parser = CallParser(spelling, [ToolSpec(name) for name in NAMES], "")
    parser.read(spell(to_calls(*arguments)))
    return parser.is_whole and [json.loads(one.arguments) for one in parser.calls] == [*arguments]
