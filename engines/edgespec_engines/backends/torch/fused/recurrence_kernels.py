"""Triton kernels that take all walks of a pass through one recurrent layer, in one launch.

A program follows one walk's route with a strip of the state in its registers. So the state is read
once and written once, however many nodes there are. `states/walk.py` describes the tables.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from edgespec_engines.states import recurrence
from edgespec_engines.states.recurrence import Convolution, Recurrence
from edgespec_engines.states.walk import Move

_MARK, _RETURN = tl.constexpr(Move.MARK.value), tl.constexpr(Move.RETURN.value)
_EPSILON = tl.constexpr(recurrence.LENGTH_EPSILON)
_STRIP_CHANNELS, _STRIP_VALUES = 128, 16


def recur(
    kind: Recurrence,
    layer: int,
    walks: Tensor,
    steps: Tensor,
    inputs: Tensor,
    weights: Tensor | None,
) -> Tensor:
    """From `[rows, inputs]` to `[rows, outputs]`. Rows that no step names come out as zeros."""
    outputs = inputs.new_zeros(len(inputs), kind.num_outputs)
    shared = walks, walks.stride(0), steps, steps.stride(0), layer, inputs.contiguous(), outputs
    with torch.cuda.device(inputs.get_device()):
        if isinstance(kind, Convolution):
            assert weights is not None
            convolve[len(walks), triton.cdiv(kind.num_channels, _STRIP_CHANNELS)](
                *(*shared, weights.contiguous(), *kind),
                PADDED_LENGTH=triton.next_power_of_2(kind.length),
                STRIP=_STRIP_CHANNELS,
                num_warps=1,
            )
        else:
            scan[len(walks), kind.num_heads, triton.cdiv(kind.value_size, _STRIP_VALUES)](
                *(*shared, *kind),
                PADDED_KEY_SIZE=triton.next_power_of_2(kind.key_size),
                STRIP=_STRIP_VALUES,
                num_warps=1,
            )
    return outputs


@triton.jit
def _read_walk(walk: tl.tensor, like: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    first, end = tl.load(walk).to(tl.int32), tl.load(walk + 1).to(tl.int32)
    return first, end, tl.load(walk + 2).to(like.dtype)


@triton.jit
def _take(
    step: tl.tensor, layer: tl.tensor, inputs: tl.tensor, offsets: tl.tensor, is_input: tl.tensor,
    INPUTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load some of a step's inputs: from its record, or from its row and then into its record."""
    row, address = tl.load(step), tl.load(step + 2)
    record = address.to(inputs.dtype) + layer * INPUTS
    taken = tl.load(tl.where(row < 0, record, inputs + row * INPUTS) + offsets, is_input, other=0.0)
    tl.store(record + offsets, taken, is_input & (row >= 0) & (address != 0))
    return taken


@triton.jit
def _move(step: tl.tensor, state: tl.tensor, mark: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    move = tl.load(step + 1)
    return tl.where(move == _RETURN, mark, state), tl.where(move == _MARK, state, mark)


@triton.jit(do_not_specialize=["layer"])
def convolve(
    walks: tl.tensor, WALK_STRIDE: tl.constexpr, steps: tl.tensor, STEP_STRIDE: tl.constexpr,
    layer: tl.tensor, inputs: tl.tensor, outputs: tl.tensor,
    weights: tl.tensor, CHANNELS: tl.constexpr, LENGTH: tl.constexpr,
    PADDED_LENGTH: tl.constexpr, STRIP: tl.constexpr,
) -> None:  # fmt: skip
    """See `Convolution`. Here the state is the whole window, whose oldest input is not saved."""
    first, end, start = _read_walk(walks + tl.program_id(0) * WALK_STRIDE, inputs)
    if first == end:
        return
    channels, taps = tl.program_id(1) * STRIP + tl.arange(0, STRIP), tl.arange(0, PADDED_LENGTH)
    is_channel, taps = channels < CHANNELS, taps[:, None]
    is_tap = (taps < LENGTH) & is_channel[None, :]
    factors = tl.load(weights + channels[None, :] * LENGTH + taps, is_tap, other=0.0).to(tl.float32)
    cells = (layer * (LENGTH - 1) + taps - 1) * CHANNELS + channels[None, :]
    state = tl.load(start + cells, is_tap & (taps > 0), other=0.0)
    mark = state
    for index in range(first, end):
        step = steps + index * STEP_STRIDE
        state, mark = _move(step, state, mark)
        for tap in tl.static_range(1, LENGTH):
            state = tl.where(taps == tap - 1, tl.sum(tl.where(taps == tap, state, 0.0), 0), state)
        newest = _take(step, layer, inputs, channels, is_channel, CHANNELS)
        state = tl.where(taps == LENGTH - 1, newest[None, :], state)
        row, save = tl.load(step), tl.load(step + 3)
        output = tl.sum(state * factors, 0)
        tl.store(outputs + row * CHANNELS + channels, output, is_channel & (row >= 0))
        if save != 0:
            tl.store(save.to(inputs.dtype) + cells, state, is_tap & (taps > 0))


@triton.jit(do_not_specialize=["layer"])
def scan(
    walks: tl.tensor, WALK_STRIDE: tl.constexpr, steps: tl.tensor, STEP_STRIDE: tl.constexpr,
    layer: tl.tensor, inputs: tl.tensor, outputs: tl.tensor,
    KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, HEADS: tl.constexpr, VALUE_SIZE: tl.constexpr,
    IS_DELTA: tl.constexpr, NORMALISES: tl.constexpr, PADDED_KEY_SIZE: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:  # fmt: skip
    """See `Scan`. The strip is some values of one head, which do not depend on its others."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    VALUES: tl.constexpr = HEADS * VALUE_SIZE
    INPUTS: tl.constexpr = 2 * KEYS + VALUES + 2 * HEADS
    first, end, start = _read_walk(walks + tl.program_id(0) * WALK_STRIDE, inputs)
    if first == end:
        return
    head, dims = tl.program_id(1), tl.arange(0, PADDED_KEY_SIZE)
    columns = tl.program_id(2) * STRIP + tl.arange(0, STRIP)
    is_key, is_value = dims < KEY_SIZE, columns < VALUE_SIZE
    keys, values = head // (HEADS // KEY_HEADS) * KEY_SIZE + dims, head * VALUE_SIZE + columns
    cells = ((layer * HEADS + head) * KEY_SIZE + dims[:, None]) * VALUE_SIZE + columns[None, :]
    is_cell = is_key[:, None] & is_value[None, :]
    state = tl.load(start + cells, is_cell, other=0.0)
    mark = state
    for index in range(first, end):
        step = steps + index * STEP_STRIDE
        query = _take(step, layer, inputs, keys, is_key, INPUTS)
        key = _take(step, layer, inputs, KEYS + keys, is_key, INPUTS)
        value = _take(step, layer, inputs, 2 * KEYS + values, is_value, INPUTS)
        log_decay = _take(step, layer, inputs, 2 * KEYS + VALUES + head, head < HEADS, INPUTS)
        rate = _take(step, layer, inputs, INPUTS - HEADS + head, head < HEADS, INPUTS)
        state, mark = _move(step, state, mark)
        state *= tl.exp(log_decay)
        if NORMALISES:
            query *= tl.rsqrt((tl.sum(query * query) + _EPSILON) * KEY_SIZE)
            key *= tl.rsqrt(tl.sum(key * key) + _EPSILON)
        if IS_DELTA:
            value -= tl.sum(key[:, None] * state, 0)
        state += key[:, None] * (rate * value)[None, :]
        row, save = tl.load(step), tl.load(step + 3)
        output = tl.sum(query[:, None] * state, 0)
        tl.store(outputs + row * VALUES + values, output, is_value & (row >= 0))
        if save != 0:
            tl.store(save.to(inputs.dtype) + cells, state, is_cell)
