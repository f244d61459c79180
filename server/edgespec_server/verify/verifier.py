"""The loop that never waits: choose a batch, run it, commit the results.

A step takes whatever drafts have arrived. With none it is a plain decoding step, so there is no
separate path to fall back to.
"""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Self

from edgespec_engines.grammar.constraint import GrammarCompiler
from edgespec_engines.interface import Capacity, Engine, Output, Proposing, SequenceInput
from edgespec_engines.loading import load
from edgespec_engines.models.catalog import DEFAULT_CONTEXT_LENGTH, recommend_draft
from edgespec_engines.models.files import Model
from edgespec_engines.profiling import profile
from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.wire.messages import PassReport
from edgespec_server.request.request import Request
from edgespec_server.verify.batch import Batch
from edgespec_server.verify.calibration import Calibration
from edgespec_server.verify.local_drafter import Proposer
from edgespec_server.verify.scheduler import Admitted, Scheduler

logger = logging.getLogger(__name__)

MAX_SEQUENCES = 64
MAX_NODES = 128
MAX_BATCH = 512
_PROFILE_BUDGET_S = 2.0


class Verifier:
    def __init__(
        self,
        engine: Engine,
        cost: PassCost,
        token_latency_s: float | None = None,
        fingerprint: str = "",
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.engine = engine
        self.cost = cost
        self.fingerprint = fingerprint
        tokenizer = engine.tokenizer
        texts = [tokenizer.reply_bytes(token) for token in range(len(tokenizer.pieces))]
        self.compiler = GrammarCompiler(texts, tokenizer.end_tokens)
        self.draft = recommend_draft(tokenizer.pieces)
        """The draft model that clients are told of."""
        self.retrieves = False
        """Whether it drafts by retrieval itself."""
        self.is_broken = False
        """Whether not even one token can be run. Each step then only tries that again."""
        self._clock = clock
        self._proposing = engine if isinstance(engine, Proposing) else None
        self._proposer = Proposer(clock)
        self._proposing_s = 0.0
        """What the DSpark drafter has taken of this step."""
        self.calibration = Calibration()
        """What each connection forks its own from."""
        self._scheduler = Scheduler(cost, engine.capacity.max_nodes, token_latency_s)
        self.batch = Batch(engine, self._scheduler)

    @classmethod
    def load(
        cls,
        model: Model,
        threads: int,
        context_length: int = DEFAULT_CONTEXT_LENGTH,
        cache_tokens: int | None = None,
        token_latency_s: float | None = None,
    ) -> Self:
        """Load a prepared model and profile it, or raise `ModelError`."""
        capacity = Capacity(
            context_length=context_length,
            cache_tokens=cache_tokens or 0,
            max_sequences=MAX_SEQUENCES,
            max_nodes=MAX_NODES,
            max_batch=MAX_BATCH,
        )
        engine = load(model, capacity, threads)
        seconds = profile(engine, model, threads, max_size=MAX_NODES, budget_s=_PROFILE_BUDGET_S)
        return cls(engine, PassCost(seconds, MAX_BATCH), token_latency_s, model.fingerprint)

    def submit(self, request: Request) -> None:
        """Queue a request, or raise `BusyError`. One other thread may call this while steps run."""
        self.batch.enqueue(request)

    def step(self) -> bool:
        """Run at most one pass, and send what came of it. Returns False if there was no work."""
        self.batch.refresh()
        requests = list(self.batch.running)
        if self.is_broken:
            self._test_engine()
        if self.is_broken or not requests:
            return False
        try:
            inputs, admitted = self._plan(requests)
            started = self._clock()
            outputs = self.engine.forward(inputs)
        except Exception:
            self._recover(requests)
            return True
        steps = self._describe(inputs, admitted, self._clock() - started)
        for request, seq_input, output, step in zip(requests, inputs, outputs, steps, strict=True):
            try:
                self._settle(request, seq_input, output, step)
            except Exception:
                self._fail(request)
        if all(
            len(seq_input.tokens) == 1 for seq_input in inputs
        ):  # prefill rows skip the output layer
            self.cost.observe(sum(seq_input.size for seq_input in inputs), self._clock() - started)
        return True

    def forget(self) -> None:
        """Drop the tokens of past requests, so that the next prompt is computed from its start."""
        self.batch.cache.shrink_idle(0)

    def choose(self, decoding: Sequence[Request], num_tokens: int) -> list[Admitted]:
        """Return each request's draft nodes for a pass that has `num_tokens` other tokens."""
        return self._scheduler.admit(
            [request.offer() for request in decoding], num_tokens, self._proposing_s
        )

    def _plan(self, requests: Sequence[Request]) -> tuple[list[SequenceInput], list[Admitted]]:
        trunks = self.batch.running
        pending = {request: request.token_ids[len(trunks[request].ids) :] for request in requests}
        for request in requests:
            request.merge_drafts()
        # The first token goes without drafts, which would only delay it.
        decoding = [one for one in requests if one.tree.committed and len(pending[one]) == 1]
        self._propose(decoding)
        shares = self._scheduler.share_prefill(list(map(len, pending.values())), len(decoding))
        nodes = dict(zip(decoding, self.choose(decoding, sum(shares)), strict=True))
        inputs = [
            SequenceInput(
                trunks[request].sequence,
                ids[:share],
                list(nodes.get(request, ())),
                needs_logits=share == len(ids),
                sampler=request.sampler,
                reply=request.tree.committed,
            )
            for (request, ids), share in zip(pending.items(), shares, strict=True)
        ]
        return inputs, [nodes.get(request, {}) for request in requests]

    def _propose(self, decoding: Sequence[Request]) -> None:
        self._proposing_s, started = 0, self._clock()
        if not ((engine := self._proposing) and engine.proposes):
            return
        for request in (one for one in decoding if one.max_draft_depth):
            if not self._scheduler.may_draft(len(self.batch.running), self._proposing_s):
                return
            sequence, anchor = self.batch.running[request].sequence, request.tree.root.token
            try:
                self._proposer.draft(request, partial(engine.propose, sequence, anchor))
            except Exception:
                logger.exception("The DSpark drafter failed, and stays off until a restart")
                engine.proposes = False
                return
            self._proposing_s = self._clock() - started

    def _describe(
        self, inputs: Sequence[SequenceInput], admitted: Sequence[Admitted], seconds: float
    ) -> list[PassReport]:
        size = sum(seq_input.size for seq_input in inputs)
        price = self._scheduler.price(admitted, sum(len(seq_input.tokens) for seq_input in inputs))
        scale = seconds / self.cost.seconds(size)
        if all(len(seq_input.tokens) == 1 for seq_input in inputs):
            expected = len(inputs) + sum(sum(nodes.values()) for nodes in admitted)
            self._proposer.observe(price, expected, seconds + self._proposing_s)
        return [
            PassReport(
                seconds + self._proposing_s,
                plain_seconds=scale * self.cost.seconds(size - len(nodes)),
                expected_accepted=sum(nodes.values()),
                price=price,
                num_requests=len(inputs),
            )
            for nodes in admitted
        ]

    def _settle(
        self, request: Request, seq_input: SequenceInput, output: Output, step: PassReport
    ) -> None:
        trunk, root = self.batch.running[request], request.tree.root
        trunk.ids += seq_input.tokens
        if seq_input.needs_logits:
            # The last token stays out of the cache: it is the next pass's input.
            *accepted, _ = request.commit(seq_input, output, step)
            self.engine.keep(trunk.sequence, root.follow(accepted))
            trunk.ids += accepted
            self.batch.cache.cut(trunk, len(trunk.ids))

    def _recover(self, requests: Sequence[Request]) -> None:
        """Start over after a failed pass, with more memory.

        The idle trunks give way first, or else the youngest request. If a pass fails again, the
        longest request is the likelier cause, and would go on failing all others.
        """
        cache, longest = self.batch.cache, max(requests, key=lambda request: request.length)
        had_idle_tokens = cache.num_idle_tokens > 0
        cache.shrink_idle(0)
        for trunk in self.batch.running.values():
            cache.cut(trunk, 0)
        if longest.has_met_failure:
            self._fail(longest)
        elif had_idle_tokens:
            logger.exception("A pass failed, and is tried again with an empty cache")
        else:
            self._fail(requests[-1])
        for request in requests:
            request.has_met_failure = True
        self._test_engine()

    def _test_engine(self) -> None:
        """The cache must be empty."""
        has_run = False
        with suppress(Exception):
            self.engine.forward([SequenceInput(0, [0])])
            has_run = True
        self.engine.rewind(0, 0)
        self.is_broken = not has_run

    def _fail(self, request: Request) -> None:
        logger.exception("A request failed", extra={"request": request.label})
        self.batch.cache.cut(self.batch.running[request], 0)
        self.batch.remove(request)
        request.refuse()
