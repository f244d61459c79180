import itertools
import math
import random

import pytest

from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.tree import DraftTree
from edgespec_server.verify.batching.prefill import share_prefill
from edgespec_server.verify.scheduler import Scheduler
from tests.harness import chain

GENTLE = PassCost({size: 0.1 + 0.01 * size for size in (1, 50, 100)})


def certain_chain(length):
    tree = DraftTree()
    tree.merge(chain(0, [1] * length))
    return tree.by_survival()


@pytest.mark.parametrize("seed", range(60))
def test_the_choice_equals_brute_force(seed):
    rng = random.Random(seed)
    trees = [DraftTree() for _ in range(rng.randint(1, 3))]
    for token in range(9):
        tree = rng.choice(trees)
        tree.add(rng.choice([tree.root, *tree.root.descendants()]), token, rng.random())
    steps = itertools.accumulate(rng.choice([0.01, 0.1, 0.6]) for _ in range(10))
    cost = PassCost({size: 1 + step for size, step in enumerate(steps, 1)})
    max_depth, max_nodes = rng.randint(0, 4), rng.randint(1, 6)

    def is_legal(nodes):
        paths = [node.path() for node in nodes]
        return all(set(path) <= set(nodes) and len(path) <= max_depth for path in paths)

    def rate(nodes):
        gain = sum(math.prod(above.chance for above in node.path()) for node in nodes)
        return (len(trees) + gain) / cost.seconds(len(trees) + len(nodes))

    offers = [tree.by_survival(max_depth=max_depth) for tree in trees]
    admitted = Scheduler(cost, max_nodes).admit(offers, len(trees))
    for tree, nodes in zip(trees, admitted, strict=True):
        assert set(nodes) <= set(tree.root.descendants())
    chosen = [node for nodes in admitted for node in nodes]
    everything = [node for tree in trees for node in tree.root.descendants()]
    subsets = (s for n in range(max_nodes + 1) for s in itertools.combinations(everything, n))
    assert is_legal(chosen)
    assert rate(chosen) == pytest.approx(max(map(rate, filter(is_legal, subsets))))


def test_a_linear_cost_admits_no_drafts():
    tree = DraftTree()
    tree.add(tree.root, 1, 0.99)
    assert Scheduler(PassCost({1: 1.0, 4: 4.0}), 8).admit([tree.by_survival()], 1) == [{}]


@pytest.mark.parametrize(("margin", "joins"), [(0.9, False), (1.1, True)])
def test_the_price_is_the_survival_that_a_further_node_needs(margin, joins):
    scheduler, tree = Scheduler(GENTLE, 64), DraftTree()
    tree.add(tree.root, 1, 0.5)
    price = scheduler.price(scheduler.admit([tree.by_survival()], 1), 1)
    node = tree.add(tree.root, 2, margin * price)
    assert (node in scheduler.admit([tree.by_survival()], 1)[0]) == joins


def test_one_user_s_drafts_do_not_push_another_past_the_token_latency():
    def num_admitted(latency_s):
        return len(Scheduler(GENTLE, 64, latency_s).admit([certain_chain(30), []], 2)[0])

    assert (num_admitted(None), num_admitted(0.175), num_admitted(0.05)) == (30, 5, 0)


def test_a_lone_user_gets_drafts_even_if_the_latency_is_out_of_reach():
    assert len(Scheduler(GENTLE, 64, 0.001).admit([certain_chain(30)], 1)[0]) == 30


def test_requests_join_only_within_the_token_latency():
    assert [Scheduler(GENTLE, 64, one).max_running() for one in (0.165, 0.001)] == [3, 1]


def test_prefill_at_most_doubles_a_step_for_replies_and_always_advances():
    size = Scheduler(GENTLE, 64).prefill_size(num_decoding=3)
    assert GENTLE.seconds(3 + size) == pytest.approx(2 * GENTLE.seconds(4), abs=0.011)
    assert Scheduler(GENTLE, 64).prefill_size(num_decoding=0) > 80
    assert Scheduler(GENTLE, 64).prefill_size(num_decoding=0, is_background=True) < 15
    assert Scheduler(GENTLE, 64, 0.001).prefill_size(num_decoding=1) == 1


@pytest.mark.parametrize(
    ("owners", "pending", "size", "expected"),
    [
        ("aaab", [500, 500, 500, 500], 60, [10, 10, 10, 30]),
        ("aaa", [500, 5, 500], 60, [28, 5, 27]),
        ("aaaa", [500] * 4, 2, [1, 1, 0, 0]),
        ("ab", [500, 20], 200, [20, 20]),
        ("ab", [500, 2], 200, [22, 2]),
        ("", [], 200, []),
    ],
)
def test_prefill_is_shared_between_keys_and_then_within_them(owners, pending, size, expected):
    assert share_prefill(owners, pending, range(24, size + 1)) == expected


def test_what_cannot_be_split_goes_round_the_keys():
    turns = [share_prefill("abc", [9, 9, 9], range(24, 3), turn) for turn in range(3)]
    assert turns == [[1, 1, 0], [0, 1, 1], [1, 0, 1]]


def test_no_prefill_is_cut_short_of_what_is_nearly_free():
    assert Scheduler(GENTLE, 64).short_prefill_size() == 34


def test_one_user_s_drafts_slow_another_only_as_far_as_that_one_can_afford():
    def num_admitted(least):
        offers = [certain_chain(30), []]
        return len(Scheduler(GENTLE, 64).admit(offers, 2, least_speedups=[0.9, least])[0])

    assert (num_admitted(0.9), num_admitted(0.49), num_admitted(0)) == (1, 12, 30)
