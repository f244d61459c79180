"""A GGUF file on several cards. The CPU stands in for each of them."""

import ctypes
from contextlib import closing

import pytest
from llama_cpp._ggml import libggml

from edgespec_engines.backends.llama import native, split
from edgespec_engines.interface import Capacity
from edgespec_engines.loading import load, prepare
from edgespec_protocols.errors import ModelError
from tests import tiny
from tests.engines.families import write_family
from tests.engines.ggufs import write_gguf
from tests.ranks import serve_several

CAPACITY = Capacity(tiny.CONTEXT_LENGTH, 1024, max_sequences=6, max_nodes=48, max_batch=128)


@pytest.fixture
def _three_cards(monkeypatch):
    native.initialize()
    by_type = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("ggml_backend_dev_by_type", libggml))
    monkeypatch.setattr(native, "list_gpus", lambda: [native.Gpu(by_type(0), "Card")] * 3)


@pytest.mark.usefixtures("_three_cards")
@pytest.mark.parametrize(("dtype", "mode"), [("bf16", "tensor"), ("f32", "layer")])
def test_a_split_model_gives_the_tokens_of_a_whole_one(tmp_path, open_engine, dtype, mode):
    folder = tiny.write_model(tmp_path / "tiny", hidden_size=256, intermediate_size=256)
    path = prepare(str(folder), dtype, engine="llama").path
    expected = serve_several(open_engine(path, cache_tokens=1024), 10).replies
    with closing(load(prepare(str(path), num_ranks=2), CAPACITY, 1)) as engine:
        assert engine.placement.device == f"2 x Card, split by {mode}"
        assert serve_several(engine, 10, expected).replies == expected


@pytest.mark.usefixtures("_three_cards")
def test_an_architecture_without_a_tensor_split_gets_whole_layers(tmp_path, monkeypatch, caplog):
    write_family(tmp_path, "mamba", intermediate_size=128)
    monkeypatch.setattr(split, "dtype_of", lambda _: "bf16")  # or its float32 would be the reason
    with closing(load(prepare(str(write_gguf(tmp_path)), num_ranks=2), CAPACITY, 1)) as engine:
        assert engine.placement.device == "2 x Card, split by layer"
    assert "not implemented for architecture 'mamba'" in caplog.text


@pytest.mark.usefixtures("_three_cards")
def test_too_few_cards_are_refused_before_the_download():
    with pytest.raises(ModelError, match=r"over 4 cards, and llama\.cpp finds 3"):
        prepare("no/such-model:Q4_K_M", num_ranks=4)


@pytest.mark.usefixtures("_three_cards")
def test_the_cache_goes_by_what_the_cards_have_free(tmp_path, monkeypatch):
    folder = tiny.write_model(tmp_path / "tiny", max_position_embeddings=2**20)
    model, asked = prepare(str(folder), "f32", engine="llama"), Capacity(0, 0, 2, 4, 16, True, True)
    assert native.free_bytes(native.list_gpus()[0]) > 2**28
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr(native, "free_bytes", lambda _: 2**31 + 2**26)
    with closing(load(model, asked, 1)) as engine:
        assert 20_000 < engine.capacity.context_length == engine.capacity.cache_tokens < 2**15
