"""From the confidence that a client claims to the chance that its draft is accepted.

Every committed token is a verdict on all the guesses for it, scored or not. So a request whose
drafts have lost their place in the batch can win it back, and learning costs no passes.

Two curves are applied in turn. The client's own has a short memory, and absorbs its drafter, the
subject of its request and any dishonesty. One per depth, shared by all clients, then corrects what
is left, as in DSpark's Sequential Temperature Scaling.
"""

import copy
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from edgespec_protocols.draft.tree import Node

_LEVELS = 256  # as on the wire
_NUM_DEPTHS = 8  # deeper nodes share the last curve
_MIN_CHANCE = 1e-3
_MIN_SHARED_CHANCE = 0.05

# Prior weights. Nearly all drafters are roughly right, but the tail is heavy, so that two confident
# misses in a row are enough to doubt one.
_TEMPERATURES = {0.5: 0.03, 0.7: 0.12, 0.85: 0.2, 1.0: 0.3, 1.2: 0.2, 1.5: 0.12, 2.0: 0.03}
_SCALES = {1.0: 0.72, 0.9: 0.1, 0.75: 0.05, 0.5: 0.04, 0.25: 0.04, 0.01: 0.05}
# How much of the evidence is kept per token.
_CLIENT_MEMORY = 0.98
_DEPTH_MEMORY = 0.999


class _Curve:
    """The posterior mean of `scale * sigmoid(logit(claim) / temperature)`, over a grid of both."""

    def __init__(self, scales: dict[float, float], memory: float) -> None:
        claims = (np.arange(_LEVELS) + 0.5) / _LEVELS
        tempered = [1 / (1 + (1 / claims - 1) ** (1 / value)) for value in _TEMPERATURES]
        self._chances = np.array([scale * row for scale in scales for row in tempered])
        self._log_chances = np.log(np.maximum(self._chances.T, _MIN_CHANCE), order="C")
        self._log_prior = np.log([a * b for a in scales.values() for b in _TEMPERATURES.values()])
        self._evidence = np.zeros_like(self._log_prior)
        self._memory = memory
        self._mean: list[float] | None = None

    def apply(self, claims: Iterable[float]) -> list[float]:
        mean = self._mean = self._mean or self._posterior_mean()
        return [mean[_level(claim)] for claim in claims]

    def observe(self, claims: Sequence[float], winner: int | None) -> None:
        """Learn which of some rival guesses came true, if any."""
        if winner is None:
            chances = self._chances[:, [_level(claim) for claim in claims]]
            log_likelihood = np.log(np.maximum(1 - chances.sum(1), _MIN_CHANCE))
        else:
            log_likelihood = self._log_chances[_level(claims[winner])]
        self._evidence = self._memory * self._evidence + log_likelihood
        self._mean = None

    def _posterior_mean(self) -> list[float]:
        log_weights = self._log_prior + self._evidence
        weights = np.exp(log_weights - log_weights.max())
        mean: list[float] = (weights / weights.sum()).dot(self._chances).tolist()
        return mean


class Calibration:
    def __init__(self) -> None:
        self._own = _Curve(_SCALES, _CLIENT_MEMORY)
        self._by_depth = [_Curve({1.0: 1.0}, _DEPTH_MEMORY) for _ in range(_NUM_DEPTHS)]

    def fork(self) -> Self:
        """Return one for a new client, which shares the curves by depth with this one."""
        forked = copy.copy(self)
        forked._own = _Curve(_SCALES, _CLIENT_MEMORY)
        return forked

    def chances(self, parent: Node, depth: int) -> list[float]:
        """Return the chance of each child of `parent`. Those of the root have depth 1."""
        return self._at(depth).apply(self._own.apply(_claims(parent)))

    def observe(self, parent: Node, depth: int, *tokens: int) -> None:
        """Learn that the target picked `tokens` after `parent`, whose children have that depth."""
        verdicts = [
            (_claims(node), list(node.children).index(token) if token in node.children else None)
            for node, token in zip([parent, *parent.follow(tokens)], tokens, strict=False)
            if node.children
        ]
        for offset, (claims, winner) in enumerate(verdicts):
            # Or one client's crowd of hopeless guesses could bend the curve that all share.
            chances = self._own.apply(claims)
            kept = [index for index, chance in enumerate(chances) if chance >= _MIN_SHARED_CHANCE]
            if kept:
                self._at(depth + offset).observe(
                    [chances[index] for index in kept],
                    kept.index(winner) if winner in kept else None,
                )
        for claims, winner in verdicts:
            self._own.observe(claims, winner)

    def _at(self, depth: int) -> _Curve:
        return self._by_depth[min(depth, _NUM_DEPTHS) - 1]


def _claims(parent: Node) -> list[float]:
    """At most one child comes true, so siblings cannot claim more than certainty between them."""
    claims = [child.chance for child in parent.children.values()]
    total = max(sum(claims), 1)
    return [claim / total for claim in claims]


def _level(chance: float) -> int:
    return min(int(chance * _LEVELS), _LEVELS - 1)
