"""Drafts from the prompt and the reply so far. It needs no model, so either end can run it."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from edgespec_protocols.draft.matching import Match, Matcher
from edgespec_protocols.draft.source import DraftContext
from edgespec_protocols.draft.tree import DraftTree, Node

_RUN_BOUNDS = (1, 2, 3, 4, 6, 10, 20, 40)
_PRIORS = (0.05, 0.15, 0.3, 0.45, 0.6, 0.72, 0.85, 0.93, 0.97)
_CREDIT_LEVELS = 3
_PRIOR_WEIGHT = 6.0
_MEMORY = 0.99
_MIN_CHANCE = 0.1
_MIN_SURVIVAL = 0.1
_MAX_DEPTH = 96
_MAX_TREE_NODES = 512
_MAX_INDEXED_TOKENS = 2**16

Role = Literal["best", "rival", "replaced", "replacement"]


class _Kind(NamedTuple):
    """Guesses of one kind share a record."""

    role: Role
    level: int = 0
    """How long the match is."""
    has_credit: bool = False

    @property
    def prior(self) -> float:
        level = min(self.level + _CREDIT_LEVELS * self.has_credit, len(_PRIORS) - 1)
        shares = {"best": _PRIORS[level], "rival": _PRIORS[level] / 4}
        return shares.get(self.role, 0.5)


class Retrieval:
    """A `Source` that goes on below any likely node, whoever drafted it."""

    def __init__(self) -> None:
        self._records: dict[_Kind, tuple[float, float]] = {}
        """Recent hits and tries."""

    def begin(self, context: DraftContext, tree: DraftTree) -> None:
        self._context, self._tree = context, tree
        self._matcher = Matcher([*context.prompt_ids, *tree.committed][-_MAX_INDEXED_TOKENS:])
        self._matches: dict[Node, Match] = {}
        self._replacements: dict[int, int] = {}
        """What this reply has written instead of a token, in the middle of a copy."""

    def commit(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            match = self._matcher.match
            for guess, kind in self._guess(match).items():
                hits, tries = self._records.get(kind, (0, 0))
                self._records[kind] = _MEMORY * hits + (guess == token), _MEMORY * tries + 1
            if match.cursors and (best := match.cursors[0]).is_copying and best.run:
                self._replacements[self._matcher.tokens[best.place]] = token
            self._matcher.append(token)

    def grow(self, choose: Callable[[], Sequence[Node]]) -> bool:
        tree, known, has_hinted = self._tree, self._matches, False
        self._matches = {tree.root: self._matcher.match}
        stack = [(tree.root, 1.0, 0)]
        while stack:
            node, survival, depth = stack.pop()
            match = self._matches[node]
            if node.hints is None and tree.num_nodes < _MAX_TREE_NODES:
                chances = self._estimate(match)
                tree.hint(node, chances)
                has_hinted |= bool(chances)
            length = len(tree.committed) + depth + 1
            for token, child in node.children.items() if depth + 1 < _MAX_DEPTH else ():
                below = survival * child.chance
                if below >= _MIN_SURVIVAL and self._context.wants_guess_after(token, length):
                    self._matches[child] = known.get(child) or self._matcher.advance(match, token)
                    stack.append((child, below, depth + 1))
        return has_hinted

    def _guess(self, match: Match) -> dict[int, _Kind]:
        guesses: dict[int, _Kind] = {}
        for cursor in match.cursors:
            token, level = self._matcher.tokens[cursor.place], bisect_right(_RUN_BOUNDS, cursor.run)
            replacement = self._replacements.get(token, token)
            if not guesses and cursor.is_copying and replacement != token:
                return {replacement: _Kind("replacement"), token: _Kind("replaced")}
            guesses.setdefault(
                token, _Kind("rival" if guesses else "best", level, cursor.credit > 0)
            )
            if len(guesses) == 2:
                break
        return guesses

    def _estimate(self, match: Match) -> dict[int, float]:
        chances = {}
        for token, kind in self._guess(match).items():
            hits, tries = self._records.get(kind, (0, 0))
            chances[token] = (hits + _PRIOR_WEIGHT * kind.prior) / (tries + _PRIOR_WEIGHT)
        total = max(sum(chances.values()), 1)
        return {token: chance / total for token, chance in chances.items() if chance >= _MIN_CHANCE}
