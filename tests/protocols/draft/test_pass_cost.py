import pytest

from edgespec_protocols.draft.pass_cost import PassCost


def test_a_general_slowdown_moves_sizes_that_never_ran():
    cost = PassCost({1: 1.0, 4: 2.0})
    for _ in range(30):
        cost.observe(1, 1.5)
    assert cost.seconds(1) == pytest.approx(1.5, rel=0.01)
    assert cost.seconds(4) > 2.5


def test_a_wrong_shape_is_corrected():
    cost = PassCost({1: 1.0, 4: 1.1})
    for _ in range(60):
        cost.observe(1, 1.0)
        cost.observe(4, 3.0)
    assert cost.seconds(4) / cost.seconds(1) == pytest.approx(3, rel=0.05)


def test_neighbours_that_disagree_drive_no_other_size_to_absurdity():
    cost = PassCost({1: 1.0, 64: 1.0})
    for _ in range(2000):
        cost.observe(30, 2.0)
        cost.observe(32, 1.0)
    assert 0.1 < min(cost.table(64)) < max(cost.table(64)) < 10


def test_one_stall_changes_little():
    cost = PassCost({1: 1.0, 4: 2.0})
    cost.observe(4, 1000.0)
    assert cost.seconds(4) / cost.seconds(1) < 2.2


def test_the_curve_goes_on_as_a_line():
    cost = PassCost({1: 1.0, 4: 1.0, 8: 3.0}, max_size=100)
    assert cost.seconds(100) == pytest.approx(49)
    assert (cost.size_within(0.5), cost.size_within(1.0), cost.size_within(5.2)) == (0, 4, 12)


def test_further_tokens_are_priced_at_the_cheapest_stretch_ahead():
    cost = PassCost({1: 1.0, 2: 2.0, 5: 2.0})
    assert cost.table(3) == (1, 2, 2)
    assert (cost.marginal_seconds(1), cost.marginal_seconds(2)) == (0.25, 0)
