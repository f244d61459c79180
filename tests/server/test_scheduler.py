import itertools
import math
import random

import pytest

from edgespec_engines.cost import StepCost
from edgespec_protocols.tree import DraftTree
from edgespec_server.scheduler import choose_nodes


@pytest.mark.parametrize("seed", range(40))
def test_the_choice_equals_brute_force(seed):
    rng, tree = random.Random(seed), DraftTree()
    for token in range(8):
        tree.add(rng.choice([tree.root, *tree.root.descendants()]), token, rng.random())
    steps = itertools.accumulate(rng.choice([0.01, 0.1, 0.6]) for _ in range(6))
    cost = StepCost({size: 1 + step for size, step in enumerate(steps, 1)})
    max_depth = rng.randint(0, 4)

    def is_legal(nodes):
        return all(
            set(node.path()) <= set(nodes) and len(node.path()) <= max_depth for node in nodes
        )

    def rate(nodes):
        expected = 1 + sum(math.prod(above.confidence for above in node.path()) for node in nodes)
        return expected / cost.seconds(1 + len(nodes))

    subsets = (s for n in range(6) for s in itertools.combinations(tree.root.descendants(), n))
    chosen = choose_nodes(tree, cost, max_depth)
    assert is_legal(chosen)
    assert rate(chosen) == pytest.approx(max(map(rate, filter(is_legal, subsets))))


def test_a_linear_cost_admits_no_drafts():
    tree = DraftTree()
    tree.add(tree.root, 1, 0.99)
    assert choose_nodes(tree, StepCost({1: 1.0, 4: 4.0}), max_depth=9) == []
