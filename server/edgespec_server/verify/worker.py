"""What steps the verifier: a thread, so that a long pass never blocks the event loop."""

import asyncio
import logging
import threading
import time
from typing import Protocol

from edgespec_server.request.request import Request
from edgespec_server.verify.verifier import Verifier

logger = logging.getLogger(__name__)

# Steps are cut to about a second, but a first one may compile kernels.
_STUCK_AFTER_S = 120
_RETRY_BROKEN_S = 1


class Worker(Protocol):
    """Keeps a verifier stepping. The simulator has one of its own, on a virtual clock."""

    verifier: Verifier

    @property
    def is_healthy(self) -> bool:
        """False if the verifier has died or is stuck, however busy it may be otherwise."""

    def submit(self, request: Request) -> None:
        """Queue a request, or raise `BusyError`."""

    async def stop(self) -> None:
        """Wait for the running pass, and run no more."""


class ThreadWorker:
    """Steps the verifier on a thread, which sleeps while there is no request."""

    def __init__(self, verifier: Verifier) -> None:
        self.verifier = verifier
        self._has_work = threading.Event()
        self._is_stopping = False
        self._step_started_at: float | None = None
        self._thread = threading.Thread(target=self._run, name="verifier")
        self._thread.start()

    @property
    def is_healthy(self) -> bool:
        started_at = self._step_started_at
        is_stuck = started_at is not None and time.monotonic() - started_at > _STUCK_AFTER_S
        return self._thread.is_alive() and not is_stuck and not self.verifier.is_broken

    def submit(self, request: Request) -> None:
        self.verifier.submit(request)
        self._has_work.set()

    async def stop(self) -> None:
        self._is_stopping = True
        self._has_work.set()
        await asyncio.to_thread(self._thread.join)

    def _run(self) -> None:
        try:
            while not self._is_stopping:
                self._step_started_at = time.monotonic()
                if not self.verifier.step():
                    self._step_started_at = None
                    self._has_work.wait(_RETRY_BROKEN_S if self.verifier.is_broken else None)
                    self._has_work.clear()
        except Exception:  # health turns red
            logger.exception("The verifier's thread failed")
