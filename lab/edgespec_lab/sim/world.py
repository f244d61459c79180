"""A device, a link and a daemon on one virtual loop."""

import asyncio
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from dataclasses import dataclass, replace

from edgespec._draft.controller import DraftController
from edgespec._draft.drafter import Drafter
from edgespec._network.session import Session
from edgespec_engines.draft.draft_model import CAPACITY, DraftModel
from edgespec_engines.interface import Capacity
from edgespec_lab.link.relay import connect_over
from edgespec_lab.link.shape import LinkShape
from edgespec_lab.sim.engine import TraceEngine
from edgespec_lab.sim.loop import VirtualLoop
from edgespec_lab.sim.traces import Table, Traces
from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_server.daemon.listener import listen
from edgespec_server.request.request import Request
from edgespec_server.verify.settings import VerifierSettings
from edgespec_server.verify.verifier import MAX_BATCH, MAX_SEQUENCES, Verifier


@dataclass(frozen=True, slots=True)
class Setup:
    """The hardware. A pass takes no more draft nodes, or leaves, than its table covers."""

    verify_seconds: Table
    draft_seconds: Table
    link: LinkShape
    draft_duty: float = 1.0


def to_cost(table: Table, max_size: int | None = None) -> PassCost:
    return PassCost(dict(enumerate(table, 1)), max_size)


class World:
    """Builds the real daemon and session around simulated engines and a simulated link."""

    def __init__(self, loop: VirtualLoop, traces: Traces, setup: Setup) -> None:
        self._loop = loop
        self._traces = traces
        self._setup = setup
        self._context_length = traces.max_tokens + 16
        self._daemon = AsyncExitStack()
        self._port = 0

    async def start_daemon(self, fingerprint: str = "") -> None:
        """Start one that knows nothing of any before it, at the same address."""
        table, length = self._setup.verify_seconds, self._context_length
        capacity = Capacity(
            length, MAX_SEQUENCES * length, MAX_SEQUENCES, len(table) - 1, MAX_BATCH
        )
        engine = self._engine(capacity, table, is_draft=False)
        self.verifier = Verifier(
            engine, to_cost(table, MAX_BATCH), VerifierSettings(), fingerprint, self._loop.time
        )
        daemon = listen(self.verifier, "127.0.0.1", self._port, start_worker=_LoopWorker)
        self._port = (await self._daemon.enter_async_context(daemon)).port

    async def stop_daemon(self) -> None:
        await self._daemon.aclose()

    async def kill_daemon(self) -> None:
        self._loop.kill(self._port)
        await self.stop_daemon()

    def connect(
        self, seed: int = 0, *, drafts: bool = True
    ) -> AbstractAsyncContextManager[Session]:
        """Open the session of a new device, which has a link of its own."""
        table = self._setup.draft_seconds
        capacity = replace(CAPACITY, context_length=2 * self._context_length)
        model = DraftModel(
            self._engine(capacity, table, is_draft=True), to_cost(table), self._loop.time
        )
        drafter = Drafter([model], clock=self._loop.time)  # traces hold no text to retrieve
        controller = DraftController(drafter, duty=self._setup.draft_duty) if drafts else None
        return connect_over(self._port, self._setup.link, seed, controller)

    def _engine(self, capacity: Capacity, table: Table, *, is_draft: bool) -> TraceEngine:
        cost = to_cost(table, capacity.max_batch)
        return TraceEngine(
            self._traces.replies, capacity, cost, self._loop.spend, is_draft=is_draft
        )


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
