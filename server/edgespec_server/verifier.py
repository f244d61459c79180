"""The loop that never waits: choose a batch, run it, commit the results.

A step takes whatever drafts have arrived. With none it is a plain decoding step, so there is no
separate path to fall back to. Requests are served one after another.
"""

import logging
import time
from collections import deque
from pathlib import Path
from typing import Self

from edgespec_engines.cost import StepCost, profile
from edgespec_engines.interface import Capacity, Engine, Feed, reuse_prefix
from edgespec_engines.loading import load
from edgespec_protocols.errors import BusyError, VerifierError
from edgespec_protocols.messages import Refused, Started
from edgespec_protocols.tree import Node
from edgespec_server.request import Request
from edgespec_server.scheduler import choose_nodes

logger = logging.getLogger(__name__)

MAX_QUEUED_REQUESTS = 64

_SEQUENCE = 0
_MAX_NODES = 31
_MAX_BATCH = 512
_PROFILE_BUDGET_S = 2.0
# A cancel takes effect between steps, so a prefill step should be short. Below the minimum, it
# would spend too much of its time on reading the weights.
_PREFILL_STEP_S = 1.0
_MIN_PREFILL_TOKENS = 24


class Verifier:
    def __init__(self, engine: Engine, cost: StepCost) -> None:
        self.engine = engine
        self.cost = cost
        self._queue: deque[Request] = deque()
        self._running: Request | None = None
        self._cached_ids: list[int] = []
        """The engine's trunk. It outlives its request, for the next turn of the chat to reuse."""

    @classmethod
    def load(cls, path: Path, context_length: int, threads: int) -> Self:
        """Load a prepared model and profile it, or raise `ModelError`."""
        engine = load(path, Capacity(context_length, _MAX_NODES, _MAX_BATCH), threads)
        return cls(engine, profile(engine, max_size=_MAX_NODES + 1, budget_s=_PROFILE_BUDGET_S))

    def submit(self, request: Request) -> None:
        """Queue a request, or raise `BusyError`. One other thread may call this while steps run."""
        if len(self._queue) >= MAX_QUEUED_REQUESTS:
            raise BusyError(f"{MAX_QUEUED_REQUESTS} requests are waiting already. Try again later.")
        self._queue.append(request)

    def step(self) -> bool:
        """Run at most one pass, and send what came of it. Returns False if there was no work."""
        self._retire()
        if self._running is None and not self._queue:
            return False
        request = self._running or self._queue.popleft()
        try:
            if self._running is None:
                self._start(request)
            self._advance(request)
        except Exception:
            logger.exception("A request failed")
            self._running = None
            self.forget()
            message = "The verifier failed on this request. Its log has the cause."
            request.send(Refused(request.request_id, VerifierError.code, message))
        return True

    def forget(self) -> None:
        """Drop the cached tokens, so that the next prompt is computed from its start."""
        self.engine.rewind(_SEQUENCE, 0)
        self._cached_ids = []

    def choose(self, request: Request) -> list[Node]:
        """Return the draft nodes for the request's next pass."""
        request.merge_drafts()
        return choose_nodes(request.tree, self.cost, request.max_draft_depth)

    def _retire(self) -> None:
        for request in [request for request in self._queue.copy() if request.finish_reason]:
            self._queue.remove(request)
            request.send(request.finish())
        if self._running and self._running.finish_reason:
            self._running.send(self._running.finish())
            self._running = None

    def _start(self, request: Request) -> None:
        num_cached = reuse_prefix(self.engine, _SEQUENCE, self._cached_ids, request.prompt_ids)
        del self._cached_ids[num_cached:]
        self._running = request
        request.send(Started(request.request_id, tuple(request.prompt_ids), num_cached))

    def _advance(self, request: Request) -> None:
        pending = request.token_ids[len(self._cached_ids) :]
        chunk = pending[: self._prefill_tokens()]
        is_ready = len(chunk) == len(pending)
        # The first token goes without drafts, which would only delay it.
        is_decoding = bool(request.tree.committed)
        nodes = self.choose(request) if is_decoding else []

        started = time.perf_counter()
        (logits,) = self.engine.forward([Feed(_SEQUENCE, chunk, nodes, needs_logits=is_ready)])
        self._cached_ids += chunk
        if not is_ready:
            return
        root = request.tree.root
        commit = request.commit(dict(zip([root, *nodes], logits, strict=True)))
        request.send(commit)

        # The last token stays out of the cache: it is the next pass's input.
        self.engine.keep(_SEQUENCE, root.follow(commit.tokens[:-1]))
        self._cached_ids += commit.tokens[:-1]
        self.engine.rewind(_SEQUENCE, len(self._cached_ids))
        if is_decoding:
            self.cost.observe(1 + len(nodes), time.perf_counter() - started)

    def _prefill_tokens(self) -> int:
        tokens_per_s = self.cost.max_size / self.cost.seconds(self.cost.max_size)
        wanted = max(int(tokens_per_s * _PREFILL_STEP_S), _MIN_PREFILL_TOKENS)
        return min(wanted, self.engine.capacity.max_batch)
