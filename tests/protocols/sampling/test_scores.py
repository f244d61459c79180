import numpy as np
import pytest

from edgespec_protocols.sampling.scores import (
    best_of_rows,
    best_tokens,
    log_probabilities,
    log_softmax,
)


def test_best_tokens_are_ordered_and_finite():
    scores = np.array([1, -np.inf, 5, 1])
    assert best_tokens(scores, 10).tolist() == [2, 0, 3]
    assert best_tokens(scores, 2).tolist() == [2, 0]
    assert best_tokens(scores, 0).tolist() == []
    assert np.exp(log_softmax(scores)).sum() == pytest.approx(1)


@pytest.mark.parametrize("seed", range(40))
def test_best_tokens_are_the_start_of_a_full_sort(seed):
    rng = np.random.default_rng(seed)
    size, count = rng.integers(1, 2000), rng.integers(1, 12)
    scores = rng.integers(0, rng.choice([3, 10**6]), size).astype(float)
    scores[rng.random(size) < rng.choice([0, 0.5, 0.998])] = -np.inf
    finite = [token for token in range(size) if scores[token] > -np.inf]
    assert best_tokens(scores, count).tolist() == sorted(finite, key=lambda t: -scores[t])[:count]


@pytest.mark.parametrize("size", [5, 2048, 2049, 20_000])
@pytest.mark.parametrize("count", [1, 12, 5000])
def test_the_best_of_many_rows_are_the_start_of_each_one_s_sort(size, count):
    rng = np.random.default_rng(size)
    logits = rng.integers(0, [[3], [500], [10**6], [10**6], [1]], (5, size)).astype(np.float32)
    logits[2, -1], logits[3, 3:], logits[4] = 10**7, -np.inf, -np.inf
    for row, tokens, values in zip(logits, *best_of_rows(logits, count), strict=True):
        expected = np.argsort(-row, kind="stable")[: min(count, np.isfinite(row).sum())].tolist()
        num_missing = count - len(expected)
        assert tokens.tolist() == expected + [0] * num_missing
        assert values.tolist() == row[expected].tolist() + [-np.inf] * num_missing
        assert best_tokens(row, count).tolist() == expected


def test_log_probabilities_are_those_of_a_token_and_of_the_likeliest():
    picked, (tokens, values) = log_probabilities(np.log(np.float32([1, 6, 3])), 0, 2)
    assert tokens == [1, 2]
    assert np.exp([picked, *values]) == pytest.approx([0.1, 0.6, 0.3])
