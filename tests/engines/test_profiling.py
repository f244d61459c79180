from types import SimpleNamespace

import pytest

from edgespec_engines import profiling
from edgespec_engines.models.files import Model


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Profiles a pretend engine, and returns the result and how many passes that took."""
    monkeypatch.setenv("EDGESPEC_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "model").touch()

    def start(seconds, threads=1):
        sizes = []
        monkeypatch.setattr(profiling, "time_pass", lambda _, n: (sizes.append(n), seconds(n))[1])
        engine, model = SimpleNamespace(backend="fake"), Model("llama", tmp_path / "model", "fake")
        return profiling.profile(engine, model, threads, max_size=32, budget_s=0), len(sizes)

    return start


@pytest.mark.parametrize(("per_token_s", "max_size"), [(0.0, 32), (1.0, 4)])
def test_a_sweep_stops_where_the_curve_gets_steep(start, per_token_s, max_size):
    seconds, _ = start(lambda size: 0.1 + per_token_s * size)
    assert max(seconds) == max_size
    assert seconds[3] == pytest.approx(0.1 + 3 * per_token_s)


def test_later_starts_refine_the_record_and_then_need_no_sweep(start):
    results = [start(lambda _, s=seconds: s) for seconds in (5.0, 1.0, 3.0, 9.0)]
    assert [seconds[8] for seconds, _ in results] == [5, 1, 1, 1]
    assert results[-1][1] == 1
    assert start(lambda _: 7.0, threads=2)[0][8] == 7


@pytest.mark.parametrize(
    "best_s", ["{", "{}", '{"1": 0}', '{"1": -1}', '{"2": 1}', '{"0": 1, "1": 1}', "[]"]
)
def test_a_damaged_record_is_made_anew(start, tmp_path, best_s):
    start(lambda _: 1.0)
    (record,) = (tmp_path / "cache" / "profiles").iterdir()
    record.write_text(f'{{"num_sweeps": 3, "best_s": {best_s}}}')
    assert start(lambda _: 2.0)[0][8] == 2
