"""How likely the target is to pick each of the draft model's favourites.

Both models add the same noise, so they disagree only by the difference of their logits. If that
difference scatters like Gumbel noise, the target picks a token with probability
`softmax(sharpness * perturbed)`, at any temperature. The sharpness says how alike the models are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edgespec_engines.draft.tuning import ModelTuning as Tuning
from edgespec_protocols.draft.pooling import Chances
from edgespec_protocols.sampling.sampler import Logits, Sampler, Scores, best_tokens, log_softmax

NUM_CANDIDATES = 16
_SHARPNESSES = np.geomspace(0.25, 16, 25)


class Candidates(NamedTuple):
    """The best tokens after one node."""

    tokens: list[int]
    scores: Scores

    @classmethod
    def best_of(cls, logits: Logits, sampler: Sampler, reply: Sequence[int]) -> "Candidates":
        if logits.max() == -np.inf:  # a grammar allows nothing that this model can write
            return cls([], logits[:0])
        reach = Tuning.REACH + Tuning.NOISE_REACH * sampler.options.temperature
        perturbed = sampler.perturb(logits, reply, reach)
        tokens = best_tokens(perturbed, NUM_CANDIDATES)
        return cls(tokens.tolist(), perturbed[tokens])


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
