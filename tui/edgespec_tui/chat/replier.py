"""The chat's side of the client: it fills replies in, and tells the screen by typed messages."""

import asyncio
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from textual.message import Message as Event

from edgespec import AsyncClient, AsyncStream, Chunk, EdgespecError, Toolbox, ToolResult
from edgespec._tools.tool_loop import DEFAULT_MAX_STEPS, ToolLoop
from edgespec_protocols.tasks import spawn
from edgespec_tui.chat.history import Chat, Message
from edgespec_tui.chat.notices import Notice
from edgespec_tui.chat.tools import Tools
from edgespec_tui.commands.client_setup import activity, client_arguments

_SAVE_INTERVAL_S = 1.0


@dataclass
class Loading(Event):
    """A model is being fetched or loaded."""

    label: str
    done: int = 0
    total: int = 0


@dataclass
class Recommended(Event):
    """The verifier recommends a draft model that is not on this machine."""

    model: str
    answer: Future[bool]
    """Whether to download it."""


@dataclass
class Connected(Event):
    """The client is ready."""

    model: str
    runs_on: str | None
    context_length: int
    model_options: dict[str, float]


@dataclass
class NotConnected(Event):
    """The client could not be made ready."""

    problem: str


@dataclass
class Grown(Event):
    """A reply has more text."""

    reply: Message


@dataclass
class Ended(Event):
    """A reply is whole, has been stopped or has failed."""

    reply: Message


class Replier:
    """Owns the chat's client, and writes one reply at a time."""

    def __init__(
        self,
        args: Namespace,
        post: Callable[[Event], object],
        save: Callable[[Chat, Sequence[Message]], None],
    ) -> None:
        self.stream: AsyncStream | None = None
        """That of the present reply, or else of the last."""
        self.reply: Message | None = None
        """The one that is being written."""
        self._post, self._save = post, save
        self._activity = activity(args)
        self._client = AsyncClient(
            **client_arguments(args), progress=self._report, confirm=self._confirm
        )
        self._tools = Tools(args, post)
        self._told_problem: str | None = None
        self._task: asyncio.Task[None] | None = None

    async def warm_up(self) -> None:
        try:
            await self._connect()
        except EdgespecError as error:
            self._post(NotConnected(str(error)))

    def start(self, chat: Chat, branch: Sequence[Message]) -> None:
        """Write the branch's last message."""
        self.reply, self.stream = branch[-1], None
        self._save(chat, branch)
        self._task = spawn(self._write(chat, branch), partial(_note_fault, branch[-1]))
        self._task.add_done_callback(lambda _: self._end(chat, branch))

    async def stop(self) -> None:
        """Return once the reply has ended, with all its verified text saved."""
        if self._task and self.reply:
            if self.stream:
                self.stream.cancel()
            if not self.stream or self.stream.reply.finish_reason == "tool_calls":
                self._task.cancel()
            await asyncio.wait([self._task])

    async def close(self) -> None:
        await self.stop()
        await self._client.close()
        await self._tools.close()

    async def _connect(self) -> Toolbox | None:
        self._post(Loading(self._activity))
        client, toolbox = await self._client.connect(), await self._tools.open()
        self._post(
            Connected(client.model, client.runs_on, client.context_length, client.model_options)
        )
        self._tell_of(client.draft_problem)
        return toolbox

    def _tell_of(self, problem: str | None) -> None:
        if problem and problem != self._told_problem:
            self._told_problem = problem
            self._post(Notice(f"Going on without the draft model. {problem}", "warning"))

    async def _write(self, chat: Chat, branch: Sequence[Message]) -> None:
        *before, reply = branch
        turns, saved_at = chat.to_turns(before), time.monotonic()

        def hear(news: Chunk | ToolResult) -> None:
            nonlocal saved_at
            reply.add(news)
            self._post(Grown(reply))
            if isinstance(news, ToolResult) or time.monotonic() - saved_at > _SAVE_INTERVAL_S:
                saved_at = time.monotonic()
                self._save(chat, branch)

        try:
            toolbox, reply.details.model = await self._connect(), self._client.model
            if toolbox:
                steps = ToolLoop(self._start_stream, turns, toolbox, hear)
                await steps.run(chat.options, DEFAULT_MAX_STEPS)
            else:
                async for chunk in self._start_stream(turns, **chat.options):
                    hear(chunk)
        except EdgespecError as error:
            reply.details.error = str(error)

    def _start_stream(self, turns: list[dict[str, Any]], **options: Any) -> AsyncStream:
        self.stream = self._client.stream(turns, **options)
        return self.stream

    def _end(self, chat: Chat, branch: Sequence[Message]) -> None:
        reply, self.reply = branch[-1], None
        details, reply.finish_reason = reply.details, "cancelled"
        if self.stream:
            result = self.stream.reply
            if result.finish_reason != "tool_calls":
                reply.finish_reason = result.finish_reason
            details.seed = result.seed
            details.context_tokens = result.usage.total_tokens
            details.reply_tokens = result.stats.reply_tokens
            details.tokens_per_s = result.stats.tokens_per_s
            self._tell_of(result.stats.draft_problem)
        if details.error:
            reply.finish_reason = "error"
        self._save(chat, branch)
        self._post(Ended(reply))

    def _confirm(self, model: str) -> bool:
        self._post(question := Recommended(model, Future()))
        return question.answer.result()

    def _report(self, label: str, done: int, total: int) -> None:
        self._post(Loading(label, done, total) if done < total else Loading(self._activity))


def _note_fault(reply: Message, error: BaseException) -> None:
    reply.details.error = f"edgespec has a fault: {error!r}. Please report it."
