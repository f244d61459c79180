"""A real pair of models for the simulator, with the folder in which their logits are kept."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from zipfile import BadZipFile

from edgespec_engines.draft.draft_model import DEVICE_CAPACITY, DraftModel
from edgespec_engines.loading import load
from edgespec_engines.models.files import Model
from edgespec_lab.sim import memo
from edgespec_lab.sim.memo import Memo
from edgespec_lab.sim.memo_engine import MemoEngine
from edgespec_lab.sim.traces import trace
from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.source import DraftContext
from edgespec_protocols.errors import RequestError
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.wire.messages import ChatMessage

FORMAT_VERSION = 1


@dataclass(frozen=True, slots=True)
class Memos:
    """The memos of the two models, and what to ask them."""

    target: Memo
    draft: Memo
    prompts: Sequence[str]
    max_tokens: int
    temperature: float

    def __post_init__(self) -> None:
        self.target.expect(self.prompts)
        self.draft.expect(self.prompts)

    @property
    def questions(self) -> list[tuple[list[ChatMessage], Options]]:
        make_options = partial(Options, temperature=self.temperature, max_tokens=self.max_tokens)
        return [
            ([ChatMessage("user", text)], make_options(seed=seed))
            for seed, text in enumerate(self.prompts)
        ]

    def hits(self, number: int, reply: Sequence[int]) -> list[bool]:
        """Return which tokens of the reply to a question are the draft model's best guess."""
        (chat, options), tokenizer = self.questions[number], self.target.engine.tokenizer
        vocabulary = len(tokenizer.pieces), tokenizer.end_tokens, tokenizer.pieces
        context = DraftContext(tokenizer.encode_chat(chat), options, *vocabulary)
        cost = PassCost({1: 1.0}, DEVICE_CAPACITY.max_batch)
        model = DraftModel(MemoEngine(self.draft, DEVICE_CAPACITY, cost, lambda _: None), cost)
        return [position.rank == 0 for position in trace(model, context, reply)]


@contextmanager
def open_memo(model: Model, num_prompts: int, folder: Path, threads: int) -> Iterator[Memo]:
    """Load a model with the logits that `folder` has of it, and leave the new ones there too."""
    if model.engine == "llama":
        raise RequestError(
            f"llama.cpp has no room for the trees that --logits would run on {model.name}. Give "
            "safetensors, and name another engine with --engine and --draft-engine."
        )
    path = folder / f"v{FORMAT_VERSION}-{model.fingerprint}.npz"
    with closing(load(model, memo.capacity(num_prompts), threads)) as engine:
        opened = Memo(engine)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if path.exists():
                opened.load(path)
        except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
            raise RequestError(
                f"Cannot use {path}: {error}. Delete it, or choose another folder."
            ) from None
        try:
            yield opened
        finally:  # also after Ctrl-C, as they may have taken long
            try:
                opened.save(unfinished := path.with_suffix(".partial"))
                unfinished.replace(path)
            except OSError as error:
                raise RequestError(
                    f"Cannot write {path}: {error.strerror}. Choose another folder."
                ) from None
