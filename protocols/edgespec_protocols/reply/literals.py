"""From a value as a model writes it to JSON, as it streams. JSON itself passes unchanged."""

import json
import re

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_JSON_WORD = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_OUTER_WORD = re.compile(r"[\w.+-]+|.", re.DOTALL)
_INNER_WORD = re.compile(r"[^,:\]}]+")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U[0-9a-fA-F]{8}|.)", re.DOTALL)
_UNFINISHED_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{0,3}|x[0-9a-fA-F]?|U[0-9a-fA-F]{0,7})?\Z")


class LiteralReader:
    """Reads one value of JSON, of Python, or with bare keys and a quote of the model's own."""

    def __init__(self, own_quote: str) -> None:
        self.is_done = False
        self._own_quote = own_quote
        self._depth = 0
        self._quote = ""
        """That which will close the present string."""

    def read(self, text: str) -> tuple[str, str]:
        """Return the JSON that `text` releases, and the rest of `text`."""
        parts, at = [], 0
        while at < len(text) and not self.is_done:
            step = self._in_string(text, at) if self._quote else self._outside(text, at)
            if step is None:
                break
            parts.append(step[0])
            at += step[1]
            self.is_done = not (self._depth > 0 or self._quote) and bool(step[0])
        return "".join(parts), text[at:]

    def _outside(self, text: str, at: int) -> tuple[str, int] | None:
        """Return some JSON and the length that it stands for, or None to wait for more."""
        char = text[at]
        for quote in [self._own_quote] if self._own_quote else "\"'":
            if text.startswith(quote, at):
                self._quote = quote
                return '"', len(quote)
            if _may_begin(quote, text, at):
                return None
        if char.isspace() or char in ",:[]{}":
            self._depth += (char in "[{") - (char in "]}")
            return char if self._depth or char in "]}" else "", 1
        word = (_INNER_WORD if self._depth else _OUTER_WORD).match(text, at)
        assert word is not None
        if word.end() == len(text):
            return None
        name = word[0].rstrip()
        value = _CONSTANTS.get(name, name)
        is_key = self._depth and text[word.end()] == ":"
        return to_json(name) if is_key or not _JSON_WORD.fullmatch(value) else value, len(name)

    def _in_string(self, text: str, at: int) -> tuple[str, int] | None:
        if text.startswith(quote := self._quote, at):
            self._quote = ""
            return '"', len(quote)
        if _may_begin(quote, text, at):
            return None
        if text[at] != "\\" or self._own_quote:
            return escaped(text[at]), 1
        if _UNFINISHED_ESCAPE.match(text, at):
            return None
        escape = _ESCAPE.match(text, at)
        assert escape is not None
        return _unescape(escape[1]), len(escape[0])


def to_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaped(text: str) -> str:
    """Return text as it stands within a JSON string."""
    return to_json(text)[1:-1]


def _may_begin(quote: str, text: str, at: int) -> bool:
    return quote.startswith(text[at : at + len(quote)])


def _unescape(code: str) -> str:
    """Python leaves an escape that it does not know as it is."""
    if code in '"\\/bfnrt' or (code[0] == "u" and len(code) > 1):
        return f"\\{code}"
    if len(code) > 1 and (number := int(code[1:], 16)) <= 0x10FFFF:
        return json.dumps(chr(number))[1:-1]
    return code if code == "'" else escaped(f"\\{code}")
