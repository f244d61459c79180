import shutil
import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_model, quantize_model, save_config, save_model

from edgespec_engines.interface import SequenceInput
from edgespec_engines.loading import prepare
from edgespec_engines.models.config.architecture import windows
from edgespec_protocols.errors import ModelError
from tests import tiny

TOKENS = list(range(40, 60))


def error_of(engine, reference):
    ours, exact = (
        one.forward([SequenceInput(0, TOKENS)])[0].logits[0] for one in (engine, reference)
    )
    return np.linalg.norm(ours - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize(("dtype", "low", "high"), [("bf16", 1e-3, 0.1), ("q4", 0.1, 0.6)])
def test_a_lower_precision_loses_what_it_should(
    open_engine, target_folder, target_path, dtype, low, high
):
    engine = open_engine(prepare(str(target_folder), dtype, engine="mlx"))
    assert low < error_of(engine, open_engine(target_path)) < high


def test_a_model_in_mlx_s_own_format_goes_to_mlx(open_engine, target_folder, target_path, tmp_path):
    folder = shutil.copytree(target_folder, tmp_path / "tiny-8bit")
    module, config = quantize_model(*load_model(target_folder), group_size=32, bits=8)
    save_model(folder, module)
    save_config(config, folder / "config.json")
    model = prepare(str(folder))
    engine = open_engine(model)
    assert (model.engine, 1e-3 < error_of(engine, open_engine(target_path)) < 0.1) == ("mlx", True)
    (alone,) = engine.forward([SequenceInput(1, [5, 6, 7])])
    _, in_company = engine.forward([SequenceInput(2, range(9, 40)), SequenceInput(3, [5, 6, 7])])
    np.testing.assert_allclose(alone.logits, in_company.logits, atol=1e-3)
    with pytest.raises(ModelError, match="quantised already"):
        prepare(str(folder), "q4")


def test_the_cache_takes_back_what_is_dropped(open_engine, target_folder):
    engine = open_engine(prepare(str(target_folder), "f32", engine="mlx"))
    for sequence in range(20):
        engine.forward([SequenceInput(sequence, TOKENS)])
        engine.fork(sequence, 99, 10)
        engine.rewind(sequence, 0)
        engine.rewind(99, 0)
    assert engine._num_users.tolist() == [0] * len(TOKENS)


def test_dead_buffers_do_not_pile_up_and_closing_frees_the_model(open_engine, target_folder):
    before = mx.get_active_memory()
    engine, sizes = open_engine(prepare(str(target_folder), "f32", engine="mlx")), []
    for length in range(20, 60):
        engine.forward([SequenceInput(0, range(length))])
        engine.rewind(0, 0)
        sizes.append(mx.get_cache_memory())
    assert min(sizes[20:]) < sizes[0]
    engine.close()
    assert (mx.get_active_memory() <= before, mx.get_cache_memory()) == (True, 0)


def test_the_weights_are_wired_where_the_device_says_how_much(
    open_engine, target_folder, monkeypatch
):
    limits = []
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 5})
    monkeypatch.setattr(mx, "set_wired_limit", limits.append)
    open_engine(prepare(str(target_folder), engine="mlx"))
    assert limits == [5]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "gemma2"}, [8, None, 8]),
        ({"model_type": "gemma3_text", "sliding_window_pattern": 3}, [8, 8, None]),
        ({"model_type": "qwen2", "max_window_layers": 1}, [None] * 3),
        ({"model_type": "qwen2", "max_window_layers": 1, "use_sliding_window": True}, [None, 8, 8]),
    ],
)
def test_windows_are_read_from_older_configs_too(config, expected):
    assert windows(config | {"num_hidden_layers": 3, "sliding_window": 8}) == expected


def test_what_would_not_be_exact_or_runs_code_is_refused(tmp_path):
    for name, changes in {
        "dynamic": {"rope_scaling": {"rope_type": "dynamic", "factor": 2}},
        "code of its own": {"model_file": "model.py"},
    }.items():
        with pytest.raises(ModelError, match=name):
            prepare(str(tiny.write_model(tmp_path / name, **changes)), engine="mlx")


def test_the_limit_on_open_files_stays_as_it_is(target_folder):
    code = """
import resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
from edgespec_engines.interface import Capacity
from edgespec_engines.loading import load, prepare
load(prepare(sys.argv[1], engine="mlx"), Capacity(64, 64, 1, 8, 64), 1)
print(*resource.getrlimit(resource.RLIMIT_NOFILE))
"""
    assert subprocess.check_output([sys.executable, "-c", code, target_folder]) == b"1024 1024\n"
