"""A device, a link and a daemon on one virtual loop."""

import asyncio
import itertools
from collections.abc import Collection
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from dataclasses import dataclass, replace

from edgespec._draft.controller import DraftController
from edgespec._draft.drafter import Drafter
from edgespec._draft.sources import make_sources
from edgespec._network.session import Session
from edgespec_engines.draft.draft_model import DEVICE_CAPACITY, VERIFIER_CAPACITY, DraftModel
from edgespec_engines.draft.model_source import ModelSource
from edgespec_engines.interface import Capacity, Engine
from edgespec_lab.link.relay import connect_over
from edgespec_lab.link.shape import LinkShape
from edgespec_lab.sim.engine import TraceEngine
from edgespec_lab.sim.loop import VirtualLoop
from edgespec_lab.sim.memo_engine import MemoEngine
from edgespec_lab.sim.memos import Memos
from edgespec_lab.sim.overheads import ChargedVerifier
from edgespec_lab.sim.traces import Table, Traces
from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.retrieval import History
from edgespec_server.daemon.access import Access, Account, Keys
from edgespec_server.daemon.listener import listen
from edgespec_server.request.request import Request
from edgespec_server.verify.settings import ALL_SOURCES, MAX_RUNNING, SourceName, VerifierSettings
from edgespec_server.verify.verifier import MAX_BATCH, Verifier

Models = Traces | Memos
"""What stands in for the pair. Traces hold no text, so only a draft model can guess them."""


@dataclass(frozen=True, slots=True)
class Setup:
    """The hardware. A pass takes no more draft nodes, or rows of a draft model, than its table."""

    verify_seconds: Table
    draft_seconds: Table
    link: LinkShape
    draft_duty: float = 1.0
    local_sources: Collection[SourceName] = ALL_SOURCES
    local_draft_seconds: Table = ()
    """Those of the draft model on the verifier, if it has one."""
    max_requests: int = MAX_RUNNING
    """In one pass."""


def to_cost(table: Table, max_size: int | None = None) -> PassCost:
    return PassCost(dict(enumerate(table, 1)), max_size)


class World:
    """Builds the real daemon and session around simulated engines and a simulated link."""

    def __init__(self, loop: VirtualLoop, models: Models, setup: Setup) -> None:
        self._loop = loop
        self._models = models
        self._setup = setup
        self._has_text = isinstance(models, Memos)
        self._context_length = models.max_tokens + 16
        if isinstance(models, Memos):
            self._context_length = models.target.engine.capacity.context_length
        self._daemon = AsyncExitStack()
        self._port = 0
        self._keys = (f"user-{number}" for number in itertools.count())

    async def start_daemon(self, fingerprint: str = "") -> None:
        """Start one that knows nothing of any before it, at the same address."""
        setup, length = self._setup, self._context_length
        table, count = setup.verify_seconds, setup.max_requests
        capacity = Capacity(length, count * length, count, len(table) - 1, MAX_BATCH)
        names = [name for name in setup.local_sources if self._has_text or name == "model"]
        own_table, own_capacity = (
            setup.local_draft_seconds,
            replace(VERIFIER_CAPACITY, max_sequences=count),
        )
        self.verifier = verifier = ChargedVerifier(
            self._engine(capacity, table, is_draft=False),
            to_cost(table, MAX_BATCH),
            VerifierSettings(max_running=count, sources=names),
            fingerprint,
            self._loop.time,
            self._draft_model(own_table, own_capacity) if own_table else None,
        )
        verifier.spend = self._loop.spend
        daemon = listen(
            verifier, "127.0.0.1", self._port, Access(_AnyKey()), start_worker=_LoopWorker
        )
        self._port = (await self._daemon.enter_async_context(daemon)).port

    async def stop_daemon(self) -> None:
        await self._daemon.aclose()

    async def kill_daemon(self) -> None:
        """End it as a crash would, for the tests of faults."""
        self._loop.kill(self._port)
        await self.stop_daemon()

    def connect(
        self, seed: int = 0, *, drafts: bool = True
    ) -> AbstractAsyncContextManager[Session]:
        """Open the session of a new device, which has a link and a key of its own."""
        model = self._draft_model(self._setup.draft_seconds, DEVICE_CAPACITY)
        history = History()

        def make_drafter() -> Drafter:
            sources = make_sources(model, history) if self._has_text else [ModelSource(model)]
            return Drafter(sources, clock=self._loop.time)

        controller = DraftController(make_drafter, duty=self._setup.draft_duty) if drafts else None
        return connect_over(self._port, self._setup.link, seed, controller, next(self._keys))

    def _draft_model(self, table: Table, capacity: Capacity) -> DraftModel:
        if not self._has_text:  # a trace cannot be followed with its start cut out
            capacity = replace(capacity, context_length=2 * self._context_length)
        engine = self._engine(capacity, table, is_draft=True)
        return DraftModel(engine, to_cost(table), self._loop.time)

    def _engine(self, capacity: Capacity, table: Table, *, is_draft: bool) -> Engine:
        models, cost, spend = self._models, to_cost(table, capacity.max_batch), self._loop.spend
        if isinstance(models, Memos):
            return MemoEngine(models.draft if is_draft else models.target, capacity, cost, spend)
        return TraceEngine(models.replies, capacity, cost, spend, is_draft=is_draft)


class _AnyKey(Keys):
    """Opens an account for each key that it is shown."""

    def __init__(self) -> None:
        super().__init__()
        self._opened: dict[str, Account] = {}

    def find(self, authorization: str) -> Account:
        return self._opened.setdefault(authorization, Account("user"))


class _LoopWorker:
    """Steps the verifier as the daemon's thread does, in a way that the virtual loop can time."""

    def __init__(self, verifier: Verifier) -> None:
        self.verifier = verifier
        self._has_work = asyncio.Event()
        self._task = asyncio.create_task(self._run())  # noqa: TID251 (`stop` raises its failure)

    @property
    def is_healthy(self) -> bool:
        return not self._task.done()

    def submit(self, request: Request) -> None:
        self.verifier.submit(request)
        self._has_work.set()

    async def stop(self) -> None:
        self._task.cancel()
        with suppress(asyncio.CancelledError):
            await self._task

    async def _run(self) -> None:
        while True:
            if not await asyncio.to_thread(self.verifier.step):
                await self._has_work.wait()
                self._has_work.clear()
