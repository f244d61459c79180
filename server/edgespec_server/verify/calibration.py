"""From the chance that a source states to the true chance that its guess is accepted.

Every committed token is a verdict on all the guesses for it, scored or not. So a request whose
drafts have lost their place in the batch can win it back, and learning costs no passes.

Two curves are applied in turn. The client's own corrects what its device states, before that is
pooled with other sources. It has a short memory, and absorbs the drafter, the subject of the
request and any dishonesty. The second corrects the pooled chance. Hits come in runs, so there is
one for each length of the run before the guess, and all clients share them.
"""

import copy
from bisect import bisect
from collections.abc import Collection, Sequence
from functools import cache
from itertools import product
from typing import Self

import numpy as np
from numpy.typing import NDArray

from edgespec_protocols.draft.pooling import Chances
from edgespec_protocols.draft.tree import DEVICE, Node
from edgespec_server.tuning import CalibrationTuning as Tuning

Table = NDArray[np.float64]

_LEVELS = 256  # as on the wire
_MIN_CHANCE = 1e-3


@cache
def _grid(scales: Sequence[float], priors: Sequence[float]) -> tuple[Table, Table, Table]:
    """Return the log-prior of each candidate curve, and two tables `[levels, curves]`.

    By the best guess's level, they give its true chance, and the factor for its rivals' chances.
    """
    stated = ((np.arange(_LEVELS) + 0.5) / _LEVELS)[:, None]
    settings = np.array([*product(scales, Tuning.TEMPERATURES, Tuning.SHIFTS)])
    scale, temperature, shift = settings.T
    best = 1 / (1 + np.exp(-np.log(stated / (1 - stated)) / temperature - shift))
    prior = np.prod([*product(priors, Tuning.TEMPERATURE_PRIORS, Tuning.SHIFT_PRIORS)], axis=1)
    return np.log(prior), scale * best, scale * (1 - best) / (1 - stated)


class _Curve:
    """The posterior mean over a grid of corrections for some rival guesses.

    The best guess's log-odds are divided by a temperature and shifted. The others share what that
    leaves as they shared the rest before, and then all are scaled.
    """

    def __init__(self, scales: Sequence[float], priors: Sequence[float], memory: float) -> None:
        self._log_prior, self._best, self._factors = _grid(scales, priors)
        self._evidence = np.zeros_like(self._log_prior)
        self._memory = memory
        self._mean: tuple[list[float], list[float]] | None = None

    def apply(self, stated: Sequence[float]) -> list[float]:
        best, factors = self._mean = self._mean or self._posterior_mean()
        level = _level(highest := max(stated))
        chances = [min(factors[level] * one, best[level]) for one in stated]
        chances[stated.index(highest)] = best[level] if highest else 0
        return chances

    def observe(self, stated: Sequence[float], winner: int | None) -> None:
        """Learn which of some rival guesses came true, if any."""
        level = _level(highest := max(stated))
        best, factors = self._best[level], self._factors[level]
        if winner is None:
            likelihood = 1 - best - factors * (sum(stated) - highest)
        else:
            likelihood = best if winner == stated.index(highest) else factors * stated[winner]
        self._evidence = self._memory * self._evidence + np.log(np.maximum(likelihood, _MIN_CHANCE))
        self._mean = None

    def _posterior_mean(self) -> tuple[list[float], list[float]]:
        log_weights = self._log_prior + self._evidence
        weights = np.exp(log_weights - log_weights.max())
        weights /= weights.sum()
        return self._best.dot(weights).tolist(), self._factors.dot(weights).tolist()


class Calibration:
    """Corrects one client's chances, by curves that it fits to the committed tokens."""

    def __init__(self) -> None:
        self._own = _Curve(Tuning.SCALES, Tuning.SCALE_PRIORS, Tuning.CLIENT_MEMORY)
        self._by_run = [_Curve((1,), (1,), Tuning.RUN_MEMORY) for _ in (0, *Tuning.RUN_BOUNDS)]

    def fork(self) -> Self:
        """Return one for a new client, which shares the curves by run with this one."""
        forked = copy.copy(self)
        forked._own = _Curve(Tuning.SCALES, Tuning.SCALE_PRIORS, Tuning.CLIENT_MEMORY)
        return forked

    def correct_device(self, stated: Chances) -> Chances:
        corrected = self._own.apply(_at_most_certain(stated.values()))
        return dict(zip(stated, corrected, strict=True))

    def chances(self, parent: Node) -> list[float]:
        """Return the chance of each child of `parent`."""
        return self._after(parent).apply(_pooled_chances(parent))

    def observe(self, parent: Node, *tokens: int) -> None:
        """Learn that the target picked `tokens` after `parent`."""
        for node, token in parent.verdicts(tokens):
            pooled = zip(node.children, _pooled_chances(node), strict=True)
            if kept := {guess: one for guess, one in pooled if one >= Tuning.MIN_SHARED_CHANCE}:
                self._after(node).observe([*kept.values()], _index([*kept], token))
            if stated := node.guesses.get(DEVICE):
                self._own.observe(_at_most_certain(stated.values()), _index([*stated], token))

    def _after(self, parent: Node) -> _Curve:
        return self._by_run[bisect(Tuning.RUN_BOUNDS, parent.run)]


def _index(items: Sequence[int], item: int) -> int | None:
    return items.index(item) if item in items else None


def _pooled_chances(parent: Node) -> list[float]:
    return _at_most_certain([child.chance for child in parent.children.values()])


def _at_most_certain(chances: Collection[float]) -> list[float]:
    """At most one child comes true, so siblings cannot have more than certainty between them."""
    total = sum(chances)
    return [one / total for one in chances] if total > 1 else list(chances)


def _level(chance: float) -> int:
    return min(int(chance * _LEVELS), _LEVELS - 1)
