"""The drafter that never waits: its sources grow one tree below the last committed token."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from edgespec._draft.draft_model import DraftModel
from edgespec._draft.grammar_source import Guide
from edgespec._draft.tree_policy import Policy, TreePolicy
from edgespec._draft.verifier_timing import DraftTiming
from edgespec_protocols.draft.retrieval import Retrieval
from edgespec_protocols.draft.source import DraftContext, Source
from edgespec_protocols.draft.tree import DraftTree, Node
from edgespec_protocols.wire.block import Block

_MAX_SCOUTED_DEPTH = 64  # leaves the draft model room for side branches


class Drafter:
    """Call `begin`, then `step` for as long as it has work, and `commit` whenever news arrives."""

    def __init__(
        self,
        model: DraftModel | None,
        retrieval: Retrieval | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.model = model
        self.retrieval = retrieval
        self.policy: Policy = TreePolicy()
        self._clock = clock

    @property
    def num_committed(self) -> int:
        return len(self._tree.committed)

    def begin(
        self, context: DraftContext, reply: Sequence[int] = (), *, with_model: bool = True
    ) -> None:
        self._tree = DraftTree()
        self._tree.committed += reply
        model = self.model if with_model else None
        # The quickest comes first, so that its drafts never wait for another's.
        self._sources: list[Source] = [one for one in (self.retrieval, model) if one]
        for source in self._sources:
            source.begin(context, self._tree)
        self._guide = None
        if model and context.grammar:  # without a model, the device knows no token's text
            self._guide = model.guide = Guide(
                model.compiler(), context.grammar, context, self._tree
            )
        self.policy.begin(self._tree, model.can_expand if model else lambda _: False)

    def commit(self, tokens: Sequence[int]) -> None:
        """Re-root the tree, keeping the subtree that survives."""
        for source in self._sources:
            source.commit(tokens)
        if self._guide:
            self._guide.commit(tokens)
        self._tree.commit(*tokens)

    def step(
        self, timing: DraftTiming, *, is_resting: bool = False, follows_main_line: bool = False
    ) -> Block | None:
        """Let one source work, and return what to send, if anything. None means no work for now."""

        def choose() -> list[Node]:
            if not (model := self.model):
                return []
            line = self.main_line()[:_MAX_SCOUTED_DEPTH] if follows_main_line else []
            return [*filter(model.can_expand, line)] or self.policy.to_expand(timing, model.cost)

        started = self._clock()
        awake = (one for one in self._sources if not (is_resting and one is self.model))
        # Forced text comes first, and no hint leaves before the grammar has seen it.
        has_worked = self._tend() or any(source.grow(choose) for source in awake)
        self._tend()
        nodes = self.policy.to_send(replace(timing, now=timing.now + self._clock() - started))
        return self._tree.to_block(nodes) if has_worked or nodes else None

    def main_line(self) -> list[Node]:
        """Return the nodes down the likeliest branches."""
        node, line = self._tree.root, []
        while node.children:
            node = max(node.children.values(), key=lambda child: child.chance)
            line.append(node)
        return line

    def _tend(self) -> bool:
        return self._guide is not None and self._guide.tend()
