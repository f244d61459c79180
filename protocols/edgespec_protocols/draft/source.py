"""What it takes to be a source of drafts, on the device or on the verifier.

A reply goes round four stages. Sources *propose* guesses, which all hang in one tree. The target
*scores* some of them in a pass, and *samples* its own tokens. Then the sources *update* by those.
The two middle stages are the verifier's, so nothing that a source does can change a token.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.tree import DraftTree, Node
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.sampling.scores import Logits, Tokens
from edgespec_protocols.wire.block import Block

T = TypeVar("T")

CanExpand = Callable[[Node], bool]
"""Says whether a source is able to guess below a node, and has not yet done so."""
BestTokens = Callable[[int], tuple[Tokens, Logits]]
"""From a count to so many tokens of each row of a pass, best first, and their logits."""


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
    lead_ids: Sequence[int] = ()
    """What the grammar reads before the reply's first token."""
    owner: object = None
    """On the verifier: whose reply it is. No text or cache of one owner may serve another."""
    prediction_ids: Sequence[int] = ()
    """What the caller expects much of the reply to be."""

    def wants_guess_after(self, token: int, reply_length: int) -> bool:
        """The verifier has no use for a draft of the reply's last token."""
        limit = self.options.max_tokens
        goes_on = self.options.ignore_eos or token not in self.end_tokens
        return goes_on and (limit is None or reply_length + 1 < limit)


class Demand(NamedTuple):
    """What the side that runs a source wants of it just now."""

    price: float = 0
    """The survival that a node needs to be worth its place in a pass."""
    value_nodes: Callable[[CanExpand, PassCost], Mapping[Node, float]] = lambda *_: {}
    """For a source that pays for each node that it expands: returns what each is worth."""
    min_value: Callable[[float], float] = lambda _seconds: 0
    """Returns what the nodes of a pass that takes so long must be worth together."""
    sequence: int = 0
    """On the verifier: where the target caches the reply. A head reads its hidden states there."""


class Source(ABC):
    """Guesses how a reply goes on, and states the chance of each guess by its own record.

    A subclass needs only `propose`. docs/extending.md has an example.
    """

    trust = 0.0
    """The share of its own chance that a guess keeps, whatever others say. See pooling.py."""
    is_free = True
    """Whether its work takes next to no time. Any other source rests unless it pays: resting.py."""
    cost_s = 0.0
    """The least that a proposal takes, if that is known beforehand."""

    @property
    def lag(self) -> int:
        """How many tokens it must still read before it can guess. Until then it is not judged."""
        return 0

    def begin(self, context: DraftContext, tree: DraftTree) -> None:
        """Start on a reply, of which `tree` may have committed some."""
        self.context, self.tree = context, tree

    @abstractmethod
    def propose(self, demand: Demand) -> bool:
        """Do one short piece of work, and return whether there was any.

        Guesses go to `self.tree.propose`, below the root or below the nodes of any source.
        """

    @classmethod
    def propose_together(cls, demands: Mapping[Self, Demand]) -> bool:
        """As `propose`, for one source of this kind in each of several replies."""
        return any([source.propose(demand) for source, demand in demands.items()])  # noqa: C419

    def update(self, old_root: Node, tokens: Sequence[int]) -> None:  # noqa: B027
        """Learn of committed tokens, along which the tree's root has just left `old_root`."""

    def skip(self, old_root: Node, tokens: Sequence[int]) -> None:
        """On the verifier, in place of `update` while the source rests. It need learn nothing."""
        self.update(old_root, tokens)

    def observe(  # noqa: B027
        self, old_root: Node, tokens: Sequence[int], nodes: Sequence[Node], best: BestTokens
    ) -> None:
        """On the verifier, after `update`: learn from the rows of `old_root` and `nodes`."""

    def overhear(self, block: Block) -> None:  # noqa: B027
        """On the verifier: learn from the device's drafts, also from those that came too late."""

    def remember(self, reply: Sequence[int]) -> None:  # noqa: B027
        """Learn of the whole reply, for later ones. On the device, any thread may call this."""

    def end(self) -> None:  # noqa: B027
        """Give back what the reply has taken of anything that replies share."""

    def likely_nodes(self, min_survival: float, max_depth: int) -> Iterator[tuple[float, Node]]:
        """Yield the root, and then the nodes worth guessing below, by falling survival.

        What the caller proposes below one of them is walked too, down to guesses at `max_depth`.
        """
        lengths = {self.tree.root: len(self.tree.committed)}
        yield 1, self.tree.root
        for survival, node in self.tree.by_survival(max_depth=max_depth - 1):
            if survival < min_survival:
                return
            if node.parent in lengths:
                length = lengths[node.parent] + 1
                if self.context.wants_guess_after(node.token, length):
                    lengths[node] = length
                    yield survival, node


def by_kind(values: Mapping[Source, T]) -> dict[type[Source], dict[Source, T]]:
    """Group sources into those that propose together, in the order of their first."""
    groups: dict[type[Source], dict[Source, T]] = {}
    for source, value in values.items():
        groups.setdefault(type(source), {})[source] = value
    return groups
