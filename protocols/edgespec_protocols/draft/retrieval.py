"""Drafts from the prompt and the reply so far. It needs no model, so either end can run it."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Literal, NamedTuple

from edgespec_protocols.draft.matching import Match, Matcher
from edgespec_protocols.draft.source import Demand, DraftContext, Source
from edgespec_protocols.draft.tree import DraftTree, Node
from edgespec_protocols.draft.tuning import RetrievalTuning as Tuning

Role = Literal["best", "rival", "replaced", "replacement"]


class _Kind(NamedTuple):
    """Guesses of one kind share a record."""

    role: Role
    level: int = 0
    """How long the match is."""
    has_carried: bool = False

    @property
    def prior(self) -> float:
        level = min(self.level + Tuning.CARRIED_LEVELS * self.has_carried, len(Tuning.PRIORS) - 1)
        shares = {"best": Tuning.PRIORS[level], "rival": Tuning.PRIORS[level] / 4}
        return shares.get(self.role, 0.5)


class Retrieval(Source):
    """Guesses that the reply repeats earlier text, below any likely node, whoever drafted it."""

    def __init__(self) -> None:
        self._records: dict[_Kind, tuple[float, float]] = {}
        """Recent hits and tries."""

    def begin(self, context: DraftContext, tree: DraftTree) -> None:
        super().begin(context, tree)
        tokens = [*context.prompt_ids, *tree.committed]
        self._matcher = Matcher(tokens[-Tuning.MAX_INDEXED_TOKENS :])
        self._matches: dict[Node, Match] = {}
        self._replacements: dict[int, int] = {}
        """What this reply has written instead of a token, in the middle of a copy."""

    def update(self, old_root: Node, tokens: Sequence[int]) -> None:
        for token in tokens:
            match = self._matcher.match
            for guess, kind in self._guess(match).items():
                hits, tries = (Tuning.MEMORY * count for count in self._records.get(kind, (0, 0)))
                self._records[kind] = hits + (guess == token), tries + 1
            if match.cursors and (best := match.cursors[0]).is_copying and best.run:
                self._replacements[self._matcher.tokens[best.place]] = token
            self._matcher.append(token)

    def propose(self, demand: Demand) -> bool:
        tree, known, has_guessed = self.tree, self._matches, False
        matches = self._matches = {tree.root: self._matcher.match}
        for _, node in self.likely_nodes(Tuning.MIN_SURVIVAL, Tuning.MAX_DEPTH):
            if above := node.parent:
                matches[node] = known.get(node) or self._matcher.advance(matches[above], node.token)
            if self not in node.guesses and tree.num_nodes < Tuning.MAX_TREE_NODES:
                has_guessed |= tree.propose(self, node, self._estimate(matches[node]))
        return has_guessed

    def _guess(self, match: Match) -> dict[int, _Kind]:
        guesses: dict[int, _Kind] = {}
        for cursor in match.cursors:
            token = self._matcher.tokens[cursor.place]
            level = bisect_right(Tuning.RUN_BOUNDS, cursor.run)
            replacement = self._replacements.get(token, token)
            if not guesses and cursor.is_copying and replacement != token:
                return {replacement: _Kind("replacement"), token: _Kind("replaced")}
            role: Role = "rival" if guesses else "best"
            guesses.setdefault(token, _Kind(role, level, cursor.carried > 0))
            if len(guesses) == 2:
                break
        return guesses

    def _estimate(self, match: Match) -> dict[int, float]:
        chances, weight = {}, Tuning.PRIOR_WEIGHT
        for token, kind in self._guess(match).items():
            hits, tries = self._records.get(kind, (0, 0))
            chances[token] = (hits + weight * kind.prior) / (tries + weight)
        total = max(sum(chances.values()), 1)
        return {token: one / total for token, one in chances.items() if one >= Tuning.MIN_SURVIVAL}
