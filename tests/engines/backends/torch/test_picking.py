"""Picking on the device, which is the CPU where there is no card, against the rule's definition."""

import random

import numpy as np
import pytest
import torch

from edgespec_engines.backends.torch.picking import pick_on_device
from edgespec_engines.interface import SequenceInput, split_logits
from edgespec_protocols.draft.tree import DraftTree
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.sampling.sampler import Sampler
from tests.conftest import HAS_GPU
from tests.engines.test_engine import grow
from tests.tiny import VOCAB_SIZE

CHOICES = {
    "temperature": [0, 0, 1e-9, 0.7, 1.5, 100],
    "top_k": [0, 0, 1, 5, 10**6],
    "top_p": [1, 1, 0, 0.3, 0.9],
    "min_p": [0, 0, 0.2, 1],
    "repetition_penalty": [1, 1, 0.5, 3],
    "presence_penalty": [0, 0, -2, 2],
    "frequency_penalty": [0, 0, -1, 2],
    "logit_bias": [None, {3: 4.0, 7: -1.5}, dict.fromkeys(range(0, VOCAB_SIZE, 2), -100)],
}


def random_input(rng):
    names = rng.sample(list(CHOICES), rng.randint(0, len(CHOICES)))
    options = Options(
        seed=rng.getrandbits(64), **{name: rng.choice(CHOICES[name]) for name in names}
    )
    prompt, reply = (rng.choices(range(VOCAB_SIZE), k=rng.randint(0, 150)) for _ in range(2))
    nodes = grow(DraftTree(), rng.randint(0, 9), rng)
    return SequenceInput(
        0, [1], nodes, bool(nodes) or rng.random() < 0.7, Sampler(options, prompt), reply
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16 with ties"])
def test_every_row_gets_the_token_that_the_rule_gives(dtype):
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(150):
        inputs = [random_input(rng) for _ in range(rng.randint(1, 4))]
        logits = (
            2 * torch.randn(sum(seq_input.num_outputs for seq_input in inputs), VOCAB_SIZE)
        ).to(dtype)
        on_device = pick_on_device(inputs, logits.cuda() if HAS_GPU else logits)
        on_host = split_logits(inputs, logits.float().numpy())
        for seq_input, ours, rule in zip(inputs, on_device, on_host, strict=True):
            rows = range(seq_input.num_outputs)
            assert list(map(ours.pick, rows)) == list(map(rule.pick, rows))
            np.testing.assert_array_equal(ours.logits, rule.logits)
