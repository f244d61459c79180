"""How long a pass takes by its number of tokens, and so how many are worth putting in."""

import math
from collections.abc import Mapping

import numpy as np

from edgespec_protocols.draft.tuning import CostTuning as Tuning


class PassCost:
    """A cost curve that follows the passes it is shown.

    Curves have steps and plateaus, so every size has its own entry. A slow pass mostly means a
    longer context or a busy machine, which slows all sizes; the rest is charged to its own size.
    """

    def __init__(self, seconds_by_size: Mapping[int, float], max_size: int | None = None) -> None:
        """Past the largest size given, the curve goes on at the slope of its second half."""
        sizes, seconds = zip(*sorted(seconds_by_size.items()), strict=True)
        self.max_size: int = max_size or sizes[-1]
        self._sizes = np.arange(1, self.max_size + 1)
        slope = (seconds[-1] - np.interp(sizes[-1] / 2, sizes, seconds)) / (sizes[-1] / 2)
        beyond = np.maximum(self._sizes - sizes[-1], 0)
        self._seconds = np.interp(self._sizes, sizes, seconds) + slope * beyond
        self._unshaped = self._seconds.copy()
        """As it would be if only the drift had moved it."""

    def seconds(self, size: int) -> float:
        return float(self._seconds[size - 1])

    def table(self, max_size: int) -> tuple[float, ...]:
        """Return the seconds of each size from 1 on."""
        return tuple(self._seconds[:max_size].tolist())

    def marginal_seconds(self, size: int) -> float:
        """Return the least that further tokens cost each, for any number of them."""
        extra = self._seconds[size:] - self._seconds[size - 1]
        return max(float((extra / self._sizes[: len(extra)]).min(initial=math.inf)), 0)

    def size_within(self, seconds: float) -> int:
        """Return the largest size that takes no longer, or 0."""
        return int(self._sizes[self._seconds <= seconds].max(initial=0))

    def observe(self, size: int, seconds: float) -> None:
        """Correct the curve by a pass that has just run. One stall moves it only a little."""
        error = math.log(min(max(seconds / self.seconds(size), 0.5), 2))
        is_near = np.abs(self._sizes - size) <= Tuning.NEIGHBOURHOOD * size
        self._unshaped *= math.exp(error * Tuning.DRIFT_RATE)
        self._seconds *= np.exp(error * (Tuning.DRIFT_RATE + Tuning.SHAPE_RATE * is_near))
        bounds = self._unshaped / Tuning.MAX_RESHAPING, self._unshaped * Tuning.MAX_RESHAPING
        self._seconds = np.minimum(np.maximum(self._seconds, bounds[0]), bounds[1])
