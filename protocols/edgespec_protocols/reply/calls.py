"""Reading a reply's calls as they stream. Whatever their format, arguments come out as JSON."""

import copy
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, Self

import regex
from msgspec.structs import replace

from edgespec_protocols.reply.format import KEY, NAME, CallFormat, JsonType
from edgespec_protocols.reply.literals import LiteralReader, escaped, to_json
from edgespec_protocols.reply.markers import Markers
from edgespec_protocols.reply.schemas import properties_of, type_of, types_of
from edgespec_protocols.tools import ToolSpec
from edgespec_protocols.wire.messages import ToolCall

Phase = Literal["head", "first_key", "next_key", "value", "between", "done"]


class CallParser:
    """Takes a reply's text from its first call on. Text that breaks the format is never read."""

    def __init__(self, spelling: CallFormat, tools: Sequence[ToolSpec], id_prefix: str) -> None:
        self.calls: tuple[ToolCall, ...] = ()
        """The last may still be growing."""
        self._spelling, self._id_prefix = spelling, id_prefix
        self._schemas = {tool.name: tool.parameters for tool in tools}
        names = "|".join(map(regex.escape, self._schemas))
        self.holes = {
            NAME: rf"(?P<name>{names})(?=[^\w./-])",
            KEY: f"(?P<key>{_key_pattern(spelling)})",
        }
        self._heads = {
            "head": Markers([(head, True) for head in spelling.heads], self.holes),
            "between": Markers(
                [(spelling.next_head or "", True), (spelling.ending, False)], self.holes
            ),
        }
        self._keys = {
            "first_key": self._key_markers(spelling.first_key, spelling.empty),
            "next_key": self._key_markers(spelling.next_key, spelling.closing),
        }
        self._value_end = Markers([(spelling.value_end, None)])
        self._phase: Phase = "head"
        self._value: LiteralReader | _TaggedReader = LiteralReader("")

    @property
    def is_done(self) -> bool:
        return self._phase == "done"

    @property
    def is_whole(self) -> bool:
        """Whether the reply could end here."""
        needs_ending = self._spelling.ending.strip() and not self._spelling.may_omit_ending
        return self.is_done or (self._phase == "between" and not needs_ending)

    @property
    def whole_calls(self) -> tuple[ToolCall, ...]:
        return self.calls if self._phase in ("between", "done") else self.calls[:-1]

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._value = copy.copy(self._value)
        return twin

    def read(self, text: str) -> tuple[tuple[ToolCall, ...], str]:
        """Return the calls that grew, each with what it gained, and the text that is left."""
        known = self.calls
        while not self.is_done:
            phase = self._phase
            if phase == "value":
                gained, text = self._value.read(text)
                self._grow(gained, "next_key" if self._value.is_done else "value")
            else:
                text = self._read_key(text) if phase in self._keys else self._read_head(text)
            if self._phase == phase:
                break
        grown = []
        for index in range(max(len(known) - 1, 0), len(self.calls)):
            call, length = self.calls[index], len(known[index].arguments) if known[index:] else 0
            if gained := call.arguments[length:]:
                grown.append(replace(call, arguments=gained))
        return tuple(grown), text

    def _read_head(self, text: str) -> str:
        found = self._heads[self._phase].at_start(text)
        if found is None:
            self._phase = "done" if self.is_whole else self._phase
        if found is None or found.match.partial:
            return text
        if found.meaning:
            name = found.match.groupdict().get("name", "")
            self.calls += (ToolCall(f"{self._id_prefix}{len(self.calls)}", name, "{"),)
        self._phase = "first_key" if found.meaning else "done"
        return text[found.match.end() :]

    def _read_key(self, text: str) -> str:
        closing, keys = self._keys[self._phase]
        found = closing.at_start(text) or keys.at_start(text)
        if found is None or found.match.partial:
            return text
        if (assignment := found.meaning) is None:
            self._grow("}", "between")
        else:
            key, comma = found.match["key"], ", " if self._phase == "next_key" else ""
            spelled = f'"{key}"' if self._spelling.has_json_keys else to_json(key)
            self._value = self._value_reader(key, assignment)
            self._grow(f"{comma}{spelled}: ", "value")
        return text[found.match.end() :]

    def _value_reader(self, key: str, assignment: str) -> "LiteralReader | _TaggedReader":
        spelling, schema = self._spelling, self._schemas.get(self.calls[-1].name, {})
        if not spelling.value_end:
            return LiteralReader(spelling.quote)
        marked = spelling.types_after(assignment)
        listed = properties_of(schema, schema).get(key, schema.get("additionalProperties"))
        types = (marked & types_of(listed, schema)) or marked
        return _TaggedReader(spelling, assignment, self._value_end, types)

    def _key_markers(
        self, separator: str, closing: str
    ) -> tuple[Markers[str | None], Markers[str | None]]:
        keys = [(separator + KEY + one, one) for one in dict.fromkeys(self._spelling.assignments)]
        return Markers([(closing, None)], self.holes), Markers(keys, self.holes)

    def _grow(self, gained: str, phase: Phase) -> None:
        *before, call = self.calls
        self.calls = (*before, replace(call, arguments=call.arguments + gained))
        self._phase = phase


class _TaggedReader:
    """Reads a value that runs up to a marker. Only its schema tells "7" from 7."""

    def __init__(
        self,
        spelling: CallFormat,
        assignment: str,
        markers: Markers[None],
        types: frozenset[JsonType],
    ) -> None:
        self.is_done = False
        self._markers, self._types, self._wrapper = markers, types, spelling.wrapper
        self._streams = types == {"string"} and not spelling.wrapper.opening
        # Just the format's own whitespace is dropped, since a file's first line may be indented.
        self._padding_before = assignment.removeprefix(assignment.rstrip())
        self._padding_after = spelling.value_end.removesuffix(spelling.value_end.lstrip())
        self._unreleased = '"' if self._streams else ""

    def read(self, text: str) -> tuple[str, str]:
        """Return the JSON that `text` releases, and the rest of `text`."""
        while text and self._padding_before:
            is_padding = text[0] == self._padding_before[0]
            text, self._padding_before = text[is_padding:], self._padding_before[1:] * is_padding
        found = self._markers.first_in(text)
        start = found.match.start() if found else len(text)
        if found and not found.match.partial:
            self.is_done = True
            value, rest = text[:start].removesuffix(self._padding_after), text[found.match.end() :]
        else:
            start = max(start - len(self._padding_after), 0)
            value, rest = text[:start], text[start:]
        if self._streams:
            opening, self._unreleased = self._unreleased, ""
            return opening + escaped(value) + '"' * self.is_done, rest
        self._unreleased += value
        return self._typed(self._unreleased) if self.is_done else "", rest

    def _typed(self, value: str) -> str:
        literal, rest = LiteralReader("").read(f"{value} ")
        with suppress(ValueError, RecursionError):
            if not rest.strip() and type_of(json.loads(literal)) in self._types - {"string"}:
                return literal
        if value.startswith(self._wrapper.opening):
            value = value.removeprefix(self._wrapper.opening).removesuffix(self._wrapper.closing)
        return to_json(value)


def _key_pattern(spelling: CallFormat) -> str:
    """Return a regular expression for any key: it ends where its assignment begins."""
    if spelling.has_json_keys:
        return r'(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*'
    stops = "".join(regex.escape(one[:1]) for one in spelling.assignments)
    return rf"[^\s{stops}][^\n{stops}]*"
