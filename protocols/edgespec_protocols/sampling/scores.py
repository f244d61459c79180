"""Rows of scores, with one for each token of a vocabulary, and finding the best in them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
Scores = NDArray[np.floating]
Tokens = NDArray[np.intp]

_NUM_GROUPS = 2048  # measured, for 12 of 150,000: half and twice as many are both slower
_MAX_SORTED = 256  # so few scores are sorted sooner than grouped


class Candidates(NamedTuple):
    """The best tokens after one node, best first, with the scores that they were ranked by."""

    tokens: list[int]
    scores: Scores


class LogProbabilities(NamedTuple):
    """Of one row of logits."""

    picked: float
    likeliest: Candidates


def best_tokens(scores: Scores, count: int) -> Tokens:
    """Return the ids of the `count` highest finite scores, best first, ties by lowest id."""
    if len(scores) <= _MAX_SORTED or count == 0:
        tokens = (-scores).argsort(kind="stable")[:count]
        return tokens[scores[tokens] > -np.inf]
    return _rank_in_groups(scores[None], count)[1][:count]


def best_of_rows(logits: Logits, count: int) -> tuple[Tokens, Logits]:
    """Return the `best_tokens` of each row and their logits, padded with token 0 at -inf."""
    tokens = np.zeros((len(logits), count), np.intp)
    best = np.full(tokens.shape, -np.inf, np.float32)
    rows, found = _rank_in_groups(logits, count)
    ranks = np.arange(len(rows)) - rows.searchsorted(rows)
    rows, found, ranks = (one[ranks < count] for one in (rows, found, ranks))
    tokens[rows, ranks], best[rows, ranks] = found, logits[rows, found]
    return tokens, best


def log_softmax(scores: Scores) -> NDArray[np.float64]:
    """Normalise scores into log-probabilities along the last axis."""
    shifted = scores.astype(np.float64) - scores.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def log_probabilities(logits: Logits, token: int, count: int) -> LogProbabilities:
    """Return that of one token, and those of the `count` likeliest."""
    values, best = log_softmax(logits), best_tokens(logits, count)
    return LogProbabilities(float(values[token]), Candidates(best.tolist(), values[best]))


def _rank_in_groups(scores: Scores, count: int) -> tuple[NDArray[np.intp], Tokens]:
    """Return the rows and ids of each row's best `count` or more finite scores, in order.

    This reads all scores only once, for the peak of each group of tokens. The `count` highest
    peaks give a floor, and only the groups that reach it are looked into.
    """
    num_rows, size = scores.shape
    num_groups = min(max(_NUM_GROUPS, count), size)
    depth, num_left = divmod(size, num_groups)
    peaks = np.fmax.reduce(scores[:, : size - num_left].reshape(num_rows, depth, num_groups), 1)
    np.fmax(peaks[:, :num_left], scores[:, size - num_left :], out=peaks[:, :num_left])
    rank = min(count, num_groups) - 1
    floors = np.fmax(-np.partition(-peaks, rank)[:, rank], np.finfo(scores.dtype).min)
    rows, groups = np.divmod(np.flatnonzero(peaks >= floors[:, None]), num_groups)
    members = groups[:, None] + np.arange(0, size, num_groups)
    values = scores.take(members + size * rows[:, None], mode="clip")
    kept = np.flatnonzero((values >= floors[rows, None]) & (members < size))
    rows, tokens = rows[kept // members.shape[1]], members.take(kept)
    order = np.lexsort((tokens, -values.take(kept), rows))
    return rows[order], tokens[order]
