"""From the chance that a source states to the true chance that its guess is accepted.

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
from edgespec_server.tuning import CalibrationTuning as Tuning

_LEVELS = 256  # as on the wire
_MIN_CHANCE = 1e-3


class _Curve:
    """The posterior mean of `scale * sigmoid(logit(stated) / temperature)`, over a grid of both."""

    def __init__(self, scales: Sequence[float], priors: Sequence[float], memory: float) -> None:
        stated = (np.arange(_LEVELS) + 0.5) / _LEVELS
        tempered = [1 / (1 + (1 / stated - 1) ** (1 / value)) for value in Tuning.TEMPERATURES]
        self._chances = np.array([scale * row for scale in scales for row in tempered])
        self._log_chances = np.log(np.maximum(self._chances.T, _MIN_CHANCE), order="C")
        self._log_prior = np.log(np.outer(priors, Tuning.TEMPERATURE_PRIORS).ravel())
        self._evidence = np.zeros_like(self._log_prior)
        self._memory = memory
        self._mean: list[float] | None = None

    def apply(self, stated: Iterable[float]) -> list[float]:
        mean = self._mean = self._mean or self._posterior_mean()
        return [mean[_level(one)] for one in stated]

    def observe(self, stated: Sequence[float], winner: int | None) -> None:
        """Learn which of some rival guesses came true, if any."""
        if winner is None:
            chances = self._chances[:, [_level(one) for one in stated]]
            log_likelihood = np.log(np.maximum(1 - chances.sum(1), _MIN_CHANCE))
        else:
            log_likelihood = self._log_chances[_level(stated[winner])]
        self._evidence = self._memory * self._evidence + log_likelihood
        self._mean = None

    def _posterior_mean(self) -> list[float]:
        log_weights = self._log_prior + self._evidence
        weights = np.exp(log_weights - log_weights.max())
        mean: list[float] = (weights / weights.sum()).dot(self._chances).tolist()
        return mean


class Calibration:
    """Corrects one client's chances, by curves that it fits to the committed tokens."""

    def __init__(self) -> None:
        self._own = _Curve(Tuning.SCALES, Tuning.SCALE_PRIORS, Tuning.CLIENT_MEMORY)
        self._by_depth = [_Curve([1], [1], Tuning.DEPTH_MEMORY) for _ in range(Tuning.NUM_DEPTHS)]

    def fork(self) -> Self:
        """Return one for a new client, which shares the curves by depth with this one."""
        forked = copy.copy(self)
        forked._own = _Curve(Tuning.SCALES, Tuning.SCALE_PRIORS, Tuning.CLIENT_MEMORY)
        return forked

    def chances(self, parent: Node, depth: int) -> list[float]:
        """Return the chance of each child of `parent`. Those of the root have depth 1."""
        return self._at(depth).apply(self._own.apply(_stated_chances(parent)))

    def observe(self, parent: Node, depth: int, *tokens: int) -> None:
        """Learn that the target picked `tokens` after `parent`, whose children have that depth."""
        verdicts = [
            (_stated_chances(node), _index([*node.children], token))
            for node, token in parent.verdicts(tokens)
            if node.children
        ]
        for offset, (stated, winner) in enumerate(verdicts):
            chances = self._own.apply(stated)
            kept = [index for index, one in enumerate(chances) if one >= Tuning.MIN_SHARED_CHANCE]
            if kept:
                shared = self._at(depth + offset)
                shared.observe([chances[index] for index in kept], _index(kept, winner))
        for stated, winner in verdicts:
            self._own.observe(stated, winner)

    def _at(self, depth: int) -> _Curve:
        return self._by_depth[min(depth, Tuning.NUM_DEPTHS) - 1]


def _index(items: Sequence[int], item: int | None) -> int | None:
    return items.index(item) if item in items else None


def _stated_chances(parent: Node) -> list[float]:
    """At most one child comes true, so siblings cannot have more than certainty between them."""
    stated = [child.chance for child in parent.children.values()]
    total = max(sum(stated), 1)
    return [one / total for one in stated]


def _level(chance: float) -> int:
    return min(int(chance * _LEVELS), _LEVELS - 1)
