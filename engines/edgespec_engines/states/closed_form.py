"""Walks as a few matrix products, for torch and MLX, where each operation is a call from Python.

Unrolled, a scan's state after a step is its start plus one outer product for each of the step's
ancestors, all decayed. So a step's output is attention over its ancestors, plus a term of the
start, and a whole tree takes as many calls as one token does.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec_engines.states.recurrence import LENGTH_EPSILON, Convolution, Recurrence, Scan
from edgespec_engines.states.walk import REPLAYED, Step, Walk

Array = Any
"""One of torch's or of MLX's. What is used here is spelled alike in both."""

_MAX_TRUNK_STEPS = 64  # of a chunk, whose work grows with the square of its steps


class _Chunk:
    """Some steps of a walk that are computed together, from the state before the first."""

    def __init__(self, walk: Walk, span: range, to_array: Callable[[NDArray[Any]], Array]) -> None:
        self.span, self._to_array = span, to_array
        self._parents = [max(walk.steps[index].parent - span.start, -1) for index in span]
        self.trunk_end = min(walk.num_trunk_steps, span.stop) - span.start - 1
        """The last of its steps that is on the trunk, or -1."""
        self.save = walk.steps[span[self.trunk_end]].save if self.trunk_end >= 0 else None
        sees = np.eye(len(span), dtype=np.float32)
        for index, parent in enumerate(self._parents):
            if parent >= 0:
                sees[index] += sees[parent]
        self.sees, self.identity = to_array(sees), to_array(np.eye(len(span), dtype=np.float32))
        """`[steps, steps]`: 1 for a step itself and its ancestors, and for itself alone."""
        rows, columns = np.indices(sees.shape)
        self.corners = [
            to_array(sees * ((rows ^ columns) >> level == 1))
            for level in range((len(span) - 1).bit_length())
        ]
        """The ancestors, split into the lower left corners of ever larger diagonal blocks."""
        self._taps: dict[int, Array] = {}

    def taps(self, length: int) -> Array:
        """`[steps, length]`: each step's last inputs, among the state's and then the steps'."""
        if length not in self._taps:
            taps = {-1: list(range(-1, length - 1))}
            for index, parent in enumerate(self._parents):
                taps[index] = [*taps[parent][1:], length - 1 + index]
            self._taps[length] = self._to_array(np.array([*taps.values()][1:]))
        return self._taps[length]


class ClosedForm:
    """Takes the walks of one pass through its layers. `xp` is the module torch or mlx.core."""

    def __init__(
        self, xp: Any, to_array: Callable[[NDArray[Any]], Array], walks: Sequence[Walk]
    ) -> None:
        self._xp = xp
        self._walks = [
            (walk, [_Chunk(walk, span, to_array) for span in _spans(walk)]) for walk in walks
        ]

    def run(
        self, kind: Recurrence, stage: int, layer: int, inputs: Array, weights: Array | None
    ) -> Array:
        """From `[rows, inputs]` to `[rows, outputs]`. `weights` are `[channels, length]`."""
        xp, outputs = self._xp, []
        for walk, chunks in self._walks:
            taken, num_replayed = self._take_inputs(walk, stage, layer, inputs)
            state, parts = walk.start[stage][layer], []
            for chunk in chunks:
                some = taken[chunk.span.start : chunk.span.stop]
                if isinstance(kind, Convolution):
                    part, state = _convolve(xp, kind, chunk, state, some, weights)
                else:
                    part, state = _scan(xp, kind, chunk, state, some)
                parts.append(part)
                if chunk.save:
                    chunk.save[stage][layer] = state
            outputs.append(self._join(parts)[num_replayed:])
        return self._join(outputs)

    def _take_inputs(self, walk: Walk, stage: int, layer: int, inputs: Array) -> tuple[Array, int]:
        """Return those of all steps and how many are replayed, and record those of new nodes."""
        replayed = [_recorded(step, stage, layer) for step in walk.steps if step.row == REPLAYED]
        last = walk.steps[-1]
        if last.record:
            last.record.arrays[stage][layer] = inputs[last.row - last.record.place : last.row + 1]
        new = inputs[walk.steps[len(replayed)].row : last.row + 1]
        return self._join([*replayed, new]), len(replayed)

    def _join(self, parts: list[Array]) -> Array:
        return parts[0] if len(parts) == 1 else self._xp.concatenate(parts)


def _recorded(step: Step, stage: int, layer: int) -> Array:
    assert step.record is not None
    return step.record.arrays[stage][layer][step.record.place : step.record.place + 1]


def _spans(walk: Walk) -> Iterator[range]:
    """A chunk ends where a state is saved. The nodes go with the end of the trunk."""
    start = 0
    for end, step in enumerate(walk.steps[: max(walk.num_trunk_steps - 1, 0)], 1):
        if step.save or end - start == _MAX_TRUNK_STEPS:
            yield range(start, end)
            start = end
    yield range(start, len(walk.steps))


def _convolve(
    xp: Any, kind: Convolution, chunk: _Chunk, state: Array, inputs: Array, weights: Array
) -> tuple[Array, Array]:
    """Return each step's output, and the state at the trunk's end."""
    windows = xp.concatenate([state, inputs])[chunk.taps(kind.length)]
    return (windows * weights.T).sum(1), windows[chunk.trunk_end, 1:]


def _scan(xp: Any, kind: Scan, chunk: _Chunk, state: Array, inputs: Array) -> tuple[Array, Array]:
    """Return each step's output, and the state at the trunk's end."""
    num_steps, groups = len(inputs), (kind.num_key_heads, -1)
    bounds = pairwise(accumulate(kind.input_sizes, initial=0))
    sizes = kind.key_size, kind.key_size, kind.value_size, 1, 1
    # Each becomes [key heads, heads that share one or 1, steps, size].
    query, key, value, log_decay, rate = (
        xp.moveaxis(inputs[:, first:end].reshape(num_steps, *groups, size), 0, 2)
        for (first, end), size in zip(bounds, sizes, strict=True)
    )
    if kind.normalises:
        query, key = _to_unit(query) * kind.key_size**-0.5, _to_unit(key)
    start = state.reshape(*groups, kind.key_size, kind.value_size)
    since_start = chunk.sees @ log_decay
    left = xp.exp(since_start)
    decays = xp.exp((since_start - since_start.swapaxes(2, 3)) * chunk.sees) * chunk.sees
    columns = key.swapaxes(2, 3)
    if kind.is_delta:
        unknown = rate * (value - left * (key @ start))
        written = _solve(chunk, rate * decays * (key @ columns), unknown)
    else:
        written = rate * value
    output = left * (query @ start) + (decays * (query @ columns)) @ written
    if end := chunk.trunk_end + 1:
        added = (columns[..., :end] * decays[:, :, end - 1 : end, :end]) @ written[:, :, :end]
        state = (left[:, :, end - 1 : end] * start + added).reshape(kind.state_shape)
    return xp.moveaxis(output, 2, 0).reshape(num_steps, -1), state


def _to_unit(vectors: Array) -> Array:
    return vectors * ((vectors * vectors).sum(-1)[..., None] + LENGTH_EPSILON) ** -0.5


def _solve(chunk: _Chunk, overlaps: Array, unknown: Array) -> Array:
    """Return what each step writes: `unknown`, less its overlap with what its ancestors wrote.

    That is a triangular system, which MLX cannot solve on a GPU. Its inverse is built from that of
    ever larger diagonal blocks, which is stable even if all keys are alike.
    """
    if not chunk.corners:
        return unknown
    inverse = chunk.identity - overlaps * chunk.corners[0]
    for corners in chunk.corners[1:]:
        inverse = inverse - inverse @ (overlaps * corners) @ inverse
    return inverse @ unknown
