"""The verifier's own sources: any kind runs there, and only while it pays."""

from types import SimpleNamespace

import pytest

from edgespec_engines.draft.draft_model import DraftModel
from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.source import Source
from edgespec_protocols.draft.tree import DraftTree
from edgespec_server.verify.local_drafter import LocalDrafter
from edgespec_server.verify.scheduler import Scheduler
from tests.harness import FlatCost, converse, plain_reply


class Counting(Source):
    """After token n comes n + 1, or else n + 10. A proposal takes `seconds` on its own clock."""

    trust, is_free = 0.5, False

    def __init__(self, seconds):
        self.seconds, self.now, self.num_runs = seconds, 0.0, 0

    def propose(self, demand):
        self.now, self.num_runs = self.now + self.seconds, self.num_runs + 1
        for node in self.likely_nodes(demand.price, max_depth=3):
            self.tree.propose(self, node, {node.token + 1: 0.7, node.token + 10: 0.3})
        return True


class FakeRequest:
    """Its device has drafted the likeliest chain with that chance, unless it is 0."""

    max_draft_depth = 9

    def __init__(self, source, chance):
        self.sources, self.tree = [source], DraftTree()
        self.offer = self.tree.by_survival
        self.tree.commit(0)
        node = self.tree.root
        for token in (1, 2, 3) if chance else ():
            node = self.tree.add(node, token, chance)
        source.begin(SimpleNamespace(wants_guess_after=lambda *_: True), self.tree)


def runs(source, chances, limit_s=float("inf")):
    """Return whether the source ran before each pass. A pass takes a second for one token."""
    drafter, seen = LocalDrafter(lambda: source.now), []
    for _ in range(100):
        drafter.observe(price=0.1, expected_tokens=1, seconds=1)
    for chance in chances:
        before = source.num_runs
        drafter.propose({FakeRequest(source, chance): 0}, limit_s)
        seen.append(source.num_runs > before)
    return seen


@pytest.mark.parametrize(("seconds", "chance"), [(0.1, 0), (0.5, 0)])
def test_a_source_runs_while_it_gains_more_than_its_time_would(seconds, chance):
    assert all(runs(Counting(seconds), [chance] * 300))


@pytest.mark.parametrize(("seconds", "chance"), [(3, 0), (0.5, 0.99)])
def test_otherwise_it_only_probes_for_a_fiftieth_of_the_time(seconds, chance):
    seen = runs(Counting(seconds), [chance] * 1500)
    assert 0 < seconds * sum(seen[500:]) / 1000 < 0.025


def test_it_runs_where_the_device_has_nothing_and_rests_where_it_has_much():
    seen = runs(Counting(0.5), [0, 0.99] * 300)
    assert all(seen[::2])
    assert sum(seen[1::2]) < 20


def test_past_the_limit_on_latency_only_free_sources_run():
    source = Counting(0.1)
    assert not any(runs(source, [0] * 5, limit_s=0))
    source.is_free, source.seconds = True, 3
    assert all(runs(source, [0] * 50, limit_s=0))


def test_the_time_spent_on_drafting_makes_more_nodes_worth_their_place():
    request, scheduler = (
        FakeRequest(source := Counting(0), 0),
        Scheduler(PassCost({1: 1, 21: 5}), 16),
    )
    LocalDrafter(lambda: source.now).propose({request: 0}, limit_s=1)
    few, many = (len(scheduler.admit([request.offer()], 1, spent)[0]) for spent in (0, 3))
    assert 0 < few < many


def test_the_device_s_draft_model_is_a_source_here_too(verifier, open_engine, draft_path):
    model = DraftModel(open_engine(draft_path), FlatCost(3))
    model.is_free = True  # so that no clock decides
    transcript = converse(verifier, sources=[model], max_tokens=80)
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
