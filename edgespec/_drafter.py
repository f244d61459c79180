"""The drafter that never waits: its sources grow one tree below the last committed token."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from edgespec._guide import Guide
from edgespec._model import DraftModel
from edgespec._pace import Outlook
from edgespec._policy import Policy, TreePolicy
from edgespec_protocols.block import Block
from edgespec_protocols.retrieval import Retrieval
from edgespec_protocols.source import Source, Task
from edgespec_protocols.tree import DraftTree, Node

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

    def begin(self, task: Task, reply: Sequence[int] = (), *, with_model: bool = True) -> None:
        self._tree = DraftTree()
        self._tree.committed += reply
        model = self.model if with_model else None
        # The quickest comes first, so that its drafts never wait for another's.
        self._sources: list[Source] = [one for one in (self.retrieval, model) if one]
        for source in self._sources:
            source.begin(task, self._tree)
        self._guide = None
        if model and task.grammar:  # without a model, the device knows no token's text
            self._guide = model.guide = Guide(model.compiler(), task.grammar, task, self._tree)
        self.policy.begin(self._tree, model.can_expand if model else lambda _: False)

    def commit(self, tokens: Sequence[int]) -> None:
        """Re-root the tree, keeping the subtree that survives."""
        for source in self._sources:
            source.commit(tokens)
        if self._guide:
            self._guide.commit(tokens)
        self._tree.commit(*tokens)

    def step(
        self, outlook: Outlook, *, is_resting: bool = False, is_scouting: bool = False
    ) -> Block | None:
        """Let one source work, and return what to send, if anything. None means no work for now."""

        def choose() -> list[Node]:
            if not (model := self.model):
                return []
            line = self.main_line()[:_MAX_SCOUTED_DEPTH] if is_scouting else []
            return [*filter(model.can_expand, line)] or self.policy.to_expand(outlook, model.cost)

        started = self._clock()
        awake = (one for one in self._sources if not (is_resting and one is self.model))
        # Forced text comes first, and no hint leaves before the grammar has seen it.
        has_worked = self._tend() or any(source.grow(choose) for source in awake)
        self._tend()
        nodes = self.policy.to_send(replace(outlook, now=outlook.now + self._clock() - started))
        return self._tree.to_block(nodes) if has_worked or nodes else None

    def main_line(self) -> list[Node]:
        """Return the nodes down the likeliest branches."""
        node, line = self._tree.root, []
        while node.children:
            node = max(node.children.values(), key=lambda child: child.confidence)
            line.append(node)
        return line

    def _tend(self) -> bool:
        return self._guide is not None and self._guide.tend()
