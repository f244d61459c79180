"""The target's greedy answers, with its likeliest tokens and perhaps its hidden states."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from edgespec_engines.backends.torch.engine import TorchEngine
from edgespec_engines.backends.torch.weights import load_network
from edgespec_engines.interface import Capacity, SequenceInput, reusable_length
from edgespec_engines.kv.pages import PAGE_SLOTS
from edgespec_engines.models.files import Model, Progress
from edgespec_engines.tokenizer.folder_tokenizer import FolderTokenizer
from edgespec_lab.train.workspace import write
from edgespec_protocols.errors import RequestError
from edgespec_protocols.wire.messages import ChatMessage

_BATCH_PROMPTS = 32
_MAX_ROWS = 256
_NUM_TOP_TOKENS = 32


class Answer(NamedTuple):
    """The target's reply to one prompt, with what a drafter learns from."""

    tokens: Tensor
    """The prompt's, and then the reply's."""
    top_tokens: Tensor
    """`[reply, k]`: the likeliest at each position of the reply, best first."""
    top_probs: Tensor
    features: Tensor
    """`[tokens - 1, layers * width]`"""

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) - len(self.top_tokens)


class Answers:
    """On disk, a file per batch."""

    def __init__(self, folder: Path, numbers: range) -> None:
        self._folder, self._numbers = folder, numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[Answer]:
        return map(self.read, range(len(self)))

    def read(self, index: int, device: str | torch.device = "cpu") -> Answer:
        batch, place = divmod(self._numbers[index], _BATCH_PROMPTS)
        try:
            with safe_open(path := _path(self._folder, batch), "pt") as file:
                tensors = [file.get_tensor(f"{place}.{name}") for name in Answer._fields]
        except SafetensorError:
            raise RequestError(f"{path} is damaged. Delete it, and run again.") from None
        return Answer(*(one.to(device) for one in tensors))


@dataclass(frozen=True, slots=True)
class AnswerSettings:
    """What to ask the target, and which layers' outputs to keep."""

    target: Model
    prompts: Sequence[str]
    max_tokens: int
    layer_ids: Sequence[int]
    threads: int


def collect(settings: AnswerSettings, folder: Path, progress: Progress) -> None:
    """Have the target answer the prompts that `folder` lacks."""
    starts = range(0, len(settings.prompts), _BATCH_PROMPTS)
    if missing := [batch for batch in range(len(starts)) if not _path(folder, batch).exists()]:
        teacher = _Teacher(settings)
        for done, batch in enumerate(missing, len(starts) - len(missing)):
            progress("Answering the prompts", done, len(starts))
            answers = teacher.answer(teacher.prompts[starts[batch] :][:_BATCH_PROMPTS])
            tensors = {
                f"{place}.{name}": tensor
                for place, answer in enumerate(answers)
                for name, tensor in answer._asdict().items()
            }
            write(_path(folder, batch), partial(save_file, tensors))


def _path(folder: Path, batch: int) -> Path:
    return folder / f"{batch:06}.safetensors"


@dataclass(slots=True)
class _Growing:
    """An answer that is still being written."""

    tokens: list[int]
    features: list[Tensor] = field(default_factory=list)
    tops: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    @property
    def num_fed(self) -> int:
        return sum(map(len, self.features))

    def to_answer(self) -> Answer:
        probs, tokens = map(torch.stack, zip(*self.tops, strict=True))
        return Answer(torch.tensor(self.tokens), tokens, probs, torch.cat(self.features))


class _Teacher:
    """The target, answering a batch of prompts at a time."""

    def __init__(self, settings: AnswerSettings) -> None:
        model, self._max_tokens = settings.target, settings.max_tokens
        tokenizer = FolderTokenizer(model.path)
        self.prompts = [
            tokenizer.encode_chat([ChatMessage("user", one)]) for one in settings.prompts
        ]
        network = load_network(model)
        length = max(map(len, self.prompts)) + settings.max_tokens
        if length > network.context_limit:
            raise RequestError(
                f"The longest prompt and its reply have {length} tokens, and the model's context "
                f"{network.context_limit}. Shorten the prompts, or lower --max-tokens."
            )
        self._features = network.tap(settings.layer_ids, _MAX_ROWS)
        cache_tokens = (length + PAGE_SLOTS) * _BATCH_PROMPTS
        capacity = Capacity(length, cache_tokens, _BATCH_PROMPTS, 1, _MAX_ROWS)
        self._engine = TorchEngine(
            model.name, network, tokenizer, capacity, settings.threads, False
        )

    def answer(self, prompts: Sequence[list[int]]) -> list[Answer]:
        engine, first = self._engine, prompts[0]
        shared = _Growing(first[: min(reusable_length(first, ids) for ids in prompts)])
        while shared.num_fed < len(shared.tokens):
            self._step({0: shared}, picks=False)
        growing = [_Growing(list(ids), list(shared.features)) for ids in prompts]
        for sequence in range(1, len(prompts)):
            engine.fork(0, sequence, len(shared.tokens))
        while running := {n: one for n, one in enumerate(growing) if not self._is_whole(one)}:
            self._step(running, picks=True)
        for sequence in range(len(prompts)):
            engine.rewind(sequence, 0)
        return [one.to_answer() for one in growing]

    def _is_whole(self, one: _Growing) -> bool:
        has_ended = bool(one.tops) and one.tokens[-1] in self._engine.tokenizer.end_tokens
        return has_ended or len(one.tops) == self._max_tokens

    def _step(self, running: dict[int, _Growing], *, picks: bool) -> None:
        inputs, spare, row = [], _MAX_ROWS - len(running), 0
        for sequence, one in running.items():
            pending = one.tokens[one.num_fed :]
            part = pending[: 1 + spare]
            spare -= len(part) - 1
            inputs.append(SequenceInput(sequence, part, needs_logits=picks and part == pending))
        for seq_input, output in zip(inputs, self._engine.forward(inputs), strict=True):
            one = running[seq_input.sequence]
            rows = self._features[row : (row := row + seq_input.size)]
            one.features.append(rows.to("cpu", torch.bfloat16, copy=True))
            if seq_input.needs_logits:
                probs, tokens = torch.tensor(output.logits[0]).softmax(-1).topk(_NUM_TOP_TOKENS)
                one.tops.append((probs, tokens))
                one.tokens.append(int(tokens[0]))
