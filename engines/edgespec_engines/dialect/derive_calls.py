"""How a template spells calls: what stays the same as their names, keys and values vary."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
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
    # A call with no arguments has the same head, and then goes its own way.
    head = prober.common_start(start, keyless := marked({})).rstrip()
    spelling = CallFormat(
        heads=(head,),
        first_key=start.removeprefix(head),
        next_key=between,
        assignments=(assignment,) * len(JSON_TYPES),
        closing=end,
        empty=keyless.removeprefix(head),
    )
    spelling = _with_values(spelling, prober, marked)
    spelling = _with_second_call(spelling, prober, marked(_WORDS, _WORDS), end)
    try:
        msgspec.convert(msgspec.to_builtins(spelling), CallFormat)  # by the limits of the wire
    except msgspec.ValidationError:
        return None
    if not all(_reads_back(spelling, spell, {KEYS[0]: one}) for one in (7391, _VALUES["object"])):
        return None
    is_parallel = _reads_back(spelling, spell, {}, _WORDS)
    return spelling if is_parallel else replace(spelling, next_head=None)


def _with_values(spelling: CallFormat, prober: Prober, marked: Callable[..., str]) -> CallFormat:
    """Tell what belongs to a value from what is around it, by trying a value of each type."""

    def after_key(value: object) -> str:
        return marked({KEYS[0]: value}).partition(KEYS[0])[2]

    typed = {kind: after_key(value) for kind, value in _VALUES.items()}
    of_string, (of_number, _, end) = spelling.assignments[0], typed["number"].partition("7391")
    is_json = json.dumps(_VALUES["object"]) in typed["object"]
    if (quote := of_string.removeprefix(of_number)) and spelling.closing == quote + end:
        return replace(
            spelling,
            next_key=spelling.next_key.removeprefix(quote),
            assignments=(of_number,) * len(JSON_TYPES),
            closing=end,
            is_json=is_json and quote == spelling.first_key == '"',
            quote="" if quote in ("'", '"') else quote,
        )
    starts = (re.search(_VALUE_STARTS[kind], typed[kind]) for kind in JSON_TYPES)
    value_end = prober.common_start(spelling.next_key, spelling.closing).rstrip()
    before, is_raw, after = after_key(_AWKWARD).removeprefix(of_string).partition(_AWKWARD)
    return replace(
        spelling,
        next_key=spelling.next_key.removeprefix(value_end),
        assignments=tuple(one.string[: one.start()] if one else of_number for one in starts),
        value_end=value_end,
        closing=spelling.closing.removeprefix(value_end),
        is_json=is_json,
        wrapper=Span(before, after.partition(value_end)[0]) if value_end and is_raw else Span(),
    )


def _with_second_call(spelling: CallFormat, prober: Prober, two: str, end: str) -> CallFormat:
    """A call's closing is what follows it whether or not another does.

    `two` has two calls, and `end` is all that follows the last word of a single one.
    """
    single = spelling.closing
    _, *after = two.split(_WORDS[KEYS[1]] + end.removesuffix(single))
    joint, has_second, _ = "".join(after[:1]).partition(spelling.first_key + KEYS[0])
    closing = prober.common_start(joint if has_second else single, single).rstrip()
    ending = single.removeprefix(closing)
    ending_of_two = after[-1].removeprefix(closing) if has_second else ending
    return replace(
        spelling,
        next_head=joint.removeprefix(closing) if has_second else None,
        closing=closing,
        empty=spelling.empty.removesuffix(ending),
        ending=ending_of_two,
        may_omit_ending=ending != ending_of_two,
    )


def _with_holes(text: str) -> str:
    """A small number that stands alone is a call's position."""
    text = re.sub("|".join(NAMES), lambda _: NAME, text)
    return re.sub("|".join([*IDS, r"(?<![\w.])[0-2](?![\w.])"]), lambda _: ID, text)


def _reads_back(spelling: CallFormat, spell: Spell, *arguments: Mapping[str, Any]) -> bool:
    parser = CallParser(spelling, [ToolSpec(name) for name in NAMES], "")
    parser.read(spell(to_calls(*arguments)))
    with suppress(ValueError):
        read = [json.loads(one.arguments) for one in parser.calls]
        return parser.is_whole and read == [*arguments]
    return False
