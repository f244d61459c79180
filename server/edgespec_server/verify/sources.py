"""The verifier's own sources of drafts. To add one, list it here."""

from edgespec_engines.interface import Engine
from edgespec_protocols.draft.retrieval import Retrieval
from edgespec_protocols.draft.source import Source
from edgespec_server.verify.settings import VerifierSettings


def make_sources(engine: Engine, settings: VerifierSettings) -> list[Source]:
    """Return new ones for a request. Before each pass they propose in this order."""
    sources = [
        Retrieval() if settings.uses_retrieval else None,
        engine.head_source() if settings.uses_head and engine.head_source else None,
    ]
    return [source for source in sources if source]
