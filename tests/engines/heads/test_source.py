"""From a head's logits to a tree."""

import numpy as np
import pytest

from edgespec_engines.draft.chance_estimator import ChanceEstimator
from edgespec_engines.heads.head import Guess
from edgespec_engines.heads.source import BlockSource, StepwiseSource
from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.source import Demand, DraftContext
from edgespec_protocols.draft.tree import DraftTree
from edgespec_protocols.sampling.mask import TokenMask
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.sampling.sampler import Sampler

KINDS = [BlockSource, StepwiseSource]


class Counting:
    """After token n comes n + 1, or else n + 10."""

    depth, rows_per_root = 3, 1

    def __init__(self, confidence=None):
        self._confidence, self.passes = confidence, []
        self.cost = PassCost({1: 1.0, 64: 1.0})
        self.estimators = [ChanceEstimator() for _ in range(self.depth)]

    def guess(self, inputs):
        self.passes.append([one.sequence for one in inputs])
        for one in inputs:
            one.states.update(dict.fromkeys(one.nodes))
        return [Guess(logits_after(n.token), self._confidence) for i in inputs for n in i.nodes]


def logits_after(token):
    chances = np.full(100, 1e-6, np.float32)
    chances[[token + 1, token + 10]] = 0.7, 0.3
    return np.log(chances)


def start(kind, head, **options):
    source, tree = kind(head, {0: "first", 1: "second"}), DraftTree()
    tree.commit(0)
    options = Options(**{"seed": 0, "temperature": 0} | options)
    source.begin(DraftContext([], options, 100, ()), tree)
    return source


def by_survival(source, price=0.01, sequence=0):
    """Return a demand that values each node by its survival."""

    def value_nodes(can_expand, _cost):
        nodes = [(1.0, source.tree.root), *source.tree.by_survival()]
        return {node: share for share, node in nodes if share >= price and can_expand(node)}

    return Demand(price, value_nodes, sequence=sequence)


def grow(*sources, price=0.01):
    demands = {one: by_survival(one, price, number) for number, one in enumerate(sources)}
    while type(sources[0]).propose_together(demands):
        pass


def paths(source):
    nodes = source.tree.by_survival()
    return {tuple(one.token for one in node.path()): share for share, node in nodes}


@pytest.mark.parametrize("kind", KINDS)
def test_children_depend_on_their_parent_also_below_the_device_s_nodes(kind):
    source = start(kind, Counting())
    source.tree.add(source.tree.root, 50, 0.6)
    grow(source)
    assert {(1, 2, 3), (1, 11, 12), (10, 11), (50, 51, 52)} <= paths(source).keys()
    assert max(map(len, paths(source))) == 3


@pytest.mark.parametrize("kind", KINDS)
def test_it_goes_on_below_a_sure_run_of_which_only_the_end_has_any_value(kind):
    source = start(kind, Counting())
    leaf = source.tree.add(source.tree.add(source.tree.root, 50, 1), 70, 1)
    demand = Demand(0.5, lambda can_expand, _: {leaf: 1} if can_expand(leaf) else {})
    while source.propose(demand):
        pass
    assert (50, 70, 71) in paths(source)


@pytest.mark.parametrize("confidence", [0.01, 0.5, 0.99])
def test_the_confidence_head_moves_the_best_child_but_never_ranks_siblings(confidence):
    grow(source := start(BlockSource, Counting(confidence)), price=1)
    best, second = paths(source)[1,], paths(source).get((10,), 0)
    assert min(confidence, 0.7) < best < max(confidence, 0.7)
    assert second <= best <= 1 - second + 1e-6


@pytest.mark.parametrize("kind", KINDS)
def test_replies_share_each_pass_and_its_time_corrects_the_cost(kind):
    head = Counting()
    grow(start(kind, head), start(kind, head))
    assert [set(sequences) for sequences in head.passes] == [{"first", "second"}] * head.depth
    assert head.cost.seconds(2) < 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_grammar_masks_the_logits_before_they_are_ranked(kind):
    source = start(kind, Counting())
    source.tree.allowed = lambda _: TokenMask.pack(np.arange(100) == 77)
    grow(source)
    assert paths(source) == pytest.approx({(77,): 1, (77, 77): 1, (77, 77, 77): 1})


@pytest.mark.parametrize("kind", KINDS)
def test_the_best_guess_is_what_the_reply_s_noise_picks(kind):
    picks = set()
    for seed in range(12):
        grow(source := start(kind, Counting(), seed=seed, temperature=1), price=1)
        picks.add(pick := Sampler(source.context.options, []).pick(logits_after(0), [0]))
        assert next(iter(paths(source))) == (pick,)
    assert picks == {1, 10}


@pytest.mark.parametrize("kind", KINDS)
def test_chances_follow_the_record_at_each_depth_and_a_commit_reopens_the_tree(kind):
    head = Counting()
    for _ in range(60):
        grow(source := start(kind, head))
        old_root = source.tree.root
        source.tree.commit(1, 60)
        source.update(old_root, [1, 60])
    grow(source)
    shares = paths(source)
    assert (shares[61,] > 0.9, shares[61, 62] / shares[61,] < 0.45) == (True, True)


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_is_guessed_past_the_reply_s_limit(kind):
    grow(source := start(kind, Counting(), max_tokens=4))
    assert max(map(len, paths(source))) == 2
