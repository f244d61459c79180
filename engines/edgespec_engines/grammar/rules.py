"""The rules of a grammar in llguidance's Lark, as they are written.

Its lexer is greedy and never goes back, so a long literal would hide a short one that begins it.
Markers are therefore spelled a character at a time.
"""

import json
import re
from collections.abc import Mapping
from itertools import count

from edgespec_protocols.reply.format import HOLE, ID, ID_PATTERN, NAME, STAND_INS

ANY_TEXT = "/(?s:.*)/"
GAP = r'("\n" | " "){0,4}'
"""Between two parts of a reply, where models are less regular than their templates."""

_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] |.', re.DOTALL)
_BEFORE_SPECIAL = re.compile(f"([^{STAND_INS}]*)(.*)", re.DOTALL)


class Rules:
    """Gives each rule a name, and the same rule the same one."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` has the special token for each stand-in."""
        self.lines: list[str] = []
        self._tokens = tokens
        self._names: dict[tuple[str, str, str], str] = {}
        self._numbers = count()

    def new_name(self, prefix: str = "r") -> str:
        return f"{prefix}{next(self._numbers)}"

    def rule(self, *ways: str) -> str:
        return self._add("r", "", " | ".join(way.strip() or '""' for way in dict.fromkeys(ways)))

    def terminal(self, body: str) -> str:
        return self._add("T", "", body)

    def marker(self, marker: str, name: str = "", *, is_like_json: bool = False) -> str:
        """`is_like_json` splits it as an answer in JSON is split, so that both can begin alike."""
        if is_like_json:
            return " ".join(map(self._unit, _JSON_LEXEME.findall(marker.replace(NAME, name))))
        holes = {NAME: self._chars(name), ID: f"/{ID_PATTERN}/"}
        parts = (holes.get(part) or self._chars(part) for part in HOLE.split(marker))
        return " ".join(filter(None, parts))

    def padded(self, marker: str) -> str:
        """The whitespace around this marker may be left out."""
        before, core, after = _split_padding(marker)
        parts = (self.optional(before), self.marker(core), self.optional(after))
        return " ".join(filter(None, parts))

    def optional(self, marker: str) -> str:
        return marker and f"({self.marker(marker)})?"

    def opening(self, marker: str) -> str:
        """Return a rule for a marker that wins over any text that begins as it does."""
        padding, core, _ = _split_padding(marker)
        return self._ending_with(_optional(padding), core)

    def until(self, marker: str, text: str = ANY_TEXT) -> str:
        """Return a rule for some text, and the marker at which it ends."""
        padding, core, _ = _split_padding(marker)
        if text != ANY_TEXT:  # or one that is too short at its marker could run on past it
            text = f"({text} & ~({ANY_TEXT} {quoted(core)} {ANY_TEXT})) {_optional(padding)}"
        return self._ending_with(text, core)

    def _ending_with(self, text: str, marker: str) -> str:
        parts = _BEFORE_SPECIAL.fullmatch(marker)
        assert parts is not None
        body = f"{text} {quoted(parts[1])}".strip()
        if parts[2]:  # no text has a special token, so it ends there by itself
            return f"{body and self.terminal(body)} {self.marker(parts[2])}"
        return self._add("r", "[lazy]", body)

    def _chars(self, text: str) -> str:
        return text and self.rule(" ".join(map(self._unit, text)))

    def _unit(self, text: str) -> str:
        return f"<[{self._tokens[text]}]>" if text in self._tokens else quoted(text)

    def _add(self, prefix: str, attributes: str, body: str) -> str:
        if (key := (prefix, attributes, body)) not in self._names:
            self._names[key] = name = self.new_name(prefix)
            self.lines.append(f"{name}{attributes}: {body}")
        return self._names[key]


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


def _optional(text: str) -> str:
    return text and f"{quoted(text)}?"


def _split_padding(marker: str) -> tuple[str, str, str]:
    return marker.partition(marker.strip()) if marker.strip() else (marker, "", "")
