"""From one run of a DSpark head to a tree."""

import numpy as np
import pytest

from edgespec_engines.backends.torch.dspark.source import DSparkSource
from edgespec_protocols.draft.source import Demand, DraftContext
from edgespec_protocols.draft.tree import DraftTree
from edgespec_protocols.sampling.options import Options


class Counting:
    """After token n comes n + 1, or else n + 10."""

    depth = 3

    def __init__(self, confidence=None):
        self._confidence = confidence

    def guess(self, _index, previous):
        chances = np.full(100, 1e-6, np.float32)
        chances[[previous + 1, previous + 10]] = 0.7, 0.3
        return np.log(chances), self._confidence


def grow(tree, output, price):
    source = DSparkSource(lambda *_: output)
    source.begin(DraftContext([], Options(seed=0, temperature=0), 100, ()), tree)
    source.propose(Demand(price))


def rooted():
    tree = DraftTree()
    tree.commit(0)
    return tree


def paths(tree):
    return {tuple(one.token for one in node.path()): share for share, node in tree.by_survival()}


def test_children_depend_on_their_parent_also_below_the_device_s_nodes():
    tree = rooted()
    tree.add(tree.root, 50, 0.6)
    grow(tree, Counting(), price=0.01)
    assert {(1, 2, 3), (1, 11, 12), (10, 11), (50, 51, 52)} <= paths(tree).keys()
    assert max(map(len, paths(tree))) == 3


@pytest.mark.parametrize("confidence", [0.01, 0.5, 0.99])
def test_the_confidence_head_moves_the_best_child_but_never_ranks_siblings(confidence):
    tree = rooted()
    grow(tree, Counting(confidence), price=1)
    best, second = paths(tree)[1,], paths(tree).get((10,), 0)
    assert min(confidence, 0.7) < best < max(confidence, 0.7)
    assert second <= best <= 1 - second + 1e-6
