"""One open reply on the device: what was asked, and what has come of it."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import msgspec

from edgespec._drafting import Job
from edgespec._reply import Chunk, Reply
from edgespec._thinking import ThinkingSplitter
from edgespec_protocols.errors import EdgespecError, ProtocolError
from edgespec_protocols.messages import ChatMessage, Commit, Generate, Logprobs, Started, Welcome
from edgespec_protocols.options import Options
from edgespec_protocols.source import Task

_MAX_REPLY_CHARS = 2**23

Prompt = Sequence[ChatMessage] | str
"""A chat, or raw text to continue."""
Event = Chunk | EdgespecError | None
"""What a request's listener hears: chunks, and then an error, or None for a proper end."""


@dataclass(eq=False, slots=True)
class Request:
    prompt: Prompt
    options: Options
    listener: Callable[[Event], None]
    reply: Reply
    asked_at: float
    prompt_ids: tuple[int, ...] = ()
    request_id: int | None = None
    """On the present channel, once it has been sent there."""
    job: Job | None = None
    lost_s: float = 0.0
    """The time spent on getting it going again, since its last token."""
    deadline: asyncio.TimerHandle | None = None
    _splitter: ThinkingSplitter = field(default_factory=lambda: ThinkingSplitter("answering"))

    def to_message(self, request_id: int) -> Generate:
        # Every option is spelled out, since the drafter must use the same values as the target.
        values = msgspec.structs.asdict(self.options)
        if self.prompt_ids:  # rendered again, a template that holds the date might differ
            return Generate(request_id, (), values, self.prompt_ids, tuple(self.reply.token_ids))
        if isinstance(self.prompt, str):
            return Generate(request_id, (), values, text=self.prompt)
        return Generate(request_id, tuple(self.prompt), values)

    def to_task(self, target: Welcome) -> Task:
        return Task(
            self.prompt_ids, self.options, target.vocab_size, target.end_tokens, target.pieces
        )

    def start(self, started: Started) -> None:
        stats = self.reply.stats
        stats.is_reconnecting = False
        if not self.prompt_ids:
            self.prompt_ids = started.prompt_ids
            stats.prompt_tokens, stats.cached_tokens = len(started.prompt_ids), started.num_cached
            if not isinstance(self.prompt, str):
                self._splitter = ThinkingSplitter("thinking" if started.is_thinking else "opening")

    def check(self, commit: Commit, target: Welcome) -> None:
        """Raise `ProtocolError` for more than an honest verifier could send."""
        reply, room = self.reply, target.context_length - len(self.prompt_ids)
        num_chars = len(reply.text) + len(reply.reasoning) + len(commit.text)
        if (
            len(reply.token_ids) + len(commit.tokens) > min(self.options.max_tokens or room, room)
            or num_chars > _MAX_REPLY_CHARS
            or max(commit.tokens) >= target.vocab_size
            or len(commit.logprobs) != (self.options.logprobs is not None) * len(commit.tokens)
        ):
            raise ProtocolError(
                "The verifier sent more than the reply can hold, or not its tokens."
            )

    def commit(self, commit: Commit) -> None:
        """Deliver the drafted tokens of a pass, and then the one that the pass added."""
        count, length = commit.num_accepted, commit.num_accepted_chars
        text, tokens, logprobs = commit.text, commit.tokens, commit.logprobs
        self.add(text[:length], tokens[:count], logprobs[:count], is_drafted=True)
        self.add(text[length:], tokens[count:], logprobs[count:])

    def add(
        self,
        text: str,
        tokens: tuple[int, ...] = (),
        logprobs: tuple[Logprobs, ...] = (),
        *,
        is_drafted: bool = False,
    ) -> None:
        reasoning, text = self._splitter.add(text)
        self._deliver(Chunk(text, reasoning, tokens, is_drafted, logprobs))

    def end(self, error: EdgespecError | None) -> None:
        if self.deadline:
            self.deadline.cancel()
        self.reply.stats.is_reconnecting = False
        reasoning, text = self._splitter.flush()
        self._deliver(Chunk(text, reasoning))
        self.listener(error)

    def _deliver(self, chunk: Chunk) -> None:
        if chunk.token_ids or chunk.text or chunk.reasoning:
            self.reply.text += chunk.text
            self.reply.reasoning += chunk.reasoning
            self.reply.token_ids += chunk.token_ids
            self.reply.logprobs += chunk.logprobs
            self.listener(chunk)
