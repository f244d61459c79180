"""A reply's grammar as a source of drafts."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from edgespec_engines.draft.tuning import GrammarTuning as Tuning
from edgespec_engines.grammar.constraint import GrammarCompiler
from edgespec_protocols.draft.retrieval import Spelling
from edgespec_protocols.draft.source import Demand, DraftContext, Source
from edgespec_protocols.draft.tree import DraftTree, Node
from edgespec_protocols.sampling.mask import TokenMask


class _Forced(NamedTuple):
    """The first token of the text that must follow a node."""

    token: int
    is_last: bool
    """Whether it ends that text."""


class GrammarSource(Source):
    """Proposes the text that the grammar forces, and keeps all other sources within the grammar."""

    def __init__(self, spelling_for: Callable[[DraftContext], Spelling]) -> None:
        self._spelling_for = spelling_for

    @abstractmethod
    def compiler_for(self, context: DraftContext, grammar: str) -> GrammarCompiler:
        """Return one for the target's vocabulary, with which `grammar` is safe to start."""

    def begin(self, context: DraftContext, tree: DraftTree) -> None:
        super().begin(context, tree)
        self._forced: dict[Node, _Forced | None] = {}
        self._masks: dict[Node, TokenMask] = {}
        """They take the longest, so each is found only once somebody needs it."""
        if context.grammar:
            compiler = self.compiler_for(context, context.grammar)
            self._texts, self._spelling = compiler.texts, self._spelling_for(context)
            self._constraint = compiler.start(context.grammar, context.owner)
            self._constraint.advance(*context.lead_ids, *tree.committed)
            self._outcomes: dict[bool, tuple[int, int]] = {False: (0, 0), True: (0, 0)}
            """Hits and tries, by whether the token ended the forced text."""
            tree.allowed = self._allowed_after

    def propose(self, demand: Demand) -> bool:
        if not self.context.grammar:
            return False
        tree, has_guessed = self.tree, False
        for _, node in self.likely_nodes(Tuning.MIN_SURVIVAL, Tuning.MAX_DEPTH):
            if tree.num_nodes >= Tuning.MAX_TREE_NODES:
                break
            if node not in self._forced:
                self._forced[node] = self._find_forced(node)
            if (forced := self._forced[node]) and self not in node.guesses:
                has_guessed |= tree.propose(
                    self, node, {forced.token: self._chance(forced.is_last)}
                )
        return has_guessed

    def update(self, old_root: Node, tokens: Sequence[int]) -> None:
        if not self.context.grammar:
            return
        node = old_root  # the commit has cut each from its parent, so its path is empty
        for token in tokens:
            if forced := self._forced[node] if node in self._forced else self._find_forced(node):
                hits, tries = self._outcomes[forced.is_last]
                self._outcomes[forced.is_last] = hits + (token == forced.token), tries + 1
            self._constraint.advance(token)
            node = node.children.get(token) or Node(token)
        alive = [self.tree.root, *self.tree.root.descendants()]
        self._forced = {one: self._forced[one] for one in alive if one in self._forced}
        self._masks = {one: self._masks[one] for one in alive if one in self._masks}

    def _chance(self, is_last: bool) -> float:
        hits, tries = self._outcomes[is_last]
        prior = Tuning.LAST_TOKEN_PRIOR if is_last else Tuning.PRIOR
        return (hits + Tuning.PRIOR_WEIGHT * prior) / (tries + Tuning.PRIOR_WEIGHT)

    def _allowed_after(self, node: Node) -> TokenMask:
        if node not in self._masks:
            self._masks[node] = self._constraint.allowed_after([one.token for one in node.path()])
        return self._masks[node]

    def _find_forced(self, node: Node) -> _Forced | None:
        text = self._constraint.forced_after([above.token for above in node.path()])
        token = self._first_token(text, self._allowed_after(node)) if text else None
        return None if token is None else _Forced(token, self._texts[token] == text)

    def _first_token(self, text: bytes, allowed: TokenMask) -> int | None:
        """Models split text as their tokenizer does, which is not always at the longest token."""
        texts, start = self._texts, text[: Tuning.MAX_ENCODED_BYTES].decode(errors="ignore")
        for token in self._spelling.encode(start)[:1] if start else ():
            if token in allowed and text.startswith(texts[token]):
                return token
        tokens = allowed.tokens()
        # A special token has no text, and is forced if it alone is allowed.
        fitting = (
            one
            for one in tokens
            if (texts[one] and text.startswith(texts[one])) or len(tokens) == 1
        )
        return max(fitting, key=lambda token: len(texts[token]), default=None)
