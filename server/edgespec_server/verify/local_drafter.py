"""Running the verifier's own sources between passes. Every reply waits while they work."""

import logging
import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice

from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.source import BestTokens, CanExpand, Demand, Source, by_kind
from edgespec_protocols.draft.tree import Node
from edgespec_protocols.wire.block import Block
from edgespec_server.request.request import Request
from edgespec_server.tuning import LocalDraftTuning as Tuning
from edgespec_server.verify.scheduler import Admitted
from edgespec_server.verify.source_account import SourceAccount, finder_of

logger = logging.getLogger(__name__)

_MIN_PASS_S = 1e-6


class LocalDrafter:
    """Applies the resting rule here: a source must gain more tokens than its time would have."""

    def __init__(self, clock: Callable[[], float], plain_s: float) -> None:
        """`plain_s` is the time of a pass of one token."""
        self.spent_s = 0.0
        """The time of the rounds since the target's last pass."""
        self._num_rounds = 0
        self._clock = clock
        self._prices = deque([0.0], Tuning.NUM_PRICES)
        self._recent_tokens, self._recent_s = 1.0, plain_s
        self._accounts = defaultdict[type, SourceAccount](SourceAccount)

    def propose(self, sequences: Mapping[Request, int], limit_s: float) -> bool:
        """Give each kind of source a turn, for each request on its sequence.

        Returns whether a network has run, after which another round may find more. Once the rounds
        before a pass have taken `limit_s`, only free sources go on.
        """
        started, has_run = self._clock(), False
        may_run = self.spent_s < limit_s and self._num_rounds < Tuning.MAX_ROUNDS
        requests = {
            source: one for one in sequences if one.max_draft_depth for source in one.sources
        }
        for kind, some in by_kind(requests).items():
            account, is_free = self._accounts[kind], next(iter(some)).is_free
            if account.is_resting:
                continue
            if is_free:  # one by one, so that a fault is one reply's alone
                for source, request in some.items():
                    self._give_turn(kind, {source: request}, sequences)
            elif may_run:
                has_run |= self._give_turn(kind, some, sequences)
        self.spent_s += self._clock() - started
        self._num_rounds += 1
        return has_run

    def judge(
        self, admitted: Sequence[Admitted], price: float, seconds: float, nodes_s: float = 0
    ) -> None:
        """Learn of a pass, and judge each kind by what it has added to the replies in it.

        `nodes_s` is the part of its `seconds` that the nodes took.
        """
        expected = len(admitted) + sum(sum(nodes.values()) for nodes in admitted)
        self._recent_tokens = Tuning.MEMORY * self._recent_tokens + expected
        self._recent_s = Tuning.MEMORY * self._recent_s + max(seconds, _MIN_PASS_S)
        self._prices.append(price)
        node_cost = self._tokens_in(nodes_s) / max(sum(map(len, admitted)), 1)
        gains = defaultdict[type, float](float)
        for nodes in admitted:
            for node, survival in nodes.items():
                source, share = finder_of(node)
                gains[type(source)] += share * max(survival - node_cost, 0)
        # More replies are surer evidence, as their number's root, and so use up credit sooner.
        scale = Tuning.PASS_WEIGHT / math.sqrt(len(admitted))
        for kind, account in self._accounts.items():
            account.judge(scale * gains[kind], scale * self._tokens_in(1), seconds)

    def start_over(self) -> None:
        """Call this after each pass of the target."""
        self.spent_s, self._num_rounds = 0, 0
        for account in self._accounts.values():
            account.start_over()

    def update(
        self,
        request: Request,
        old_root: Node,
        tokens: Sequence[int],
        nodes: Sequence[Node],
        best: BestTokens,
    ) -> None:
        """Tell a request's sources of a pass that has scored `nodes` and committed `tokens`."""
        for source in list(request.sources):
            account, started = self._accounts[type(source)], self._clock()
            try:
                if account.is_resting:
                    source.skip(old_root, tokens)
                else:
                    source.update(old_root, tokens)
                    source.observe(old_root, tokens, nodes, best)
                if request.finish_reason:
                    source.remember(request.tree.committed)
            except Exception:
                _drop(source, request)
            account.spent_s += self._clock() - started

    def overhear(self, request: Request, blocks: Sequence[Block]) -> None:
        for source in list(request.sources):
            if not (account := self._accounts[type(source)]).is_resting:
                started = self._clock()
                try:
                    for block in blocks:
                        source.overhear(block)
                except Exception:
                    _drop(source, request)
                account.spent_s += self._clock() - started

    def _give_turn(
        self,
        kind: type[Source],
        requests: Mapping[Source, Request],
        sequences: Mapping[Request, int],
    ) -> bool:
        account, has_worked = self._accounts[kind], False
        behind = {source: source.lag for source in requests if source.lag > Tuning.MAX_LAG}
        demands = {
            source: self._demand(one, sequences[one], account) for source, one in requests.items()
        }
        started = self._clock()
        try:
            has_worked = kind.propose_together(demands)
        except Exception:
            for source, request in requests.items():
                _drop(source, request)
        account.spent_s += (seconds := self._clock() - started)
        if any(source.lag < lag for source, lag in behind.items()):
            account.defer(seconds)
        if has_worked:
            account.num_idle_passes = 0
        return has_worked

    def _demand(self, request: Request, sequence: int, account: SourceAccount) -> Demand:
        price = min(self._prices)  # a source matters most in a pass that nobody else fills
        min_value = (lambda _: 0.0) if account.is_overdue else self._tokens_in
        return Demand(price, partial(_value_nodes, request, price), min_value, sequence)

    def _tokens_in(self, seconds: float) -> float:
        return seconds * self._recent_tokens / self._recent_s


def _drop(source: Source, request: Request) -> None:
    facts = {"request": request.label, "source": type(source).__name__}
    logger.exception("A draft source failed, and the reply goes on without it", extra=facts)
    request.sources.remove(source)
    source.end()


def _value_nodes(
    request: Request, price: float, can_expand: CanExpand, _cost: PassCost
) -> dict[Node, float]:
    """A node is worth the tokens that a network would find below it, and nobody has yet."""
    tree = request.tree
    likeliest = islice(
        tree.by_survival(max_depth=request.max_draft_depth - 1), Tuning.NUM_VALUED_NODES
    )
    values = {
        node: survival * (Tuning.COVERAGE - node.coverage) - price
        for survival, node in [(1.0, tree.root), *likeliest]
    }
    return {node: value for node, value in values.items() if value > 0 and can_expand(node)}
