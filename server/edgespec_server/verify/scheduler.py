"""What goes into a pass: DSpark scheduling, on plain numbers.

Every reply that is under way has a token in every pass, so none can starve. What is left to choose
is how many may run, how much prefill rides along, and which draft nodes are worth their place.
"""

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.tree import Node
from edgespec_server.tuning import BatchTuning as Tuning
from edgespec_server.tuning import LocalDraftTuning, PaceTuning

Offer = Iterable[tuple[float, Node]]
"""One request's nodes with their survivals, likeliest first and parents before children."""
Admitted = dict[Node, float]
"""The part of an offer that joins a pass."""


@dataclass(frozen=True, slots=True)
class Scheduler:
    """Fills a pass for the most tokens per second, going by what each size of pass costs."""

    cost: PassCost
    max_nodes: int
    token_latency_s: float | None = None

    def max_running(self) -> int:
        """Return how many requests may share a pass."""
        if self.token_latency_s is None:
            return self.cost.max_size
        return max(self.cost.size_within(self.token_latency_s) - Tuning.MIN_JOINING_TOKENS + 1, 1)

    def draft_limit_s(self, num_running: int) -> float:
        """Return how long the verifier's own sources may work before a pass."""
        plain_s = self.cost.seconds(num_running)
        return (
            min(self.token_latency_s or math.inf, LocalDraftTuning.MAX_SLOWDOWN * plain_s) - plain_s
        )

    def prefill_size(self, num_decoding: int, *, is_background: bool = False) -> int:
        """Return how many tokens of prompts may go into a pass.

        One that has only background work is short too, since any other request would wait for it.
        """
        if num_decoding or is_background:
            limit_s = Tuning.MAX_PREFILL_SLOWDOWN * self.cost.seconds(
                self._within(num_decoding + 1)
            )
            size = self.cost.size_within(min(limit_s, self.token_latency_s or limit_s))
        else:
            size = max(self.cost.size_within(Tuning.PREFILL_PASS_S), Tuning.MIN_PREFILL_SIZE)
        return self._within(max(size, num_decoding + 1)) - num_decoding

    def short_prefill_size(self) -> int:
        """Return the fewest tokens with which a pass still makes good use of its time."""
        limit_s = Tuning.SHORT_PASS_STEPS * self.cost.seconds(1)
        return max(self.cost.size_within(limit_s), Tuning.MIN_PREFILL_SIZE)

    def spare_size(self, size: int) -> int:
        """Return how many more tokens a pass of `size` can take at almost no cost."""
        limit_s = Tuning.MAX_BACKGROUND_SLOWDOWN * self.cost.seconds(size)
        return max(self.cost.size_within(min(limit_s, self.token_latency_s or limit_s)) - size, 0)

    def admit(
        self,
        offers: Sequence[Offer],
        num_tokens: int,
        spent_s: float = 0,
        least_speedups: Sequence[float] = (),
    ) -> list[Admitted]:
        """Return the nodes of each offer that join a pass of `num_tokens` other tokens.

        A scored node commits one more token if the reply runs through it. So the best nodes for any
        size are the likeliest of all requests, and only the size is left to choose: that with the
        most expected tokens per second. Those include `spent_s`, which drafting here has taken.

        But the nodes of a request that needs more of a speed-up rank higher. And no size is taken
        at which one would expect less than its least, unless the one that is worst off still gains.
        """
        least_speedups = least_speedups or [0] * len(offers)
        weights = [max(one, PaceTuning.MIN_WEIGHT) for one in least_speedups]
        ranked = _rank(offers, weights, min(self.max_nodes, self.cost.max_size - num_tokens))
        plain_s, *table = self.cost.table(num_tokens + len(ranked))[num_tokens - 1 :]
        expected, total = [1.0] * len(offers), float(num_tokens)
        # The time that each request can afford for each token that it gets.
        token_s = [self._longest_token_s(one, plain_s) for one in least_speedups]
        affordable_s = list(token_s)
        least_ratio = min(min(token_s, default=math.inf) / (spent_s + plain_s), 1)
        best_rate, best_count = total / (spent_s + plain_s), 0
        for count, (survival, index, _) in enumerate(ranked, 1):
            expected[index] += survival
            affordable_s[index] = expected[index] * token_s[index]
            total += survival
            seconds = spent_s + table[count - 1]
            if total / seconds > best_rate and min(affordable_s) / seconds >= least_ratio:
                best_rate, best_count = total / seconds, count
        admitted: list[Admitted] = [{} for _ in offers]
        for survival, index, node in ranked[:best_count]:
            admitted[index][node] = survival
        return admitted

    def price(self, admitted: Iterable[Admitted], num_tokens: int) -> float:
        """Return the survival that a further node would have needed to join that pass.

        It could have made the pass larger, or taken the place of the weakest node.
        """
        survivals = [survival for nodes in admitted for survival in nodes.values()]
        size, weakest = num_tokens + len(survivals), min(survivals, default=1)
        if len(survivals) >= self.max_nodes or size >= self.cost.max_size:
            return weakest
        rate = (num_tokens + sum(survivals)) / self.cost.seconds(size)
        return min(rate * self.cost.marginal_seconds(size), weakest)

    def _longest_token_s(self, least_speedup: float, plain_s: float) -> float:
        by_pace = plain_s / least_speedup if least_speedup > 0 else math.inf
        # If even a plain pass is too slow, drafts are still welcome as long as they slow nobody.
        return min(by_pace, max(self.token_latency_s or math.inf, plain_s))

    def _within(self, size: int) -> int:
        return min(size, self.cost.max_size)


def likeliest_chain(offer: Offer) -> Offer:
    """Return the part of an offer that an engine without branches can score."""
    last = None
    for survival, node in offer:
        if last is None or node.parent is last:
            yield survival, (last := node)
            if not node.children:
                return


def _rank(
    offers: Sequence[Offer], weights: Sequence[float], count: int
) -> list[tuple[float, int, Node]]:
    """Return the best nodes of all offers, each with its survival and the index of its offer."""
    rests, ranked = list(map(iter, offers)), list[tuple[float, int, Node]]()
    heap = [
        (-bid[0] * weights[index], index, *bid)
        for index, rest in enumerate(rests)
        if (bid := next(rest, None))
    ]
    heapq.heapify(heap)
    while heap and len(ranked) < count:
        _, index, survival, node = heapq.heappop(heap)
        ranked.append((survival, index, node))
        if bid := next(rests[index], None):
            heapq.heappush(heap, (-bid[0] * weights[index], index, *bid))
    return ranked
