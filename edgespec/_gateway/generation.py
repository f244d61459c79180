"""Running a request's choices, and merging what comes of them into one stream of events."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from edgespec._api.reply import Chunk
from edgespec._api.stream import AsyncStream
from edgespec._gateway.backend import Backend
from edgespec._gateway.events import Choice, Event, FinishReason
from edgespec._gateway.request import GatewayRequest
from edgespec._gateway.text_logprobs import TextLogprobs
from edgespec._network.request import Prompt
from edgespec._network.session import as_ours
from edgespec_protocols.errors import EdgespecError
from edgespec_protocols.tasks import spawn

_MAX_RUNNING = 16  # which leaves room for the key's other requests


@dataclass(frozen=True, slots=True)
class Step:
    """What has come of one choice. With a reason, that is its last."""

    choice: Choice
    chunk: Chunk = field(default_factory=lambda: Chunk(""))
    reason: FinishReason | None = None
    stop_string: str = ""

    def events(self) -> Iterator[Event]:
        """Move the choice on."""
        yield from self.choice.add(self.chunk)
        if self.reason:
            yield from self.choice.finish(self.reason, self.stop_string)


class Generation:
    """All choices of one request. If one fails, the request does."""

    def __init__(self, backend: Backend, request: GatewayRequest) -> None:
        self._backend, self._request = backend, request
        self._steps = asyncio.Queue[Step | EdgespecError]()
        self._room = asyncio.Semaphore(_MAX_RUNNING)
        self._tasks: list[asyncio.Task[None]] = []
        self.choices: list[Choice] = []
        for prompt in request.prompts:
            is_cached = asyncio.Event()
            for number in range(request.num_replies):
                self.choices.append(choice := Choice(len(self.choices), is_first=number == 0))
                run = self._run(choice, prompt, number, is_cached)
                self._tasks.append(spawn(run, self.fail))

    @property
    def is_finished(self) -> bool:
        return all(choice.finish_reason for choice in self.choices)

    @property
    def is_accepted(self) -> bool:
        """Whether the verifier has begun on it, so that a refusal is no longer likely."""
        return any(choice.stats.prompt_tokens for choice in self.choices)

    async def next_step(self, within_s: float) -> Step | None:
        """Return None if nothing comes in that time. Raises the error of a choice that fails."""
        try:
            async with asyncio.timeout(within_s):
                step = await self._steps.get()
        except TimeoutError:
            return None
        if isinstance(step, EdgespecError):
            raise step
        return step

    def fail(self, error: BaseException) -> None:
        self._steps.put_nowait(as_ours(error))

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _run(
        self, choice: Choice, prompt: Prompt, number: int, is_cached: asyncio.Event
    ) -> None:
        """A prompt's further replies wait for its first token, and so share one prefill."""
        options = {**self._backend.defaults, **self._request.options}
        if options.get("seed") is not None:
            options["seed"] = (options["seed"] + number) % 2**64
        if only_reads := options.get("max_tokens") == 0:
            options["max_tokens"] = 1
        if number:
            await is_cached.wait()
        try:
            async with self._room, self._backend.start(prompt, options) as stream:
                choice.stats = stream.reply.stats
                if only_reads:
                    await anext(aiter(stream), None)
                    self._steps.put_nowait(Step(choice, reason="length"))
                else:
                    await self._follow(choice, stream, is_cached)
        except EdgespecError as error:
            self.fail(error)
        else:
            is_cached.set()

    async def _follow(self, choice: Choice, stream: AsyncStream, is_cached: asyncio.Event) -> None:
        make_trim, step = self._request.make_trim, partial(Step, choice)
        trim, is_trimmed = make_trim and make_trim(), False
        logprobs = TextLogprobs() if self._request.options.get("logprobs") is not None else None
        async for chunk in stream:
            is_cached.set()
            text, is_trimmed = trim(chunk.text) if trim else (chunk.text, False)
            kept = replace(chunk, text=text)
            self._steps.put_nowait(step(logprobs.align(kept) if logprobs else kept))
            if is_trimmed:
                break
        rest = logprobs.align(Chunk(""), is_last=True) if logprobs else Chunk("")
        reason = "length" if is_trimmed else stream.reply.finish_reason
        assert reason is not None
        assert reason != "cancelled"
        self._steps.put_nowait(step(rest, reason, stream._request.stop_string))
