"""The CUDA path. Without a card, Triton interprets the same kernels on the CPU."""

import inspect
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

pytest.importorskip("triton")

from edgespec_engines.backends.torch import weights
from edgespec_engines.backends.torch.engine import TorchEngine
from edgespec_engines.backends.torch.fused import (
    attention_kernels,
    expert_kernels,
    recurrence_kernels,
)
from edgespec_engines.backends.torch.fused.runner import FusedRunner
from edgespec_engines.backends.torch.network import Network
from edgespec_engines.backends.torch.weights import load_network
from edgespec_engines.interface import Capacity, SequenceInput
from edgespec_engines.kv.cache import KVCache
from edgespec_engines.kv.groups import Groups
from edgespec_engines.models.config.families import FAMILIES
from edgespec_engines.states.cache import StateCache
from edgespec_engines.tokenizer.folder_tokenizer import FolderTokenizer
from edgespec_protocols.draft.tree import DraftTree
from tests import tiny
from tests.engines.families import on_torch, write_family
from tests.engines.test_engine import grow
from tests.harness import at_random, converse, make_verifier, plain_reply

CAPACITY = Capacity(tiny.CONTEXT_LENGTH, 2000, max_sequences=4, max_nodes=48, max_batch=256)
# The interpreter takes milliseconds for each step of each head.
SMALL_HYBRIDS = {
    "qwen3_5_text": {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    "nemotron_h": {"mamba_num_heads": 2, "n_groups": 1},
}


def fused_and_plain(folder, dtype="f32"):
    network = load_network(on_torch(folder, dtype))
    return [
        TorchEngine("tiny", network, FolderTokenizer(folder), CAPACITY, 1, fuses)
        for fuses in (True, False)
    ]


def assert_same_passes(engines, prompt_length=70, num_nodes=20, **tolerance):
    """Long and short prefills, trees that span tiles, and nodes below cached nodes."""
    rng, trees = random.Random(0), [DraftTree(), DraftTree()]

    def run(*inputs):
        for ours, plain in zip(*(engine.forward(inputs) for engine in engines), strict=True):
            np.testing.assert_allclose(ours.logits, plain.logits, **tolerance)

    prompt = [*rng.choices(range(200), k=prompt_length - 3), tiny.END_TOKEN, 8, 9]
    run(SequenceInput(0, prompt), SequenceInput(1, [4], needs_logits=False))
    run(
        SequenceInput(1, [5], grow(trees[1], 3, rng)),
        SequenceInput(0, [6], grow(trees[0], num_nodes, rng)),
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
    for engine in engines:  # with a state, that goes back to the one saved at the message's end
        assert engine.fork(0, 3, prompt_length - 2) == prompt_length - 2
    run(SequenceInput(3, [5]))


@pytest.mark.parametrize("family", ["llama", "mixtral", "gemma2", "gemma4_text", "gpt_oss"])
def test_fused_attention_and_experts_equal_plain(tmp_path, family):
    write_family(tmp_path, family)
    assert_same_passes(fused_and_plain(tmp_path), atol=1e-3)


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
def test_fused_recurrences_equal_plain(tmp_path, family):
    write_family(tmp_path, family, **SMALL_HYBRIDS[family])
    assert_same_passes(fused_and_plain(tmp_path), prompt_length=6, num_nodes=9, atol=1e-3)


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
    """Notes each operation and the shapes of its tensors."""

    def __init__(self):
        super().__init__()
        self.names, self.shapes = [], []

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        name, tensors = function.__name__.partition(".")[0], tree_leaves(args)
        tensors = [one for one in tensors if isinstance(one, torch.Tensor)]
        is_masked = name.startswith("index") and any(one.dtype == torch.bool for one in tensors)
        self.names.append("nonzero" if is_masked else name)
        self.shapes.append([one.shape for one in tensors])
        return function(*args, **kwargs or {})


class IdleKernel:
    """Takes a Triton kernel's place. A launch never waits, so only its grid matters."""

    def __init__(self, grids):
        self._grids = grids

    def __getitem__(self, grid):
        self._grids.append(grid)
        return lambda *_, **__: None


EXCHANGES = {"_local_scalar_dense", "nonzero", "lift_fresh", "is_nonzero", "equal"}
EXCHANGES |= {"masked_select", "_unique2", "unique_consecutive", "bincount", "_grouped_mm"}


def trace_passes(folder, monkeypatch):
    """Return the launches of two passes of 8 rows, with other tokens, trees and sequences."""
    grids, traces, rng = [], [], random.Random(0)
    for module, names in (
        (attention_kernels, ("store", "attend")),
        (recurrence_kernels, ("convolve", "scan")),
        (expert_kernels, ("multiply_groups",)),
    ):
        for name in names:
            monkeypatch.setattr(module, name, IdleKernel(grids))
    monkeypatch.setattr(weights, "_device_map", lambda: None)
    # Inference mode would hide what composite operations are made of.
    monkeypatch.setattr(Network, "__init__", torch.no_grad()(inspect.unwrap(Network.__init__)))
    network = load_network(on_torch(folder))
    groups = Groups([stage.paged for stage in network.stages])
    cache = KVCache(groups, CAPACITY, StateCache(network.state_stages, ()))
    runner = FusedRunner(network, cache.storage, CAPACITY)
    _, replay = runner._graphs[8]
    for inputs in (
        [SequenceInput(0, [3], grow(DraftTree(), 7, rng))],
        [SequenceInput(1, [9, 8, 7]), SequenceInput(2, [5], grow(DraftTree(), 1, rng))],
    ):
        with torch.no_grad():
            runner(cache.extend(inputs))  # fills the tables
            grids.clear()
            with Launches() as launches:
                replay()
        traces.append((launches.names, launches.shapes, list(grids)))
    return traces


@pytest.mark.parametrize("family", FAMILIES["torch"])
def test_a_pass_has_fixed_shapes_and_never_waits_for_the_host(tmp_path, monkeypatch, family):
    """That is what a graph needs, to record it."""
    write_family(tmp_path, family)
    first, second = trace_passes(tmp_path, monkeypatch)
    assert first == second
    assert "embedding" in first[0]
    assert not EXCHANGES.intersection(first[0])


def test_the_library_s_own_experts_would_wait(tmp_path, monkeypatch):
    write_family(tmp_path, "mixtral")
    monkeypatch.setattr(
        Network, "using_experts", lambda self, _: self._using("_experts_implementation", "eager")
    )
    assert EXCHANGES.intersection(trace_passes(tmp_path, monkeypatch)[0][0])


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
def test_on_a_card_each_family_is_recorded_by_default_and_equals_plain(
    open_engine, tmp_path, family
):
    """bf16 is compared in test_fused_attention.py, since whole networks round too much in it."""
    write_family(tmp_path, family)
    for dtype in ("bf16", "f32"):  # the suites for every engine use f32
        assert open_engine(on_torch(tmp_path, dtype)).runner._graphs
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


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma4_text", {"head_dim": 256, "global_head_dim": 512}),
        (
            "deepseek_v3",
            {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "head_dim": 64, "v_head_dim": 128},
        ),
        (
            "qwen3_5_moe_text",
            {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256},
        ),
        ("nemotron_h", {"ssm_state_size": 128, "mamba_head_dim": 80}),
    ],
)
def test_on_a_card_heads_of_their_real_sizes_fit(tmp_path, family, changes):
    write_family(tmp_path, family, **changes)
    assert_same_passes(fused_and_plain(tmp_path), prompt_length=200, atol=5e-3)
    assert fused_and_plain(tmp_path, "bf16")[0].runner._graphs


@pytest.mark.gpu
def test_on_a_card_a_pass_that_waits_for_the_host_is_not_recorded(tmp_path, monkeypatch):
    write_family(tmp_path, "mixtral")
    monkeypatch.setattr(
        Network, "using_experts", lambda self, _: self._using("_experts_implementation", "eager")
    )
    engines = fused_and_plain(tmp_path)
    assert not engines[0].runner._graphs
    assert_same_passes(engines, atol=1e-3)
