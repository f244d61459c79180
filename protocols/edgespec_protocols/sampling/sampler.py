"""The sampling rule: token t of a reply is the argmax of `score + gumbel(key, t)`.

The rule reads the logits, the prompt and the reply so far, and nothing else. That is why no draft
can change a token, and why a drafter that ranks its own logits by it tends to guess the same one.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgespec_protocols.sampling.noise import NOISE_SPAN, gumbel, noise_bits, noise_key
from edgespec_protocols.sampling.options import MAX_BIAS, Options

Logits = NDArray[np.float32]
Scores = NDArray[np.floating]

_GROUPS_PER_TOKEN = 32
_BAN = -1e9
"""What the lowest bias stands for. It is finite, so that a grammar can still demand the token."""


class Sampler:
    """The rule for one request. It keeps no history: callers pass each node's own path."""

    def __init__(self, options: Options, prompt_ids: Sequence[int]) -> None:
        self.options = options
        self.prompt_tokens = np.unique(
            np.asarray(prompt_ids if options.has_penalties else (), np.intp)
        )
        self.key = noise_key(options.seed, prompt_ids)
        biases = options.logit_bias or {}
        self.biased_tokens = np.array([*biases], np.intp)
        self.biases = np.array([_BAN if one == -MAX_BIAS else one for one in biases.values()])

    def pick(self, logits: Logits, reply: Sequence[int]) -> int:
        """Return the token that follows `reply`, given the logits `[vocab]` at its end."""
        reach = NOISE_SPAN * self.options.temperature  # from further behind, no token can win
        return int(self.perturb(logits, reply, reach).argmax())

    def perturb(self, logits: Logits, reply: Sequence[int], reach: float = math.inf) -> Scores:
        """Return `temperature * (score + noise)`, or -inf for a token that is truncated away.

        Scaling the noise instead of the logits leaves the argmax as it is, cannot overflow near
        temperature 0, and keeps the gaps between tokens in logits, where a drafter can judge them.

        Drawing noise is slow, so a score more than `reach` below the best counts as truncated.
        """
        temperature = self.options.temperature
        scores = self._penalize(self._bias(logits), reply)
        if temperature == 0:
            return scores
        lowest = np.float64(float(scores.max()) - reach)
        tokens = np.flatnonzero(scores >= max(self._cutoff(scores), lowest))
        noise = gumbel(noise_bits(self.key, len(reply), tokens))
        perturbed = np.full(len(scores), -np.inf)
        perturbed[tokens] = scores[tokens] + temperature * noise
        return perturbed

    def _bias(self, logits: Logits) -> Scores:
        if not len(self.biases):
            return logits
        scores, is_known = logits.astype(np.float64), self.biased_tokens < len(logits)
        scores[self.biased_tokens[is_known]] += self.biases[is_known]
        return scores

    def _penalize(self, logits: Scores, reply: Sequence[int]) -> Scores:
        options = self.options
        repetition = options.repetition_penalty
        if not options.has_penalties:
            return logits
        # A drafter's output layer may be shorter than the target's, so ids can lie beyond it.
        counts = np.bincount(np.asarray(reply, np.intp), minlength=len(logits))[: len(logits)]
        seen = counts > 0
        scores = logits.astype(np.float64)
        repeated = seen.copy()
        repeated[self.prompt_tokens[self.prompt_tokens < len(logits)]] = True
        scores[repeated] *= np.where(scores[repeated] > 0, 1 / repetition, repetition)
        scores[seen] -= options.presence_penalty + options.frequency_penalty * counts[seen]
        return scores

    def _cutoff(self, scores: Scores) -> np.float64:
        """Return the lowest score that passes top-k, top-p and min-p. Ties with it pass too."""
        options = self.options
        cutoff = np.finfo(np.float64).min  # a masked token needs no noise
        if 0 < options.top_k < len(scores):
            cutoff = np.float64(np.partition(scores, -options.top_k)[-options.top_k])
        if options.top_p < 1:
            kept = np.sort(scores[scores >= cutoff])[::-1].astype(np.float64)
            with np.errstate(over="ignore"):
                mass = np.cumsum(np.exp((kept - kept[0]) / options.temperature))
            cutoff = kept[np.searchsorted(mass, options.top_p * mass[-1])]
        if options.min_p > 0:
            cutoff = max(cutoff, scores.max() + options.temperature * np.log(options.min_p))
        return cutoff


def best_tokens(scores: Scores, count: int) -> NDArray[np.intp]:
    """Return the ids of the `count` highest finite scores, best first, ties by lowest id."""
    if count == 0:
        return np.empty(0, np.intp)
    # The best of some groups give a floor at once, where partitioning all scores would be slow.
    num_groups = min(_GROUPS_PER_TOKEN * count, len(scores))
    peaks = scores[: len(scores) - len(scores) % num_groups].reshape(-1, num_groups).max(0)
    floor = np.sort(peaks)[-min(count, num_groups)]
    tokens = np.flatnonzero(scores >= floor if floor > -np.inf else scores > -np.inf)
    return tokens[np.argsort(-scores[tokens], kind="stable")[:count]]


def log_softmax(scores: Scores) -> NDArray[np.float64]:
    """Normalise scores into log-probabilities along the last axis."""
    shifted = scores.astype(np.float64) - scores.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))
