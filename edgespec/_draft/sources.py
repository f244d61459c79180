"""The device's sources of drafts. To add one, list it here."""

from edgespec_engines.draft.draft_model import DraftModel
from edgespec_engines.draft.grammar_source import GrammarSource
from edgespec_protocols.draft.retrieval import Retrieval
from edgespec_protocols.draft.source import Source


def make_sources(model: DraftModel | None) -> list[Source]:
    """The first that has work gets the turn, so the quickest come first."""
    sources = [
        GrammarSource(model) if model else None,
        Retrieval(),
        model,
    ]
    return [source for source in sources if source]
