"""The sampling rule: token t of a reply is the argmax of `score + gumbel(key, t)`.

The rule reads the logits, the prompt and the reply so far, and nothing else. That is why no draft
can change a token, and why a drafter that ranks its own logits by it tends to guess the same one.
"""

import math
from collections.abc import Sequence

import numpy as np

from edgespec_protocols.sampling.mask import TokenMask
from edgespec_protocols.sampling.noise import (
    LEAST_NOISE,
    MOST_NOISE,
    NOISE_SPAN,
    gumbel,
    may_exceed,
    noise_bits,
    noise_key,
)
from edgespec_protocols.sampling.options import MAX_BIAS, Options
from edgespec_protocols.sampling.scores import Candidates, Logits, Scores, Tokens, best_tokens
from edgespec_protocols.sampling.truncation import Shortlist, shortlists

__all__ = ["Logits", "Reply", "Sampler"]

Reply = Sequence[int] | Tokens

_MIN_SIFTED = 512  # fewer tokens get their noise sooner than they are sifted
_RARE_NOISE = 4.0  # one token in 55 has more
_BAN = -1e9
"""What the lowest bias stands for. It is finite, so that a grammar can still demand the token."""


class Sampler:
    """The rule for one request. It keeps no history: callers pass each node's own path."""

    def __init__(self, options: Options, prompt_ids: Sequence[int]) -> None:
        self.options = options
        self._prompt_ids = np.asarray(prompt_ids if options.has_penalties else (), np.intp)
        self._prompt_tokens = np.unique(self._prompt_ids)
        self.key = noise_key(options.seed, prompt_ids)
        biases = options.logit_bias or {}
        self.biased_tokens = np.array([*biases], np.intp)
        self.biases = np.array([_BAN if one == -MAX_BIAS else one for one in biases.values()])

    @property
    def takes_best(self) -> bool:
        """Whether its pick is always the best logit."""
        return not (self.options.temperature or self.options.has_penalties or len(self.biases))

    @property
    def reach(self) -> float:
        """A token whose score is further below the best cannot win, whatever the noise."""
        return NOISE_SPAN * self.options.temperature

    def pick(self, logits: Logits, reply: Reply, allowed: TokenMask | None = None) -> int:
        """Return the token that follows `reply`, given the logits `[vocab]` at its end."""
        options, reach = self.options, self.reach
        scores = self._score(logits, reply, allowed)
        if options.temperature == 0:
            return int(scores.argmax())
        if options.top_p == 1:  # a rival must make up for the best token's own noise too
            (noise,) = gumbel(noise_bits(self.key, len(reply), scores.argmax(0, keepdims=True)))
            reach = options.temperature * (MOST_NOISE - float(noise))
        tokens = self._rank_scores(scores, len(reply), 1, reach).tokens
        if not tokens and np.isnan(scores).any():
            raise ValueError("no logit of this row is a finite number")
        return tokens[0] if tokens else 0

    def rank(
        self,
        logits: Logits,
        reply: Reply,
        count: int,
        reach: float = math.inf,
        allowed: TokenMask | None = None,
    ) -> Candidates:
        """Return the best `count` tokens by `temperature * (score + noise)`, or as many as pass.

        Scaling the noise instead of the logits leaves the order as it is, cannot overflow near
        temperature 0, and keeps the gaps between tokens in logits, where a drafter can judge them.

        Drawing noise is slow, so a score more than `reach` below the best counts as truncated.
        """
        scores = self._score(logits, reply, allowed)
        if self.options.temperature == 0:
            tokens = best_tokens(scores, count)
            return Candidates(tokens.tolist(), scores[tokens])
        return self._rank_scores(scores, len(reply), count, reach)

    def penalized(self, reply: Reply) -> tuple[Tokens, Reply]:
        """Return the tokens of the prompt and of the reply that the penalties go by."""
        if (window := self.options.repeat_last_n) is None:
            return self._prompt_tokens, reply
        start = max(len(self._prompt_ids) + len(reply) - window, 0)
        return self._prompt_ids[start:], reply[max(len(reply) - window, 0) :]

    def _score(self, logits: Logits, reply: Reply, allowed: TokenMask | None) -> Scores:
        """A drafter's output layer may be shorter than the target's, so ids can lie beyond it."""
        logits = logits if allowed is None else allowed.apply(logits)
        if not (len(self.biases) or self.options.has_penalties):
            return logits
        scores = logits.astype(np.float64)
        if len(self.biases):
            is_known = self.biased_tokens < len(scores)
            scores[self.biased_tokens[is_known]] += self.biases[is_known]
        if self.options.has_penalties:
            self._penalize(scores, reply)
        return scores

    def _penalize(self, scores: Scores, reply: Reply) -> None:
        options, (prompt, recent) = self.options, self.penalized(reply)
        written = np.fromiter(recent, np.intp, len(recent))
        if (repetition := options.repetition_penalty) != 1:
            repeated = np.concatenate((prompt, written))  # one that comes twice is set twice
            repeated = repeated[repeated < len(scores)]
            before = scores[repeated]
            scores[repeated] = before * np.array([repetition, 1 / repetition]).take(before > 0)
        if options.presence_penalty or options.frequency_penalty:
            seen, counts = np.unique(written[written < len(scores)], return_counts=True)
            scores[seen] -= options.presence_penalty + options.frequency_penalty * counts

    def _rank_scores(self, scores: Scores, position: int, count: int, reach: float) -> Candidates:
        tries = shortlists(scores, self.options, reach)
        outcomes = (self._rank_shortlist(one, position, count) for one in tries)
        return next(outcome for outcome in outcomes if outcome is not None)

    def _rank_shortlist(self, shortlist: Shortlist, position: int, count: int) -> Candidates | None:
        """Return None if the outcome rests on a token that may not pass the cutoffs."""
        (tokens, scores, sure_score), temperature = shortlist, self.options.temperature
        bits, scores = noise_bits(self.key, position, tokens), scores.astype(np.float64, copy=False)
        if len(tokens) > max(_MIN_SIFTED, count):
            # Far below the `count` best scores, only a token with rare noise can overtake one.
            anchor = scores.max() if count == 1 else np.partition(scores, -count)[-count]
            is_near = scores >= anchor - temperature * (_RARE_NOISE - LEAST_NOISE)
            places = np.flatnonzero(is_near | may_exceed(bits, _RARE_NOISE))
            tokens, scores, bits = tokens[places], scores[places], bits[places]
        perturbed = scores + temperature * gumbel(bits)
        best = best_tokens(perturbed, count)
        if scores[best].min(initial=np.inf) < sure_score:
            return None
        return Candidates(tokens[best].tolist(), perturbed[best])
