"""Drafts from a DSpark drafter beside the target: a block becomes a tree, whenever that pays."""

import heapq
import math
from bisect import bisect
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, islice
from statistics import median_low

import numpy as np

from edgespec_engines.interface import Proposal
from edgespec_protocols.draft.tree import DraftTree, Node
from edgespec_protocols.sampling.sampler import Sampler, best_tokens, log_softmax
from edgespec_server.request.request import Request

_NUM_CANDIDATES = 16
_MAX_PARENTS = 16
_MIN_CHANCE = 0.02
_NUM_VALUED_NODES = 32
_WORTH_BOUNDS = (0.1, 0.5, 1, 2)
_MEMORY = 0.9
_PROBE_EVERY = 16
_NUM_TIMES = 5


def grow(tree: DraftTree, proposal: Proposal, sampler: Sampler, floor: float) -> None:
    """Score children parent by parent (PCTree), below the likeliest nodes, whoever drafted them."""
    order = count()
    heap = [(-1.0, next(order), tree.root)]
    for _ in range(_MAX_PARENTS):
        if not heap:
            break
        negated, _, node = heapq.heappop(heap)
        path = [above.token for above in node.path()]
        tree.propose(node, _estimate(proposal, node, sampler, tree.committed + path))
        for child in node.children.values() if len(path) + 1 < proposal.depth else ():
            if (survival := -negated * child.chance) > floor:
                heapq.heappush(heap, (-survival, next(order), child))


def _estimate(
    proposal: Proposal, node: Node, sampler: Sampler, reply: list[int]
) -> dict[int, float]:
    """The confidence head does not see the token, so it only has a say in how sure the best is."""
    logprobs, confidence = proposal.guess(len(node.path()), node.token)
    perturbed = sampler.perturb(logprobs, reply)
    tokens = best_tokens(perturbed, _NUM_CANDIDATES)
    chances = np.exp(log_softmax(perturbed[tokens])) * np.exp(logprobs[tokens]).sum()
    if confidence is not None:
        best = min(float(chances[0]), 0.999)
        right, wrong = math.sqrt(best * confidence), math.sqrt((1 - best) * (1 - confidence))
        pooled = right / (right + wrong)
        chances = np.minimum(chances * (1 - pooled) / (1 - best), pooled)
        chances[0] = pooled
    pairs = zip(tokens.tolist(), chances.tolist(), strict=True)
    return {token: chance for token, chance in pairs if chance >= _MIN_CHANCE}


@dataclass(slots=True)
class _Record:
    gain: float | None = None
    """The tokens by which a block has lately raised a tree's worth."""
    num_skipped: int = 0


class Proposer:
    """Runs the drafter for a request if it is likely to gain more tokens than its time would.

    That depends on the load, and on how much the device's drafts are worth already.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._price = self._tokens_per_s = 0.0
        self._clock = clock
        self._seconds: deque[float] = deque([0.0], maxlen=_NUM_TIMES)
        """Their median is proof against a first call that warms kernels up."""
        self._records = [_Record() for _ in range(len(_WORTH_BOUNDS) + 1)]

    def observe(self, price: float, expected_tokens: float, seconds: float) -> None:
        """Learn of a step."""
        self._price = _blend(self._price, price)
        self._tokens_per_s = _blend(self._tokens_per_s, expected_tokens / max(seconds, 1e-6))

    def draft(self, request: Request, propose: Callable[[], Proposal]) -> None:
        before = self._worth(request)
        record = self._records[bisect(_WORTH_BOUNDS, before)]
        pays = record.gain is None or record.gain > median_low(self._seconds) * self._tokens_per_s
        record.num_skipped = 0 if pays else (record.num_skipped + 1) % _PROBE_EVERY
        if record.num_skipped == 0:
            started = self._clock()
            grow(request.tree, propose(), request.sampler, max(self._price, _MIN_CHANCE))
            gain = self._worth(request) - before
            record.gain = _blend(record.gain, gain)
            self._seconds.append(self._clock() - started)

    def _worth(self, request: Request) -> float:
        """The tokens that its nodes would bring, beyond what their places in the pass cost."""
        nodes = islice(request.offer(), _NUM_VALUED_NODES)
        return sum(max(survival - self._price, 0) for survival, _ in nodes)


def _blend(mean: float | None, value: float) -> float:
    return value if mean is None else _MEMORY * mean + (1 - _MEMORY) * value
