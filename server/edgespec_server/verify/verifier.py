"""The loop that never waits. Each step runs one pass, in the four stages of speculation.

*Propose*: gather the drafts, and choose those worth a place. *Score*: run the pass. *Sample*: pick
the target's tokens, accepting the drafts that match. *Update*: bring the cache and the sources up
to date. With no drafts it is plain decoding, so there is no separate path to fall back to.
"""

import hashlib
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Self

from edgespec_engines.draft.draft_model import VERIFIER_CAPACITY, DraftModel
from edgespec_engines.grammar.constraint import GrammarCompiler
from edgespec_engines.interface import Capacity, Engine, SequenceInput, Tokenizer
from edgespec_engines.loading import load
from edgespec_engines.models.catalog import AUTO, recommend_draft
from edgespec_engines.models.files import Model
from edgespec_engines.profiling import profile, using_threads
from edgespec_engines.tokenizer.infill import InfillFormat
from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.tree import Node
from edgespec_protocols.errors import RequestError, VerifierError
from edgespec_protocols.wire.messages import Generate, PassReport, ReplyMessage
from edgespec_server.request.request import Request
from edgespec_server.request.turn_cache import TurnCache
from edgespec_server.tuning import CalibrationTuning
from edgespec_server.verify.batching.batch import Batch
from edgespec_server.verify.batching.portions import Portions
from edgespec_server.verify.calibration import Calibration
from edgespec_server.verify.local_drafter import LocalDrafter
from edgespec_server.verify.pace import Pace
from edgespec_server.verify.scheduler import Admitted, Offer, Scheduler, likeliest_chain
from edgespec_server.verify.settings import VerifierSettings
from edgespec_server.verify.source_account import local_accepted
from edgespec_server.verify.sources import LocalSources

logger = logging.getLogger(__name__)

_NUM_SPARE_SEQUENCES = 16  # so that a full batch leaves room for idle and preempted trunks
MAX_NODES = 128
MAX_BATCH = 512
_PROFILE_BUDGET_S = 2.0
# A pass that follows a failure has no drafts and may succeed anyway, so one proves little.
_NUM_SUSPECT_PASSES = 16
_SHORT_OF_MEMORY = ", perhaps for lack of memory"


class Verifier:
    """Decodes all running requests together on one engine. One thread calls `step`."""

    def __init__(
        self,
        engine: Engine,
        cost: PassCost,
        settings: VerifierSettings,
        fingerprint: str = "",
        clock: Callable[[], float] = time.perf_counter,
        draft_model: DraftModel | None = None,
    ) -> None:
        self.engine, self.cost, self.settings = engine, cost, settings
        self.fingerprint = fingerprint
        tokenizer, draft = engine.tokenizer, settings.recommended_draft
        if source := settings.chat_template:
            tokenizer.template = tokenizer.template.with_source(source)
            self.fingerprint += f"-{hashlib.sha256(source.encode()).hexdigest()[:16]}"
        self._turns = TurnCache(tokenizer)
        self.capabilities = _find_capabilities(tokenizer)
        texts = [tokenizer.reply_bytes(token) for token in range(len(tokenizer.pieces))]
        self.compiler = GrammarCompiler(texts, tokenizer.end_tokens)
        self.sources = LocalSources(settings.sources, engine, self.compiler, draft_model)
        self.recommended_draft = recommend_draft(tokenizer.pieces) if draft == AUTO else draft
        self.is_broken = False
        """Whether not even one token can be run. Each step then only tries that again."""
        self.calibration = Calibration()
        """What each key forks its own from."""
        self._clock = clock
        self._drafter = LocalDrafter(clock, cost.seconds(1))
        self._scheduler = Scheduler(cost, engine.capacity.max_nodes, settings.token_latency_s)
        self._pace = Pace()
        self.batch = Batch(engine, self._scheduler, settings.max_running)
        self._portions = Portions(self.batch, self._scheduler)

    @classmethod
    def load(cls, model: Model, threads: int, settings: VerifierSettings) -> Self:
        """Load a prepared model and profile it, or raise `ModelError`."""
        # First, since the target's cache may take what memory is left.
        draft = DraftModel.load(model.draft, threads, VERIFIER_CAPACITY) if model.draft else None
        return cls.profiled(load_target(model, threads, settings), model, threads, settings, draft)

    @classmethod
    def profiled(
        cls,
        engine: Engine,
        model: Model,
        threads: int,
        settings: VerifierSettings,
        draft: DraftModel | None = None,
    ) -> Self:
        """Return one for a model that is loaded already, and runs on so many threads."""
        seconds = profile(engine, model, threads, max_size=MAX_NODES, budget_s=_PROFILE_BUDGET_S)
        cost = PassCost(seconds, MAX_BATCH)
        return cls(engine, cost, settings, model.fingerprint, draft_model=draft)

    def close(self) -> None:
        """Free the models."""
        self.engine.close()
        if self.sources.model:
            self.sources.model.engine.close()

    def make_request(
        self,
        message: Generate,
        calibration: Calibration,
        send: Callable[[ReplyMessage], None],
        owner: object = None,
    ) -> Request:
        """Check and tokenize a request, or raise `RequestError`. Any thread may call this."""
        tokenizer, length = self.engine.tokenizer, self.engine.capacity.context_length
        sources, encode = self.sources.make(), partial(self._turns.encode, owner)
        return Request(message, tokenizer, length, calibration, send, sources, owner, encode)

    def submit(self, request: Request) -> None:
        """Queue a request, or raise `BusyError`. One other thread may call this while steps run."""
        self.batch.queue.add(request)

    def step(self) -> bool:
        """Run at most one pass, and send what came of it. Returns False if there was no work.

        The pass may be a drafting network's, so that drafts which arrive meanwhile are in time.
        """
        self.batch.refresh()
        for request in list(self.batch.running):
            try:
                if blocks := request.merge_drafts():
                    self._drafter.overhear(request, blocks)
            except Exception:
                self._fail(request)
        requests = list(self.batch.running)
        if self.is_broken:
            self._test_engine()
        if self.is_broken or not requests:
            return False
        try:
            if self._draft(requests):
                return True
            requests, inputs, admitted = self._propose(requests)
        except Exception:
            self._fail(self._find_culprit(requests))
            return True
        started, has_prefill = self._clock(), any(len(one.tokens) != 1 for one in inputs)
        try:
            with using_threads(self.engine, self.settings.prefill_threads if has_prefill else 0):
                outputs = self.engine.forward(inputs)  # score
        except Exception:
            self._recover(requests)
            return True
        slowdown = self._slowdown(inputs, admitted)
        reports = self._report(inputs, admitted, self._clock() - started)
        lessons = []
        for request, one, output, report in zip(requests, inputs, outputs, reports, strict=True):
            try:
                old_root = request.tree.root
                tokens = request.sample(one, output, report) if one.needs_logits else []
                self._update(request, one, old_root, tokens)
                if tokens:
                    lessons.append((request, old_root, tokens, one.nodes, output.best))
                    is_shared = len(lessons) <= CalibrationTuning.MAX_SHARED_REPLIES
                    request.calibration.observe(old_root, *tokens, is_shared=is_shared)
                    self._pace.count(request, len(tokens), slowdown)
            except Exception:
                self._fail(request)
        if not has_prefill:  # prefill rows skip the output layer
            self.cost.observe(sum(one.size for one in inputs), self._clock() - started)
        for lesson in lessons:  # last, so that no commit waits for it
            self._drafter.update(*lesson)
        return True

    def forget(self) -> None:
        """Drop the tokens of past requests, so that the next prompt is computed from its start."""
        self.batch.cache.shrink_idle(0)
        if self.sources.model:
            self.sources.model.forget()

    def choose(self, decoding: Sequence[Request], num_tokens: int) -> list[Admitted]:
        """Return each request's draft nodes for a pass that has `num_tokens` other tokens."""
        offers = list(map(self.offer, decoding))
        least_speedups = list(map(self._pace.least_speedup, decoding))
        return self._scheduler.admit(offers, num_tokens, self._drafter.spent_s, least_speedups)

    def offer(self, request: Request) -> Offer:
        """Return the nodes of a request that the engine can score together."""
        offer = request.offer()
        return offer if self.engine.capacity.has_branches else likeliest_chain(offer)

    def _draft(self, requests: Sequence[Request]) -> bool:
        decoding = self._portions.decoding(requests)
        sequences = {one: self.batch.running[one].sequence for one in decoding}
        limit_s = self._scheduler.draft_limit_s(len(requests))
        if len(decoding) > 1 and any(map(self._pace.is_behind, decoding)):
            limit_s = 0
        return self._drafter.propose(sequences, limit_s)

    def _propose(
        self, requests: Sequence[Request]
    ) -> tuple[list[Request], list[SequenceInput], list[Admitted]]:
        """Return those that have a part in the next pass, with the input and the nodes of each."""
        decoding = self._portions.decoding(requests)
        shares = self._portions.foremost(requests, decoding)
        nodes = dict(zip(decoding, self.choose(decoding, sum(shares.values())), strict=True))
        size = sum(shares.values()) + sum(map(len, nodes.values()))
        shares |= self._portions.spare([one for one in requests if one not in shares], size)
        served, has_head = [one for one in requests if shares[one]], "model" in self.sources.names
        admitted = [nodes.get(one, {}) for one in served]
        inputs = [
            one.make_input(self.batch.running[one], shares[one], list(own), has_head=has_head)
            for one, own in zip(served, admitted, strict=True)
        ]
        return served, inputs, admitted

    def _slowdown(self, inputs: Sequence[SequenceInput], admitted: Sequence[Admitted]) -> float:
        """Return how many times longer speculation has made a step, by the cost curve."""
        size = sum(one.size for one in inputs)
        plain_s = self.cost.seconds(size - sum(map(len, admitted)))
        return (self._drafter.spent_s + self.cost.seconds(size)) / plain_s

    def _report(
        self, inputs: Sequence[SequenceInput], admitted: Sequence[Admitted], seconds: float
    ) -> list[PassReport]:
        size = sum(one.size for one in inputs)
        price = self._scheduler.price(admitted, sum(len(one.tokens) for one in inputs))
        scale = seconds / self.cost.seconds(size)
        drafting_s = self._drafter.spent_s
        if decoding := [nodes for nodes, one in zip(admitted, inputs, strict=True) if one.reply]:
            nodes_s = max(seconds - scale * self.cost.seconds(size - sum(map(len, admitted))), 0)
            self._drafter.judge(decoding, price, seconds + drafting_s, nodes_s)
        self._drafter.start_over()
        return [
            PassReport(
                seconds + drafting_s,
                plain_seconds=scale * self.cost.seconds(size - len(nodes)),
                expected_accepted=sum(nodes.values()),
                price=price,
                num_requests=len(inputs),
                local_accepted=local_accepted(nodes),
            )
            for nodes in admitted
        ]

    def _update(
        self, request: Request, seq_input: SequenceInput, old_root: Node, tokens: Sequence[int]
    ) -> None:
        trunk = self.batch.running[request]
        trunk.ids += seq_input.tokens
        if tokens:
            accepted = tokens[:-1]  # the last stays out of the cache: it is the next pass's input
            self.engine.keep(trunk.sequence, old_root.follow(accepted))
            trunk.ids += accepted
            self.batch.cache.cut(trunk, len(trunk.ids))
        if request.only_prefills and len(trunk.ids) == request.length:
            request.finish_reason = request.finish_reason or "stop"
        self.batch.num_background_tokens += seq_input.size * request.is_background

    def _find_culprit(self, requests: Sequence[Request]) -> Request:
        """Return the request for which no pass can be planned even alone, or else the youngest."""
        for request in requests:
            try:
                self._propose([request])
            except Exception:
                break
        return request

    def _recover(self, requests: Sequence[Request]) -> None:
        """Start over after a failed pass, with more memory.

        The idle trunks give way first, or else the background or the youngest request. If a pass
        soon fails again, the longest is the likelier cause, and would fail all others in turn.
        """
        cache, longest = self.batch.cache, max(requests, key=lambda request: request.length)
        had_idle_tokens = cache.num_idle_tokens > 0
        cache.shrink_idle(0)
        for trunk in self.batch.running.values():
            cache.cut(trunk, 0)
        if longest.num_suspect_passes:
            self._fail(longest, _SHORT_OF_MEMORY)
        elif had_idle_tokens:
            logger.exception("A pass failed, and is tried again with an empty cache")
        else:
            self._fail(max(reversed(requests), key=lambda one: one.is_background), _SHORT_OF_MEMORY)
        for request in requests:
            request.num_suspect_passes = _NUM_SUSPECT_PASSES
        self._test_engine()

    def _test_engine(self) -> None:
        """The cache must be empty."""
        has_run = False
        with suppress(Exception):
            self.engine.forward([SequenceInput(0, [0])])
            has_run = True
        self.engine.rewind(0, 0)
        self.is_broken = not has_run

    def _fail(self, request: Request, cause: str = "") -> None:
        logger.exception("A request failed", extra={"request": request.label})
        self.batch.cache.cut(self.batch.running[request], 0)
        self.batch.remove(request)
        message = f"The verifier failed on this request{cause}. See its log, under {request.label}."
        request.finish(VerifierError(message))


def load_target(model: Model, threads: int, settings: VerifierSettings) -> Engine:
    """Load a prepared model with room for a verifier's requests, or raise `ModelError`."""
    num_sequences = settings.max_running + _NUM_SPARE_SEQUENCES
    sizes = settings.context_length, settings.cache_tokens, num_sequences, MAX_NODES, MAX_BATCH
    return load(model, Capacity(*sizes, goes_by_memory=True), threads)


def _find_capabilities(tokenizer: Tokenizer) -> tuple[str, ...]:
    """This also probes the template, which the first request would otherwise wait for."""
    found = ["infill"] if InfillFormat.find(tokenizer) else []
    with suppress(RequestError):
        found += ["thinking"] * tokenizer.template.dialect().may_think
    return tuple(found)
