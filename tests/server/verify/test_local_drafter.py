"""The verifier's own sources: any kind runs there, and only while it pays."""

from types import SimpleNamespace

import pytest

from edgespec_protocols.draft.batched import BatchedSource
from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.source import Demand, Source
from edgespec_protocols.draft.tree import DraftTree
from edgespec_server.verify.local_drafter import LocalDrafter
from edgespec_server.verify.scheduler import Scheduler
from tests.harness import converse, make_timeless_verifier, plain_reply


class Counting(Source):
    """After token n comes n + 1, or else n + 10. A proposal takes `seconds` on its own clock."""

    trust, is_free = 0.5, False

    def __init__(self, seconds):
        self.seconds, self.now, self.num_runs = seconds, 0.0, 0

    def propose(self, demand):
        if self in self.tree.root.guesses:
            return False
        self.now, self.num_runs = self.now + self.seconds, self.num_runs + 1
        for _, node in self.likely_nodes(demand.price, max_depth=3):
            self.tree.propose(self, node, {node.token + 1: 0.7, node.token + 10: 0.3})
        return True


class CountingNetwork(Counting, BatchedSource):
    """The same, but it asks first what a pass would be worth."""

    cost = PassCost({1: 0.5})
    propose = BatchedSource.propose

    def can_expand(self, node):
        return node is self.tree.root and self not in node.guesses

    @classmethod
    def expand(cls, nodes):
        for source in nodes:
            Counting.propose(source, Demand(0.1))


class FakeRequest:
    """Its device has drafted the likeliest chain with that chance, unless it is 0."""

    max_draft_depth, label = 9, ""

    def __init__(self, source, chance):
        self.sources, self.tree = [source], DraftTree()
        self.offer = self.tree.by_survival
        self.tree.commit(0)
        node = self.tree.root
        for token in (1, 2, 3) if chance else ():
            node = self.tree.add(node, token, chance)
        source.begin(SimpleNamespace(wants_guess_after=lambda *_: True), self.tree)


def runs(source, chances, limit_s=float("inf")):
    """Return whether the source ran before each pass. Passes give about a token a second."""
    drafter, seen = LocalDrafter(lambda: source.now, 1), []
    drafter.judge([{}], price=0.1, seconds=1)
    for chance in chances:
        before, request = source.num_runs, FakeRequest(source, chance)
        drafter.propose({request: 0}, limit_s)
        admitted = {node: survival for survival, node in request.offer() if survival > 0.1}
        seconds = 1 + sum(admitted.values())
        drafter.judge([admitted], price=0.1, seconds=seconds, nodes_s=0.1 * len(admitted))
        drafter.start_over()
        seen.append(source.num_runs > before)
    return seen


@pytest.mark.parametrize(("seconds", "chance"), [(0.1, 0), (0.5, 0)])
def test_a_source_runs_while_it_gains_more_than_its_time_would(seconds, chance):
    assert all(runs(Counting(seconds), [chance] * 300))


@pytest.mark.parametrize(("seconds", "chance"), [(3, 0), (0.5, 0.99)])
def test_otherwise_it_only_probes_for_a_fiftieth_of_the_time(seconds, chance):
    seen = runs(Counting(seconds), [chance] * 1500)
    pass_s = 1 + chance + chance**2 + chance**3
    assert 0 < seconds * sum(seen[500:]) / (1000 * pass_s) < 0.025


def test_it_runs_where_the_device_has_nothing_and_rests_where_it_has_much():
    seen = runs(CountingNetwork(0.5), [0, 0.99] * 300)
    assert all(seen[::2])
    assert sum(seen[1::2]) < 20


def test_a_network_that_seems_too_slow_is_tried_now_and_then():
    source = CountingNetwork(0.5)
    source.cost = PassCost({1: 50.0})
    assert 1 <= sum(runs(source, [0] * 500)) <= 3


def test_a_source_that_never_catches_up_is_judged_all_the_same():
    class Behind(Counting):
        lag = 1000

    assert sum(runs(Behind(3), [0] * 500)) < 20


def test_reading_a_prompt_starts_no_rest_and_reading_for_ever_does():
    class Reading(Counting):
        def __init__(self, num_reads):
            super().__init__(seconds=5)
            self.num_reads = num_reads

        @property
        def lag(self):
            self.seconds = 5 if self.num_runs < self.num_reads else 0.1
            return 100 * max(self.num_reads - self.num_runs, 0)

    assert all(runs(Reading(4), [0] * 500))
    assert not any(runs(Reading(1000), [0] * 500)[-100:])


def test_a_free_source_s_fault_is_one_reply_s_alone():
    broken, sound = Counting(0), Counting(0)
    broken.is_free = sound.is_free = True
    broken.propose = lambda _: 1 / 0
    requests = [FakeRequest(source, 0) for source in (broken, sound)]
    LocalDrafter(lambda: 0, 1).propose(dict.fromkeys(requests, 0), limit_s=1)
    assert ([one.sources for one in requests], sound.num_runs) == ([[], [sound]], 1)


def test_past_the_limit_on_latency_only_free_sources_run():
    source = Counting(0.1)
    assert not any(runs(source, [0] * 5, limit_s=0))
    source.is_free = True
    assert all(runs(source, [0] * 50, limit_s=0))


def test_the_time_spent_on_drafting_makes_more_nodes_worth_their_place():
    request, scheduler = (
        FakeRequest(source := Counting(0), 0),
        Scheduler(PassCost({1: 1, 21: 5}), 16),
    )
    LocalDrafter(lambda: source.now, 1).propose({request: 0}, limit_s=1)
    few, many = (len(scheduler.admit([request.offer()], 1, spent)[0]) for spent in (0, 3))
    assert 0 < few < many


def test_the_device_s_draft_model_is_a_source_here_too(verifier, open_engine, draft_path):
    drafting = make_timeless_verifier(verifier.engine, ["model"], open_engine(draft_path))
    transcript = converse(drafting, max_tokens=80)
    assert transcript.tokens == plain_reply(verifier.engine, max_tokens=80)
    assert 10 < transcript.num_accepted < transcript.num_drafted


@pytest.mark.parametrize("stage", ["propose", "update"])
def test_a_source_that_fails_is_dropped_and_the_reply_goes_on(verifier, stage, caplog):
    setattr(source := Counting(0), stage, lambda *_: 1 / 0)
    transcript = converse(verifier, sources=[source], max_tokens=9)
    assert transcript.tokens == plain_reply(verifier.engine, max_tokens=9)
    assert [record.source for record in caplog.records] == ["Counting"]


@pytest.mark.parametrize("token", [-1, 5000])
def test_a_guess_beyond_the_vocabulary_fails_no_pass(verifier, token):
    source = Counting(0)
    source.propose = lambda _: source.tree.propose(source, source.tree.root, {token: 0.9})
    transcript = converse(verifier, sources=[source], max_tokens=9)
    assert transcript.tokens == plain_reply(verifier.engine, max_tokens=9)
    assert transcript.num_drafted == 0
