"""A request as the drafting side sees it."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, compress
from typing import NamedTuple

from edgespec._api.stats import Stats
from edgespec._draft.verifier_timing import DraftTiming, VerifierTiming
from edgespec_protocols.draft.source import DraftContext, Source
from edgespec_protocols.wire.block import Block


class Guess(NamedTuple):
    """A node of the main line, copied so that other threads may read it."""

    token: int
    piece: bytes
    chance: float


@dataclass(eq=False, slots=True)
class DraftRequest:
    """One reply to draft for, for as long as it runs on one connection."""

    context: DraftContext
    token_ids: list[int]
    stats: Stats
    timing: VerifierTiming
    send: Callable[[Block], int]
    """Returns the bytes that the block took."""
    on_guess: Callable[[], None] = lambda: None
    follows_main_line: bool = False
    """Whether the end of the likeliest line matters more than the next pass."""
    committed_at: float = math.inf
    num_bytes_since_commit: int = 0
    caught_up_at: dict[type[Source], float] = field(default_factory=dict)
    """When each kind of source had read all committed tokens, after its start or its last rest."""
    has_failed: bool = False
    """Whether only free sources draft for it, after a failure."""
    guessed: tuple[int, Sequence[Guess]] = (0, ())
    """A position, and the likeliest tokens from there on."""

    def timing_at(self, now: float, num_replies: int) -> DraftTiming:
        return self.timing.at(now, self.committed_at, self.num_bytes_since_commit, num_replies)

    def guess(self, min_survival: float = 0, stand_ins: Mapping[int, str] | None = None) -> str:
        """Return what is left of their text and is that likely, if the reply has kept to it."""
        position, line = self.guessed
        since = self.token_ids[position:]
        if since != [one.token for one in line[: len(since)]]:
            return ""
        rest = line[len(since) :]
        survivals = accumulate((one.chance for one in rest), operator.mul)
        likely = compress(rest, (survival >= min_survival for survival in survivals))
        marked = {token: char.encode() for token, char in (stand_ins or {}).items()}
        return b"".join(marked.get(one.token, one.piece) for one in likely).decode(errors="ignore")
