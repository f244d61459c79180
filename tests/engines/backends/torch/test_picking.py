"""Picking on the device, which is the CPU where there is no card, against the rule's definition."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from edgespec_engines.backends.torch import picking
from edgespec_engines.backends.torch.picking import pick_on_device
from edgespec_engines.interface import Ranking, SequenceInput, split_logits
from edgespec_protocols.draft.tree import DraftTree
from edgespec_protocols.sampling.mask import TokenMask
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.sampling.sampler import Sampler
from tests.conftest import HAS_GPU
from tests.engines.test_engine import grow
from tests.protocols.sampling import plain_rule
from tests.tiny import VOCAB_SIZE

CHOICES = {
    "temperature": [0, 0, 1e-9, 0.7, 1.5, 100],
    "top_k": [0, 0, 1, 5, 10**6],
    "top_p": [1, 1, 0, 0.3, 0.9],
    "min_p": [0, 0, 0.2, 1],
    "repetition_penalty": [1, 1, 0.5, 3],
    "presence_penalty": [0, 0, -2, 2],
    "frequency_penalty": [0, 0, -1, 2],
    "repeat_last_n": [None, 0, 5, 200],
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


def random_pass(seed, size=301, **fixed):
    """Return inputs, their logits, and the mask of each row, which its input may have got wrong."""
    rng, inputs, rows, masks = np.random.default_rng(seed), [], [], []
    for _ in range(4):
        nodes = grow(DraftTree(), 2, random.Random(seed))
        own = [plain_rule.random_row(rng, rng.choice(plain_rule.KINDS), size) for _ in range(3)]
        likely, has_grammar = np.argsort(-own[0])[:60], rng.random() < 0.5
        options = plain_rule.random_options(rng, likely, **fixed)
        prompt, reply = (plain_rule.random_text(rng, likely) for _ in range(2))
        allowed = [plain_rule.random_mask(rng, size) if has_grammar else None for _ in own]
        expected = [allowed[0], allowed[rng.integers(3)], rng.choice([allowed[2], TokenMask()])]
        seq_input = SequenceInput(0, [1], nodes, sampler=Sampler(options, prompt), reply=reply)
        inputs.append(replace(seq_input, allowed_at=expected.__getitem__ if has_grammar else None))
        rows, masks = rows + own, masks + allowed
    return inputs, torch.from_numpy(np.array(rows)), masks


def both_ways(inputs, logits, masks):
    """Yield the outputs on the device and on the host, a row of theirs, and its mask."""
    on_device = pick_on_device(inputs, logits.cuda() if HAS_GPU else logits)
    pairs = zip(on_device, split_logits(inputs, logits.numpy()), strict=True)
    rows = [(*pair, row) for pair in pairs for row in range(3)]
    return [(*row, mask) for row, mask in zip(rows, masks, strict=True)]


@pytest.mark.parametrize("width", [1, 5, 40, 1024])
def test_neither_a_short_list_nor_a_wrong_mask_changes_a_token(monkeypatch, width):
    monkeypatch.setattr(picking, "SHORTLIST_WIDTH", width)
    monkeypatch.setattr(picking, "MAX_LOGITS_AT_ONCE", 100 * width)
    for seed in range(30):
        for ours, rule, row, allowed in both_ways(*random_pass(100 * width + seed)):
            assert ours.pick(row, allowed) == rule.pick(row, allowed), (
                rule.seq_input.sampler.options
            )


def test_a_drafter_s_candidates_are_those_of_the_host():
    for seed in range(20):
        inputs, logits, masks = random_pass(seed)
        inputs = [replace(one, ranking=Ranking(16, 12.0)) for one in inputs]
        for ours, rule, row, allowed in both_ways(inputs, logits, masks):
            found, expected = ours.candidates(row, allowed), rule.candidates(row, allowed)
            assert found.tokens == expected.tokens
            np.testing.assert_allclose(found.scores, expected.scores, rtol=1e-12, atol=1e-12)


def test_log_probabilities_are_those_of_the_host_for_any_token(monkeypatch):
    monkeypatch.setattr(picking, "MAX_LOGITS_AT_ONCE", 1600)
    for seed in range(10):
        for ours, rule, row, allowed in both_ways(*random_pass(seed, logprobs=20)):
            for token, count in ((ours.pick(row, allowed), 20), (0, 3), (7, 0)):
                found, expected = (one.log_probabilities(row, token, count) for one in (ours, rule))
                assert found.picked == pytest.approx(expected.picked, abs=1e-12)
                assert found.likeliest.tokens == expected.likeliest.tokens
                assert found.likeliest.scores == pytest.approx(expected.likeliest.scores, abs=1e-12)
