import json
import os
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from edgespec_engines import loading
from edgespec_engines.interface import SequenceInput
from edgespec_protocols.errors import ModelError
from tests import tiny

prepare = partial(loading.prepare, engine="llama")

TOKENS = list(range(40, 90))
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGESPEC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "models"


@pytest.fixture
def folder(tmp_path):
    return tiny.write_model(tmp_path / "tiny")


def last_logits(engine):
    return engine.forward([SequenceInput(0, TOKENS)])[0].logits[0]


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"tie_word_embeddings": True, "num_key_value_heads": 4},
        {"rope_scaling": LLAMA3_ROPE},
        {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 900.0}},
    ],
    ids=["grouped", "tied", "rope_scaling", "rope_parameters"],
)
def test_a_converted_model_gives_transformers_logits(open_engine, tmp_path, config):
    import torch
    from transformers import AutoModelForCausalLM

    folder = tiny.write_model(tmp_path / "tiny", **config)
    expected = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([TOKENS])).logits[0, -1]
    actual = last_logits(open_engine(prepare(str(folder), "f32")))
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-3)


@pytest.mark.parametrize(
    ("dtype", "max_size", "min_correlation"),
    [("bf16", 0.55, 0.999), ("q8", 0.3, 0.99), ("q4", 0.25, 0.8)],
)
def test_lower_precisions_are_smaller_and_close(
    open_engine, folder, dtype, max_size, min_correlation
):
    exact, small = prepare(str(folder), "f32"), prepare(str(folder), dtype)
    assert small.path.stat().st_size < max_size * exact.path.stat().st_size
    logits = [last_logits(open_engine(path)) for path in (exact, small)]
    assert np.corrcoef(logits)[0, 1] > min_correlation


def test_a_model_is_converted_once_until_it_changes(folder):
    reports = []
    first = prepare(str(folder), "f32", lambda *report: reports.append(report))
    label, done, total = reports[-1]
    assert (label, done) == ("Converting tiny to f32", total)
    assert prepare(str(folder), "f32", lambda *_: pytest.fail("converted again")) == first
    os.utime(folder / "model.safetensors", (0, 0))
    assert prepare(str(folder), "f32") != first


def test_an_interrupted_conversion_leaves_no_model_behind(folder, cache):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare(str(folder), "f32", interrupt)
    assert {file.suffix for file in cache.iterdir()} <= {".lock"}


def test_a_killed_conversion_is_redone(folder, cache, target_path):
    script = (
        "import os, sys; from edgespec_engines.loading import prepare;"
        "prepare(sys.argv[1], 'f32', lambda *_: os.kill(os.getpid(), 9), engine='llama')"
    )
    assert subprocess.run([sys.executable, "-c", script, folder]).returncode == -signal.SIGKILL
    assert not list(cache.glob("*.gguf"))
    assert prepare(str(folder), "f32").path.read_bytes() == target_path.read_bytes()
    assert not list(cache.glob("*.partial"))


def test_every_end_token_of_the_generation_config_counts(open_engine, folder):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [70, 71, 72, 73]}))
    assert open_engine(prepare(str(folder))).tokenizer.end_tokens == {2, 70, 71, 72, 73}


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "gpt2"}, "architecture is 'gpt2'.*Use the torch engine"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "under dynamic RoPE.*Take that"),
        ({"quantization_config": {"bits": 4}}, "quantised by.*Use its original weights"),
    ],
)
def test_a_model_that_we_cannot_convert_gets_advice_that_works(tmp_path, config, reason):
    with pytest.raises(ModelError, match=reason):
        prepare(str(tiny.write_model(tmp_path / "tiny", **config)))


def test_an_unknown_tokenizer_is_refused_rather_than_guessed(folder):
    path = folder / "tokenizer.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"pre_tokenizer": {"type": "Metaspace"}})
    )
    with pytest.raises(ModelError, match="its tokenizer is not"):
        prepare(str(folder))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_file_that_is_cut_short_is_reported(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(ModelError, match="damaged or incomplete"):
        prepare(str(folder))


def test_a_gguf_file_keeps_its_precision(target_path):
    assert prepare(str(target_path), "f32").path == target_path
    with pytest.raises(ModelError, match="is not in q8"):
        prepare(str(target_path), "q8")
