import pytest

from edgespec_engines import cost as cost_module
from edgespec_engines.cost import StepCost, profile


def test_the_best_size_is_found_beyond_a_dip():
    cost = StepCost({1: 1.0, 2: 2.0, 3: 2.0, 4: 2.0, 5: 4.0})
    assert cost.best_size([1, 0.9, 0.9, 0.9, 0.9, 0.9]) == 4
    assert cost.best_size([1, 0.3, 0.3, 0.3]) == 1


def test_a_general_slowdown_moves_sizes_that_never_ran():
    cost = StepCost({1: 1.0, 4: 2.0})
    for _ in range(30):
        cost.observe(1, 1.5)
    assert cost.seconds(1) == pytest.approx(1.5, rel=0.01)
    assert cost.seconds(4) > 2.5


def test_a_wrong_shape_is_corrected():
    cost = StepCost({1: 1.0, 4: 1.1})
    for _ in range(60):
        cost.observe(1, 1.0)
        cost.observe(4, 3.0)
    assert cost.seconds(4) / cost.seconds(1) == pytest.approx(3, rel=0.05)


def test_one_stall_changes_little():
    cost = StepCost({1: 1.0, 4: 2.0})
    cost.observe(4, 1000.0)
    assert cost.seconds(4) / cost.seconds(1) < 2.2


@pytest.mark.parametrize(("per_token_s", "max_size"), [(0.0, 32), (1.0, 4)])
def test_profiling_stops_where_passes_get_hopeless(monkeypatch, per_token_s, max_size):
    monkeypatch.setattr(cost_module, "_time_pass", lambda _, size: 0.1 + per_token_s * size)
    cost = profile(None, max_size=32, budget_s=0)
    assert cost.max_size == max_size
    assert cost.seconds(3) == pytest.approx(0.1 + 3 * per_token_s)
