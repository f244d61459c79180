"""The outputs of a pass whose logits stay on their device. Only a few numbers of each row leave.

All rows are ranked at once, under the masks that their inputs expect, so the host waits just once.
It waits again only for a row that is then asked for under another mask, and once for all rows whose
cutoffs lie beyond their shortlists, if any of those is asked for.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, islice, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edgespec_engines.backends.torch.ranking import Query, Ranked, best_in_order, rank, upload
from edgespec_engines.interface import Output, SequenceInput
from edgespec_protocols.sampling.mask import TokenMask
from edgespec_protocols.sampling.options import MAX_LOGPROBS
from edgespec_protocols.sampling.scores import Candidates, Logits, LogProbabilities, Tokens

SHORTLIST_WIDTH = 1024
"""Judged. Top-p seldom keeps more tokens, and a card sorts so few in one step."""
MAX_LOGITS_AT_ONCE = 2**23
"""Ranking takes up to 66 bytes for each, and the KV cache leaves a card little."""


class _Job(NamedTuple):
    """Rows that are ranked together."""

    num_tokens: int
    width: int | None


class _Answer(NamedTuple):
    """One row's best tokens, as they have come from the device."""

    tokens: list[int]
    scores: NDArray[np.float64]
    is_sure: bool


class _Report(NamedTuple):
    """What gives the log-probabilities of one row."""

    log_total: float
    tokens: list[int]
    """The likeliest, and then the row's pick."""
    logits: NDArray[np.float64]


class _DevicePass:
    """All rows of a pass. Whatever one request asks of them is fetched for all at once."""

    def __init__(self, inputs: Sequence[SequenceInput], logits: Tensor) -> None:
        self.logits = logits
        self._owners = [one for one in inputs for _ in range(one.num_outputs)]
        self._best: dict[int, tuple[Tokens, Logits]] = {}
        greedy = logits.argmax(-1)
        # The device is still busy with the pass while the masks are found.
        queries = enumerate(query for one in inputs for query in _queries_of(one))
        self._queries = {row: query for row, query in queries if query}
        self._answers: dict[int, _Answer] = {}
        self._answer(self._queries, SHORTLIST_WIDTH)
        self._greedy: list[int] = greedy.tolist()

    def pick(self, row: int, allowed: TokenMask | None) -> int:
        if allowed is None and row not in self._queries:
            return self._greedy[row]
        self._expect(row, allowed)
        if not self._answers[row].is_sure:
            unsure = [one for one, answer in self._answers.items() if not answer.is_sure]
            self._answer(unsure, self.logits.shape[1])
        return self._answers[row].tokens[0]

    def candidates(self, row: int, allowed: TokenMask | None) -> Candidates:
        """They are only guesses, so those in the shortlist will do."""
        self._expect(row, allowed)
        tokens, scores, _ = self._answers[row]
        count = np.count_nonzero(scores > -math.inf)
        return Candidates(tokens[:count], scores[:count])

    def best(self, count: int) -> tuple[Tokens, Logits]:
        if count not in self._best:
            values, tokens = self.logits.topk(count)
            (best,) = _fetch([torch.hstack((tokens, values.double()))])
            self._best[count] = best[:, :count].astype(np.intp), best[:, count:].astype(np.float32)
        return self._best[count]

    def log_probabilities(self, row: int, token: int, count: int) -> LogProbabilities:
        log_total, tokens, logits = self._reported[row]
        logit = logits[tokens.index(token)] if token in tokens else self.logits[row, token].item()
        count = min(count, int(np.count_nonzero(logits[:-1] > -math.inf)))
        likeliest = Candidates(tokens[:count], logits[:count] - log_total)
        return LogProbabilities(float(logit - log_total), likeliest)

    @cached_property
    def _reported(self) -> dict[int, _Report]:
        samplers = enumerate(one.sampler for one in self._owners)
        rows = [row for row, one in samplers if one and one.options.logprobs is not None]
        parts = zip(*map(self._report, self._chunks(rows)), strict=True)
        log_totals, ids, values = _fetch([torch.cat(part) for part in parts])
        reports = map(_Report, log_totals.tolist(), ids.astype(int).tolist(), values)
        return dict(zip(rows, reports, strict=True))

    def _report(self, rows: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the fields of a `_Report` for each row."""
        logits, answers = self.logits[upload(rows, self.logits)], self._answers
        picks = [answers[row].tokens[:1] if row in answers else [self._greedy[row]] for row in rows]
        best = best_in_order(logits, min(MAX_LOGPROBS, logits.shape[1]))
        tokens = torch.hstack((best, upload(picks, logits)))
        return logits.double().logsumexp(-1), tokens, logits.gather(1, tokens)

    def _expect(self, row: int, allowed: TokenMask | None) -> None:
        """Rank a row anew, unless that has been done under this very mask."""
        query = self._queries.get(row)
        assert query is not None, "an input must say if its rows are to be masked"
        if query.allowed != allowed:
            self._queries[row] = query._replace(allowed=allowed)
            self._answer([row], SHORTLIST_WIDTH)

    def _answer(self, rows: Iterable[int], width: int) -> None:
        jobs, parts = defaultdict[_Job, list[int]](list), list[Tensor]()
        for row in rows:
            jobs[_job_for(self._owners[row], width)].append(row)
        chunks = [(job, chunk) for job, some in jobs.items() for chunk in self._chunks(some)]
        for job, some in chunks:
            logits = self.logits[upload(some, self.logits)]
            parts += rank(logits, [self._queries[row] for row in some], *job)
        fetched = iter(_fetch(parts))
        for _, some in chunks:
            tokens, scores, is_sure = islice(fetched, len(Ranked._fields))
            answers = map(_Answer, tokens.astype(int).tolist(), scores, map(bool, is_sure.flat))
            self._answers.update(zip(some, answers, strict=True))

    def _chunks(self, rows: list[int]) -> list[list[int]]:
        size = max(MAX_LOGITS_AT_ONCE // self.logits.shape[1], 1)
        return [rows[start : start + size] for start in range(0, len(rows), size)]


class _DeviceOutput:
    """An `Output` whose rows are ranked already."""

    def __init__(self, whole: _DevicePass, rows: "slice[int, int, None]") -> None:
        self._whole, self._rows = whole, rows

    @cached_property
    def logits(self) -> Logits:
        return self._whole.logits[self._rows].float().cpu().numpy()

    def pick(self, row: int, allowed: TokenMask | None = None) -> int:
        return self._whole.pick(self._rows.start + row, allowed)

    def candidates(self, row: int, allowed: TokenMask | None = None) -> Candidates:
        return self._whole.candidates(self._rows.start + row, allowed)

    def log_probabilities(self, row: int, token: int, count: int) -> LogProbabilities:
        return self._whole.log_probabilities(self._rows.start + row, token, count)

    def best(self, count: int) -> tuple[Tokens, Logits]:
        tokens, logits = self._whole.best(count)
        return tokens[self._rows], logits[self._rows]


def pick_on_device(inputs: Sequence[SequenceInput], logits: Tensor) -> list[Output]:
    """Give each input its rows of a pass's logits, each ranked by the input's sampler."""
    whole = _DevicePass(inputs, logits)
    starts = accumulate((seq_input.num_outputs for seq_input in inputs), initial=0)
    return [_DeviceOutput(whole, slice(*bounds)) for bounds in pairwise(starts)]


def _queries_of(seq_input: SequenceInput) -> Iterator[Query | None]:
    """Yield one for each row, or None if the best logit is all that can be asked of it."""
    sampler, ranking, allowed_at = seq_input.sampler, seq_input.ranking, seq_input.allowed_at
    if sampler is None or (sampler.takes_best and not ranking and not allowed_at):
        yield from [None] * seq_input.num_outputs
        return
    has_penalties, reach = sampler.options.has_penalties, (ranking or sampler).reach
    reply = np.fromiter(seq_input.reply if has_penalties else (), np.intp)
    for row in range(seq_input.num_outputs):
        path = seq_input.path_to(row)
        whole = np.concatenate((reply, path)) if has_penalties and path else reply
        allowed = allowed_at(row) if allowed_at else None
        yield Query(sampler, len(seq_input.reply) + len(path), whole, allowed, reach)


def _job_for(seq_input: SequenceInput, width: int) -> _Job:
    """With no cutoff, the noise could lift any token to the top, and a shortlist would not do."""
    if seq_input.ranking:
        return _Job(seq_input.ranking.num_tokens, width)
    assert seq_input.sampler is not None
    options = seq_input.sampler.options
    is_cut = options.temperature == 0 or options.top_k or options.top_p < 1 or options.min_p
    return _Job(1, width if is_cut else None)


def _fetch(tensors: Sequence[Tensor]) -> list[NDArray[np.float64]]:
    """Bring them to the host in one copy. float64 holds any token id and any logit exactly."""
    if not tensors:
        return []
    flat = torch.cat([one.double().flatten() for one in tensors]).cpu().numpy()
    pieces = np.split(flat, [*accumulate(one.numel() for one in tensors[:-1])])
    return [piece.reshape(one.shape) for piece, one in zip(pieces, tensors, strict=True)]
