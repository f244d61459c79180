"""Running one trial on the real client, drafter and verifier."""

import asyncio
from collections.abc import Sequence

from edgespec import Chunk, Reply
from edgespec._confidence import Confidence
from edgespec._draft_worker import DraftWorker
from edgespec._drafter import Drafter, Task
from edgespec._policy import TreePolicy
from edgespec._session import Event, Session
from edgespec_engines.files import Model
from edgespec_lab.local import draft_alone, library_loop
from edgespec_lab.plan import DRAFTING_MODES, baseline_of, is_cold
from edgespec_lab.records import Results, Run, Trial
from edgespec_lab.relay import relay
from edgespec_lab.stop_and_wait import ChainPolicy, agreement, best_length
from edgespec_lab.target import Target
from edgespec_protocols.errors import ModelError
from edgespec_protocols.messages import ChatMessage
from edgespec_protocols.options import Options


class Bench:
    def __init__(self, results: Results, model: Model, drafter: Drafter) -> None:
        self._results = results
        self._settings = results.settings
        self._model = model
        self._drafter = drafter
        self._target = Target(model, self._settings.threads)

    def run(self, trial: Trial) -> Run:
        settings = self._settings
        chat = [ChatMessage("user", settings.prompts[trial.prompt].text)]
        options = Options(
            seed=trial.prompt, temperature=trial.temperature, max_tokens=settings.max_tokens
        )
        length = None
        if trial.mode == "draft-alone":
            reply = draft_alone(self._drafter, chat, options)
        elif trial.mode == "llama-cpp-python":
            reply = library_loop(self._model.path, settings.threads, chat, options)
        else:
            length = self._set_up(trial, chat, options)
            reply = asyncio.run(self._over_link(trial, chat, options))
        if reply.stats.draft_problem:
            raise ModelError(reply.stats.draft_problem)
        return Run(trial, reply.token_ids, reply.stats, length)

    def close(self) -> None:
        self._target.close()

    def _set_up(self, trial: Trial, chat: list[ChatMessage], options: Options) -> int | None:
        """Put both ends into the trial's mode. Returns the chain length, if the mode has one."""
        drafter, waits = self._drafter, trial.mode == "stop-and-wait"
        cold = is_cold(trial, self._settings)
        cost = self._target.configure(waits=waits, is_cold=cold)
        tokenizer = drafter.engine.tokenizer
        task = Task(
            tokenizer.encode_chat(chat), options, len(tokenizer.pieces), tokenizer.end_tokens
        )
        if waits:
            hits = agreement(drafter, task, self._baseline_tokens(trial))
            length = best_length(hits, cost, drafter.cost.seconds(1), trial.rtt_ms / 1000)
            drafter.policy = ChainPolicy(length)
            return length
        if cold:
            drafter.forget()
        elif trial.mode == "edgespec":  # the verifier has the prompt, so the drafter gets it too
            drafter.policy = ChainPolicy(1)
            drafter.begin(task)
            while drafter.step():
                pass
        drafter.policy = TreePolicy(drafter.cost)
        drafter.confidence = Confidence()  # an earlier trial has shown it this very reply
        return None

    def _baseline_tokens(self, trial: Trial) -> Sequence[int]:
        baseline = baseline_of(trial, self._settings)
        return next(run.token_ids for run in self._results.runs if run.trial == baseline)

    async def _over_link(self, trial: Trial, chat: list[ChatMessage], options: Options) -> Reply:
        drafts = DraftWorker(self._drafter) if trial.mode in DRAFTING_MODES else None
        events: asyncio.Queue[Event] = asyncio.Queue()
        try:
            async with relay(self._target.port, trial.rtt_ms / 1000) as port:
                session = await Session.open(f"ws://127.0.0.1:{port}", None, drafts)
                request = session.start(chat, options, events.put_nowait)
                while isinstance(event := await events.get(), Chunk):
                    pass
                await session.close()
        finally:
            if drafts:
                drafts.stop()
        if event is not None:
            raise event
        return request.reply
