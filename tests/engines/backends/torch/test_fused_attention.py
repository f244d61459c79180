"""The fused kernels for one layer, against attention in float64 on the very same inputs.

With no network around them, the only rounding is their own, and that has a known bound in bf16 too.
"""

import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from edgespec_engines.backends.torch.fused.runner import FusedRunner
from edgespec_engines.backends.torch.hooks import Scoring
from edgespec_engines.backends.torch.survey import Layer, TensorStage
from edgespec_engines.interface import Capacity, SequenceInput
from edgespec_engines.kv.cache import KVCache
from edgespec_engines.kv.groups import Groups
from edgespec_engines.kv.layout import HIDDEN
from edgespec_protocols.draft.tree import DraftTree
from tests.conftest import HAS_GPU
from tests.engines.test_engine import grow, tokens_of
from tests.tiny import VOCAB_SIZE

NUM_HEADS, NUM_KV_HEADS, DIM = 4, 2, 24
CAPACITY = Capacity(256, 256, max_sequences=4, max_nodes=48, max_batch=64)
FULL = Layer(0, 0), Scoring(DIM**-0.5)
WINDOWED = Layer(0, 0, window=8), Scoring(DIM**-0.5, softcap=2.0)
SINKING = Layer(0, 0), Scoring(DIM**-0.5, sinks=torch.tensor([-2.0, 0.0, 1.0, 4.0]))
# The most by which rounding to bf16 changes a number. float32 gets room for its sums and its exp.
ROUNDING = {torch.bfloat16: 2**-8 + 1e-5, torch.float32: 1e-5}

each_dtype = pytest.mark.parametrize("dtype", ROUNDING, ids=["bf16", "f32"])


@pytest.fixture(autouse=True)
def _interpret_bf16_as_a_card_does(monkeypatch):
    """Triton's interpreter would multiply the bits of bf16 as integers, and cut off, not round."""
    dot, cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl

    def widened_dot(builder, left, right, *rest):
        return dot(builder, *(cast(builder, one, tl.float32) for one in (left, right)), *rest)

    def rounding_cast(builder, source, kind):
        if (source.dtype.scalar, kind.scalar) != (tl.float32, tl.bfloat16):
            return cast(builder, source, kind)
        bits = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
        return TensorHandle(bits, tl.bfloat16)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", widened_dot)
    monkeypatch.setattr(InterpreterBuilder, "cast_impl", rounding_cast)


class OneLayer:
    """A `Network` that looks up each token's heads, and gives their attention as its logits."""

    is_on_one_device = True
    state_stages = ()

    def __init__(self, layer, dtype):
        torch.manual_seed(0)
        self.device, self._layer = torch.device("cuda:0" if HAS_GPU else "cpu"), layer
        self.stages = [TensorStage(self.device, dtype, NUM_KV_HEADS, DIM, layer[0].window, 1)]
        self._heads = [
            torch.randn(count, VOCAB_SIZE, DIM).to(self.device, dtype)
            for count in (NUM_HEADS, NUM_KV_HEADS, NUM_KV_HEADS)
        ]
        sinks = layer[1].sinks
        self._scoring = layer[1]._replace(sinks=sinks if sinks is None else sinks.to(self.device))

    def using_experts(self, _implementation):
        return nullcontext()

    def run(self, tokens, _positions, one_pass, output_rows):
        heads = [table[:, tokens] for table in self._heads]
        mixed = one_pass.attend(self._layer[0], heads, self._scoring)
        return mixed if output_rows is None else mixed[output_rows]

    def exactly(self, tokens):
        """Return the last token's output, and the size that the kernel's rounding scales with.

        The kernel rounds twice: each weight before it meets its value, and then the result.
        """
        (_, _, window, _), (scaling, softcap, sinks) = self._layer
        seen = tokens[-window:] if window else tokens
        queries, keys, values = (
            table.cpu().double()[:, seen].repeat_interleave(NUM_HEADS // len(table), 0)
            for table in self._heads
        )
        scores = queries[:, -1:] @ keys.mT * scaling
        weights = (softcap * torch.tanh(scores / softcap) if softcap else scores).exp()
        weights /= weights.sum(-1, keepdim=True) + (
            0 if sinks is None else sinks.exp()[:, None, None]
        )
        output = (weights @ values)[:, 0]
        return output, (weights @ values.abs())[:, 0] + output.abs()


def assert_within_rounding(layer, dtype, spoil=lambda _layout: None):
    """A prefill too long to replay, trees that span tiles, and nodes below a kept path.

    `spoil` may change the last pass before it runs.
    """
    network, rng = OneLayer(layer, dtype), random.Random(0)
    cache = KVCache(Groups([network.stages[0].paged]), CAPACITY)
    runner = FusedRunner(network, cache.storage, CAPACITY)
    trunks, trees = [[], []], [DraftTree(), DraftTree()]

    def run(*inputs, spoil=lambda _layout: None):
        contexts = []
        for seq_input in inputs:
            (trunk := trunks[seq_input.sequence]).extend(seq_input.tokens)
            contexts += [trunk] * bool(seq_input.tokens)
            contexts += [trunk + tokens_of(node) for node in seq_input.nodes]
        spoil(layout := cache.extend(inputs))
        for context, ours in zip(contexts, runner(layout).cpu(), strict=True):
            exact, size = network.exactly(context)
            share = ((ours - exact).abs() / (ROUNDING[dtype] * size)).max()
            assert share <= 1, "the error is more than rounding explains"

    run(SequenceInput(0, rng.sample(range(200), 70)), SequenceInput(1, [4]))
    run(
        SequenceInput(1, [5], grow(trees[1], 3, rng)),
        SequenceInput(0, [6], grow(trees[0], 20, rng)),
    )
    path = max(trees[0].root.descendants(), key=lambda node: len(node.children)).path()
    cache.keep(0, path)
    for node in path:
        trunks[0].append(node.token)
        trees[0].commit(node.token)
    run(
        SequenceInput(1, nodes=grow(trees[1], 2, rng)),
        SequenceInput(0, nodes=grow(trees[0], 5, rng)),
        spoil=spoil,
    )


@each_dtype
@pytest.mark.parametrize("layer", [FULL, WINDOWED, SINKING], ids=["full", "capped window", "sinks"])
def test_the_kernels_are_exact_but_for_their_rounding(layer, dtype):
    assert_within_rounding(layer, dtype)


# Each spoils one entry, in the sequence with over 70 tokens, where one token matters the least.
def wrong_position(layout):
    layout.positions[-1] -= 1


def missing_mask_entry(layout):
    seen = layout.node_positions[-1]
    seen[seen.argmin()] = HIDDEN


def visible_sibling(layout):
    seen = layout.node_positions[-1]
    seen[np.argmax(seen == HIDDEN)] = layout.positions[-1]


def stale_slot(layout):
    sequence = layout.segments[-1].sequence
    last, after = sequence.tables[0].locate([sequence.trunk_length - 1, sequence.trunk_length])
    layout.storage.copy_later(0, {last: after})
    layout.storage.settle()


def wrong_page(layout):
    layout.pages[-2] = layout.pages[-3]


@each_dtype
@pytest.mark.parametrize(
    "spoil", [wrong_position, missing_mask_entry, visible_sibling, stale_slot, wrong_page]
)
def test_the_comparison_catches_a_planted_error(dtype, spoil):
    with pytest.raises(AssertionError, match="more than rounding explains"):
        assert_within_rounding(FULL, dtype, spoil)
