"""The sampling rule for many rows at once, in tensors. Nothing here reads a result.

`edgespec_protocols.sampling.sampler` defines the rule, and the tests hold this to it.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn.functional import pad

from edgespec_protocols.sampling import noise
from edgespec_protocols.sampling.mask import TokenMask
from edgespec_protocols.sampling.sampler import Reply, Sampler


class Query(NamedTuple):
    """What the rule needs to know of one row, besides its logits."""

    sampler: Sampler
    position: int
    """The length of the reply that the row continues."""
    reply: Reply
    """That reply, if the sampler has penalties."""
    allowed: TokenMask | None
    reach: float


class Ranked(NamedTuple):
    """The best tokens of some rows. A score of -inf means that no further token passes."""

    tokens: Tensor
    """`[rows, count]`"""
    scores: Tensor
    """With their noise."""
    is_sure: Tensor
    """`[rows, 1]`. False where a token beyond the shortlist may pass the cutoffs."""


class _Settings(NamedTuple):
    """`[rows, 1]` of each."""

    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    reach: Tensor
    """That of the query, or what min-p leaves of it."""


def rank(logits: Tensor, queries: Sequence[Query], count: int, width: int | None) -> Ranked:
    """As `Sampler.rank`, among the best `width` scores of each row of `[rows, vocab]`.

    With no width, all tokens get noise and none is ranked, so top-k and top-p are left out.
    """
    scores = _score(logits, queries)
    settings = _Settings(*_columns([_settings_of(query) for query in queries], scores))
    if width is None:
        tokens = torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
        cutoff = scores.amax(-1, keepdim=True) - settings.reach
        is_sure = torch.ones_like(cutoff, dtype=torch.bool)
    else:
        ranked, tokens = scores.topk(min(width, scores.shape[1]))
        has_top_p = any(query.sampler.options.top_p < 1 for query in queries)
        cutoff, is_sure = _cutoff(scores, ranked, settings, has_top_p=has_top_p)
        tokens, order = tokens.sort()  # so that a tie goes to the lowest id
        scores = ranked.gather(1, order)
    perturbed = scores + settings.temperature * _gumbel(queries, tokens)
    perturbed.masked_fill_(scores < cutoff, -math.inf)
    if count == 1:
        places = perturbed.argmax(-1, keepdim=True)
    else:
        places = perturbed.sort(descending=True, stable=True).indices[:, :count]
    return Ranked(tokens.gather(1, places), perturbed.gather(1, places), is_sure)


def apply_masks(logits: Tensor, masks: Sequence[TokenMask | None]) -> Tensor:
    """Return `[rows, vocab]` with -inf for each token that its row's mask does not allow."""
    if not any(masks):
        return logits
    size, numbers = logits.shape[1], dict[TokenMask | None, int]()
    rows = [numbers.setdefault(mask, len(numbers)) for mask in masks]  # most recur
    everything = np.full((size + 7) // 8, 255, np.uint8)
    packed = upload([mask.bytes_for(size) if mask else everything for mask in numbers], logits)
    bits = packed[:, :, None] & upload(1 << np.arange(8, dtype=np.uint8), logits)
    return logits.masked_fill((bits == 0).flatten(1)[upload(rows, logits), :size], -math.inf)


def best_in_order(logits: Tensor, count: int) -> Tensor:
    """As `best_tokens` for each row. `topk` alone would break ties as it likes."""
    bits = (logits.float() + 0).view(torch.int32).long()  # which makes -0 a 0
    keys = torch.where(bits < 0, bits ^ (2**31 - 1), bits) * 2**32
    return (keys - torch.arange(logits.shape[1], device=logits.device)).topk(count).indices


def upload(values: ArrayLike, beside: Tensor) -> Tensor:
    """Unlike `torch.tensor`, this need not wait for the work that the device has queued."""
    return torch.from_numpy(np.asarray(values)).to(beside.device, non_blocking=True)


def _score(logits: Tensor, queries: Sequence[Query]) -> Tensor:
    """Lists of tokens differ in length, so they are padded with a spare id past the last."""
    samplers, spare = [query.sampler for query in queries], logits.shape[1]
    scores = pad(apply_masks(logits, [query.allowed for query in queries]), (0, 1)).double()
    if any(len(one.biases) for one in samplers):
        tokens = _table([one.biased_tokens for one in samplers], spare, scores).clamp(max=spare)
        scores.scatter_add_(1, tokens, _table([one.biases for one in samplers], 0.0, scores))
    if any(one.options.has_penalties for one in samplers):
        _penalize(scores, queries)
    return scores[:, :spare]


def _penalize(scores: Tensor, queries: Sequence[Query]) -> None:
    """A token that is listed twice is set twice, to the same score."""
    spare, options = scores.shape[1] - 1, [query.sampler.options for query in queries]
    prompts, recent = zip(*(one.sampler.penalized(one.reply) for one in queries), strict=True)
    written = _table(recent, spare, scores).clamp(max=spare)
    factors = [(o.repetition_penalty, o.presence_penalty, o.frequency_penalty) for o in options]
    repetition, presence, frequency = _columns(factors, scores)
    if any(one.repetition_penalty != 1 for one in options):
        repeated = torch.hstack((_table(prompts, spare, scores).clamp(max=spare), written))
        before = scores.gather(1, repeated)
        scores.scatter_(1, repeated, before * torch.where(before > 0, 1 / repetition, repetition))
    if any(one.presence_penalty or one.frequency_penalty for one in options):
        ordered = written.sort().values
        first, end = (torch.searchsorted(ordered, written, right=side) for side in (False, True))
        penalties = presence + frequency * (end - first)
        scores.scatter_(1, written, scores.gather(1, written) - penalties)


def _settings_of(query: Query) -> tuple[float, ...]:
    options, reach = query.sampler.options, query.reach
    if options.temperature == 0:  # the cutoffs do not apply
        return 0, 0, 1, reach
    if options.min_p > 0:
        reach = min(reach, -options.temperature * float(np.log(options.min_p)))
    return options.temperature, options.top_k, options.top_p, reach


def _cutoff(
    scores: Tensor, ranked: Tensor, settings: _Settings, *, has_top_p: bool
) -> tuple[Tensor, Tensor]:
    """Return each row's lowest score that passes, and whether its best scores suffice to tell."""
    size, width, best, last = scores.shape[1], ranked.shape[1], ranked[:, :1], ranked[:, -1:]
    has_k = (settings.top_k > 0) & (settings.top_k < size)
    by_k = ranked.gather(1, torch.where(has_k, settings.top_k.clamp(max=width), width).long() - 1)
    cutoff = torch.where(has_k, by_k, -math.inf).maximum(best - settings.reach)
    is_total_known = torch.ones_like(has_k)
    if has_top_p:
        temperature = torch.where(settings.temperature > 0, settings.temperature, 1)
        sums = (((ranked - best) / temperature).exp() * (ranked >= by_k)).cumsum(-1)
        total = sums[:, -1:]
        if width < size:
            whole = (scores - best).div_(temperature).exp_().sum(-1, keepdim=True)
            total = torch.where(has_k | (last == -math.inf), total, whole)
        places = torch.searchsorted(sums, settings.top_p * total).clamp(max=width - 1)
        cutoff = cutoff.maximum(torch.where(settings.top_p < 1, ranked.gather(1, places), cutoff))
        is_total_known = ~has_k | (by_k > last) | (settings.top_p == 1)
    return cutoff, ((cutoff > last) & is_total_known) | (last == -math.inf) | (width == size)


def _gumbel(queries: Sequence[Query], tokens: Tensor) -> Tensor:
    """torch has little arithmetic for uint64, but int64 wraps around to the same bits."""
    states = [[_signed(noise.noise_state(one.sampler.key, one.position))] for one in queries]
    z = upload(states, tokens) + (tokens + 1) * _signed(noise.INCREMENT)
    for shift, multiplier in noise.ROUNDS:
        z = (z ^ _shift(z, shift)) * _signed(multiplier)
    bits = _shift(z ^ _shift(z, noise.LAST_SHIFT), 32)
    return -torch.log(-torch.log1p((bits.double() + 0.5) * -(2.0**-32)))


def _signed(bits: int) -> int:
    return bits - 2**64 if bits >= 2**63 else bits


def _shift(z: Tensor, count: int) -> Tensor:
    return (z >> count) & ((1 << (64 - count)) - 1)


def _columns(rows: Sequence[Sequence[float]], beside: Tensor) -> tuple[Tensor, ...]:
    return upload(np.array(rows, np.float64), beside)[:, :, None].unbind(1)


def _table(rows: Sequence[Reply | NDArray[Any]], padding: float, beside: Tensor) -> Tensor:
    """Return lists as the rows of a tensor. One that several rows share is sent only once."""
    distinct = {id(row): row for row in rows}
    table = np.full((len(distinct), max(map(len, rows))), padding)
    for line, row in zip(table, distinct.values(), strict=True):
        line[: len(row)] = row
    numbers = {key: number for number, key in enumerate(distinct)}
    return upload(table, beside)[upload([numbers[id(row)] for row in rows], beside)]
