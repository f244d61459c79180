"""The sampling rule for all rows of a pass at once, on the device that has their logits.

`edgespec_protocols.sampling.sampler` defines the rule, and the tests hold this to it.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from edgespec_engines.interface import Output, SequenceInput
from edgespec_protocols.sampling import noise
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.sampling.sampler import Logits, Sampler


class _DevicePass:
    """All rows of a pass, whose best tokens are fetched once for all its requests."""

    def __init__(self, logits: Tensor, tokens: list[int]) -> None:
        self.logits, self.tokens = logits, tokens
        self._best: dict[int, tuple[NDArray[np.intp], Logits]] = {}

    def best(self, count: int) -> tuple[NDArray[np.intp], Logits]:
        if count not in self._best:
            values, tokens = self.logits.topk(count)
            self._best[count] = tokens.cpu().numpy(), values.float().cpu().numpy()
        return self._best[count]


class _DeviceOutput:
    """An `Output` whose tokens are picked already. Logits reach the host only if asked for."""

    def __init__(self, whole: "_DevicePass", rows: "slice[int, int, None]") -> None:
        self._whole, self._rows = whole, rows

    @cached_property
    def logits(self) -> Logits:
        return self._whole.logits[self._rows].float().cpu().numpy()

    def pick(self, row: int) -> int:
        return self._whole.tokens[self._rows.start + row]

    def best(self, count: int) -> tuple[NDArray[np.intp], Logits]:
        tokens, logits = self._whole.best(count)
        return tokens[self._rows], logits[self._rows]


def pick_on_device(inputs: Sequence[SequenceInput], logits: Tensor) -> list[Output]:
    """Give each input its rows of a pass's logits, with a token picked from each."""
    rows = [(seq_input, row) for seq_input in inputs for row in range(seq_input.num_outputs)]
    tokens = logits.argmax(-1)
    samplers = {
        index: seq_input.sampler
        for index, (seq_input, _) in enumerate(rows)
        if seq_input.sampler and not _takes_best(seq_input.sampler.options)
    }
    if samplers:
        replies = [
            seq_input.reply_at(row) for seq_input, row in (rows[index] for index in samplers)
        ]
        indices = torch.tensor(list(samplers), device=logits.device)
        tokens[indices] = _sample(logits[indices].double(), list(samplers.values()), replies)
    whole = _DevicePass(logits, tokens.tolist())  # the one time that a pass waits for the device
    starts = accumulate((seq_input.num_outputs for seq_input in inputs), initial=0)
    return [_DeviceOutput(whole, slice(*bounds)) for bounds in pairwise(starts)]


def _takes_best(options: Options) -> bool:
    return not (options.temperature or options.has_penalties or options.logit_bias)


def _sample(scores: Tensor, samplers: list[Sampler], replies: list[list[int]]) -> Tensor:
    options = [sampler.options for sampler in samplers]
    if any(one.logit_bias for one in options):
        tokens, biases = zip(*((one.biased_tokens, one.biases) for one in samplers), strict=True)
        scores = scores + _count(tokens, scores, np.concatenate(biases))
    if any(one.has_penalties for one in options):
        scores = _penalize(scores, samplers, replies)
    states = [
        noise.noise_state(one.key, len(reply)) for one, reply in zip(samplers, replies, strict=True)
    ]
    perturbed = scores + _column(options, "temperature", scores) * _gumbel(states, scores)
    return perturbed.masked_fill(scores < _cutoff(scores, options), -torch.inf).argmax(-1)


def _penalize(scores: Tensor, samplers: list[Sampler], replies: list[list[int]]) -> Tensor:
    options = [sampler.options for sampler in samplers]
    counts = _count(replies, scores)
    repeated = counts + _count([sampler.prompt_tokens for sampler in samplers], scores) > 0
    repetition = torch.where(repeated, _column(options, "repetition_penalty", scores), 1)
    scores = scores * torch.where(scores > 0, 1 / repetition, repetition)
    presence = _column(options, "presence_penalty", scores) * (counts > 0)
    return scores - (presence + _column(options, "frequency_penalty", scores) * counts)


def _cutoff(scores: Tensor, options: list[Options]) -> Tensor:
    """Return each row's lowest score that passes top-k, top-p and min-p."""
    # A greedy row keeps its best token under any cutoff, so any temperature will do for it.
    temperature = _column(options, "temperature", scores)
    temperature = torch.where(temperature > 0, temperature, 1)
    best = scores.amax(-1, keepdim=True)
    cutoff = best + temperature * _column(options, "min_p", scores).log()
    if any(one.top_k or one.top_p < 1 for one in options):
        size, ranked = scores.shape[1], scores.sort(descending=True).values
        top_k, top_p = _column(options, "top_k", scores).long(), _column(options, "top_p", scores)
        by_k = ranked.gather(1, torch.where(top_k > 0, top_k.clamp(max=size), size) - 1)
        mass = (torch.exp((ranked - best) / temperature) * (ranked >= by_k)).cumsum(-1)
        by_p = ranked.gather(1, torch.searchsorted(mass, top_p * mass[:, -1:]).clamp(max=size - 1))
        cutoff = cutoff.maximum(torch.where(top_p < 1, by_p, by_k))
    return cutoff


def _gumbel(states: list[int], like: Tensor) -> Tensor:
    """torch has little arithmetic for uint64, but int64 wraps around to the same bits."""
    starts = torch.tensor([[_signed(state)] for state in states], device=like.device)
    z = starts + torch.arange(1, like.shape[1] + 1, device=like.device) * _signed(noise.INCREMENT)
    for shift, multiplier in noise.ROUNDS:
        z = (z ^ _shift(z, shift)) * _signed(multiplier)
    bits = _shift(z ^ _shift(z, noise.LAST_SHIFT), 32)
    return -torch.log(-torch.log1p((bits.double() + 0.5) * -(2.0**-32)))


def _signed(bits: int) -> int:
    return bits - 2**64 if bits >= 2**63 else bits


def _shift(z: Tensor, count: int) -> Tensor:
    return (z >> count) & ((1 << (64 - count)) - 1)


def _column(options: list[Options], name: str, like: Tensor) -> Tensor:
    return like.new_tensor([[getattr(one, name)] for one in options])


def _count(rows: Sequence[ArrayLike], like: Tensor, weights: ArrayLike | None = None) -> Tensor:
    """Return how often each row has each token, or the sum of their weights."""
    offsets = np.concatenate(
        [np.asarray(tokens, np.int64) + row * like.shape[1] for row, tokens in enumerate(rows)]
    )
    indices = torch.from_numpy(offsets).to(like.device)
    added = like.new_ones(len(offsets)) if weights is None else like.new_tensor(weights)
    return like.new_zeros(like.numel()).index_add_(0, indices, added).view_as(like)
