"""What goes into a pass: DSpark scheduling, on plain numbers.

Every running request has at least one token in every pass, so none can starve. What is left to
choose is whether another request may join, how much prefill rides along, and which draft nodes are
worth their place.
"""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.tree import Node
from edgespec_server.tuning import BatchTuning as Tuning
from edgespec_server.tuning import LocalDraftTuning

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

    def has_room(self, num_running: int) -> bool:
        """Return whether one more request may join."""
        if num_running == 0 or self.token_latency_s is None:
            return True
        return (
            self.cost.size_within(self.token_latency_s) >= num_running + Tuning.MIN_JOINING_TOKENS
        )

    def draft_limit_s(self, num_running: int) -> float:
        """Return how long the verifier's own sources may work before a pass."""
        plain_s = self.cost.seconds(num_running)
        return (
            min(self.token_latency_s or math.inf, LocalDraftTuning.MAX_SLOWDOWN * plain_s) - plain_s
        )

    def share_prefill(self, num_pending: Sequence[int], num_decoding: int) -> list[int]:
        """Return how many of its pending tokens each request runs. The oldest gets the most."""
        num_running = len(num_pending)
        if num_decoding:
            limit_s = Tuning.MAX_PREFILL_SLOWDOWN * self.cost.seconds(num_running)
            size = self.cost.size_within(min(limit_s, self.token_latency_s or limit_s))
        else:
            size = max(self.cost.size_within(Tuning.PREFILL_PASS_S), Tuning.MIN_PREFILL_SIZE)
        spare, shares = max(min(size, self.cost.max_size) - num_running, 0), []
        for count in num_pending:
            shares.append(min(count, 1 + spare))
            spare -= shares[-1] - 1
        return shares

    def admit(self, offers: Sequence[Offer], num_tokens: int, spent_s: float = 0) -> list[Admitted]:
        """Return the nodes of each offer that join a pass of `num_tokens` other tokens.

        A scored node commits one more token if the reply runs through it. So the best nodes for any
        size are the likeliest of all requests, and only the size is left to choose: that with the
        most expected tokens per second. Those include `spent_s`, which drafting here has taken.
        """
        bids = heapq.merge(*map(_bids, range(len(offers)), offers), key=lambda bid: -bid[0])
        ranked = list(islice(bids, min(self.max_nodes, self.cost.max_size - num_tokens)))
        expected, total = [1.0] * len(offers), float(num_tokens)
        plain_s = self.cost.seconds(num_tokens)
        best_rate, best_count = total / (spent_s + plain_s), 0
        for count, (survival, index, _) in enumerate(ranked, 1):
            expected[index] += survival
            total += survival
            seconds = spent_s + self.cost.seconds(num_tokens + count)
            if total / seconds > best_rate and self._keeps_latency(seconds, plain_s, expected):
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

    def _keeps_latency(self, seconds: float, plain_s: float, expected: Sequence[float]) -> bool:
        # If even a plain pass is too slow, drafts are still welcome as long as they slow nobody.
        limit_s = self.token_latency_s
        return limit_s is None or seconds / min(expected) <= max(limit_s, plain_s)


def likeliest_chain(offer: Offer) -> Offer:
    """Return the part of an offer that an engine without branches can score."""
    last = None
    for survival, node in offer:
        if last is None or node.parent is last:
            yield survival, (last := node)
            if not node.children:
                return


def _bids(index: int, offer: Offer) -> Iterator[tuple[float, int, Node]]:
    return ((survival, index, node) for survival, node in offer)
