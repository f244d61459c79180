"""The verifier's own sources of drafts. To add one, list it here."""

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from edgespec_engines.draft.draft_model import DraftModel
from edgespec_engines.draft.grammar_source import GrammarSource
from edgespec_engines.draft.model_source import ModelSource
from edgespec_engines.grammar.constraint import GrammarCompiler
from edgespec_engines.interface import Engine, Tokenizer
from edgespec_protocols.draft.recycled_rows import RecycledRows
from edgespec_protocols.draft.recycling import Recycling
from edgespec_protocols.draft.retrieval import History, Retrieval, Spelling
from edgespec_protocols.draft.source import DraftContext, Source
from edgespec_server.verify.settings import SourceName


def make_history() -> History:
    return History(threading.Lock())  # sources begin on the threads that set requests up


@dataclass(slots=True)
class LocalSources:
    """What the sources of all requests share."""

    names: Collection[SourceName]
    """Those that new requests get."""
    target: Engine
    compiler: GrammarCompiler
    model: DraftModel | None = None
    rows: RecycledRows = field(default_factory=RecycledRows)
    history: History = field(default_factory=make_history)

    def make(self) -> list[Source]:
        """Return new ones for a request. Before each pass they take turns in this order."""
        names, make_head = self.names, self.target.head_source
        grammar = _VerifierGrammar(self.compiler, self._spelling_for)
        listed = [
            Retrieval(self.history, self._spelling_for) if "retrieval" in names else None,
            Recycling(self.rows) if "recycling" in names else None,
            make_head() if "model" in names and make_head else None,
            ModelSource(self.model) if "model" in names and self.model else None,
        ]
        sources = [source for source in listed if source]
        return [grammar, *sources] if sources else []

    def _spelling_for(self, _: DraftContext) -> Spelling:
        return _TargetSpelling(self.target.tokenizer)


@dataclass(frozen=True, slots=True)
class _TargetSpelling:
    """The target's own tokenizer, as retrieval needs it."""

    tokenizer: Tokenizer

    def text_of(self, token: int) -> bytes:
        return self.tokenizer.reply_bytes(token)

    def encode(self, text: str) -> Sequence[int]:
        return self.tokenizer.encode_within(text)


class _VerifierGrammar(GrammarSource):
    """It has a state of its own, so no draft can reach the one that holds the reply."""

    def __init__(
        self, compiler: GrammarCompiler, spelling_for: Callable[[DraftContext], Spelling]
    ) -> None:
        super().__init__(spelling_for)
        self._compiler = compiler

    def compiler_for(self, context: DraftContext, grammar: str) -> GrammarCompiler:
        return self._compiler
