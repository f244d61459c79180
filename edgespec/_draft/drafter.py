"""The drafter that never waits: its sources grow one tree below the last committed token."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from edgespec._draft.tree_policy import TreePolicy
from edgespec._draft.verifier_timing import DraftTiming
from edgespec._tuning import TreeTuning
from edgespec_engines.draft.model_source import ModelSource
from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.source import CanExpand, Demand, DraftContext, Source, by_kind
from edgespec_protocols.draft.tree import DraftTree, Node
from edgespec_protocols.wire.block import Block


class Drafter:
    """Holds the device's sources for one reply, and turns their guesses into blocks.

    Call `begin`, then `propose` for as long as it has work, and `update` whenever tokens arrive.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        policy: TreePolicy | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.sources = sources
        self.model = next((one.model for one in sources if isinstance(one, ModelSource)), None)
        """Only with its vocabulary does the device know the text of a token."""
        self.has_begun = False
        self.follows_main_line = False
        """Whether the end of the likeliest line matters more than the next pass."""
        self._policy = policy or TreePolicy()
        self._clock = clock

    def with_free_sources_only(self) -> "Drafter":
        return Drafter([one for one in self.sources if one.is_free], self._policy, self._clock)

    def begin(self, context: DraftContext, reply: Sequence[int] = ()) -> None:
        self.tree, self.has_begun = DraftTree(context.vocab_size), True
        self.tree.committed += reply
        for source in self.sources:
            source.begin(context, self.tree)
        self._policy.begin(self.tree)

    def remember(self, reply: Sequence[int]) -> None:
        """Take the whole reply, whose last tokens no round has seen. Any thread may call this."""
        for source in self.sources:
            source.remember(reply)

    def end(self) -> None:
        """Any thread may call this."""
        for source in self.sources:
            source.end()

    def propose(self, timing: DraftTiming) -> Block | None:
        """As `propose_together`, for this reply alone."""
        return self.propose_together({self: timing})[0]

    @staticmethod
    def propose_together(
        timings: "Mapping[Drafter, DraftTiming]", resting: Collection[type[Source]] = ()
    ) -> list[Block | None]:
        """Let one kind of source work for all these replies, and return what to send for each.

        A block may be empty. None means that there is no work for now.
        """
        clock = next(iter(timings))._clock
        started, demands = clock(), dict[Source, Demand]()
        for drafter, timing in timings.items():
            demands |= dict.fromkeys(drafter.sources, drafter._demand(timing))
        kinds = (one for one in by_kind(demands).items() if one[0] not in resting)
        has_worked = any(kind.propose_together(some) for kind, some in kinds)
        seconds, blocks = clock() - started, list[Block | None]()
        for drafter, timing in timings.items():
            nodes = drafter._policy.to_send(replace(timing, now=timing.now + seconds))
            blocks.append(drafter.tree.to_block(nodes) if has_worked or nodes else None)
        return blocks

    def update(self, tokens: Sequence[int]) -> None:
        """Move the root down along committed tokens, keeping the subtree that survives."""
        old_root = self.tree.root
        self.tree.commit(*tokens)
        for source in self.sources:
            source.update(old_root, tokens)

    def main_line(self) -> list[Node]:
        """Return the nodes down the likeliest branches."""
        node, line = self.tree.root, []
        while node.children:
            node = max(node.children.values(), key=lambda child: child.chance)
            line.append(node)
        return line

    def _demand(self, timing: DraftTiming) -> Demand:
        def value_nodes(can_expand: CanExpand, cost: PassCost) -> dict[Node, float]:
            line = self.main_line() if self.follows_main_line else []
            urgent = filter(can_expand, [self.tree.root, *line[: TreeTuning.MAX_MAIN_LINE_DEPTH]])
            return self._policy.value_nodes(timing, can_expand, cost) | dict.fromkeys(urgent, 1.0)

        return Demand(timing.price, value_nodes, lambda _: self._policy.min_value(timing))
