"""What an operator chooses of a verifier."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, get_args

from edgespec_engines.models.catalog import AUTO

SourceName = Literal["retrieval", "recycling", "model"]
"""The last is the head or the draft model that the target was loaded with, if any."""
ALL_SOURCES: tuple[SourceName, ...] = get_args(SourceName)
MAX_RUNNING = 64


@dataclass(frozen=True, slots=True, kw_only=True)
class VerifierSettings:
    """Fixed for the life of a verifier."""

    context_length: int = 0
    """0 means as many tokens as the model and the cache allow."""
    cache_tokens: int = 0
    """Of all requests together. 0 means what the machine can spare, and at least the context."""
    max_running: int = MAX_RUNNING
    """Requests in one pass."""
    token_latency_s: float | None = None
    """A time per token that no user's reply is pushed beyond for the sake of others."""
    prefill_threads: int = 0
    """For passes with prefill, if they may have more than the others."""
    recommended_draft: str | None = AUTO
    """The draft model that clients are told of. By default, one with the target's vocabulary."""
    chat_template: str | None = None
    """Jinja, in place of the model's own."""
    sources: Collection[SourceName] = ALL_SOURCES
    """Those that draft on this side. With none, and no device that drafts, it decodes plainly."""
