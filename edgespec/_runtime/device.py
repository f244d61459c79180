"""What stands behind both clients: the draft model, any embedded verifier, and a session.

The session has an event loop and a thread to itself. So drafts keep flowing however busy the
caller's own loop is, and any thread or loop may use it.
"""

import logging
import os
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache

from edgespec._draft.controller import DraftController
from edgespec._draft.drafter import Drafter
from edgespec._draft.sources import make_sources
from edgespec._network.dial import Address
from edgespec._network.session import Session
from edgespec._runtime.background_loop import BackgroundLoop
from edgespec._runtime.embedded_verifier import EmbeddedSettings, EmbeddedVerifier
from edgespec._runtime.pairing import Confirm, describe_pair, follow_advice, greet
from edgespec_engines.draft.draft_model import DraftModel
from edgespec_engines.loading import prepare
from edgespec_engines.machine.cores import default_draft_threads
from edgespec_engines.machine.gpu import explain_idle_card
from edgespec_engines.models.catalog import AUTO, DEFAULT_DRAFT, RETRIEVAL, EngineName
from edgespec_engines.models.files import Progress
from edgespec_protocols.draft.retrieval import History
from edgespec_protocols.errors import ModelError, RequestError

logger = logging.getLogger("edgespec")


@dataclass(frozen=True, slots=True, kw_only=True)
class ClientSettings:
    """The clients' arguments."""

    server: str | None
    api_key: str | None
    ca_file: str | os.PathLike[str] | None
    draft: str | None
    draft_engine: EngineName | None
    draft_threads: int | None
    draft_duty: float
    embedded: EmbeddedSettings
    progress: Progress
    confirm: Confirm | None

    def __post_init__(self) -> None:
        if self.server is not None:
            self.embedded.check_unused()
        counts = {"threads": self.embedded.threads, "draft_threads": self.draft_threads}
        for name, count in counts.items():
            if count is not None and not (isinstance(count, int) and 1 <= count <= 512):
                raise RequestError(
                    f"{name} is {count!r}, but must be a whole number from 1 to 512."
                )
        if not 0.01 <= self.draft_duty <= 1:
            raise RequestError(f"draft_duty is {self.draft_duty}, but must be between 0.01 and 1.")

    @property
    def has_default_drafting(self) -> bool:
        """Whether the user has said nothing of the draft model, which may then run anywhere."""
        choices = self.draft, self.draft_engine, self.draft_threads, self.draft_duty
        return choices == (AUTO, None, None, 1)


class Device:
    """Owns all that a client starts, and closes it in the reverse order."""

    def __init__(self, settings: ClientSettings) -> None:
        """Load the models and connect. On an error, nothing is left running."""
        self._draft_problem: str | None = None
        self._is_model_inside = False
        self._settings = settings
        self._draft_threads = settings.draft_threads or default_draft_threads()
        with ExitStack() as resources:
            find_address = self._start_verifier(resources)
            self._loop = BackgroundLoop()
            resources.callback(self._loop.close)
            controller = None
            if settings.draft is not None and not self._is_model_inside:
                thread = resources.enter_context(ThreadPoolExecutor(1, "drafter"))
                model = self._load_model(settings.draft, find_address, thread)
                if model:
                    resources.callback(model.engine.close)
                    resources.callback(thread.shutdown)  # a running pass must end first
                history = History()
                controller = DraftController(
                    lambda: Drafter(make_sources(model, history)), thread, settings.draft_duty
                )
            self.session = self._loop.run(Session.open(find_address(), controller))
            self.session.draft_problem = self._draft_problem
            if controller and (note := describe_pair(controller.model, self.session.target)):
                logger.warning("%s", note)
            placement = self.session.target.placement if settings.server is None else None
            if placement and (note := explain_idle_card(placement)):
                logger.warning("%s", note)
            resources.callback(lambda: self._loop.run(self.session.close()))
            self._resources = resources.pop_all()

    def close(self) -> None:
        self._resources.close()

    def _start_verifier(self, resources: ExitStack) -> Callable[[], Address]:
        given = self._settings
        if (url := given.server) is not None:
            return lambda: Address(url, given.api_key, ca_file=given.ca_file)
        taken = 0 if given.draft in (None, RETRIEVAL) else self._draft_threads
        target = given.embedded.prepare(given.progress, may_draft=given.has_default_drafting)
        embedded = EmbeddedVerifier(target, given.embedded.threads, taken)
        resources.callback(embedded.close)
        if target.draft is None:
            return cache(embedded.wait)  # it loads while the drafter does
        address = embedded.wait()
        self._is_model_inside = address.has_draft_model
        return lambda: address

    def _load_model(
        self, name: str, find_address: Callable[[], Address], thread: Executor
    ) -> DraftModel | None:
        given, is_advice = self._settings, name == AUTO
        if is_advice and given.server is None and given.embedded.model is None:
            name, is_advice = DEFAULT_DRAFT, False  # known without waiting for the verifier
        elif is_advice:
            name = self._loop.run(greet(find_address())).draft or RETRIEVAL
        if name == RETRIEVAL:
            return None
        try:
            if is_advice:
                name = follow_advice(name, given.confirm, is_embedded=given.server is None)
            model = prepare(name, None, given.progress, engine=given.draft_engine, is_draft=True)
            # Python waits for that thread as it exits. It would not wait for an asyncio client's
            # loader, and ending a thread inside a native library aborts the process.
            return thread.submit(DraftModel.load, model, self._draft_threads).result()
        except Exception as error:  # a broken native library can raise anything
            is_expected = isinstance(error, ModelError)
            self._draft_problem = str(error) if is_expected else f"It did not load: {error!r}."
            return None
