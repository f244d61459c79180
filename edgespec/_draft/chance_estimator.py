"""How likely the target is to pick each of the draft model's favourites.

Both models add the same noise, so they disagree only by the difference of their logits. If that
difference scatters like Gumbel noise, the target picks a token with probability
`softmax(sharpness * perturbed)`, at any temperature. The sharpness says how alike the models are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgespec_protocols.sampling.sampler import Logits, Sampler, Scores, best_tokens, log_softmax

NUM_CANDIDATES = 16
_REACH, _NOISE_REACH = 6, 8  # a token further behind the best, in logits, is no candidate
_SHARPNESSES = np.geomspace(0.25, 16, 25)
_PRIOR_SHARPNESS = 1.0  # the draft model's own probabilities
_PRIOR_WEIGHT = 2.0
_MEMORY = 0.99  # per token, so that a change of subject shows within a reply or two
_HIT_MEMORY = 0.9


class Candidates(NamedTuple):
    """The best tokens after one node."""

    tokens: list[int]
    scores: Scores

    @classmethod
    def best_of(cls, logits: Logits, sampler: Sampler, reply: Sequence[int]) -> "Candidates":
        reach = _REACH + _NOISE_REACH * sampler.options.temperature
        perturbed = sampler.perturb(logits, reply, reach)
        tokens = best_tokens(perturbed, NUM_CANDIDATES)
        return cls(tokens.tolist(), perturbed[tokens])


class ChanceEstimator:
    """Fits the sharpness to the committed tokens, by maximum likelihood over a grid."""

    def __init__(self) -> None:
        self._log_likelihoods = -_PRIOR_WEIGHT * np.log(_SHARPNESSES / _PRIOR_SHARPNESS) ** 2
        self._miss_rate = 0.0
        """How often the target's pick is not among the candidates at all."""
        self.hit_rate = 0.5
        """How often it has been the best of them lately."""

    def estimate(self, candidates: Candidates) -> NDArray[np.float64]:
        sharpness = _SHARPNESSES[self._log_likelihoods.argmax()]
        return (1 - self._miss_rate) * np.exp(log_softmax(sharpness * candidates.scores))

    def observe(self, candidates: Candidates, picked: int) -> None:
        self.hit_rate += (1 - _HIT_MEMORY) * ((picked == candidates.tokens[0]) - self.hit_rate)
        is_miss = picked not in candidates.tokens
        self._miss_rate += (1 - _MEMORY) * (is_miss - self._miss_rate)
        if not is_miss:
            by_sharpness = log_softmax(np.outer(_SHARPNESSES, candidates.scores))
            self._log_likelihoods *= _MEMORY
            self._log_likelihoods += by_sharpness[:, candidates.tokens.index(picked)]
