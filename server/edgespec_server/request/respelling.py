"""Replies for a client that reads no description of their format, as those of release 0.1.

It knows thinking in `<think>` tags, and three formats of calls by name. Any other is translated.
"""

from edgespec_protocols.reply.format import NAME, NAMED_FORMATS, ReplyFormat, Span
from edgespec_protocols.reply.parser import Parsed, ReplyParser
from edgespec_protocols.tools import ToolSpec
from edgespec_protocols.wire.messages import ToolCall

_THINKING = ReplyFormat().thinking
_TRANSLATED_FORMAT = "hermes"
_SAMPLE = ToolCall("", "f", '{"a": 1}')


def known_name(reply_format: ReplyFormat) -> str | None:
    """Return the name of its calls if such a client can read a reply as it is, or else None.

    Without calls, the name is empty.
    """
    thinking, calls = reply_format.thinking, reply_format.calls
    tags = [one.strip() for span in (thinking, _THINKING) for one in (span.opening, span.closing)]
    if tags[:2] != tags[2:] or (reply_format.text, reply_format.preamble) != (Span(), Span()):
        return None
    if calls is None:
        return ""
    sample = [_SAMPLE] * (2 if calls.next_head else 1)
    names = (
        name for name, one in NAMED_FORMATS.items() if one.spell(sample) == calls.spell(sample)
    )
    return next(names, None) if calls.is_json else None


def name_for_client(reply_format: ReplyFormat) -> str | None:
    return (known_name(reply_format) or _TRANSLATED_FORMAT) if reply_format.calls else None


class Respeller:
    """Parses a reply, and writes it anew."""

    def __init__(
        self, reply_format: ReplyFormat, tools: list[ToolSpec], lead: str, *, allows_text: bool
    ) -> None:
        self._parser = ReplyParser(reply_format, tools, allows_text=allows_text)
        self._parser.skip(lead)
        self._is_thinking = self._parser.phase == "thinking"
        self._spelling, self._call_id = NAMED_FORMATS[_TRANSLATED_FORMAT], ""

    def add(self, text: str) -> str:
        return self._write(self._parser.add(text))

    def flush(self, *, is_cut: bool) -> str:
        text = self._write(self._parser.flush(is_cut=is_cut))
        return text + (self._tail if self._parser.has_whole_calls else "")

    @property
    def _tail(self) -> str:
        return self._spelling.closing.removeprefix("}")

    def _write(self, parsed: Parsed) -> str:
        text = ""
        if parsed.reasoning:
            text += ("" if self._is_thinking else _THINKING.opening) + parsed.reasoning
            self._is_thinking = True
        if self._is_thinking and (parsed.text or parsed.calls):
            text, self._is_thinking = text + _THINKING.closing, False
        text += "" if self._call_id else parsed.text  # nothing may follow calls
        for call in parsed.calls:
            if call.id != self._call_id:
                text += self._begin(call)
            text += call.arguments
        return text

    def _begin(self, call: ToolCall) -> str:
        """Return the end of any call before it, and its head. Its arguments bring their brace."""
        spelling = self._spelling
        head = f"{self._tail}{spelling.next_head}" if self._call_id else spelling.heads[0]
        self._call_id = call.id
        return head.replace(NAME, call.name).removesuffix("{")
