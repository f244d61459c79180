"""What it takes to be a source of drafts. Any number of sources grow one tree."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from edgespec_protocols.draft.tree import DraftTree, Node
from edgespec_protocols.sampling.options import Options


@dataclass(frozen=True, slots=True)
class DraftContext:
    """What a source knows of the reply that it drafts for."""

    prompt_ids: Sequence[int]
    options: Options
    vocab_size: int
    """The target's. Output layers are padded differently, so it may not be the draft model's."""
    end_tokens: Collection[int]
    pieces: Sequence[bytes] | None = None
    """The target's vocabulary, unless it is known to be the draft model's."""
    grammar: str | None = None

    def wants_guess_after(self, token: int, reply_length: int) -> bool:
        """The verifier has no use for a draft of the reply's last token."""
        limit = self.options.max_tokens
        return token not in self.end_tokens and (limit is None or reply_length + 1 < limit)


class Source(Protocol):
    """Each keeps its own record of hits, and states its chances by it."""

    def begin(self, context: DraftContext, tree: DraftTree) -> None:
        """Start on a reply, of which `tree` may have committed some."""

    def commit(self, tokens: Sequence[int]) -> None:
        """Learn of new tokens. The tree's root moves down to them afterwards."""

    def grow(self, choose: Callable[[], Sequence[Node]]) -> bool:
        """Do one short piece of work on the tree, and return whether there was any.

        A source whose guesses take time lets `choose` say which leaves are worth it.
        """
