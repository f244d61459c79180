"""How long a pass takes by its number of tokens, and so how many are worth putting in."""

import math
import time
from collections.abc import Iterable, Mapping

import numpy as np

from edgespec_engines.interface import Engine, Feed
from edgespec_protocols.tree import DraftTree

_PROFILED_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32)
_MAX_SWEEPS = 4
_HOPELESS_SLOWDOWN = 3  # a pass that much slower than a plain one is hardly ever the best choice

_DRIFT_RATE = 0.25
_SHAPE_RATE = 0.1


class StepCost:
    """A cost curve that follows the passes it is shown.

    Curves have steps and plateaus, so every size has its own entry. A slow pass mostly means a
    longer context or a busy machine, which slows all sizes; the rest is charged to its own size.
    """

    def __init__(self, seconds_by_size: Mapping[int, float]) -> None:
        sizes, seconds = zip(*sorted(seconds_by_size.items()), strict=True)
        self.max_size: int = sizes[-1]
        self._seconds = np.interp(np.arange(1, self.max_size + 1), sizes, seconds)

    def seconds(self, size: int) -> float:
        return float(self._seconds[size - 1])

    def observe(self, size: int, seconds: float) -> None:
        """Correct the curve by a pass that has just run. One stall moves it only a little."""
        error = math.log(min(max(seconds / self.seconds(size), 0.5), 2))
        self._seconds *= math.exp(_DRIFT_RATE * error)
        self._seconds[size - 1] *= math.exp(_SHAPE_RATE * error)

    def best_size(self, gains: Iterable[float]) -> int:
        """Given what each next token would gain, return the size that gains most per second."""
        totals = np.cumsum([gain for _, gain in zip(range(self.max_size), gains, strict=False)])
        return int(np.argmax(totals / self._seconds[: len(totals)])) + 1


def profile(engine: Engine, *, max_size: int, budget_s: float) -> StepCost:
    """Time passes on an empty engine, sweeping the sizes again while the budget lasts."""
    sizes = [size for size in _PROFILED_SIZES if size <= max_size]
    _time_pass(engine, 1)  # the first pass also pages the weights in
    best: dict[int, float] = {}
    deadline = time.perf_counter() + budget_s
    for _ in range(_MAX_SWEEPS):
        for size in sizes:
            best[size] = min(best.get(size, math.inf), _time_pass(engine, size))
            if size >= 4 and best[size] > _HOPELESS_SLOWDOWN * best[1]:
                break
        if time.perf_counter() > deadline:
            break
    # Noise only adds time, and a size that looks too slow would never run to be corrected.
    return StepCost({size: min(s for n, s in best.items() if n >= size) for size in best})


def _time_pass(engine: Engine, size: int) -> float:
    tree = DraftTree()
    nodes = [tree.root]
    for index in range(size - 1):
        nodes.append(tree.add(nodes[index // 2], token=index % 2, confidence=1))
    started = time.perf_counter()
    engine.forward([Feed(0, [0], nodes[1:])])
    elapsed = time.perf_counter() - started
    engine.rewind(0, 0)
    return elapsed
