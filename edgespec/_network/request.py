"""One open reply on the device: what was asked, and what has come of it."""

import asyncio
import copy
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from edgespec._api.reply import Chunk, Reply
from edgespec._draft.draft_request import DraftRequest
from edgespec._parsers.reasoning import ReasoningParser
from edgespec._parsers.tool_calls import ToolCallParser
from edgespec_protocols.draft.source import DraftContext
from edgespec_protocols.errors import EdgespecError, ProtocolError
from edgespec_protocols.sampling.noise import noise_key
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.tools import TOOL_FORMATS
from edgespec_protocols.wire import messages
from edgespec_protocols.wire.features import fit_to

_MAX_REPLY_CHARS = 2**23
_MIN_CALL_SURVIVAL = 0.1  # wilder guesses would use the budget up before a good one comes

Prompt = Sequence[messages.ChatMessage] | str
"""A chat, or raw text to continue."""
Event = Chunk | EdgespecError | None
"""What a request's listener hears: chunks, and then an error, or None for a proper end."""


@dataclass(eq=False, slots=True)
class Request:
    """Turns the verifier's messages about one reply into chunks for its listener."""

    prompt: Prompt
    options: Options
    listener: Callable[[Event], None]
    reply: Reply
    asked_at: float
    prompt_ids: tuple[int, ...] = ()
    request_id: int | None = None
    """On the present connection, once it has been sent there."""
    draft: DraftRequest | None = None
    lost_s: float = 0.0
    """The time spent on getting it going again, since its last token."""
    deadline: asyncio.TimerHandle | None = None
    on_predicted_call: Callable[[messages.ToolCall], None] | None = None
    """Hears, perhaps many times, of each call that the reply and its draft spell between them."""
    lock: threading.RLock = field(default_factory=threading.RLock)
    """Held while the reply changes, so that any thread can end it between two commits."""
    is_over: bool = False
    _grammar: str | None = None
    _num_chars: int = 0
    _reasoning: ReasoningParser = field(default_factory=lambda: ReasoningParser("answering"))
    _calls: ToolCallParser | None = None

    def to_message(self, request_id: int, target: messages.Welcome) -> messages.Generate:
        """Raises `RequestError` if the verifier is too old for it."""
        if self.prompt_ids:  # rendered again, a template that holds the date might differ
            text = "" if isinstance(self.prompt, str) else None
            message = messages.Generate(
                request_id, (), {}, self.prompt_ids, (*self.reply.token_ids,), text
            )
        elif isinstance(self.prompt, str):
            message = messages.Generate(request_id, (), {}, text=self.prompt)
        else:
            message = messages.Generate(request_id, tuple(self.prompt), {})
        return fit_to(target, message, self.options)

    def to_context(self, target: messages.Welcome) -> DraftContext:
        vocabulary = target.vocab_size, target.end_tokens, target.pieces
        return DraftContext(self.prompt_ids, self.options, *vocabulary, self._grammar)

    def start(self, started: messages.Started) -> None:
        stats = self.reply.stats
        stats.is_reconnecting = False
        if not self.prompt_ids:
            self.prompt_ids, self._grammar = started.prompt_ids, started.grammar
            stats.prompt_tokens, stats.cached_tokens = len(started.prompt_ids), started.num_cached
            if not isinstance(self.prompt, str):
                self._reasoning = ReasoningParser("thinking" if started.is_thinking else "opening")
            if self.options.offered_tools:
                self._calls = self._make_call_parser(started)

    def check(self, commit: messages.Commit, target: messages.Welcome) -> None:
        """Raise `ProtocolError` for more than an honest verifier could send."""
        reply, room = self.reply, target.context_length - len(self.prompt_ids)
        if (
            len(reply.token_ids) + len(commit.tokens) > min(self.options.max_tokens or room, room)
            or self._num_chars + len(commit.text) > _MAX_REPLY_CHARS
            or max(commit.tokens) >= target.vocab_size
            or len(commit.logprobs) != (self.options.logprobs is not None) * len(commit.tokens)
        ):
            raise ProtocolError(
                "The verifier sent more than the reply can hold, or not its tokens."
            )

    def commit(self, commit: messages.Commit) -> None:
        """Deliver the drafted tokens of a pass, and then the one that the pass added."""
        count, length = commit.num_accepted, commit.num_accepted_chars
        text, tokens, logprobs = commit.text, commit.tokens, commit.logprobs
        self._add(text[:length], tokens[:count], logprobs[:count], is_drafted=True)
        self._add(text[length:], tokens[count:], logprobs[count:])
        self.predict_calls()

    def predict_calls(self) -> None:
        """Read on into the draft, for calls."""
        if self._calls and self.on_predicted_call and not self.is_over:
            draft = self.draft
            for call in self._read_on(draft.guess(_MIN_CALL_SURVIVAL) if draft else "").whole_calls:
                self.on_predicted_call(call)
            if draft:
                draft.follows_main_line = self._read_on(draft.guess()).is_calling

    def finish(self, finished: messages.Finished) -> None:
        self._add(finished.text)
        calls = self._calls
        is_calling = finished.reason == "stop" and calls and calls.is_whole
        self.end(None, "tool_calls" if is_calling else finished.reason)

    def end(
        self,
        error: EdgespecError | None,
        reason: messages.FinishReason | Literal["tool_calls"] | None = None,
    ) -> None:
        """Settle the reply and tell the listener, unless that is done. Any thread may call this."""
        with self.lock:
            self.reply.stats.is_reconnecting = False
            if not self.is_over:
                self.is_over, self.reply.finish_reason = True, reason
                reasoning, text = self._reasoning.flush()
                self._deliver(Chunk((self._calls.flush() if self._calls else "") + text, reasoning))
                self.listener(error)

    def _read_on(self, guess: str) -> ToolCallParser:
        assert self._calls is not None
        _, text = copy.copy(self._reasoning).add(guess)
        (ahead := copy.copy(self._calls)).add(text)
        return ahead

    def _make_call_parser(self, started: messages.Started) -> ToolCallParser:
        if (tool_format := TOOL_FORMATS.get(started.tool_format or "")) is None:
            raise ProtocolError(
                "The verifier writes tool calls in an unknown way. Upgrade edgespec."
            )
        options = self.options
        names = [tool.name for tool in options.offered_tools]
        # Ids that follow from the seed let a whole chat with tools be repeated.
        id_prefix = f"call_{noise_key(options.seed, self.prompt_ids):016x}_"
        return ToolCallParser(tool_format, names, id_prefix, allows_text=not options.constraints)

    def _add(
        self,
        text: str,
        tokens: tuple[int, ...] = (),
        logprobs: tuple[messages.Logprobs, ...] = (),
        *,
        is_drafted: bool = False,
    ) -> None:
        self._num_chars += len(text)
        reasoning, text = self._reasoning.add(text)
        text, calls = self._calls.add(text) if self._calls else (text, ())
        self._deliver(Chunk(text, reasoning, tokens, is_drafted, logprobs, calls))

    def _deliver(self, chunk: Chunk) -> None:
        if chunk.token_ids or chunk.text or chunk.reasoning or chunk.tool_calls:
            self.reply.text += chunk.text
            self.reply.reasoning += chunk.reasoning
            self.reply.token_ids += chunk.token_ids
            self.reply.logprobs += chunk.logprobs
            self.reply.tool_calls = list(self._calls.calls if self._calls else ())
            self.listener(chunk)
