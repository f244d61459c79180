"""Running the drafter beside a session: for which reply, how hard, and whether at all.

Decisions are made on the event loop. The drafter itself is touched only in `_step`, off the loop.
"""

import asyncio
import logging
import math
import operator
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import accumulate, compress
from typing import NamedTuple

from edgespec._api.stats import Stats
from edgespec._draft.drafter import Drafter
from edgespec._draft.rest_reasons import Conditions, Fallback
from edgespec._draft.verifier_timing import DraftTiming, VerifierTiming
from edgespec._network.link_estimator import LinkEstimator
from edgespec_protocols.draft.source import DraftContext
from edgespec_protocols.errors import EdgespecError
from edgespec_protocols.wire.block import Block
from edgespec_protocols.wire.messages import Commit, PassReport

logger = logging.getLogger("edgespec")

# The best nodes go first, so a slow verifier or a fast device would only add ever less likely ones.
_MAX_BYTES_PER_PASS = 1900
_MAX_BACKLOG_PASSES = 0.5
_MIN_BACKLOG_S = 0.06  # in which the slowest useful uplink carries one small block
_USELESS_HIT_RATE = 0.15
_JITTER_MARGIN = 0.5  # standard deviations


class Guess(NamedTuple):
    token: int
    piece: bytes
    chance: float


@dataclass(eq=False, slots=True)
class DraftRequest:
    """One reply on one channel."""

    context: DraftContext
    token_ids: list[int]
    stats: Stats
    link: LinkEstimator
    verifier_timing: VerifierTiming
    send: Callable[[Block], int]
    """Returns the bytes that the block took."""
    on_guess: Callable[[], None] = lambda: None
    follows_main_line: bool = False
    """Whether the end of the likeliest line matters more than the next pass."""
    committed_at: float = math.inf
    num_bytes_since_commit: int = 0
    caught_up_at: float = math.inf
    """When the drafter got to the end of the committed tokens, after its start or its last rest."""
    has_model: bool = True
    """False once the draft model has failed on it."""
    guessed: tuple[int, Sequence[Guess]] = (0, ())
    """A position, and the likeliest tokens from there on."""

    def guess(self, min_survival: float = 0) -> str:
        """Return what is left of their text and is that likely, if the reply has kept to it."""
        position, line = self.guessed
        since = self.token_ids[position:]
        if since != [one.token for one in line[: len(since)]]:
            return ""
        rest = line[len(since) :]
        survivals = accumulate((one.chance for one in rest), operator.mul)
        likely = compress(rest, (survival >= min_survival for survival in survivals))
        return b"".join(one.piece for one in likely).decode(errors="ignore")


class DraftController:
    """Drafts for the oldest job, while the others go plainly.

    Only the draft model rests: retrieval costs next to nothing, and sends only what is likely.
    """

    def __init__(self, drafter: Drafter, executor: Executor | None = None, duty: float = 1) -> None:
        """`duty` is the largest share of the time that the draft model may work."""
        self.drafter = drafter
        self.fallback = Fallback()
        self._executor = executor
        self._duty = duty
        # The profile's figure, since no step would correct a later one once the drafter rests.
        self._draft_s = drafter.model.cost.seconds(1) if drafter.model else 0
        self._jobs: list[DraftRequest] = []
        self._begun: DraftRequest | None = None
        self._news = asyncio.Event()

    def begin(self, job: DraftRequest) -> None:
        job.has_model = self.drafter.model is not None
        self._jobs.append(job)
        self._update()

    def commit(self, job: DraftRequest, commit: Commit) -> None:
        now, is_prefill = _now(), job.committed_at == math.inf
        job.token_ids += commit.tokens
        job.committed_at, job.num_bytes_since_commit = now, 0
        if self._jobs and job is self._jobs[0] and not is_prefill:
            job.verifier_timing.observe(commit.report)
            if now - commit.report.seconds - job.link.rtt_s >= job.caught_up_at:
                model, step = self.drafter.model, commit.report
                if self.drafter.retrieval and model and model.chance.hit_rate < _USELESS_HIT_RATE:
                    step = PassReport(
                        step.seconds, step.seconds
                    )  # whatever was gained is retrieval's
                self.fallback.count_pass(step)
        self._update()

    def end(self, job: DraftRequest) -> None:
        if job in self._jobs:
            self._jobs.remove(job)
            self._update()

    def report(self, stats: Stats) -> None:
        if self.drafter.model:
            stats.state, stats.reason = self.fallback.state, self.fallback.reason

    async def run(self) -> None:
        while True:
            await self._news.wait()
            self._news.clear()
            if self._jobs and (self.drafter.retrieval or not self._is_resting(self._jobs[0])):
                await self._work(self._jobs[0])

    def _is_resting(self, job: DraftRequest) -> bool:
        return not job.has_model or self.fallback.state == "resting"

    def _update(self) -> None:
        if not self._jobs:
            return
        first, *others = self._jobs
        if first.has_model and (model := self.drafter.model):
            verifier_timing, link = first.verifier_timing, first.link
            conditions = Conditions(
                draft_s=self._draft_s,
                duty=self._duty,
                hit_rate=model.chance.hit_rate,
                pass_s=verifier_timing.pass_s,
                price=verifier_timing.price,
                is_shared=verifier_timing.is_shared,
                rtt_s=link.rtt_s,
                uplink_bytes_per_s=link.uplink_bytes_per_s,
            )
            self.fallback.update(_now(), conditions)
            self.report(first.stats)
        else:
            first.stats.state, first.stats.reason = "resting", "no draft model"
        if self._is_resting(first):
            first.caught_up_at = math.inf
        for job in others:
            job.stats.state, job.stats.reason = "resting", "another reply"
        self._news.set()

    async def _work(self, job: DraftRequest) -> None:
        started, loop, is_resting = _now(), asyncio.get_running_loop(), self._is_resting(job)
        arguments = job, len(job.token_ids), self._outlook(job), is_resting
        try:
            block = await loop.run_in_executor(self._executor, self._step, *arguments)
        except Exception as error:
            self._give_up(job, error)
            return
        seconds = 0 if is_resting else _now() - started
        job.stats.draft_s += seconds
        self.fallback.count_work(seconds)
        if (model := self.drafter.model) and not self._is_resting(job):
            if model.is_caught_up:
                job.caught_up_at = min(job.caught_up_at, _now())
            elif model.is_far_behind:  # its window is being refilled
                job.caught_up_at = math.inf
        if block is not None:
            job.on_guess()
            if block.nodes and job in self._jobs:
                job.num_bytes_since_commit += job.send(block)
            self._news.set()
        elif backlog_s := job.link.backlog_s(_now()):
            loop.call_later(backlog_s, self._news.set)  # nodes may be waiting for room
        if self._duty < 1:
            await asyncio.sleep(seconds * (1 / self._duty - 1))

    def _outlook(self, job: DraftRequest) -> DraftTiming:
        now, link, pass_s = _now(), job.link, job.verifier_timing.pass_s
        room_bytes = link.room_bytes(now, max(_MAX_BACKLOG_PASSES * pass_s, _MIN_BACKLOG_S))
        return DraftTiming(
            now,
            job.committed_at,
            pass_s,
            delay_s=link.rtt_s + _JITTER_MARGIN * link.jitter_s + link.backlog_s(now),
            price=job.verifier_timing.price,
            room_bytes=min(room_bytes, _MAX_BYTES_PER_PASS - job.num_bytes_since_commit),
        )

    def _step(
        self, job: DraftRequest, num_tokens: int, timing: DraftTiming, is_resting: bool
    ) -> Block | None:
        """The job's tokens only grow, so the first `num_tokens` are safe to read from here."""
        drafter, model = self.drafter, self.drafter.model if job.has_model else None
        try:
            if job is not self._begun:
                self._begun = job
                drafter.begin(job.context, job.token_ids[:num_tokens], with_model=job.has_model)
            elif news := job.token_ids[drafter.num_committed : num_tokens]:
                drafter.commit(news)
            block = drafter.step(
                timing, is_resting=is_resting, follows_main_line=job.follows_main_line
            )
        except Exception:
            self._begun = None
            if model:
                model.forget()
            raise
        if model:  # without one, the device knows no token's text
            text_of, line = model.bridge.text_of, drafter.main_line()
            job.guessed = num_tokens, [Guess(n.token, text_of(n.token), n.chance) for n in line]
        return block

    def _give_up(self, job: DraftRequest, error: Exception) -> None:
        """Go on without the draft model, or if that was already so, without drafts."""
        is_expected = isinstance(error, EdgespecError)
        logger.debug("The drafter failed", exc_info=not is_expected)
        problem = str(error) if is_expected else f"Drafting failed: {error!r}."
        job.stats.draft_problem = job.stats.draft_problem or problem
        if job.has_model:
            job.has_model = False
            self._update()
        else:
            self.end(job)


def _now() -> float:
    return asyncio.get_running_loop().time()
