import math

import numpy as np
import pytest
from scipy import stats

from edgespec_protocols.sampling import sampler as rule
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.sampling.sampler import Sampler

LOGITS = np.array([2.0, 1.6, 1.1, 0.7, 0.2, -0.3, -0.9, -1.6], np.float32)
PROMPT, REPLY = [0, 5], [1, 1, 1, 3]
NUM_SAMPLES = 3000

CASES = [
    {"temperature": 1.0},
    {"temperature": 0.5},
    {"temperature": 2.0},
    {"temperature": 1.0, "top_k": 3},
    {"temperature": 0.7, "top_p": 0.8},
    {"temperature": 1.5, "min_p": 0.35},
    {"temperature": 1.0, "repetition_penalty": 2.0},
    {"temperature": 1.0, "presence_penalty": 1.0},
    {"temperature": 1.0, "frequency_penalty": 0.5},
    {"temperature": 1.0, "logit_bias": {0: -100, 5: 2.5, 99: 1}, "repetition_penalty": 2.0},
    {"temperature": 1.0, "repeat_last_n": 2, "repetition_penalty": 2.0, "frequency_penalty": 0.5},
    {"temperature": 1.0, "repeat_last_n": 5, "repetition_penalty": 2.0},
    {"temperature": 1.5, "top_k": 4, "top_p": 0.75, "min_p": 0.1, "frequency_penalty": 0.2},
]


def distribution(temperature, top_k=None, top_p=1.0, min_p=0.0, **penalties):
    """The textbook definition in probabilities, sharing no code with the rule."""
    weights, window = {}, penalties.get("repeat_last_n", 99)
    for token, logit in enumerate(LOGITS.tolist()):
        bias = penalties.get("logit_bias", {}).get(token, 0)
        logit += -math.inf if bias == -100 else bias
        if token in (PROMPT + REPLY)[-window:]:
            penalty = penalties.get("repetition_penalty", 1)
            logit = logit / penalty if logit > 0 else logit * penalty
        logit -= penalties.get("presence_penalty", 0) * (token in REPLY[-window:])
        logit -= penalties.get("frequency_penalty", 0) * REPLY[-window:].count(token)
        weights[token] = math.exp(logit / temperature)
    ranked = sorted(weights, key=weights.get, reverse=True)[:top_k]
    kept = []
    while ranked[len(kept) :] and sum(map(weights.get, kept)) < top_p * sum(
        map(weights.get, ranked)
    ):
        kept.append(ranked[len(kept)])
    kept = [token for token in kept if weights[token] >= min_p * weights[kept[0]]]
    return np.array([weights[t] * (t in kept) for t in weights]) / sum(map(weights.get, kept))


def matches(values, expected):
    samplers = (Sampler(Options(seed=seed, **values), PROMPT) for seed in range(NUM_SAMPLES))
    counts = np.bincount([s.pick(LOGITS, REPLY) for s in samplers], minlength=len(LOGITS))
    possible = expected > 0
    if counts[~possible].any():
        return False
    return stats.chisquare(counts[possible], expected[possible] * NUM_SAMPLES).pvalue > 0.001


@pytest.mark.parametrize("values", CASES, ids=str)
def test_frequencies_match_the_distribution(values):
    assert matches(values, distribution(**values))


@pytest.mark.parametrize("values", CASES[1:-1], ids=str)
def test_the_frequency_check_fails_when_an_option_is_ignored(values):
    broken = {"temperature": values["temperature"] if len(values) > 1 else 1.0}
    assert not matches(broken, distribution(**values))


@pytest.mark.parametrize("distort", [np.negative, lambda noise: 0.8 * noise])
def test_the_frequency_check_fails_when_the_noise_is_wrong(monkeypatch, distort):
    gumbel = rule.gumbel
    monkeypatch.setattr(rule, "gumbel", lambda bits: distort(gumbel(bits)))
    assert not matches({"temperature": 1.0}, distribution(temperature=1.0))


def test_greedy_ties_go_to_the_lowest_id():
    logits = np.array([0, 3, 3, 1], np.float32)
    assert Sampler(Options(seed=0, temperature=0), [0]).pick(logits, []) == 1


@pytest.mark.parametrize(
    "values", [{"temperature": 5e-324, "top_p": 0.5}, {"top_p": 0.0}, {"top_k": 1}, {"min_p": 1.0}]
)
@pytest.mark.filterwarnings("error")
def test_extreme_settings_leave_the_best_token(values):
    assert {Sampler(Options(seed=s, **values), [0]).pick(LOGITS, []) for s in range(50)} == {0}


def test_penalties_skip_ids_beyond_a_shorter_output_layer():
    options = Options(seed=0, temperature=0, repetition_penalty=2.0, presence_penalty=1.0)
    assert Sampler(options, [900]).pick(LOGITS, [0, 901]) == 1


def test_a_ban_outweighs_any_lead_but_not_a_grammar():
    sampler = Sampler(Options(seed=0, temperature=100, logit_bias={0: -100}), [])
    assert sampler.pick(np.array([1e4, 0], np.float32), []) == 1
    assert sampler.pick(np.array([0, -np.inf], np.float32), []) == 0


def test_only_a_greedy_sampler_that_changes_no_score_takes_the_best_logit():
    changes = [
        {},
        {"top_k": 2},
        {"temperature": 1},
        {"presence_penalty": 1},
        {"logit_bias": {1: 1}},
    ]
    samplers = [Sampler(Options(**{"seed": 0, "temperature": 0} | one), []) for one in changes]
    assert [one.takes_best for one in samplers] == [True, True, False, False, False]


def test_a_row_without_a_number_gives_no_token():
    sampler = Sampler(Options(seed=0, temperature=1, top_p=0.9), [])
    with pytest.raises(ValueError, match="no logit"):
        sampler.pick(np.full(5, np.nan, np.float32), [])
