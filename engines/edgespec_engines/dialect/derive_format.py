"""How a template marks up a reply: turns with and without thinking, text and calls, compared."""

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from edgespec_engines.dialect.derive_calls import derive_calls
from edgespec_engines.dialect.probes import IDS, NAMES, TEXT, THOUGHT, Prober, to_calls
from edgespec_engines.dialect.turns import Shape
from edgespec_protocols.reply.format import HOLE, CallFormat, ReplyFormat, Span
from edgespec_protocols.wire.messages import ChatMessage, ToolCall

_CALL_SHAPES = (
    Shape(),
    Shape(has_text_arguments=True),
    Shape(has_null_content=True),
    Shape(has_null_content=True, has_text_arguments=True),
    Shape(has_named_ids=True),
    Shape(needs_reasoning=True),
)
_CLOSING_TAG = re.compile(r"([<\[])/([\w:|]*think[\w:|]*[>\]])", re.IGNORECASE)
_MAX_MARKER_CHARS = 120  # more is an instruction that follows the turn
_CALL = to_calls({})


class Derived(NamedTuple):
    """What the probes have shown. Special tokens are still spelled out."""

    reply_format: ReplyFormat
    shape: Shape
    may_think: bool


def derive_format(prober: Prober) -> Derived:
    plain = _Comparison(prober)
    with_blocks = _Comparison(dataclasses.replace(prober, shape=Shape(has_thinking_blocks=True)))
    # A template that knows no blocks would print them as Python does.
    thought = with_blocks.thought
    has_blocks = not plain.thought and THOUGHT in thought and "type" not in thought
    shapes = [shape._replace(has_thinking_blocks=has_blocks) for shape in _CALL_SHAPES]
    attempts = (_Comparison(dataclasses.replace(prober, shape=shape)).derive() for shape in shapes)
    first = next(attempts)
    with_calls = (one for one in attempts if one.reply_format.calls)
    return first if first.reply_format.calls else next(with_calls, first)


def _turn(text: str = "", calls: Sequence[ToolCall] = (), thought: str = "") -> ChatMessage:
    return ChatMessage("assistant", text, tuple(calls), reasoning=thought)


class _Comparison:
    """The turns of one template, for one shape of chat, from where the model takes over."""

    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self._cue = prober.tail()
        thoughts = (_turn(TEXT, thought=THOUGHT), _turn(calls=_CALL, thought=THOUGHT))
        self.thought = next((one for one in map(prober.tail, thoughts) if THOUGHT in one), "")
        """A turn that shows its reasoning, if any does."""
        turns = [self._cue, prober.tail(_turn(TEXT)), self.thought]
        self._header = prober.common_start(*filter(None, turns))
        self._tags = self._find_tags()

    def derive(self) -> Derived:
        prober, text = self._prober, self._span(self._reply(_turn(TEXT)))
        calls = derive_calls(prober, lambda calls: self._reply(_turn(calls=calls)))
        derived = ReplyFormat(text=text, preamble=text)
        if calls and prober.takes_tools:
            derived = self._with_calls(derived, calls)
        if thinking := self._thinking(derived):
            is_shown_as_thinking = derived.preamble.opening == thinking.opening
            preamble = text if is_shown_as_thinking else derived.preamble
            derived = replace(derived, thinking=thinking, preamble=preamble)
        return Derived(derived, prober.shape, may_think=thinking is not None)

    def _with_calls(self, derived: ReplyFormat, calls: CallFormat) -> ReplyFormat:
        """Find out how text goes with calls, if the template shows both in one turn."""
        mixed = self._reply(_turn(TEXT, _CALL))
        if TEXT not in mixed or NAMES[0] not in mixed:
            return replace(derived, calls=calls)
        if TEXT not in _before_call(mixed):
            return replace(derived, calls=replace(calls, has_text_after=True), preamble=Span())
        preamble, start = self._span(_before_call(mixed)), _call_start(calls)
        shared = self._prober.common_end(start, preamble.closing)
        if shared.strip() != start.strip():
            # Even a turn with no text had its markers, which are no part of the head.
            closing = derived.text.closing
            shared = "" if closing and shared.startswith(closing) else shared
            calls = replace(calls, heads=(calls.heads[0].removeprefix(start.removesuffix(shared)),))
        closing = preamble.closing.removesuffix(_call_start(calls).lstrip())
        return replace(derived, calls=calls, preamble=_trimmed(preamble.opening, closing))

    def _find_tags(self) -> Span | None:
        """Return thinking's opening and the first tag after it. The header ends before both."""
        prober, off_cue = self._prober, self._prober.tail(think="off")
        if not self.thought:
            tag = _CLOSING_TAG.search(self._cue + off_cue + prober.jinja.source)
            return tag and Span(f"{tag[1]}{tag[2]}\n", f"\n{tag[0]}\n\n")
        before, _, after = self.thought.partition(THOUGHT)
        first = "".join(prober.split(prober.until_end(after).lstrip())[:1])
        if not first or TEXT in first or TEXT in before:  # nothing marks where the answer begins
            return None
        units = prober.split(self._header.rstrip())
        # If thinking opens in every turn, then the header has taken that in.
        for header in (
            self._header,
            prober.common_start(self._header, off_cue),
            "".join(units[:-1]),
        ):
            openings = (one.removeprefix(header) for one in (before, self._cue))
            if header and (opening := next((one for one in openings if one.strip()), "")):
                self._header = header
                return Span(opening, after[: after.index(first) + len(first)])
        return None

    def _thinking(self, derived: ReplyFormat) -> Span | None:
        """It closes with all that lies between it and the opening of what comes next."""
        if not (self.thought and self._tags):
            return self._tags
        after = self.thought.partition(THOUGHT)[2]
        has_text = TEXT in after
        between = after.partition(TEXT)[0] if has_text else _before_call(after)
        following = (
            _call_start(derived.calls) if derived.calls and not has_text else derived.text.opening
        )
        closing = between.removesuffix(following)
        is_sound = between.endswith(following) and closing.strip()
        return Span(self._tags.opening, closing) if is_sound else self._tags

    def _reply(self, turn: ChatMessage) -> str:
        """Return what the model would write for a turn that has no thinking."""
        prober = self._prober
        if not (tail := prober.tail(turn, "off")).startswith(self._header):
            tail = prober.tail(turn)
        reply = prober.until_end(tail.removeprefix(prober.common_start(tail, self._header)))
        if self._tags:
            opening, closing = (
                re.escape(one.strip()) for one in (self._tags.opening, self._tags.closing)
            )
            return re.sub(rf"^\s*({opening})?\s*{closing}\s*", "", reply)
        return reply

    def _span(self, reply: str) -> Span:
        opening, has_text, closing = reply.partition(TEXT)
        rest_of_cue = self._cue.removeprefix(self._header).strip()
        if rest_of_cue and not (self._tags and rest_of_cue.startswith(self._tags.opening.strip())):
            opening = ""  # a past turn has another header than the one that the model goes on from
        return _trimmed(opening, closing) if has_text else Span()


def _before_call(reply: str) -> str:
    return re.split(rf"{NAMES[0]}|{IDS[0]}|(?<![\w.])0(?![\w.])", reply)[0]


def _call_start(calls: CallFormat) -> str:
    return HOLE.split(calls.heads[0])[0]


def _trimmed(*markers: str) -> Span:
    return Span(*(one if one.strip() and len(one) <= _MAX_MARKER_CHARS else "" for one in markers))
