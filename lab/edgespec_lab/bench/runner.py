"""Running one trial on the real client, drafter and verifier."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from edgespec import Chunk, Reply
from edgespec._draft.controller import DraftController
from edgespec._draft.drafter import Drafter
from edgespec._draft.sources import make_sources
from edgespec._network.request import Event
from edgespec_engines.draft.chance_estimator import ChanceEstimator
from edgespec_engines.draft.draft_model import DraftModel
from edgespec_engines.draft.model_source import ModelSource
from edgespec_engines.models.files import Model
from edgespec_lab.bench.draft_alone import draft_alone
from edgespec_lab.bench.modes import DRAFTING_MODES, LOCAL_MODES, Mode
from edgespec_lab.bench.peers import Peer
from edgespec_lab.bench.plan import baseline_of, is_cold
from edgespec_lab.bench.records import Results, Run, Trial
from edgespec_lab.bench.stop_and_wait import ChainPolicy, NeverResting, best_chain
from edgespec_lab.bench.verifier_process import VerifierProcess
from edgespec_lab.link.relay import connect_over
from edgespec_lab.link.shape import parse_shape
from edgespec_lab.sim.traces import trace
from edgespec_protocols.draft.retrieval import Retrieval
from edgespec_protocols.draft.source import Demand, DraftContext
from edgespec_protocols.draft.tree import DraftTree
from edgespec_protocols.errors import ModelError
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.wire.messages import ChatMessage
from edgespec_server.verify.settings import ALL_SOURCES, SourceName


@dataclass(frozen=True, slots=True)
class Rivals:
    """Other systems."""

    peers: Mapping[str, Peer]
    transformers: Callable[[list[ChatMessage], Options], Reply] | None


class Bench:
    """Holds the models and the verifier's process from one trial to the next."""

    def __init__(self, results: Results, model: Model, draft: DraftModel, rivals: Rivals) -> None:
        self._rivals = rivals
        self._results = results
        self._settings = results.settings
        self._draft = draft
        self._target = VerifierProcess(model, self._settings.threads)
        self._hits: dict[tuple[int, float], list[bool]] = {}

    def run(self, trial: Trial) -> Run:
        settings, prompt = self._settings, self._settings.prompts[trial.prompt]
        chat = [ChatMessage("user", prompt.text)]
        options = Options(
            seed=trial.prompt,
            temperature=trial.temperature,
            max_tokens=settings.max_tokens,
            json_schema=prompt.json_schema,
        )
        if trial.mode == "draft-alone":
            reply = draft_alone(self._draft, chat, options)
        elif trial.mode == "peer":
            peer = self._rivals.peers[trial.peer]
            reply = asyncio.run(peer.ask(chat, options, parse_shape(trial.link)))
        elif trial.mode == "transformers":
            assert self._rivals.transformers is not None
            reply = self._rivals.transformers(chat, options)
        else:
            length = self._set_up(trial, chat, options)
            with ThreadPoolExecutor(1) as thread:
                controller = DraftController(
                    partial(self._make_drafter, trial.mode, length), thread
                )
                if length:
                    controller.credits[ModelSource] = NeverResting(1)
                drafting = controller if trial.mode in DRAFTING_MODES else None
                return asyncio.run(self._over_link(trial, chat, options, drafting, length))
        return Run(trial, reply.token_ids, reply.stats, text=reply.text)

    def close(self) -> None:
        self._target.close()

    def _make_drafter(self, mode: Mode, chain_length: int | None) -> Drafter:
        sources = make_sources(None if mode == "retrieval-only" else self._draft)
        has_retrieval = mode in ("edgespec", "device-only", "retrieval-only")
        sources = [one for one in sources if has_retrieval or not isinstance(one, Retrieval)]
        model = next((one for one in sources if isinstance(one, ModelSource)), None)
        policy = ChainPolicy(chain_length, model.can_expand) if chain_length and model else None
        return Drafter(sources, policy)

    def _local_sources(self, mode: Mode) -> Collection[SourceName]:
        if mode == "dspark-only":
            return ["model"]
        return ALL_SOURCES if mode in LOCAL_MODES and self._settings.local_draft != "none" else ()

    def _set_up(self, trial: Trial, chat: list[ChatMessage], options: Options) -> int | None:
        """Put both ends into the trial's mode. Returns the chain length, if the mode has one."""
        draft, waits = self._draft, trial.mode == "stop-and-wait"
        cold = is_cold(trial, self._settings)
        sources = self._local_sources(trial.mode)
        cost, context = self._target.configure(chat, options, sources, waits=waits, is_cold=cold)
        hits = self._guessed(trial, context) if waits else []
        if cold:
            draft.forget()
        elif trial.mode in DRAFTING_MODES:  # it gets the prompt, as the verifier has it
            (source := ModelSource(draft)).begin(context, DraftTree())
            while source.propose(Demand()):
                pass
            source.end()
        if waits:
            rtt_s = parse_shape(trial.link).rtt / 1000
            return best_chain(hits, cost, draft.cost.seconds(1), rtt_s).length
        draft.estimator = ChanceEstimator()  # an earlier trial has shown it this very reply
        return None

    def _guessed(self, trial: Trial, context: DraftContext) -> Sequence[bool]:
        """Return which tokens of AR's reply, after the first, are the draft model's best guess."""
        key = (trial.prompt, trial.temperature)
        if key not in self._hits:
            baseline = baseline_of(trial, self._settings)
            reply = next(run.token_ids for run in self._results.runs if run.trial == baseline)
            positions = trace(self._draft, context, reply)
            self._hits[key] = [position.rank == 0 for position in positions[1:]]
        return self._hits[key]

    async def _over_link(
        self,
        trial: Trial,
        chat: list[ChatMessage],
        options: Options,
        controller: DraftController | None,
        chain_length: int | None,
    ) -> Run:
        events: asyncio.Queue[Event] = asyncio.Queue()
        shape, rests = parse_shape(trial.link), list[tuple[float, float]]()
        async with connect_over(self._target.port, shape, trial.prompt, controller) as session:
            reply = session.start(chat, options, events.put_nowait).reply
            while isinstance(event := await events.get(), Chunk):
                rests.append((time.perf_counter(), time.process_time()))
                if controller is None or reply.stats.state == "drafting":
                    rests.clear()
        if event is not None:
            raise event
        if reply.stats.draft_problem:
            raise ModelError(reply.stats.draft_problem)
        rest_s = rest_cpu_s = 0.0
        if rests:
            (started, cpu_started), (ended, cpu_ended) = rests[0], rests[-1]
            rest_s, rest_cpu_s = ended - started, cpu_ended - cpu_started
        return Run(
            trial, reply.token_ids, reply.stats, chain_length, rest_s, rest_cpu_s, reply.text
        )
