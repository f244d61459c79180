"""Running the verifier's own sources between passes. Every reply waits while they work."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from statistics import median_low

from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.pooling import Guesser
from edgespec_protocols.draft.resting import Credit
from edgespec_protocols.draft.source import BestTokens, CanExpand, Demand, Source, by_kind
from edgespec_protocols.draft.tree import DEVICE, Node
from edgespec_server.request.request import Request
from edgespec_server.tuning import LocalDraftTuning as Tuning
from edgespec_server.verify.scheduler import Admitted

logger = logging.getLogger(__name__)


class _Account:
    """The record of one kind of source. It outlasts any one request."""

    def __init__(self) -> None:
        self.credit = Credit(Tuning.PROBE_SHARE)
        self.spent_s = 0.0
        """Its work since the last pass was chosen."""
        self.is_reading = False
        """Whether some of that went on a prompt, which says nothing of what its guesses cost."""
        self.times = deque([0.0], Tuning.NUM_TIMES)

    @property
    def is_resting(self) -> bool:
        return self.credit.state == "resting"


class LocalDrafter:
    """Applies the resting rule here: a source must gain more tokens than its time would have."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._price = self._tokens_per_s = 0.0
        self.spent_s = 0.0
        """The time of the rounds since the target's last pass."""
        self._num_rounds = 0
        self._busy_s = 0.0
        """The credits' clock, which runs only in passes."""
        self._accounts = defaultdict[type, _Account](_Account)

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
            if not account.is_resting and (is_free or may_run):
                account.is_reading |= any(source.lag > Tuning.MAX_LAG for source in some)
                demands = {
                    source: self._demand(one, sequences[one]) for source, one in some.items()
                }
                with self._working(kind, some):
                    has_run |= kind.propose_together(demands) and not is_free
        self.spent_s += self._clock() - started
        self._num_rounds += 1
        return has_run

    def judge(self, admitted: Sequence[Admitted], price: float, seconds: float) -> None:
        """Learn of a pass with no prefill in it, and judge each kind by what it added to that."""
        expected = len(admitted) + sum(sum(nodes.values()) for nodes in admitted)
        rate = expected / max(seconds, 1e-6)
        weight = 1 - Tuning.MEMORY if self._busy_s else 1
        self._price += weight * (price - self._price)
        self._tokens_per_s += weight * (rate - self._tokens_per_s)
        self._busy_s += seconds
        gains = defaultdict[type, float](float)
        for nodes in admitted:
            for node, survival in nodes.items():
                source, share = _finder(node)
                gains[type(source)] += share * max(survival - price, 0)
        for kind, account in self._accounts.items():
            if not (account.is_reading or account.is_resting):
                account.times.append(account.spent_s)
                work_s = min(
                    account.spent_s, Tuning.MAX_STALL * max(median_low(account.times), 1e-3)
                )
                account.credit.count_work(work_s)
                count = len(admitted)  # so that credit lasts as many passes under any load
                account.credit.count_pass(gains[kind] / count, self._tokens_in(work_s) / count)
            account.credit.update(self._busy_s)

    def start_over(self) -> None:
        """Call this after each pass of the target."""
        self.spent_s, self._num_rounds = 0, 0
        for account in self._accounts.values():
            account.spent_s, account.is_reading = 0, False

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
            with self._working(type(source), {source: request}):
                source.update(old_root, tokens)
                if not self._accounts[type(source)].is_resting:
                    source.observe(old_root, tokens, nodes, best)

    def _demand(self, request: Request, sequence: int) -> Demand:
        return Demand(self._price, partial(self._value_nodes, request), self._tokens_in, sequence)

    def _tokens_in(self, seconds: float) -> float:
        return seconds * self._tokens_per_s

    def _value_nodes(
        self, request: Request, can_expand: CanExpand, _cost: PassCost
    ) -> dict[Node, float]:
        """A node is worth the tokens that a network would find below it, and nobody has yet."""
        tree = request.tree
        likeliest = islice(
            tree.by_survival(max_depth=request.max_draft_depth - 1), Tuning.NUM_VALUED_NODES
        )
        values = {
            node: survival * (Tuning.COVERAGE - node.coverage) - self._price
            for survival, node in [(1.0, tree.root), *likeliest]
        }
        return {node: value for node, value in values.items() if value > 0 and can_expand(node)}

    @contextmanager
    def _working(self, kind: type[Source], requests: Mapping[Source, Request]) -> Iterator[None]:
        """Time some sources' work, and drop them if it fails."""
        started = self._clock()
        try:
            yield
        except Exception:
            for source, request in requests.items():
                facts = {"request": request.label, "source": kind.__name__}
                logger.exception(
                    "A draft source failed, and the reply goes on without it", extra=facts
                )
                request.sources.remove(source)
                source.end()
        self._accounts[kind].spent_s += self._clock() - started


def local_share(nodes: Admitted) -> float:
    """Return the tokens that these nodes are expected to bring, less what the device has added."""
    finders = ((survival, *_finder(node)) for node, survival in nodes.items())
    return sum(survival * (1 - share * (source is DEVICE)) for survival, source, share in finders)


def _finder(node: Node) -> tuple[Guesser | None, float]:
    """Return the source that is surest of a node, and how much of that chance is its alone."""
    assert node.parent is not None
    finder, best, second = None, 0.0, 0.0
    for source, said in node.parent.guesses.items():
        if (chance := said.get(node.token, 0)) > best:
            finder, best, second = source, chance, best
        else:
            second = max(second, chance)
    return finder, 1 - second / best if best else 0
