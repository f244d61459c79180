"""The drafter that never waits: its sources grow one tree below the last committed token."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from edgespec._draft.tree_policy import TreePolicy
from edgespec._draft.verifier_timing import DraftTiming
from edgespec._tuning import DeviceRestTuning, TreeTuning
from edgespec_engines.draft.draft_model import DraftModel
from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.source import CanExpand, Demand, DraftContext, Source
from edgespec_protocols.draft.tree import DraftTree, Node
from edgespec_protocols.wire.block import Block


class Drafter:
    """Runs the device's sources for one reply at a time, and turns their guesses into blocks.

    Call `begin`, then `propose` for as long as it has work, and `update` whenever tokens arrive.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        policy: TreePolicy | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.sources = sources
        self.model = next((one for one in sources if isinstance(one, DraftModel)), None)
        """Only with its vocabulary does the device know the text of a token."""
        self.hit_rates = dict.fromkeys(sources, 0.5)
        """How often each source's best guess has been right lately."""
        self._policy = policy or TreePolicy()
        self._clock = clock

    def begin(
        self, context: DraftContext, reply: Sequence[int] = (), *, without: Collection[Source] = ()
    ) -> None:
        self.tree = DraftTree(context.vocab_size)
        self.tree.committed += reply
        self._begun = [source for source in self.sources if source not in without]
        for source in self._begun:
            source.begin(context, self.tree)
        self._policy.begin(self.tree)

    def propose(
        self,
        timing: DraftTiming,
        *,
        resting: Collection[Source] = (),
        follows_main_line: bool = False,
    ) -> Block | None:
        """Let one source work, and return what to send, if anything. None means no work for now."""

        def choose_leaves(can_expand: CanExpand, cost: PassCost) -> list[Node]:
            line = self.main_line()[: TreeTuning.MAX_MAIN_LINE_DEPTH] if follows_main_line else []
            return [*filter(can_expand, line)] or self._policy.to_expand(timing, can_expand, cost)

        started, demand = self._clock(), Demand(timing.price, choose_leaves)
        has_worked = any(source.propose(demand) for source in self._begun if source not in resting)
        nodes = self._policy.to_send(replace(timing, now=timing.now + self._clock() - started))
        return self.tree.to_block(nodes) if has_worked or nodes else None

    def update(self, tokens: Sequence[int]) -> None:
        """Move the root down along committed tokens, keeping the subtree that survives."""
        old_root, rates = self.tree.root, self.hit_rates
        self.tree.commit(*tokens)
        for source in self._begun:
            source.update(old_root, tokens)
            for node, token in old_root.verdicts(tokens):
                if said := node.guesses.get(source):
                    is_hit = token == max(said, key=said.__getitem__)
                    rates[source] += (1 - DeviceRestTuning.HIT_MEMORY) * (is_hit - rates[source])

    def main_line(self) -> list[Node]:
        """Return the nodes down the likeliest branches."""
        node, line = self.tree.root, []
        while node.children:
            node = max(node.children.values(), key=lambda child: child.chance)
            line.append(node)
        return line
