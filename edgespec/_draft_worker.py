"""The thread that runs the drafter, so that the draft model never blocks the event loop."""

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from edgespec._drafter import Drafter, Task
from edgespec_protocols.block import Block
from edgespec_protocols.errors import EdgespecError

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False, slots=True)
class Job:
    """A reply to draft for. The callbacks run on the worker's thread."""

    task: Task
    on_block: Callable[[Block], None]
    on_problem: Callable[[str], None]


class DraftWorker:
    """Drafts for the oldest job, while the others go plainly.

    A failure ends that job's drafts, and nothing else.
    """

    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter
        self._replies: dict[Job, list[int]] = {}
        """The committed tokens of each open job, oldest first."""
        self._job: Job | None = None
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="drafter", daemon=True)
        self._thread.start()

    def begin(self, job: Job) -> None:
        self._inbox.put(lambda: self._begin(job))

    def commit(self, job: Job, tokens: Sequence[int]) -> None:
        self._inbox.put(lambda: self._commit(job, tokens))

    def end(self, job: Job) -> None:
        self._inbox.put(lambda: self._end(job))

    def stop(self) -> None:
        """Wait for the running pass, and run no more."""
        self._inbox.put(None)
        self._thread.join()

    def _begin(self, job: Job) -> None:
        self._replies[job] = []

    def _commit(self, job: Job, tokens: Sequence[int]) -> None:
        if job in self._replies:
            self._replies[job] += tokens
        if job is self._job:
            self.drafter.commit(tokens)

    def _end(self, job: Job) -> None:
        self._replies.pop(job, None)
        if job is self._job:
            self._job = None

    def _run(self) -> None:
        is_idle = True
        while True:
            try:
                # News comes first: a step on a stale tree is wasted.
                if is_idle or not self._inbox.empty():
                    action = self._inbox.get()
                    if action is None:
                        return
                    action()
                    is_idle = False
                else:
                    is_idle = not self._step()
            except Exception as error:
                self._give_up(error)

    def _step(self) -> bool:
        if self._job is None and self._replies:
            self._job, reply = next(iter(self._replies.items()))
            self.drafter.begin(self._job.task)
            self.drafter.commit(reply)
        if self._job is None or (block := self.drafter.step()) is None:
            return False
        if block.nodes:
            self._job.on_block(block)
        return True

    def _give_up(self, error: Exception) -> None:
        is_expected = isinstance(error, EdgespecError)
        logger.debug("The drafter stopped", exc_info=not is_expected)
        if job := self._job:
            self._end(job)
            job.on_problem(str(error) if is_expected else f"The draft model failed: {error!r}.")
