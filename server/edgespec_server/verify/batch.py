"""Which requests run: they join in order of arrival, and the youngest gives way to the older.

The cache is not reserved for whole replies, which mostly end long before their limit. A preempted
request goes back to the head of the queue, and later goes on from its prompt and its reply so far,
which is all that the sampling rule depends on.
"""

from collections import deque

from edgespec_engines.interface import Engine
from edgespec_engines.prefix_cache import PrefixCache, Trunk
from edgespec_protocols.errors import BusyError
from edgespec_server.request.request import Request
from edgespec_server.tuning import BatchTuning
from edgespec_server.verify.scheduler import Scheduler

MAX_QUEUED_REQUESTS = 256


class Batch:
    """The running requests, each with its trunk in the cache, and the queue of those that wait."""

    def __init__(self, engine: Engine, scheduler: Scheduler) -> None:
        self.cache = PrefixCache(engine)
        self.running: dict[Request, Trunk] = {}
        """Oldest first."""
        self.num_preemptions = 0
        self._queue: deque[Request] = deque()
        self._scheduler = scheduler
        self._cache_tokens = engine.capacity.cache_tokens

    @property
    def num_queued(self) -> int:
        return len(self._queue)

    @property
    def cache_share(self) -> float:
        """That of the running requests. Any thread may ask."""
        return sum(request.length for request in list(self.running)) / self._cache_tokens

    def enqueue(self, request: Request) -> None:
        """Queue a request, or raise `BusyError`. One other thread may call this at any time."""
        if len(self._queue) >= MAX_QUEUED_REQUESTS:
            raise BusyError(f"{MAX_QUEUED_REQUESTS} requests are waiting already. Try again later.")
        self._queue.append(request)

    def refresh(self) -> None:
        """Let requests leave and join, so that the next pass fits into the cache."""
        for request in [*self.running, *self._queue.copy()]:
            if request.finish_reason:
                self.remove(request)
                request.finish()
        while self._free_tokens() < 0:
            self.preempt(next(reversed(self.running)))
        while self._queue and self._can_join(self._queue[0]):
            request = self._queue.popleft()
            trunk = self.running[request] = self.cache.acquire(request.token_ids, request.owner)
            request.start(num_cached=len(trunk.ids))
        self.cache.shrink_idle(self._free_tokens())

    def remove(self, request: Request) -> None:
        if request in self.running:
            self.cache.release(self.running.pop(request))
        else:
            self._queue.remove(request)

    def preempt(self, request: Request) -> None:
        self.remove(request)
        self._queue.appendleft(request)
        self.num_preemptions += 1

    def _free_tokens(self) -> int:
        return self._cache_tokens - sum(request.length for request in self.running)

    def _can_join(self, request: Request) -> bool:
        needed = request.length + BatchTuning.HEADROOM_TOKENS * len(self.running)
        fits = self.cache.has_idle_trunk and needed <= self._free_tokens()
        return fits and self._scheduler.has_room(len(self.running))
