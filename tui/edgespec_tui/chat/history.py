"""Chats and their messages.

A chat is a tree that only grows. Editing and regenerating add a branch, so neither loses anything,
and two windows on one chat cannot overwrite each other.
"""

import copy
import operator
import uuid
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, groupby, takewhile
from typing import Any, Literal, Self

from msgspec import Struct, field
from msgspec.structs import replace

from edgespec import Chunk, Reply, ToolCall, ToolResult
from edgespec._api.arguments import append_turn
from edgespec_tui.attachments import Attachment, join_message

Turn = dict[str, Any]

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


class Cut(Struct, frozen=True):
    """The start of a branch that the model no longer sees, since its context was full."""

    num_messages: int = 0
    summary: str = ""
    """What it sees in their place."""


class Details(Struct, omit_defaults=True):
    """How a message came about."""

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
    cut: Cut | None = None
    """It holds from this reply on, until a later one has another."""
    attachments: list[tuple[str, int]] = []
    """The name and the length of each file that a prompt's text begins with."""


class Message(Struct, eq=False):
    """A prompt or a reply. Those with the same parent are versions of each other."""

    role: Literal["user", "assistant"]
    text: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    """As the client gave it, "error" or "edited". None while it arrives, and after a crash."""
    details: Details = field(default_factory=Details)
    parent_id: str | None = None
    id: str = field(default_factory=_new_id)

    @classmethod
    def prompt(cls, attachments: Sequence[Attachment], words: str, parent_id: str | None) -> Self:
        details = Details(attachments=[(one.name, len(one.block)) for one in attachments])
        return cls("user", join_message(attachments, words), details=details, parent_id=parent_id)

    @property
    def attachments(self) -> list[Attachment]:
        files = self.details.attachments
        ends = accumulate(length for _, length in files)
        return [
            Attachment(name, self.text[end - length : end])
            for (name, length), end in zip(files, ends, strict=True)
        ]

    @property
    def words(self) -> str:
        """The text without the attachments."""
        return self.text[sum(length for _, length in self.details.attachments) :]

    def continued(self) -> "Message":
        """Return a new version of this reply, for the model to go on with."""
        details = replace(copy.deepcopy(self.details), error="")
        version = replace(self, finish_reason=None, details=details, id=_new_id())
        for use in self.details.tool_uses:
            if use.result is None:
                version.add(use.to_result())
        return version

    def edited(self, text: str) -> "Message":
        """Return a new version of this reply, with the user's text."""
        old, num_same = self.details, sum(takewhile(bool, map(operator.eq, self.text, text)))
        uses = [replace(use, offset=min(use.offset, num_same)) for use in old.tool_uses]
        details = Details(context_tokens=old.context_tokens, tool_uses=uses, cut=old.cut)
        return replace(self, text=text, finish_reason="edited", details=details, id=_new_id())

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

    def to_turns(self, *, is_open: bool = False) -> list[Turn]:
        """Thinking that led to nothing counts only in an open reply, which the model continues."""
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
        rest = self.text[start:].lstrip() if start else self.text
        thought = self.reasoning[thought_start:].lstrip()
        if rest:
            turns.append(Reply(0, rest, thought.rstrip()).message | {"role": self.role})
        elif thought and is_open:
            turns.append(Reply(0, "", thought).message)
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
        self.title = self.title or _make_title(message)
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

    def to_turns(self, branch: Sequence[Message], cut: Cut | None = None) -> list[Turn]:
        """Return what the model sees of a branch, under `cut` or else the branch's own."""
        cut = cut or find_cut(branch)
        summary = cut.summary and f"A summary of the earlier part of this chat:\n\n{cut.summary}"
        system = "\n\n".join(filter(None, [self.system, summary]))
        turns = [{"role": "system", "content": system}] if system else []
        for message in without_refused(branch[cut.num_messages :]):
            for turn in message.to_turns():
                append_turn(turns, turn)
        return turns


def find_cut(branch: Sequence[Message]) -> Cut:
    return next((one.details.cut for one in reversed(branch) if one.details.cut), Cut())


def without_refused(branch: Sequence[Message]) -> list[Message]:
    """A prompt that was refused for its length would have every later one refused too."""
    failed = [one for one in branch if one.finish_reason == "error" and not one.to_turns()]
    refused = {one.parent_id for one in failed}
    return [one for one in branch if one.id not in refused]


def _make_title(prompt: Message) -> str:
    words = prompt.words.split() or [name for name, _ in prompt.details.attachments]
    return " ".join(words)[:_TITLE_CHARS]
