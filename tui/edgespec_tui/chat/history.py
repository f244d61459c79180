"""Chats and their messages.

A chat is a tree that only grows. Editing and regenerating add a branch, so neither loses anything,
and two windows on one chat cannot overwrite each other.
"""

import uuid
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct, field

from edgespec import Chunk

_TITLE_CHARS = 120


def _new_id() -> str:
    return uuid.uuid4().hex


class Details(Struct, omit_defaults=True):
    """How a reply came about."""

    model: str = ""
    seed: int | None = None
    context_tokens: int = 0
    """The prompt's and the reply's together."""
    reply_tokens: int = 0
    tokens_per_s: float = 0.0
    drafted: list[tuple[int, int]] = []
    """The ranges of the reasoning and the text, laid end to end, that drafts had foreseen."""
    error: str = ""


class Message(Struct, eq=False):
    role: Literal["user", "assistant"]
    text: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    """As the client gave it, or "error". None while a reply arrives, and if it was cut off."""
    details: Details = field(default_factory=Details)
    parent_id: str | None = None
    id: str = field(default_factory=_new_id)

    def add(self, chunk: Chunk) -> None:
        start = len(self.reasoning) + len(self.text)
        self.reasoning += chunk.reasoning
        self.text += chunk.text
        if chunk.is_drafted:
            self.details.drafted.append((start, len(self.reasoning) + len(self.text)))


class Chat(Struct, eq=False):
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

    def to_turns(self, branch: Sequence[Message]) -> list[dict[str, str]]:
        """Return what the model sees of a branch. Many templates insist that roles alternate."""
        turns = [{"role": "system", "content": self.system}] if self.system else []
        for message, answer in zip(branch, [*branch[1:], None], strict=True):
            # If it was refused for its length, it would have every later message refused too.
            has_failed = answer and answer.finish_reason == "error" and not answer.text
            if not message.text or has_failed:
                continue
            if turns and turns[-1]["role"] == message.role:
                turns[-1]["content"] += f"\n\n{message.text}"
            else:
                turns.append({"role": message.role, "content": message.text})
        return turns
