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
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from edgespec_protocols.draft.pooling import Chances
from edgespec_protocols.draft.tree import DEVICE, Node
from edgespec_server.tuning import CalibrationTuning as Tuning

_LEVELS = 256  # as on the wire
_MIN_CHANCE = 1e-3


@cache
def _grid(scales: Sequence[float], priors: Sequence[float]) -> tuple[NDArray[np.float64], ...]:
    """Return the candidate curves `[curves, levels]`, their logs by level, and their log-priors."""
    stated = (np.arange(_LEVELS) + 0.5) / _LEVELS
    logits = np.log(stated / (1 - stated)) / np.array(Tuning.TEMPERATURES)[:, None, None]
    shifted = 1 / (1 + np.exp(-logits - np.array(Tuning.SHIFTS)[:, None]))
    chances = np.multiply.outer(scales, shifted).reshape(-1, _LEVELS)
    prior = np.einsum("i,j,k->ijk", priors, Tuning.TEMPERATURE_PRIORS, Tuning.SHIFT_PRIORS)
    return chances, np.log(np.maximum(chances.T, _MIN_CHANCE), order="C"), np.log(prior.ravel())


class _Curve:
    """The posterior mean of `scale * sigmoid(logit(stated) / temperature + shift)`, over a grid."""

    def __init__(self, scales: Sequence[float], priors: Sequence[float], memory: float) -> None:
        self._chances, self._log_chances, self._log_prior = _grid(scales, priors)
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
        return _at_most_certain(self._after(parent).apply(_pooled_chances(parent)))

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
