"""Telling a reply's thinking, its text and its calls apart, as it streams."""

import copy
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

from edgespec_protocols.reply.calls import CallParser
from edgespec_protocols.reply.format import ReplyFormat
from edgespec_protocols.reply.markers import Markers
from edgespec_protocols.tools import ToolSpec
from edgespec_protocols.wire.messages import ToolCall

Phase = Literal["between", "thinking", "text", "calls", "after_calls"]


class Parsed(NamedTuple):
    """What some more of a reply releases."""

    reasoning: str = ""
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    """Those that began or grew, each with only the new part of its arguments."""


class ReplyParser:
    """Holds back whatever may yet turn out to be a marker, so cuts between tokens do not matter.

    Thinking opens only between the parts of a reply. Within text, its markers are the text's own.
    """

    def __init__(
        self,
        reply_format: ReplyFormat,
        tools: Sequence[ToolSpec] = (),
        id_prefix: str = "",
        *,
        allows_text: bool = True,
    ) -> None:
        """`allows_text` says whether text may come before calls, or is an answer in itself."""
        self.phase: Phase = "between"
        self.held = ""
        self.is_text = bytearray()
        """For each character after the lead that is no longer held: whether it was text."""
        thinking, texts = reply_format.thinking, (reply_format.text, reply_format.preamble)
        spelling = reply_format.calls if tools else None
        self._calls = CallParser(spelling, tools, id_prefix) if spelling else None
        self._trigger = reply_format.trigger
        # Of two that begin alike the first counts, so that no part of a call passes for text.
        heads = spelling.heads if spelling else ()
        openings: list[tuple[str, Phase]] = [(head, "calls") for head in heads]
        openings += [(span.opening, "text") for span in texts]
        openings += [(thinking.opening, "thinking")]
        closings: list[tuple[str, Phase]] = [(span.closing, "between") for span in texts]
        closings += [(self._trigger, "calls")] if spelling and allows_text else []
        self._markers: dict[Phase, Markers[Phase]] = {
            "between": Markers(openings, self._calls.holes if self._calls else None),
            "thinking": Markers([(thinking.closing, "between")]),
            "text": Markers(closings),
            "after_calls": Markers([(reply_format.text.closing, "after_calls")]),
        }
        self._stand_ins = dict.fromkeys(map(ord, reply_format.tokens))
        self._follows_marker = False
        """Whether whitespace here is still the template's."""
        self._num_known = 0
        """Of the characters that are held, those that the reader has had from elsewhere."""

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        """The last may still be growing."""
        return self._calls.calls if self._calls else ()

    @property
    def whole_calls(self) -> tuple[ToolCall, ...]:
        return self._calls.whole_calls if self._calls else ()

    @property
    def has_whole_calls(self) -> bool:
        """Whether there are calls, and all that closes them."""
        return bool(self._calls and self._calls.is_whole)

    @property
    def may_be_calling(self) -> bool:
        """Whether a call has begun, or what is held back has the trigger or the start of one."""
        if self.phase != "between":
            return self.phase == "calls"
        found = self._markers["between"].at_start(self.held)
        begun = found.match[0] if found and found.meaning == "calls" else ""
        return bool(begun) and begun.startswith(self._trigger)

    def copy(self) -> Self:
        """Return a parser that can read on by itself."""
        twin = copy.copy(self)
        twin.is_text = bytearray()
        twin._calls = self._calls.copy() if self._calls else None
        return twin

    def skip(self, lead: str) -> Parsed:
        """Read the start of the reply, which is in its prompt, and return what that holds."""
        parsed = self.add(lead)
        self._num_known = len(self.held)
        self.is_text.clear()
        return parsed._replace(text=parsed.text + self.held)

    def add(self, text: str) -> Parsed:
        self.held += text
        reasoning, text, calls = "", "", tuple[ToolCall, ...]()
        while True:
            phase, length = self.phase, len(self.held)
            if phase == "between":
                self._open()
            elif phase == "calls":
                calls += self._read_calls()
            elif phase == "thinking":
                reasoning += self._read_words()
            else:
                text += self._read_words()
            if len(self.held) == length and self.phase == phase:
                return Parsed(reasoning, text, calls)

    def flush(self, *, is_cut: bool = False) -> Parsed:
        """Return what is still held. If the reply was cut off, half a call's marker is dropped."""
        if self.phase == "calls":
            return Parsed()
        markers, length = self._markers[self.phase], len(self.held)
        found = (markers.at_start if self.phase == "between" else markers.first_in)(self.held)
        if found and (begun := found.match[0]):
            is_markup = found.meaning != "thinking" and self.phase != "thinking"
            has_special = begun != begun.translate(self._stand_ins)
            if (is_cut and is_markup) or has_special or markers.has(begun):
                length = found.match.start()
        if self.phase == "thinking":
            return Parsed(reasoning=self._take(length).rstrip())
        self._take(gap := length - len(self.held[:length].lstrip()) if self._follows_marker else 0)
        return Parsed(text=self._take(length - gap, is_text=True))

    def _open(self) -> None:
        found = self._markers["between"].at_start(self.held)
        if found is None:
            self.phase = "text"
        elif not found.match.partial:
            self._enter(found.meaning, found.match.end())

    def _read_words(self) -> str:
        if self._follows_marker:
            self._take(len(self.held) - len(self.held.lstrip()))
            self._follows_marker = not self.held
        markers = self._markers[self.phase]
        found = markers.first_in(self.held)
        before = self.held[: found.match.start()] if found else self.held
        length = len(before.rstrip() if markers else before)
        words = self._take(length, is_text=self.phase != "thinking")
        if found and not found.match.partial:
            self._enter(found.meaning, found.match.end() - length)
        return words

    def _read_calls(self) -> tuple[ToolCall, ...]:
        assert self._calls is not None
        grown, rest = self._calls.read(self.held)
        self._take(len(self.held) - len(rest))
        if self._calls.is_done:
            self.phase = "after_calls"
        return grown

    def _enter(self, phase: Phase, marker_end: int) -> None:
        """The parser of calls reads their first marker itself."""
        self._take(0 if phase == "calls" else marker_end)
        self.phase, self._follows_marker = phase, True

    def _take(self, length: int, *, is_text: bool = False) -> str:
        taken, self.held = self.held[self._num_known : length], self.held[length:]
        self._num_known = max(self._num_known - length, 0)
        self.is_text += bytes([is_text]) * len(taken)
        return taken.translate(self._stand_ins)
