"""Chats and their messages.

A chat is a tree that only grows. Editing and regenerating add a branch, so neither loses anything,
and two windows on one chat cannot overwrite each other.
"""

import uuid
from bisect import bisect_left
from collections.abc import Sequence
from itertools import groupby
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from edgespec import Chunk, Reply, ToolCall, ToolResult

_TITLE_CHARS = 120
_STUB_CHARS = 200


def _new_id() -> str:
    return uuid.uuid4().hex


class ToolUse(Struct, frozen=True, omit_defaults=True):
    """A tool call within a reply, and its result once there is one."""

    call: ToolCall
    step: int
    """Calls that the model made at once have the same."""
    offset: int
    """How much of the message's text came before it."""
    result: str | None = None
    is_error: bool = False
    was_early: bool = False
    reasoning_offset: int = 0
    """How much of the message's reasoning came before it."""

    def to_result(self, limit: int | None = None) -> ToolResult:
        stopped = "Error: the user stopped this call"
        return ToolResult(self.call, stopped if self.result is None else self.result[:limit])


class Details(Struct, omit_defaults=True):
    """How a reply came about."""

    model: str = ""
    seed: int | None = None
    context_tokens: int = 0
    """The prompt's and the reply's together."""
    reply_tokens: int = 0
    tokens_per_s: float = 0.0
    drafted: list[tuple[int, int]] = []
    """The ranges of the reasoning and the text, laid end to end, that drafts had guessed."""
    tool_uses: list[ToolUse] = []
    error: str = ""


class Message(Struct, eq=False):
    """A prompt or a reply. Those with the same parent are versions of each other."""

    role: Literal["user", "assistant"]
    text: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    """As the client gave it, or "error". None while a reply arrives, and if it was cut off."""
    details: Details = field(default_factory=Details)
    parent_id: str | None = None
    id: str = field(default_factory=_new_id)

    def add(self, news: Chunk | ToolResult) -> None:
        if isinstance(news, ToolResult):
            return self._add_result(news)
        self._add_reasoning(news.reasoning, is_drafted=news.is_drafted)
        start = len(self.reasoning) + len(self.text)
        self.text += news.text
        if news.is_drafted and news.text:
            self.details.drafted.append((start, start + len(news.text)))
        for part in news.tool_calls:
            self._add_call(part)
        return None

    def to_turns(self) -> list[dict[str, Any]]:
        # Long results may be what it failed on, and would fail every later message too.
        limit = _STUB_CHARS if self.finish_reason == "error" else None
        turns, start, thought_start = [], 0, 0
        for _, group in groupby(self.details.tool_uses, lambda use: use.step):
            uses = list(group)
            end, thought_end = uses[0].offset, uses[0].reasoning_offset
            text, thought = self.text[start:end].strip(), self.reasoning[thought_start:thought_end]
            turns.append(
                Reply(0, text, thought.strip(), tool_calls=[use.call for use in uses]).message
            )
            turns += (use.to_result(limit).message for use in uses)
            start, thought_start = end, thought_end
        if rest := self.text[start:].lstrip() if start else self.text:
            turns.append(
                Reply(0, rest, self.reasoning[thought_start:].strip()).message | {"role": self.role}
            )
        return turns

    def _add_reasoning(self, reasoning: str, *, is_drafted: bool = False) -> None:
        """After a tool's result a model thinks again, which moves the ranges of its text along."""
        if length := len(reasoning):
            start, ranges = len(self.reasoning), self.details.drafted
            index = bisect_left(ranges, (start, 0))
            moved = [(low + length, high + length) for low, high in ranges[index:]]
            ranges[index:] = [(start, start + length)] * is_drafted + moved
            self.reasoning += reasoning

    def _add_call(self, part: ToolCall) -> None:
        uses = self.details.tool_uses
        if uses and (last := uses[-1]).call.id == part.id:
            call = replace(part, arguments=last.call.arguments + part.arguments)
            uses[-1] = replace(last, call=call)
        else:
            step = uses[-1].step + (uses[-1].result is not None) if uses else 0
            uses.append(ToolUse(part, step, len(self.text), reasoning_offset=len(self.reasoning)))

    def _add_result(self, result: ToolResult) -> None:
        uses = self.details.tool_uses
        index = [use.call.id for use in uses].index(result.call.id)
        uses[index] = replace(
            uses[index],
            result=result.content,
            is_error=result.is_error,
            was_early=result.predictor is not None,
        )
        if self.text and not self.text.endswith("\n\n"):
            self.text += "\n\n"
        if self.reasoning and not self.reasoning.endswith("\n\n"):
            self._add_reasoning("\n\n")


class Chat(Struct, eq=False):
    """A tree of messages, with the settings that its replies are made under."""

    title: str = ""
    system: str = ""
    options: dict[str, Any] = {}
    messages: list[Message] = []
    """Those of all branches, oldest first."""
    id: str = field(default_factory=_new_id)

    def add(self, message: Message) -> Message:
        self.title = self.title or " ".join(message.text.split())[:_TITLE_CHARS]
        self.messages.append(message)
        return message

    def siblings(self, message: Message) -> list[Message]:
        return [one for one in self.messages if one.parent_id == message.parent_id]

    def branch(self, through: Message | None = None) -> list[Message]:
        """Return the newest branch, or the newest that runs through a message."""
        paths: dict[str | None, list[Message]] = {None: []}
        newest: list[Message] = []
        for message in self.messages:
            path = paths[message.id] = [*paths[message.parent_id], message]
            if through is None or through in path:
                newest = path
        return newest

    def to_turns(self, branch: Sequence[Message]) -> list[dict[str, Any]]:
        """Return what the model sees of a branch. Many templates insist that roles alternate."""
        turns = [{"role": "system", "content": self.system}] if self.system else []
        for message, answer in zip(branch, [*branch[1:], None], strict=True):
            # If it was refused for its length, it would have every later message refused too.
            if answer and answer.finish_reason == "error" and not answer.to_turns():
                continue
            for turn in message.to_turns():
                if turns and turns[-1]["role"] == turn["role"] == "user":
                    turns[-1]["content"] += f"\n\n{turn['content']}"
                else:
                    turns.append(turn)
        return turns
