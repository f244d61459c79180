"""What the client hands to its caller."""

from dataclasses import dataclass, field

from edgespec._stats import Stats
from edgespec_protocols.messages import FinishReason, Logprobs


@dataclass(frozen=True, slots=True)
class Chunk:
    """What one pass of the target added to a reply."""

    text: str
    """May lag behind the tokens: half a character or a possible stop string is held back."""
    token_ids: tuple[int, ...]
    num_accepted: int
    """How many of the tokens, from the first, had been drafted."""
    logprobs: tuple[Logprobs, ...]
    """One per token, if the `logprobs` option is set."""


@dataclass(slots=True)
class Reply:
    """A reply, whole or so far."""

    seed: int
    """Pass it again with the same chat and options to repeat the reply, up to rounding."""
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    """These include the end token, or the tokens of a stop string; the text does not."""
    logprobs: list[Logprobs] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    """None until the reply has ended."""
    stats: Stats = field(default_factory=Stats)
