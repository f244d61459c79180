"""Running the verifier's own sources between passes. Every reply waits while they work."""

import logging
from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from statistics import median_low

from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.resting import Credit
from edgespec_protocols.draft.source import CanExpand, Demand, Source
from edgespec_protocols.draft.tree import Node
from edgespec_server.request.request import Request
from edgespec_server.tuning import LocalDraftTuning as Tuning

logger = logging.getLogger(__name__)


class LocalDrafter:
    """Applies the resting rule here: a source must gain more tokens than its time would have."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._price = self._tokens_per_s = self._pass_s = 0.0
        self._times = defaultdict[type, deque[float]](lambda: deque([0.0], Tuning.NUM_TIMES))
        self._credits = defaultdict[object, Credit](lambda: Credit(Tuning.PROBE_SHARE))
        """By kind of source and class of tree. They outlast any one request."""
        self._elapsed_s = defaultdict[object, float](float)
        """Each credit's own clock, which runs only in the passes that it applies to."""

    def observe(self, price: float, expected_tokens: float, seconds: float) -> None:
        """Learn of a pass."""
        rate, self._pass_s = expected_tokens / max(seconds, 1e-6), seconds
        self._price += (1 - Tuning.MEMORY) * (price - self._price)
        self._tokens_per_s += (1 - Tuning.MEMORY) * (rate - self._tokens_per_s)

    def propose(self, sequences: Mapping[Request, int], limit_s: float) -> float:
        """Draft for each request, on its sequence. Returns the time that was not free.

        Once that has reached `limit_s`, only free sources go on.
        """
        spent_s = 0.0
        for request, sequence in sequences.items():
            demand = Demand(self._price, partial(self._choose_leaves, request), sequence)
            for source in list(request.sources) if request.max_draft_depth else ():
                with _dropping_on_failure(request, source):
                    if source.is_free:
                        source.propose(demand)
                    elif spent_s < limit_s:
                        started = self._clock()
                        self._propose_if_it_pays(request, source, demand, len(sequences))
                        spent_s += self._clock() - started
        return spent_s

    def update(self, request: Request, old_root: Node, tokens: Sequence[int]) -> None:
        for source in list(request.sources):
            with _dropping_on_failure(request, source):
                source.update(old_root, tokens)

    def _propose_if_it_pays(
        self, request: Request, source: Source, demand: Demand, num_requests: int
    ) -> None:
        before, times = self._worth(request), self._times[type(source)]
        key = type(source), bisect(Tuning.WORTH_BOUNDS, before)
        self._elapsed_s[key] += self._pass_s / num_requests
        (credit := self._credits[key]).update(self._elapsed_s[key])
        if credit.state != "resting":
            started = self._clock()
            source.propose(demand)
            times.append(self._clock() - started)
            if not source.lag:
                seconds = median_low(times)
                credit.count_work(seconds)
                credit.count_pass(self._worth(request) - before, seconds * self._tokens_per_s)

    def _worth(self, request: Request) -> float:
        """The tokens that its nodes would bring, beyond what their places in the pass cost."""
        return sum(survival - self._price for survival in self._worthwhile(request).values())

    def _choose_leaves(self, request: Request, can_expand: CanExpand, cost: PassCost) -> list[Node]:
        survivals = self._worthwhile(request)
        return cost.best_of({node: one for node, one in survivals.items() if can_expand(node)})

    def _worthwhile(self, request: Request) -> dict[Node, float]:
        offer = islice(request.offer(), Tuning.NUM_VALUED_NODES)
        return {node: survival for survival, node in offer if survival > self._price}


@contextmanager
def _dropping_on_failure(request: Request, source: Source) -> Iterator[None]:
    try:
        yield
    except Exception:
        facts = {"request": request.label, "source": type(source).__name__}
        logger.exception("A draft source failed, and the reply goes on without it", extra=facts)
        request.sources.remove(source)
