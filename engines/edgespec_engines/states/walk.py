"""What one sequence's recurrent layers do in a pass, in plain numbers.

A node's state follows from its parent's, so a pass walks the tree from the trunk's state. No node's
state is kept. Its inputs are, as a *record*, from which a later pass replays it if it is accepted
or gets children.
"""

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

State = Sequence[Any]
"""For each stage, an array `[layers, *state_shape]`."""

REPLAYED = -1


class Record(NamedTuple):
    """Where one node's inputs are kept."""

    arrays: Sequence[Any]
    """For each stage, `[layers, nodes, inputs]`, with the other nodes of its pass."""
    place: int


class Step(NamedTuple):
    """One token's way through a recurrence."""

    parent: int
    """The step that it follows, or -1 for the walk's start."""
    row: int
    """The row of the pass with its inputs and its output, or `REPLAYED`."""
    record: Record | None = None
    """Where a replayed step reads its inputs, and where a new node leaves them."""
    save: State | None = None
    """Where the state after it goes. That may be the walk's start."""


class Walk(NamedTuple):
    """The steps of one sequence, parents first: the trunk's, and then the nodes' below them."""

    start: State
    steps: list[Step]
    num_trunk_steps: int


class Move(IntEnum):
    """What a kernel does before a step. It holds just two states: its own, and a mark."""

    ON = 0
    MARK = 1
    """The mark becomes a copy of the state."""
    RETURN = 2
    """The state becomes a copy of the mark."""


def route(walk: Walk) -> Iterator[tuple[Step, Move]]:
    """Yield the steps in an order for which two states are enough.

    The mark moves down the largest branch, and each leaf beside that is reached from the mark anew.
    Side branches are small, so few steps come twice.
    """
    steps, fork = walk.steps, walk.num_trunk_steps - 1
    yield from ((step, Move.ON) for step in steps[: fork + 1])
    # For each step, the ways from it down to each of its leaves.
    ways: dict[int, list[list[int]]] = {}
    children: dict[int, list[int]] = {}
    for index in reversed(range(fork + 1, len(steps))):
        below = [way for child in children.get(index, ()) for way in ways[child]]
        ways[index] = [[index, *way] for way in below or [[]]]
        children.setdefault(steps[index].parent, []).append(index)
    while fork in children:
        *others, fork = sorted(children[fork], key=lambda child: sum(map(len, ways[child])))
        move = Move.MARK if others else Move.ON
        for first, *rest in [*(way for child in others for way in ways[child]), [fork]]:
            yield steps[first], move
            yield from ((steps[index], Move.ON) for index in rest)
            move = Move.RETURN


class Tables(NamedTuple):
    """The walks of a pass, as the C++ and Triton kernels read them."""

    walks: NDArray[np.int64]
    """`[walks, stages, 3]`: the first step, the end, and the address of the start."""
    steps: NDArray[np.int64]
    """`[steps, stages, 4]`: the row, the move, and the addresses of record and save, or 0."""


def tabulate(walks: Sequence[Walk], num_stages: int, address: Callable[[Any], int]) -> Tables:
    """A node's record must lie in one piece, layer after layer."""
    spans, entries, stages = [], list[list[tuple[int, ...]]](), range(num_stages)

    def entry(step: Step, move: Move, stage: int) -> tuple[int, ...]:
        record = address(step.record.arrays[stage][0, step.record.place]) if step.record else 0
        return step.row, move, record, address(step.save[stage]) if step.save else 0

    for walk in walks:
        first = len(entries)
        entries += ([entry(*one, stage) for stage in stages] for one in route(walk))
        spans.append([(first, len(entries), address(state)) for state in walk.start])
    return Tables(
        np.array(spans, np.int64).reshape(len(spans), num_stages, 3),
        np.array(entries, np.int64).reshape(len(entries), num_stages, 4),
    )
