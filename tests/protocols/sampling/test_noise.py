import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from edgespec_protocols.sampling.noise import (
    LEAST_NOISE,
    MOST_NOISE,
    NOISE_SPAN,
    gumbel,
    may_exceed,
    noise_bits,
    noise_key,
)

VECTORS = json.loads((Path(__file__).parents[3] / "docs/noise-vectors.json").read_text())


@pytest.mark.parametrize("vector", VECTORS)
def test_noise_matches_the_published_vectors(vector):
    key = noise_key(int(vector["seed"], 16), vector["prompt_ids"])
    bits = noise_bits(key, vector["position"], np.array([vector["token"]]))
    assert key == int(vector["key"], 16)
    assert bits[0] == vector["bits"]
    assert gumbel(bits)[0] == pytest.approx(vector["gumbel"], abs=1e-9)


def test_extreme_bits_give_finite_noise():
    assert gumbel(np.array([0, 2**32 - 1], np.uint64)) == pytest.approx([22.874, -3.130], abs=1e-3)


def test_noise_is_gumbel_and_unrelated_across_tokens_positions_and_prompts():
    tokens = np.arange(50_000)
    first, later, other = (
        gumbel(noise_bits(noise_key(0, prompt), position, tokens))
        for prompt, position in (([1], 0), ([1], 1), ([2], 0))
    )
    assert stats.kstest(first, "gumbel_r").pvalue > 0.001
    for rival in (later, other, np.roll(first, 1), np.roll(later, 1)):
        assert abs(np.corrcoef(first, rival)[0, 1]) < 0.02


def test_the_span_covers_all_noise():
    least, greatest = sorted(gumbel(np.array([0, 2**32 - 1], np.uint64)))
    assert greatest - least < NOISE_SPAN
    assert LEAST_NOISE < least < greatest < MOST_NOISE


@pytest.mark.parametrize("level", [0, 4, 15])
def test_bits_are_ruled_out_only_if_their_noise_is_low(level):
    bits = np.arange(-1000, 1000) + int(2**32 * np.exp(-level))
    bits = bits.clip(0, 2**32 - 1).astype(np.uint64)
    assert may_exceed(bits, level)[gumbel(bits) > level].all()
    assert may_exceed(bits, level).all() == (level == 0)
