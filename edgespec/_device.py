"""What stands behind both clients: the draft model, any embedded verifier, and a session.

The session has an event loop and a thread to itself. So drafts keep flowing however busy the
caller's own loop is, and any thread or loop may use it.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

from edgespec._dial import Address
from edgespec._drafter import Drafter
from edgespec._drafting import Drafting
from edgespec._embedded import EmbeddedVerifier, check_not_embedded
from edgespec._loop import BackgroundLoop
from edgespec._request import Event, Prompt, Request
from edgespec._session import Session
from edgespec_engines.catalog import Dtype, EngineName
from edgespec_engines.cores import default_draft_threads
from edgespec_engines.files import Progress
from edgespec_engines.loading import prepare
from edgespec_protocols.errors import ModelError, RequestError
from edgespec_protocols.messages import Welcome
from edgespec_protocols.options import Options


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """The clients' arguments."""

    server: str | None
    api_key: str | None
    draft: str | None
    draft_engine: EngineName | None
    draft_threads: int | None
    draft_duty: float
    model: str | None
    engine: EngineName | None
    dtype: Dtype | None
    threads: int | None
    progress: Progress

    def __post_init__(self) -> None:
        if self.server is not None:
            check_not_embedded(self.model, self.engine, self.dtype, self.threads)
        if not 0.01 <= self.draft_duty <= 1:
            raise RequestError(f"draft_duty is {self.draft_duty}, but must be between 0.01 and 1.")


class Device:
    def __init__(self, settings: Settings) -> None:
        """Load the models and connect. On an error, nothing is left running."""
        self.draft_problem: str | None = None
        self._settings = settings
        self._draft_threads = settings.draft_threads or default_draft_threads()
        with ExitStack() as resources:
            find_address = self._start_verifier(resources)  # it loads while the drafter does
            drafting = self._load_drafter(resources)
            address = find_address()
            self._loop = BackgroundLoop()
            resources.callback(self._loop.close)
            self._session = self._loop.run(Session.open(address, drafting))
            resources.callback(lambda: self._loop.run(self._session.close()))
            self._resources = resources.pop_all()

    @property
    def target(self) -> Welcome:
        return self._session.target

    def start(
        self,
        prompt: Prompt,
        options: Options,
        listener: Callable[[Event], None],
        timeout_s: float | None,
    ) -> Request:
        """The listener is called on the session's thread."""

        async def start() -> Request:
            request = self._session.start(prompt, options, listener, timeout_s)
            request.reply.stats.draft_problem = self.draft_problem
            return request

        return self._loop.run(start())

    def cancel(self, request: Request) -> None:
        self._loop.call(self._session.cancel, request)

    def close(self) -> None:
        self._resources.close()

    def _start_verifier(self, resources: ExitStack) -> Callable[[], Address]:
        given = self._settings
        if (url := given.server) is not None:
            return lambda: Address(url, given.api_key)
        taken = 0 if given.draft is None else self._draft_threads
        embedded = EmbeddedVerifier(
            given.model, given.engine, given.dtype, given.threads, taken, given.progress
        )
        resources.callback(embedded.close)
        return embedded.wait

    def _load_drafter(self, resources: ExitStack) -> Drafting | None:
        given = self._settings
        if given.draft is None:
            return None
        try:
            model = prepare(
                given.draft, None, given.progress, engine=given.draft_engine, is_draft=True
            )
            drafter = Drafter.load(model, self._draft_threads)
        except ModelError as error:
            self.draft_problem = str(error)
            return None
        resources.callback(drafter.engine.close)
        thread = resources.enter_context(ThreadPoolExecutor(1, "drafter"))
        return Drafting(drafter, thread, given.draft_duty)
