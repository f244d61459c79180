"""The tool loop: reply, run the calls, and reply again."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from edgespec._api.arguments import Chat, to_turns
from edgespec._api.reply import Chunk, Reply
from edgespec._api.stream import AsyncStream
from edgespec._tools.early_calls import EarlyCall, EarlyCalls
from edgespec._tools.tool import ToolResult
from edgespec._tools.toolbox import Toolbox
from edgespec_protocols.errors import EdgespecError, RequestError
from edgespec_protocols.wire.messages import ToolCall

DEFAULT_MAX_STEPS = 8

Listener = Callable[[Chunk | ToolResult], None]


@dataclass(slots=True)
class Transcript:
    """A chat that has been carried on with tools, whole or so far."""

    messages: list[dict[str, Any]]
    """The chat that was given, and every reply and result since. The next turn goes on from it."""
    replies: list[Reply] = field(default_factory=list)
    results: list[ToolResult] = field(default_factory=list)
    early_calls: list[EarlyCall] = field(default_factory=list)
    reached_limit: bool = False
    """Whether the model had to answer because its steps were used up."""

    @property
    def text(self) -> str:
        """That of the last reply."""
        return self.replies[-1].text if self.replies else ""


class ActError(EdgespecError):
    """A reply failed after tools had run. Its `__cause__` says why."""

    def __init__(self, message: str, transcript: Transcript) -> None:
        super().__init__(message)
        self.transcript = transcript


class ToolLoop:
    """Carries a chat on through its tool calls, until the model answers without one."""

    def __init__(
        self,
        start: Callable[..., AsyncStream],
        chat: Chat,
        toolbox: Toolbox,
        listener: Listener | None = None,
    ) -> None:
        """`start` takes a chat and options."""
        if not isinstance(toolbox, Toolbox):
            raise RequestError("act needs a toolbox. Wrap the functions in edgespec.Toolbox.")
        self.transcript = Transcript(to_turns(chat))
        self._start, self._runner = start, toolbox._runner
        self._listener = listener or (lambda _: None)

    async def run(self, options: Mapping[str, Any], max_steps: int) -> Transcript:
        """After `max_steps` replies with calls, the model has to answer."""
        if not (isinstance(max_steps, int) and max_steps >= 0):
            raise RequestError(f"max_steps is {max_steps!r}, but must be 0 or more.")
        if options.get("tools") is not None:
            raise RequestError("act takes its tools from the toolbox. Leave tools out.")
        try:
            await self._take_steps(options, max_steps)
        except EdgespecError as error:
            if self.transcript.results:  # to start over would run them again
                raise ActError(str(error), self.transcript) from error
            raise
        return self.transcript

    async def _take_steps(self, options: Mapping[str, Any], max_steps: int) -> None:
        choice, patterns = options.get("tool_choice"), self._runner.patterns
        for step in range(max_steps + 1):
            if step == max_steps:
                choice, self.transcript.reached_limit = "none", True
            with closing(EarlyCalls(self._runner, self.transcript.early_calls)) as early_calls:
                for call in patterns.predict(self.transcript.results) if choice != "none" else ():
                    early_calls.guess("pattern", call)
                asked = {**options, "tools": self._runner.specs, "tool_choice": choice}
                calls = await self._reply(asked, early_calls)
                patterns.observe(self.transcript.results, calls)
                await self._run_calls(calls, early_calls)
            if not calls:
                break
            choice = None  # a call that is required every time would never let it answer

    async def _reply(self, options: Mapping[str, Any], early_calls: EarlyCalls) -> list[ToolCall]:
        loop = asyncio.get_running_loop()

        def predict_calls(call: ToolCall) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(early_calls.guess, "draft", call)

        stream = self._start(self.transcript.messages, **options)
        self.transcript.replies.append(reply := stream.reply)
        if self._runner.early and self._runner.early_budget:
            stream._predict_calls(predict_calls)
        async with stream:
            async for chunk in stream:
                self._listener(chunk)
        early_calls.stop_guessing()
        message, is_calling = reply.message, reply.finish_reason == "tool_calls"
        if not is_calling:  # calls that were cut off get no results, which templates insist on
            message.pop("tool_calls", None)
        self.transcript.messages.append(message)
        return reply.tool_calls if is_calling else []

    async def _run_calls(self, calls: Sequence[ToolCall], early_calls: EarlyCalls) -> None:
        """In order, but for neighbours that change nothing, which run at once."""
        for is_early, group in groupby(calls, lambda call: call.name in self._runner.early):
            for batch in [list(group)] if is_early else [[call] for call in group]:
                for result in await asyncio.gather(*map(early_calls.run, batch)):
                    self.transcript.results.append(result)
                    self.transcript.messages.append(result.message)
                    self._listener(result)
