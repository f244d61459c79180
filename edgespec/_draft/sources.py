"""The device's sources of drafts. To add one, list it here."""

from functools import lru_cache

from edgespec_engines.draft.draft_model import DraftModel
from edgespec_engines.draft.grammar_source import GrammarSource
from edgespec_engines.draft.model_source import ModelSource
from edgespec_engines.draft.vocab_bridge import VocabBridge
from edgespec_engines.grammar.constraint import GrammarCompiler
from edgespec_protocols.draft.retrieval import History, Retrieval
from edgespec_protocols.draft.source import DraftContext, Source

_vet = lru_cache(maxsize=8)(GrammarCompiler.vet)


def make_sources(model: DraftModel | None, history: History | None = None) -> list[Source]:
    """Return new ones for a reply. The first that has work gets the turn, so the quickest lead."""
    sources = [
        _DeviceGrammar(model) if model else None,
        Retrieval(history, model.bridge_to) if model else Retrieval(history),
        ModelSource(model) if model else None,
    ]
    return [source for source in sources if source]


class _DeviceGrammar(GrammarSource):
    """It runs no model, but only a model's vocabulary tells the device each token's text."""

    def __init__(self, model: DraftModel) -> None:
        super().__init__(model.bridge_to)
        self._model = model

    def compiler_for(self, context: DraftContext, grammar: str) -> GrammarCompiler:
        bridge, end_tokens = self._model.bridge_to(context), frozenset(context.end_tokens)
        compiler = _compiler(bridge, context.vocab_size, end_tokens)
        _vet(compiler, grammar)  # it comes from the verifier, and may crash us
        return compiler


@lru_cache(maxsize=1)
def _compiler(bridge: VocabBridge, vocab_size: int, end_tokens: frozenset[int]) -> GrammarCompiler:
    return GrammarCompiler([bridge.text_of(token) for token in range(vocab_size)], end_tokens)
