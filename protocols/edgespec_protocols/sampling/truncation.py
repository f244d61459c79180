"""Which tokens pass top-k, top-p and min-p, found without sorting the whole vocabulary.

A token's *weight* is its probability over that of the best token. Top-p keeps the best tokens
until their weights reach a share of the total. Knowing that total roughly leaves only a few tokens
in doubt, and those matter only if the noise then favours one of them.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgespec_protocols.sampling.options import Options
from edgespec_protocols.sampling.scores import Scores, Tokens, best_tokens

# Depths below the best score, in units of the temperature. They bear on speed, never on a token.
_WEIGHED_DEPTH = 18
"""All of 150,000 tokens that lie deeper weigh less than 0.003 together."""
_SORTED_DEPTHS = (7, 11, _WEIGHED_DEPTH)
"""Tried in turn. Most rows reach their share within the first."""
_ROUNDING = 2e-5
"""Several times the relative error of a total in float32."""
_LOWEST = float(np.finfo(np.float64).min)


class Shortlist(NamedTuple):
    """All tokens that pass the cutoffs, and perhaps a few more, by rising id."""

    tokens: Tokens
    scores: Scores
    sure_score: float = -math.inf
    """Those with at least this score are known to pass."""

    def at_least(self, floor: float, sure_score: float = -math.inf) -> "Shortlist":
        places, scores, _ = _at_least(self.scores, floor)
        return Shortlist(self.tokens[places], scores, sure_score)


def shortlists(scores: Scores, options: Options, reach: float) -> Iterator[Shortlist]:
    """Yield ones that leave less and less in doubt, and take more work. The last leaves nothing.

    A token that ties with the last one kept is kept. One more than `reach` below the best is not.
    """
    best, temperature = float(np.fmax.reduce(scores)), options.temperature
    floor = best - reach
    if options.min_p > 0:
        floor = max(floor, best + temperature * float(np.log(options.min_p)))
    if 0 < options.top_k < len(scores):
        kept = _at_least(scores, scores[best_tokens(scores, options.top_k)].min(initial=np.inf))
    elif options.top_p == 1:
        kept = _at_least(scores, floor)
    else:
        near = _at_least(scores, best - _WEIGHED_DEPTH * temperature)
        for weighed in (near.scores, scores) if math.isfinite(best) else ():
            total = _rough_total(weighed, best, temperature)
            unseen = (len(scores) - len(weighed)) * math.exp(-_WEIGHED_DEPTH)
            totals = np.array([total * (1 - _ROUNDING), (total + unseen) * (1 + _ROUNDING)])
            if cutoffs := _cutoffs_for(options.top_p * totals, near.scores, best, temperature):
                yield near.at_least(max(cutoffs[1], floor), sure_score=cutoffs[0])
        kept = _at_least(scores, _LOWEST)
    if options.top_p < 1 and len(kept.tokens):
        ranked, sums = _sum_weights(kept.scores, temperature)
        floor = max(floor, ranked[sums.searchsorted(options.top_p * sums[-1])])
    yield kept if kept.scores.min(initial=np.inf) >= np.float64(floor) else kept.at_least(floor)


def _at_least(scores: Scores, floor: float) -> Shortlist:
    """No score of -inf passes, as a masked token needs no noise."""
    with np.errstate(over="ignore"):
        rounded = scores.dtype.type(floor)  # or numpy would widen every score, to compare it
    if float(rounded) < max(float(floor), _LOWEST):
        rounded = np.nextafter(rounded, np.inf, dtype=scores.dtype)
    tokens = (scores >= rounded).nonzero()[0]
    return Shortlist(tokens, scores[tokens])


def _rough_total(scores: Scores, best: float, temperature: float) -> float:
    with np.errstate(over="ignore"):
        weights = np.empty(len(scores), np.float32)  # where `exp` is several times faster
        np.divide(scores - np.float64(best), temperature, out=weights)
    return float(np.exp(weights, out=weights).sum())


def _cutoffs_for(
    targets: NDArray[np.float64], scores: Scores, best: float, temperature: float
) -> list[float]:
    """Return the scores at which the weights reach some rising sums, if they reach them all."""
    for depth in _SORTED_DEPTHS:
        head = scores[scores >= np.float64(best - depth * temperature)]
        ranked, sums = _sum_weights(head, temperature)
        if sums[-1] >= targets[-1]:
            return [float(one) for one in ranked[sums.searchsorted(targets)]]
    return []


def _sum_weights(scores: Scores, temperature: float) -> tuple[Scores, Scores]:
    """Return the scores from the best down, and the sum of the weights as far as each."""
    ranked = np.sort(scores)[::-1].astype(np.float64)
    with np.errstate(over="ignore"):
        return ranked, np.exp((ranked - ranked[0]) / temperature).cumsum()
