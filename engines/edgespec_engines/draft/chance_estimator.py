"""How likely the target is to pick each of the draft model's favourites.

Both models add the same noise, so they disagree only by the difference of their logits. If that
difference scatters like Gumbel noise, the target picks a token with probability
`softmax(sharpness * perturbed)`, at any temperature. The sharpness says how alike the models are.
"""

import numpy as np

from edgespec_engines.draft.tuning import ModelTuning as Tuning
from edgespec_engines.interface import Ranking
from edgespec_protocols.draft.pooling import Chances
from edgespec_protocols.sampling.sampler import Sampler
from edgespec_protocols.sampling.scores import Candidates, log_softmax

NUM_CANDIDATES = 16
_SHARPNESSES = np.geomspace(0.25, 16, 25)


def ranking_for(sampler: Sampler) -> Ranking:
    """Return which tokens after a node are candidates."""
    return Ranking(NUM_CANDIDATES, Tuning.REACH + Tuning.NOISE_REACH * sampler.options.temperature)


class ChanceEstimator:
    """Fits the sharpness to the committed tokens, by maximum likelihood over a grid."""

    def __init__(self) -> None:
        self._log_likelihoods = -Tuning.PRIOR_WEIGHT * np.log(_SHARPNESSES) ** 2
        self._miss_rate = 0.0
        """How often the target's pick is not among the candidates at all."""

    def estimate(self, candidates: Candidates) -> Chances:
        """Return the chances that are worth a node, likeliest first."""
        if not candidates.tokens:
            return {}
        sharpness = _SHARPNESSES[self._log_likelihoods.argmax()]
        chances = (1 - self._miss_rate) * np.exp(log_softmax(sharpness * candidates.scores))
        count = max(np.count_nonzero(chances >= Tuning.MIN_CHANCE), 1)
        return dict(zip(candidates.tokens, chances[:count].tolist(), strict=False))

    def observe(self, candidates: Candidates, picked: int) -> None:
        is_miss = picked not in candidates.tokens
        self._miss_rate += (1 - Tuning.MEMORY) * (is_miss - self._miss_rate)
        if not is_miss:
            by_sharpness = log_softmax(np.outer(_SHARPNESSES, candidates.scores))
            self._log_likelihoods *= Tuning.MEMORY
            self._log_likelihoods += by_sharpness[:, candidates.tokens.index(picked)]
