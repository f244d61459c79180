"""From a block to a tree, and whether it is worth its time."""

from types import SimpleNamespace

import numpy as np
import pytest

from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.tree import DraftTree
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.sampling.sampler import Sampler
from edgespec_server.verify.local_drafter import Proposer, grow
from edgespec_server.verify.scheduler import Scheduler

GREEDY = Sampler(Options(seed=0, temperature=0), [])


class Counting:
    """After token n comes n + 1, or else n + 10."""

    depth = 3

    def __init__(self, confidence=None):
        self._confidence = confidence

    def guess(self, _index, previous):
        chances = np.full(100, 1e-6, np.float32)
        chances[[previous + 1, previous + 10]] = 0.7, 0.3
        return np.log(chances), self._confidence


def rooted():
    tree = DraftTree()
    tree.commit(0)
    return tree


def paths(tree):
    return {tuple(one.token for one in node.path()): share for share, node in tree.by_survival()}


def test_children_depend_on_their_parent_also_below_the_device_s_nodes():
    tree = rooted()
    tree.add(tree.root, 50, 0.6)
    grow(tree, Counting(), GREEDY, floor=0.01)
    assert {(1, 2, 3), (1, 11, 12), (10, 11), (50, 51, 52)} <= paths(tree).keys()
    assert max(map(len, paths(tree))) == 3


@pytest.mark.parametrize("confidence", [0.01, 0.5, 0.99])
def test_the_confidence_head_moves_the_best_child_but_never_ranks_siblings(confidence):
    tree = rooted()
    grow(tree, Counting(confidence), GREEDY, floor=1)
    best, second = paths(tree)[1,], paths(tree).get((10,), 0)
    assert min(confidence, 0.7) < best < max(confidence, 0.7)
    assert second <= best <= 1 - second + 1e-6


@pytest.mark.parametrize(
    ("seconds", "claim", "runs"), [(0.1, 0, 64), (3, 0, 5), (0.5, 0, 64), (0.5, 0.99, 5)]
)
def test_it_runs_only_while_it_gains_more_than_its_time_would(seconds, claim, runs):
    times = [0.0]
    proposer = Proposer(lambda: times[-1])
    for _ in range(100):
        proposer.observe(price=0.1, expected_tokens=1, seconds=1)
    for _ in range(64):
        tree = rooted()
        node = tree.root
        for token in (1, 2, 3) if claim else ():
            node = tree.add(node, token, claim)
        request = SimpleNamespace(tree=tree, sampler=GREEDY, offer=tree.by_survival)
        proposer.draft(request, lambda: times.append(times[-1] + seconds) or Counting())
    assert len(times) - 1 == runs


def test_the_time_spent_on_drafting_makes_more_nodes_worth_their_place():
    tree, scheduler = rooted(), Scheduler(PassCost({1: 1.0, 21: 5.0}), max_nodes=16)
    grow(tree, Counting(), GREEDY, floor=0.01)
    few, many = (len(scheduler.admit([tree.by_survival()], 1, spent)[0]) for spent in (0, 3))
    assert 0 < few < many
