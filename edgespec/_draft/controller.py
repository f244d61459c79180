"""Running the drafter beside a session: for which reply, with which sources, and how hard.

Decisions are made on the event loop. The drafter itself works only in `_draft`, off the loop.
"""

import asyncio
import logging
import math
from concurrent.futures import Executor
from dataclasses import replace

from edgespec._api.stats import Reason, Stats
from edgespec._draft.draft_request import DraftRequest, Guess
from edgespec._draft.drafter import Drafter
from edgespec._draft.rest_reasons import explain_rest, is_hopeless
from edgespec._draft.verifier_timing import DraftTiming
from edgespec._tuning import DeviceRestTuning as Tuning
from edgespec_protocols.draft.resting import Credit
from edgespec_protocols.draft.source import Source
from edgespec_protocols.errors import EdgespecError
from edgespec_protocols.wire.block import Block
from edgespec_protocols.wire.messages import Commit, PassReport

logger = logging.getLogger("edgespec")


class DraftController:
    """Drafts for the oldest request while the others go plainly, and rests what does not pay."""

    def __init__(self, drafter: Drafter, executor: Executor | None = None, duty: float = 1) -> None:
        """`duty` is the largest share of the time that sources which are not free may work."""
        self.drafter = drafter
        self.credits = {
            source: Credit(Tuning.PROBE_SHARE) for source in drafter.sources if not source.is_free
        }
        self._reasons: dict[Source, Reason] = {}
        """Why each last went to rest."""
        self._executor = executor
        self._duty = duty
        self._requests: list[DraftRequest] = []
        self._begun: DraftRequest | None = None
        self._news = asyncio.Event()

    def begin(self, request: DraftRequest) -> None:
        self._requests.append(request)
        self._review()

    def commit(self, request: DraftRequest, commit: Commit) -> None:
        is_prefill = request.committed_at == math.inf
        request.token_ids += commit.tokens
        request.committed_at, request.num_bytes_since_commit = _now(), 0
        if request in self._requests[:1] and not is_prefill:
            request.timing.observe(commit.report)
            self._count_pass(request, commit.report)
        self._review()

    def end(self, request: DraftRequest) -> None:
        if request in self._requests:
            self._requests.remove(request)
            self._review()

    def report(self, stats: Stats) -> None:
        """Say in a reply's stats what the draft model is doing."""
        if model := self.drafter.model:
            stats.state = self.credits[model].state
            stats.reason = None if stats.state == "drafting" else self._reasons.get(model)

    async def run(self) -> None:
        while True:
            await self._news.wait()
            self._news.clear()
            if self._requests and len(self._resting(self._requests[0])) < len(self.drafter.sources):
                await self._work(self._requests[0])

    def _resting(self, request: DraftRequest) -> set[Source]:
        resting = (source for source, credit in self.credits.items() if credit.state == "resting")
        return {*resting, *request.sitting_out}

    def _count_pass(self, request: DraftRequest, report: PassReport) -> None:
        """Credit the pass's speed-up to the sources whose drafts could have reached it."""
        drafter, sent_by = self.drafter, _now() - report.seconds - request.timing.link.rtt_s
        for source, caught_up_at in request.caught_up_at.items():
            if sent_by >= caught_up_at and report.seconds:
                gain = (1 + report.expected_accepted) * report.plain_seconds / report.seconds - 1
                is_useless = drafter.hit_rates[source] < Tuning.USELESS_HIT_RATE
                is_others = is_useless and len(drafter.sources) > 1
                self.credits[source].count_pass(0 if is_others else gain, Tuning.COST)

    def _review(self) -> None:
        """Let rests begin and end, and tell each reply where it stands."""
        if not self._requests:
            return
        first, *others = self._requests
        for source, credit in () if first.sitting_out else self.credits.items():
            was_resting, hit_rate = credit.state == "resting", self.drafter.hit_rates[source]
            credit.update(_now(), is_hopeless=is_hopeless(source, self._duty, first.timing))
            if credit.state == "resting" and not was_resting:
                self._reasons[source] = explain_rest(source, hit_rate, self._duty, first.timing)
        for source in self._resting(first):
            first.caught_up_at.pop(source, None)
        if self.drafter.model and not first.sitting_out:
            self.report(first.stats)
        else:
            first.stats.state, first.stats.reason = "resting", "no draft model"
        for request in others:
            request.stats.state, request.stats.reason = "resting", "another reply"
        self._news.set()

    async def _work(self, request: DraftRequest) -> None:
        started, loop, resting = _now(), asyncio.get_running_loop(), self._resting(request)
        timing = request.timing.at(started, request.committed_at, request.num_bytes_since_commit)
        arguments = request, len(request.token_ids), timing, resting
        try:
            block = await loop.run_in_executor(self._executor, self._draft, *arguments)
            if block is not None:
                request.on_guess()
        except Exception as error:
            self._give_up(request, error)
            return
        working = self.credits.keys() - resting
        seconds = _now() - started if working else 0
        request.stats.draft_s += seconds
        for source in working - self._resting(request):
            self.credits[source].count_work(seconds)
            if not source.lag:
                request.caught_up_at.setdefault(source, _now())
            elif source.lag > Tuning.MAX_LAG:
                request.caught_up_at.pop(source, None)
        if block is not None:
            if block.nodes and request in self._requests:
                request.num_bytes_since_commit += request.send(block)
            self._news.set()
        elif backlog_s := request.timing.link.backlog_s(_now()):
            loop.call_later(backlog_s, self._news.set)  # nodes may be waiting for room
        if self._duty < 1:
            await asyncio.sleep(seconds * (1 / self._duty - 1))

    def _draft(
        self, request: DraftRequest, num_tokens: int, timing: DraftTiming, resting: set[Source]
    ) -> Block | None:
        """The request's tokens only grow, so the first `num_tokens` are safe to read from here."""
        drafter, model = self.drafter, None if request.sitting_out else self.drafter.model
        try:
            if request is not self._begun:
                self._begun, reply = request, request.token_ids[:num_tokens]
                drafter.begin(request.context, reply, without=request.sitting_out)
            elif news := request.token_ids[len(drafter.tree.committed) : num_tokens]:
                drafter.update(news)
            is_deep = request.follows_main_line
            block = drafter.propose(timing, resting=resting, follows_main_line=is_deep)
        except Exception:
            self._begun = None
            if model:
                model.forget()
            raise
        if model:
            text_of, line = model.bridge.text_of, drafter.main_line()
            request.guessed = num_tokens, [Guess(n.token, text_of(n.token), n.chance) for n in line]
        return block

    def _give_up(self, request: DraftRequest, error: Exception) -> None:
        """Go on with just the free sources and no grammar, or if that was so, without drafts."""
        logger.debug("The drafter failed", exc_info=not isinstance(error, EdgespecError))
        request.stats.draft_problem = request.stats.draft_problem or describe_draft_failure(error)
        if self.credits and not request.sitting_out:
            request.sitting_out = list(self.credits)
            request.context = replace(request.context, grammar=None)
            self._review()
        else:
            self.end(request)


def describe_draft_failure(error: BaseException) -> str:
    return str(error) if isinstance(error, EdgespecError) else f"Drafting failed: {error!r}."


def _now() -> float:
    return asyncio.get_running_loop().time()
