"""A reply's grammar as a source of drafts."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from edgespec_engines.draft.tuning import GrammarTuning as Tuning
from edgespec_engines.grammar.constraint import GrammarCompiler, Mask
from edgespec_protocols.draft.retrieval import Spelling
from edgespec_protocols.draft.source import Demand, DraftContext, Source
from edgespec_protocols.draft.tree import DraftTree, Node


class _State(NamedTuple):
    """Where the grammar stands after a node."""

    allowed: Mask
    forced: int | None = None
    """The first token of the text that must come next, if any must."""
    is_last: bool = False
    """Whether that token ends the forced text."""


class GrammarSource(Source):
    """Proposes the text that the grammar forces, and keeps all other sources within the grammar."""

    def __init__(self, spelling_for: Callable[[DraftContext], Spelling]) -> None:
        self._spelling_for = spelling_for

    @abstractmethod
    def compiler_for(self, context: DraftContext, grammar: str) -> GrammarCompiler:
        """Return one for the target's vocabulary, with which `grammar` is safe to start."""

    def begin(self, context: DraftContext, tree: DraftTree) -> None:
        super().begin(context, tree)
        self._states: dict[Node, _State] = {}
        if context.grammar:
            compiler = self.compiler_for(context, context.grammar)
            self._texts, self._spelling = compiler.texts, self._spelling_for(context)
            self._constraint = compiler.start(context.grammar, context.owner)
            self._constraint.advance(*context.lead_ids, *tree.committed)
            self._outcomes: dict[bool, tuple[int, int]] = {False: (0, 0), True: (0, 0)}
            """Hits and tries, by whether the token ended the forced text."""
            tree.allowed = lambda node: self._state_at(node).allowed

    def propose(self, demand: Demand) -> bool:
        if not self.context.grammar:
            return False
        tree, has_guessed = self.tree, False
        for _, node in self.likely_nodes(Tuning.MIN_SURVIVAL, Tuning.MAX_DEPTH):
            if tree.num_nodes >= Tuning.MAX_TREE_NODES:
                break
            _, forced, is_last = self._state_at(node)
            if forced is not None and self not in node.guesses:
                has_guessed |= tree.propose(self, node, {forced: self._chance(is_last)})
        return has_guessed

    def update(self, old_root: Node, tokens: Sequence[int]) -> None:
        if not self.context.grammar:
            return
        root, known = self.tree.root, self._states
        node: Node | None = old_root
        for token in tokens:
            state = known[node] if node in known else self._read(())
            if state.forced is not None:
                hits, tries = self._outcomes[state.is_last]
                self._outcomes[state.is_last] = hits + (token == state.forced), tries + 1
            self._constraint.advance(token)
            node = node and node.children.get(token)
        self._states = {one: known[one] for one in (root, *root.descendants()) if one in known}

    def _chance(self, is_last: bool) -> float:
        hits, tries = self._outcomes[is_last]
        prior = Tuning.LAST_TOKEN_PRIOR if is_last else Tuning.PRIOR
        return (hits + Tuning.PRIOR_WEIGHT * prior) / (tries + Tuning.PRIOR_WEIGHT)

    def _state_at(self, node: Node) -> _State:
        if node not in self._states:
            self._states[node] = self._read([above.token for above in node.path()])
        return self._states[node]

    def _read(self, path: Sequence[int]) -> _State:
        allowed, text = self._constraint.look_ahead(path)
        token = self._first_token(text, allowed) if text else None
        return _State(allowed, token, token is not None and self._texts[token] == text)

    def _first_token(self, text: bytes, allowed: Mask) -> int | None:
        """Models split text as their tokenizer does, which is not always at the longest token."""
        texts, start = self._texts, text[: Tuning.MAX_ENCODED_BYTES].decode(errors="ignore")
        for token in self._spelling.encode(start)[:1] if start else ():
            if token < len(texts) and allowed[token] and text.startswith(texts[token]):
                return token
        tokens = np.flatnonzero(allowed).tolist()
        # A special token has no text, and is forced if it alone is allowed.
        fitting = (
            one
            for one in tokens
            if (texts[one] and text.startswith(texts[one])) or len(tokens) == 1
        )
        return max(fitting, key=lambda token: len(texts[token]), default=None)
