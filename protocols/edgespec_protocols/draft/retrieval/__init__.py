"""Guessing that a reply repeats other text. It needs no model, so either end can run it."""

from edgespec_protocols.draft.retrieval.escapes import Spelling
from edgespec_protocols.draft.retrieval.history import History
from edgespec_protocols.draft.retrieval.source import Retrieval

__all__ = ["History", "Retrieval", "Spelling"]
