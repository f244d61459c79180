"""The real verifier, in the benchmark's own process, and how the benchmark bends it."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from edgespec_engines.interface import Output, SequenceInput
from edgespec_lab.bench.records import BenchSettings
from edgespec_protocols.errors import VerifierError
from edgespec_protocols.sampling.mask import TokenMask
from edgespec_protocols.sampling.scores import Candidates, Logits, LogProbabilities, Tokens
from edgespec_protocols.wire import messages
from edgespec_server.request.request import Request
from edgespec_server.verify.calibration import Calibration
from edgespec_server.verify.scheduler import Admitted
from edgespec_server.verify.verifier import Verifier


@dataclass(frozen=True, slots=True)
class _HeldOutput:
    """Below float32 a near-tie can flip, and the recorded drafts would fit no further."""

    output: Output
    seq_input: SequenceInput
    token_ids: Sequence[int]

    @property
    def logits(self) -> Logits:
        return self.output.logits

    def best(self, count: int) -> tuple[Tokens, Logits]:
        return self.output.best(count)

    def candidates(self, row: int, allowed: TokenMask | None = None) -> Candidates:
        return self.output.candidates(row, allowed)

    def log_probabilities(self, row: int, token: int, count: int) -> LogProbabilities:
        return self.output.log_probabilities(row, token, count)

    def pick(self, row: int, allowed: TokenMask | None = None) -> int:
        self.output.pick(row, allowed)  # for the time that it takes
        return self.token_ids[min(len(self.seq_input.reply_at(row)), len(self.token_ids) - 1)]


class _HeldRequest(Request):
    """A request that keeps to its recorded reply, so that the recorded drafts still fit."""

    held_to: Sequence[int] = ()

    def sample(
        self, seq_input: SequenceInput, output: Output, report: messages.PassReport
    ) -> list[int]:
        held = _HeldOutput(output, seq_input, self.held_to) if self.held_to else output
        return super().sample(seq_input, held, report)


class FixedLengthVerifier(Verifier):
    """The real verifier, which can be told to score each request's likeliest few nodes instead."""

    length = 0

    def choose(self, decoding: Sequence[Request], num_tokens: int) -> list[Admitted]:
        if not self.length:
            return super().choose(decoding, num_tokens)
        return [
            {node: survival for survival, node in islice(self.offer(one), self.length)}
            for one in decoding
        ]


class ReplayVerifier:
    """Sets the verifier up for each trial, and gives it recorded requests."""

    def __init__(self, settings: BenchSettings, verifier: FixedLengthVerifier) -> None:
        self.settings = settings
        self.verifier = verifier
        self._cost = verifier.cost

    def configure(self, length: int = 0, *, is_scheduled: bool = False) -> None:
        """The scheduler learns its costs from its own passes alone, as it would when serving."""
        self.verifier.length = length
        self.verifier.cost = self._cost if is_scheduled else copy.deepcopy(self._cost)

    def submit(
        self,
        prompt: int,
        temperature: float,
        calibration: Calibration,
        held_to: Sequence[int] = (),
        on_commit: Callable[[messages.Commit], None] = lambda _: None,
    ) -> Request:
        def hear(message: messages.ReplyMessage) -> None:
            if isinstance(message, messages.Refused):
                raise VerifierError(message.message)
            if isinstance(message, messages.Commit):
                on_commit(message)

        chat = (messages.ChatMessage("user", self.settings.prompts[prompt].text),)
        max_tokens = len(held_to) or self.settings.max_tokens
        message = messages.Generate(
            0, chat, {"seed": prompt, "temperature": temperature, "max_tokens": max_tokens}
        )
        engine = self.verifier.engine
        request = _HeldRequest(
            message, engine.tokenizer, engine.capacity.context_length, calibration, hear
        )
        request.held_to = held_to
        self.verifier.submit(request)
        return request

    def warm_up(self) -> None:
        """Put all prompts into the cache. On a CPU their prefill would take most of a run."""
        self.configure()
        for prompt in range(len(self.settings.prompts)):
            self.submit(prompt, 0, Calibration(), held_to=[0])
            self.drain()

    def drain(self) -> None:
        while self.verifier.step():
            pass
