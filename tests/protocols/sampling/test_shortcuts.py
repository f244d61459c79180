"""The sampler looks at few tokens, and must still give what the whole vocabulary would."""

import numpy as np
import pytest

from edgespec_protocols.sampling import sampler as sampler_module
from edgespec_protocols.sampling import truncation
from edgespec_protocols.sampling.mask import TokenMask
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.sampling.sampler import Sampler
from tests.protocols.sampling import plain_rule

SIZE = 5003
pytestmark = pytest.mark.filterwarnings("error")


def assert_as_the_plain_rule(options, prompt, logits, reply, allowed=None):
    sampler, before = Sampler(options, prompt), logits.copy()
    expected = plain_rule.perturb(options, prompt, logits, reply, allowed)
    assert sampler.pick(logits, reply, allowed) == expected.argmax(), options
    expected = plain_rule.perturb(options, prompt, logits, reply, allowed, reach=12)
    best = np.argsort(-expected, kind="stable")[: min(16, np.isfinite(expected).sum())]
    tokens, scores = sampler.rank(logits, reply, 16, 12, allowed)
    assert (tokens, scores.tolist()) == (best.tolist(), expected[best].tolist()), options
    assert np.array_equal(logits, before)


@pytest.mark.parametrize("kind", plain_rule.KINDS)
def test_picks_and_candidates_are_those_of_the_plain_rule(kind):
    rng = np.random.default_rng(plain_rule.KINDS.index(kind))
    for _ in range(100):
        logits = plain_rule.random_row(rng, kind, SIZE)
        likely = np.argsort(-logits)[:60]
        prompt, reply = (plain_rule.random_text(rng, likely) for _ in range(2))
        allowed = plain_rule.random_mask(rng, SIZE) if rng.random() < 0.3 else None
        options = plain_rule.random_options(rng, likely)
        assert_as_the_plain_rule(options, prompt, logits, reply, allowed)


@pytest.mark.parametrize("offset", [-1e-3, -1e-6, -1e-12, 0, 1e-12, 1e-6, 1e-3])
def test_a_share_that_ends_right_at_a_token_cuts_where_the_plain_rule_does(offset):
    logits = np.full(SIZE, -18.1, np.float32)  # a tail that only just goes unweighed at first
    logits[[7, 70, 700]] = 0, -0.1, -0.2
    weights = np.exp(np.sort(logits)[::-1].astype(float))
    for seed in range(8):
        top_p = weights[:2].sum() / weights.sum() + offset
        assert_as_the_plain_rule(Options(seed=seed, temperature=1, top_p=top_p), [], logits, [])


def test_rare_noise_still_lifts_a_token_from_deep_in_the_tail():
    logits, picks = np.full(SIZE, -8, np.float32), []
    logits[0] = 0
    for seed in range(20):
        assert_as_the_plain_rule(options := Options(seed=seed, temperature=1), [], logits, [])
        picks.append(Sampler(options, []).pick(logits, []))
    assert 0 < picks.count(0) < len(picks)


@pytest.mark.parametrize("values", [{}, {"top_p": 0.9}, {"top_k": 3, "top_p": 0.9}, {"min_p": 0.1}])
def test_a_row_with_nothing_allowed_has_no_candidates(values):
    sampler, logits = Sampler(Options(seed=0, **values), []), np.zeros(SIZE, np.float32)
    assert sampler.rank(logits, [], 4, 10, TokenMask()).tokens == []
    assert sampler.pick(logits, [], TokenMask()) == 0


def test_under_top_p_few_tokens_are_sorted_or_get_noise(monkeypatch):
    sizes, rng = [], np.random.default_rng(0)
    for module, name in ((truncation, "_sum_weights"), (sampler_module, "gumbel")):

        def counting(values, *rest, function=getattr(module, name)):  # noqa: B008
            sizes.append(len(values))
            return function(values, *rest)

        monkeypatch.setattr(module, name, counting)
    logits = plain_rule.random_row(rng, "long tail", 150_000)
    for seed in range(20):
        Sampler(Options(seed=seed, top_p=0.9, repetition_penalty=1.1), [1]).pick(logits, [2])
    assert 0 < max(sizes) < 1000
