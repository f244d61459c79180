"""The one stream of events from which every API's response is written.

A choice is a row of *parts*: its thinking, its text and each of its calls. A part begins, grows and
ends before the next begins.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

from edgespec._api.reply import Chunk
from edgespec._api.stats import Stats
from edgespec._gateway.request import Json
from edgespec_protocols.wire.messages import Logprobs, ToolCall

PartKind = Literal["reasoning", "text", "call"]
FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(slots=True)
class Part:
    """One part of a choice, whole or so far."""

    kind: PartKind
    index: int
    call_id: str = ""
    name: str = ""
    text: str = ""
    """Of a call, its arguments."""
    logprobs: list[Logprobs] = field(default_factory=list)
    is_cut: bool = False
    """Whether the reply reached its limit here."""

    @property
    def arguments(self) -> Json | None:
        """Those of a call, unless they were cut short."""
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(self.text, type=Json)
        return None


class Event(NamedTuple):
    """A step of one choice. A writer must use it at once, since the choice moves on."""

    kind: Literal["begun", "grown", "ended"]
    part: Part
    text: str = ""
    logprobs: tuple[Logprobs, ...] = ()


@dataclass(eq=False, slots=True)
class Choice:
    """One reply to a request. It turns the reply's chunks into events."""

    index: int
    is_first: bool
    """Of those to its prompt. That one counts the prompt's tokens."""
    stats: Stats = field(default_factory=Stats)
    parts: list[Part] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    num_reasoning_tokens: int = 0
    finish_reason: FinishReason | None = None
    stop_string: str = ""

    def of_kind(self, kind: PartKind) -> list[Part]:
        return [part for part in self.parts if part.kind == kind]

    def text_of(self, kind: PartKind) -> str:
        return "".join(part.text for part in self.of_kind(kind))

    @property
    def logprobs(self) -> list[Logprobs]:
        return [one for part in self.parts for one in part.logprobs]

    def add(self, chunk: Chunk) -> Iterator[Event]:
        """The chunk's log-probabilities must be those of its text."""
        self.token_ids += chunk.token_ids
        if thought := len(chunk.reasoning):  # a chunk that goes on past its end is shared out
            others = len(chunk.text) + sum(len(call.arguments) for call in chunk.tool_calls)
            self.num_reasoning_tokens += len(chunk.token_ids) * thought // (thought + others)
        calls = list(chunk.tool_calls)
        while calls and self.parts and calls[0].id == self.parts[-1].call_id:
            yield from self._grow("call", calls[0].arguments, call=calls.pop(0))
        if chunk.reasoning:
            yield from self._grow("reasoning", chunk.reasoning)
        if chunk.text:
            yield from self._grow("text", chunk.text, chunk.logprobs)
        for call in calls:
            yield from self._grow("call", call.arguments, call=call)

    def finish(self, reason: FinishReason, stop_string: str = "") -> Iterator[Event]:
        self.finish_reason, self.stop_string = reason, stop_string
        for part in self.parts[-1:]:
            part.is_cut = reason == "length"
            yield Event("ended", part)

    def _grow(
        self,
        kind: PartKind,
        text: str,
        logprobs: tuple[Logprobs, ...] = (),
        call: ToolCall = ToolCall("", "", ""),  # noqa: B008 (immutable)
    ) -> Iterator[Event]:
        part = self.parts[-1] if self.parts else None
        if part is None or (part.kind, part.call_id) != (kind, call.id):
            if part:
                yield Event("ended", part)
            self.parts.append(part := Part(kind, len(self.parts), call.id, call.name))
            yield Event("begun", part)
        if text:
            part.text += text
            part.logprobs += logprobs
            yield Event("grown", part, text, logprobs)


class Usage(NamedTuple):
    """The tokens of all choices."""

    prompt: int
    cached: int
    reply: int
    reasoning: int

    @classmethod
    def of(cls, *choices: Choice) -> "Usage":
        firsts = [choice.stats for choice in choices if choice.is_first]
        return cls(
            sum(stats.prompt_tokens for stats in firsts),
            sum(stats.cached_tokens for stats in firsts),
            sum(len(choice.token_ids) for choice in choices),
            sum(choice.num_reasoning_tokens for choice in choices),
        )
