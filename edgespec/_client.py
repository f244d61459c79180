"""The blocking client: a `Session` on an event loop of its own, in a background thread."""

import queue
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import msgspec

from edgespec._dial import Address
from edgespec._drafter import Drafter
from edgespec._drafting import Drafting
from edgespec._embedded import EmbeddedVerifier, check_not_embedded
from edgespec._loop import BackgroundLoop
from edgespec._reply import Chunk, Reply
from edgespec._session import Event, Request, Session
from edgespec_engines.catalog import DEFAULT_DRAFT, Dtype, EngineName
from edgespec_engines.cores import default_draft_threads
from edgespec_engines.files import Progress, no_progress
from edgespec_engines.loading import prepare
from edgespec_protocols.errors import ModelError, RequestError
from edgespec_protocols.messages import ChatMessage
from edgespec_protocols.options import Options

Chat = str | Sequence[Mapping[str, str]]


class Stream:
    """A reply as it arrives. Iterate for its chunks; leaving the loop early cancels it."""

    def __init__(
        self, reply: Reply, events: queue.SimpleQueue[Event], cancel: Callable[[], None]
    ) -> None:
        self.reply = reply
        """The reply so far, with its stats. It stays valid after a cancel or an error."""
        self._events = events
        self._cancel = cancel
        self._is_over = False

    def __iter__(self) -> Iterator[Chunk]:
        """Yield the chunks. Raises an `EdgespecError` if the request is refused or fails."""
        try:
            while not self._is_over:
                event = self._events.get()
                if isinstance(event, Chunk):
                    yield event
                    continue
                self._is_over = True
                if event is not None:
                    raise event
        finally:
            self.cancel()

    def cancel(self) -> None:
        """Stop the reply and keep what has arrived. Any thread may call this, at any time."""
        if self.reply.finish_reason is None:
            self._cancel()


class Client:
    """A connection to a verifier, and the draft model that speeds it up.

    Args:
        server: A verifier's `ws://HOST:PORT`. Without it, one is started on this machine.
        draft: The draft model (a hub id, a folder or a GGUF file), or None to draft nothing.
            If it fails to load, replies come without it and `draft_problem` says why.
        draft_engine: What runs the draft model: "llama" or "torch". By default, the best for it.
        draft_threads: Threads for the draft model.
        draft_duty: The largest share of the time that the draft model may work, from 0.01 to 1.
            Less saves battery, and costs speed.
        api_key: The key that `server` asks for.
        model: The embedded verifier's model.
        engine: What runs it, as for `draft_engine`.
        dtype: Its precision: "f32", "bf16", "q8" or "q4".
        threads: Its threads. By default, the cores that the draft model leaves.
        progress: Called with a label, bytes done and bytes in all, as models are fetched.

    Raises:
        ModelError: The embedded verifier's model cannot be had.
        LinkError: The verifier cannot be reached.
        PairError: The draft model's vocabulary is not the target's.
    """

    def __init__(
        self,
        server: str | None = None,
        *,
        draft: str | None = DEFAULT_DRAFT,
        draft_engine: EngineName | None = None,
        draft_threads: int | None = None,
        draft_duty: float = 1.0,
        api_key: str | None = None,
        model: str | None = None,
        engine: EngineName | None = None,
        dtype: Dtype | None = None,
        threads: int | None = None,
        progress: Progress = no_progress,
    ) -> None:
        if server is not None:
            check_not_embedded(model, engine, dtype, threads)
        if not 0.01 <= draft_duty <= 1:
            raise RequestError(f"draft_duty is {draft_duty}, but must be between 0.01 and 1.")
        self.draft_problem: str | None = None
        """Why the draft model did not load, if it did not."""
        draft_threads = draft_threads or default_draft_threads()
        with ExitStack() as resources:
            if server is None:
                taken = 0 if draft is None else draft_threads
                embedded = EmbeddedVerifier(model, engine, dtype, threads, taken, progress)
                resources.callback(embedded.close)
            drafting = None
            if draft is not None and (
                drafter := self._load_drafter(draft, draft_engine, draft_threads, progress)
            ):
                resources.callback(drafter.engine.close)
                thread = resources.enter_context(ThreadPoolExecutor(1, "drafter"))
                drafting = Drafting(drafter, thread, draft_duty)
            address = embedded.wait() if server is None else Address(server, api_key)
            self._loop = BackgroundLoop()
            resources.callback(self._loop.close)
            self._session = self._loop.run(Session.open(address, drafting))
            resources.callback(lambda: self._loop.run(self._session.close()))
            self._resources = resources.pop_all()

    @property
    def model(self) -> str:
        """The name of the verifier's model."""
        return self._session.target.model

    def stream(self, chat: Chat, **options: Any) -> Stream:
        """Start a reply to one user message, or to a list of `{"role", "content"}` messages.

        docs/sampling.md lists the options. A bad one raises `RequestError`.
        """
        messages = _parse_chat(chat)
        given = {name: value for name, value in options.items() if value is not None}
        if isinstance(given.get("stop"), str):
            given["stop"] = [given["stop"]]
        parsed = Options.parse({"seed": secrets.randbits(32), **given})
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()

        async def start() -> Request:
            return self._session.start(messages, parsed, events.put)

        request = self._loop.run(start())
        request.reply.stats.draft_problem = self.draft_problem
        return Stream(
            request.reply, events, partial(self._loop.call, self._session.cancel, request)
        )

    def chat(self, chat: Chat, **options: Any) -> Reply:
        """Return the whole reply. See `stream`."""
        stream = self.stream(chat, **options)
        for _ in stream:
            pass
        return stream.reply

    def close(self) -> None:
        """Disconnect, free the draft model, and end the embedded verifier."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load_drafter(
        self, draft: str, engine: EngineName | None, threads: int, progress: Progress
    ) -> Drafter | None:
        try:
            model = prepare(draft, None, progress, engine=engine, is_draft=True)
            return Drafter.load(model, threads)
        except ModelError as error:
            self.draft_problem = str(error)
            return None


def _parse_chat(chat: Chat) -> list[ChatMessage]:
    if isinstance(chat, str):
        return [ChatMessage("user", chat)]
    try:
        return msgspec.convert(chat, list[ChatMessage])
    except msgspec.ValidationError as error:
        raise RequestError(f"Each message needs just a role and a content: {error}.") from None
