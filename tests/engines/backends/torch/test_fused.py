"""The CUDA path. Without a card, Triton interprets the same kernels on the CPU."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from edgespec_engines.backends.torch import weights
from edgespec_engines.backends.torch.engine import TorchEngine
from edgespec_engines.backends.torch.weights import load_network
from edgespec_engines.interface import Capacity, SequenceInput
from edgespec_engines.models.traits import FAMILIES
from edgespec_engines.tokenizer.folder_tokenizer import FolderTokenizer
from edgespec_protocols.draft.tree import DraftTree
from tests import tiny
from tests.engines.families import on_torch, write_family
from tests.engines.test_engine import grow
from tests.harness import at_random, converse, make_verifier, plain_reply

pytest.importorskip("triton")

CAPACITY = Capacity(tiny.CONTEXT_LENGTH, 2000, max_sequences=4, max_nodes=48, max_batch=256)


def fused_and_plain(folder, dtype="f32"):
    network = load_network(on_torch(folder, dtype))
    return [
        TorchEngine("tiny", network, FolderTokenizer(folder), CAPACITY, 1, fuses)
        for fuses in (True, False)
    ]


def assert_same_passes(engines, **tolerance):
    """Long and short prefills, trees that span tiles, and nodes below cached nodes."""
    rng, trees = random.Random(0), [DraftTree(), DraftTree()]

    def run(*inputs):
        for ours, plain in zip(*(engine.forward(inputs) for engine in engines), strict=True):
            np.testing.assert_allclose(ours.logits, plain.logits, **tolerance)

    run(SequenceInput(0, rng.choices(range(200), k=70)), SequenceInput(1, [4], needs_logits=False))
    run(
        SequenceInput(1, [5], grow(trees[1], 3, rng)),
        SequenceInput(0, [6], grow(trees[0], 20, rng)),
    )
    path = max(trees[0].root.descendants(), key=lambda node: len(node.children)).path()
    for engine in engines:
        engine.keep(0, path)
    for node in path:
        trees[0].commit(node.token)
    run(
        SequenceInput(0, nodes=grow(trees[0], 5, rng)),
        SequenceInput(2, [7, 8]),
        SequenceInput(1, nodes=grow(trees[1], 2, rng)),
    )


@pytest.mark.parametrize("family", ["llama", "mixtral", "gemma2"])
def test_fused_attention_equals_plain(tmp_path, family):
    write_family(tmp_path, family)
    assert_same_passes(fused_and_plain(tmp_path), atol=1e-3)


def test_a_head_size_that_is_no_power_of_two(tmp_path):
    assert_same_passes(
        fused_and_plain(tiny.write_model(tmp_path / "tiny", hidden_size=96)), atol=1e-3
    )


def test_a_drafted_reply_is_the_plain_one(target_folder):
    fused, plain = fused_and_plain(target_folder)
    options = {"temperature": 0.8, "top_p": 0.9, "presence_penalty": 1, "max_tokens": 12}
    truth = plain_reply(plain, **options)
    transcript = converse(make_verifier(fused), at_random(truth), **options, logprobs=1)
    assert transcript.tokens == truth
    assert transcript.num_accepted > 0


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        self.names.append(function.__name__.partition(".")[0])
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("family", FAMILIES["torch"])
def test_a_model_that_is_replayed_never_exchanges_values_with_the_host(tmp_path, family):
    """A graph could not record that. Experts are chosen on the host, so they are not replayed."""
    write_family(tmp_path, family)
    network = load_network(on_torch(tmp_path))
    assert network.is_replayable == (family not in ("mixtral", "qwen3_moe"))
    rows = torch.tensor([3, 0, 1], device=network.device)
    with torch.no_grad(), Launches() as launches:
        network.run(rows, rows, lambda _layer, query, *_: query.transpose(0, 1), None)
    exchanges = {"_local_scalar_dense", "nonzero", "lift_fresh", "is_nonzero", "equal"}
    assert "embedding" in launches.names
    assert not (network.is_replayable and exchanges.intersection(launches.names))


def test_the_kernels_compile_for_real_cards(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-m", "tests.engines.backends.torch.compile_kernels"],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    shared_bytes = list(map(int, done.stdout.split()))
    assert 0 < max(shared_bytes) < 99 * 1024  # the least that a supported card has


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES["torch"])
def test_on_a_card_each_family_is_fused_by_default_and_equals_plain(open_engine, tmp_path, family):
    """bf16 is compared in test_fused_attention.py, since whole networks round too much in it."""
    write_family(tmp_path, family)
    for dtype in ("bf16", "f32"):  # the suites for every engine use f32
        assert open_engine(on_torch(tmp_path, dtype))._is_fused
    assert_same_passes(fused_and_plain(tmp_path), atol=1e-3)


@pytest.mark.gpu
def test_on_a_card_a_small_pass_launches_no_layer_from_python(target_folder):
    fused, _ = fused_and_plain(target_folder)
    with Launches() as launches:
        fused.forward([SequenceInput(0, [3, 4, 5])])
    assert "argmax" in launches.names
    assert "embedding" not in launches.names


@pytest.mark.gpu
def test_a_model_spread_over_cards_or_partly_offloaded(target_folder, monkeypatch):
    _, whole = fused_and_plain(target_folder)
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], 0)
    second = 1 if torch.cuda.device_count() > 1 else "cpu"
    places |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], second)
    monkeypatch.setattr(weights, "_device_map", lambda: places)
    assert_same_passes([fused_and_plain(target_folder)[0], whole], atol=1e-3)
