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
from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from edgespec_protocols.draft.pooling import Chances
from edgespec_protocols.draft.tree import DEVICE, Node
from edgespec_server.tuning import CalibrationTuning as Tuning

Table = NDArray[np.float64]

_LEVELS = 256  # as on the wire
_MIN_CHANCE = 1e-3


class _Grid(NamedTuple):
    """Candidate curves. The tables go by the level of the best guess."""

    log_prior: Table
    """`[curves]`"""
    outcomes: Table
    """`[levels, 3, curves]`: its true chance, the factor for its rivals' chances, and 1."""
    log_best: Table
    """`[levels, curves]`: the log-likelihood if it comes true."""


@cache
def _grid(scales: Sequence[float], priors: Sequence[float]) -> _Grid:
    stated = ((np.arange(_LEVELS) + 0.5) / _LEVELS)[:, None]
    settings = np.array([*product(scales, Tuning.TEMPERATURES, Tuning.SHIFTS)])
    scale, temperature, shift = settings.T
    best = 1 / (1 + np.exp(-np.log(stated / (1 - stated)) / temperature - shift))
    prior = np.prod([*product(priors, Tuning.TEMPERATURE_PRIORS, Tuning.SHIFT_PRIORS)], axis=1)
    outcomes = scale * best, scale * (1 - best) / (1 - stated), np.ones_like(best)
    return _Grid(np.log(prior), np.stack(outcomes, 1), _log_likelihood(scale * best))


class _Curve:
    """The posterior mean over a grid of corrections for some rival guesses.

    The best guess's log-odds are divided by a temperature and shifted. The others share what that
    leaves as they shared the rest before, and then all are scaled.
    """

    def __init__(self, scales: Sequence[float], priors: Sequence[float], memory: float) -> None:
        self._grid = _grid(scales, priors)
        self._evidence = np.zeros_like(self._grid.log_prior)
        self._memory = np.array(memory)  # numpy takes longer to multiply by a float
        self._weights: Table | None = None
        self._means: dict[int, tuple[float, float]] = {}
        """Only at the levels that are asked for, since each pass changes the curve."""

    def apply(self, stated: list[float]) -> list[float]:
        level = _level(highest := max(stated))
        best, factor = self._means.get(level) or self._posterior_mean(level)
        if len(stated) == 1:
            return [best if highest else 0]
        chances = [chance if (chance := factor * one) < best else best for one in stated]
        chances[stated.index(highest)] = best if highest else 0
        return chances

    def observe(self, stated: list[float], winner: int | None) -> None:
        """Learn which of some rival guesses came true, if any."""
        level, outcomes = _level(highest := max(stated)), self._grid.outcomes
        if winner is None:
            news = _log_likelihood(np.dot((-1, highest - sum(stated), 1), outcomes[level]))
        elif winner == stated.index(highest):
            news = self._grid.log_best[level]
        else:
            news = _log_likelihood(outcomes[level, 1] * stated[winner])
        self._evidence *= self._memory
        self._evidence += news
        self._weights, self._means = None, {}

    def _posterior_mean(self, level: int) -> tuple[float, float]:
        if self._weights is None:
            log_weights = self._grid.log_prior + self._evidence
            self._weights = np.exp(log_weights - log_weights[log_weights.argmax()])
        best, factor, total = self._grid.outcomes[level].dot(self._weights).tolist()
        mean = self._means[level] = best / total, factor / total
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
        corrected = self._own.apply(_at_most_certain([*stated.values()]))
        return dict(zip(stated, corrected, strict=True))

    def chances(self, parent: Node) -> list[float]:
        """Return the chance of each child of `parent`."""
        return self._after(parent).apply(_pooled_chances(parent))

    def observe(self, parent: Node, *tokens: int, is_shared: bool = True) -> None:
        """Learn that the target picked `tokens` after `parent`, and let all clients learn it."""
        for node, token in parent.verdicts(tokens):
            if is_shared and node.children:
                self._observe_pooled(node, token)
            if stated := node.guesses.get(DEVICE):
                winner = [*stated].index(token) if token in stated else None
                self._own.observe(_at_most_certain([*stated.values()]), winner)

    def _observe_pooled(self, node: Node, token: int) -> None:
        kept: list[float] = []
        winner = None
        for guess, chance in zip(node.children, _pooled_chances(node), strict=True):
            if chance >= Tuning.MIN_SHARED_CHANCE:
                winner = len(kept) if guess == token else winner
                kept.append(chance)
        if kept:
            self._after(node).observe(kept, winner)

    def _after(self, parent: Node) -> _Curve:
        return self._by_run[bisect(Tuning.RUN_BOUNDS, parent.run)]


def _pooled_chances(parent: Node) -> list[float]:
    return _at_most_certain([child.chance for child in parent.children.values()])


def _at_most_certain(chances: list[float]) -> list[float]:
    """At most one child comes true, so siblings cannot have more than certainty between them."""
    total = sum(chances)
    return [one / total for one in chances] if total > 1 else chances


def _level(chance: float) -> int:
    return int(chance * _LEVELS) if chance < 1 else _LEVELS - 1


def _log_likelihood(chances: Table) -> Table:
    return np.log(np.maximum(chances, _MIN_CHANCE))
