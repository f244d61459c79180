"""A reply's grammar, as the drafter follows it down each branch of its tree."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from edgespec_engines.grammar.constraint import Constraint, GrammarCompiler
from edgespec_protocols.draft.source import DraftContext
from edgespec_protocols.draft.tree import DraftTree, Node
from edgespec_protocols.sampling.sampler import Logits

# The text is certain, but the target may split it otherwise, or join its end with what follows.
_PRIORS = {False: 0.95, True: 0.7}
_PRIOR_WEIGHT = 10
_MIN_SURVIVAL = 0.02
_MAX_DEPTH = 96
_MAX_TREE_NODES = 768

_vet = lru_cache(maxsize=8)(
    GrammarCompiler.vet
)  # it comes from the verifier, and must not crash us


@dataclass(frozen=True, slots=True)
class _State:
    constraint: Constraint
    forced: dict[int, float]
    """The longest token of the text that must come next, if any, with its chance."""
    is_last: bool = False
    """Whether that token ends the forced text."""


class Guide:
    """Drafts forced text without any model, and keeps other sources within the grammar."""

    def __init__(
        self, compiler: GrammarCompiler, grammar: str, context: DraftContext, tree: DraftTree
    ) -> None:
        self._texts, self._context, self._tree = compiler.texts, context, tree
        self._records = {key: (_PRIOR_WEIGHT * one, _PRIOR_WEIGHT) for key, one in _PRIORS.items()}
        """Hits and tries."""
        self._root = self._settle(compiler.start(_vet(compiler, grammar)).after(*tree.committed))
        self._states: dict[Node, _State] = {}

    def commit(self, tokens: Sequence[int]) -> None:
        """Learn of new tokens. The tree's root moves down to them afterwards."""
        for token in tokens:
            if (state := self._root).forced:
                hits, tries = self._records[state.is_last]
                self._records[state.is_last] = hits + (token in state.forced), tries + 1
            self._root = self._settle(state.constraint.after(token))
        path = self._tree.root.follow(tokens)
        alive = path[-1].descendants() if len(path) == len(tokens) else []
        self._states = {node: self._states[node] for node in alive if node in self._states}

    def mask(self, node: Node, logits: Logits) -> Logits:
        """Where nothing fits, any guess is as good as none."""
        masked = self._state_at(node).constraint.mask(logits)
        return masked if masked.max() > -np.inf else logits

    def tend(self) -> bool:
        """Replace the hints that the grammar knows better than, and return whether it added any."""
        tree, has_added = self._tree, False
        stack = [(tree.root, 1.0, 0)]
        while stack:
            node, survival, depth = stack.pop()
            state, hints = self._state_at(node), node.hints or {}
            forced = state.forced if tree.num_nodes < _MAX_TREE_NODES else {}
            wanted = forced or {one: hints[one] for one in hints if state.constraint.allowed[one]}
            if wanted != hints:
                for token in hints:
                    node.children[token].chance = node.children[token].claim
                tree.hint(node, wanted)
                has_added |= bool(forced)
            length = len(tree.committed) + depth + 1
            for token, child in node.children.items() if depth + 1 < _MAX_DEPTH else ():
                below = survival * child.chance
                if below >= _MIN_SURVIVAL and self._context.wants_guess_after(token, length):
                    stack.append((child, below, depth + 1))
        return has_added

    def _state_at(self, node: Node) -> _State:
        if node.parent is None:
            return self._root
        if node not in self._states:
            above = self._state_at(node.parent).constraint
            self._states[node] = self._settle(above.after(node.token))
        return self._states[node]

    def _settle(self, constraint: Constraint) -> _State:
        text, texts = constraint.forced_text(), self._texts
        tokens = np.flatnonzero(constraint.allowed).tolist() if text else []
        fitting = [token for token in tokens if texts[token] and text.startswith(texts[token])]
        if not fitting:
            return _State(constraint, {})
        token = max(fitting, key=lambda token: len(texts[token]))
        is_last = texts[token] == text
        hits, tries = self._records[is_last]
        return _State(constraint, {token: hits / tries}, is_last)
