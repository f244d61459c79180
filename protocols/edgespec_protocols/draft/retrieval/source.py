"""From matches to guesses, each with the chance that guesses of its kind have earned."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from edgespec_protocols.draft.retrieval.escapes import Spelling
from edgespec_protocols.draft.retrieval.history import History
from edgespec_protocols.draft.retrieval.matching import Match, Matcher, Origin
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
    origin: Origin = Origin.PROMPT

    @property
    def prior(self) -> float:
        level = self.level + Tuning.CARRIED_LEVELS * self.has_carried
        level += Tuning.PREDICTED_LEVELS * (self.origin is Origin.PREDICTION)
        level -= Tuning.EARLIER_LEVELS * (self.origin is Origin.EARLIER_CHAT)
        level = min(max(level, 0), len(Tuning.PRIORS) - 1)
        shares = {"best": Tuning.PRIORS[level], "rival": Tuning.PRIORS[level] / 4}
        return shares.get(self.role, 0.5)


class Retrieval(Source):
    """Guesses that the reply repeats other text, below any likely node, whoever drafted it."""

    def __init__(
        self,
        history: History | None = None,
        spelling_for: Callable[[DraftContext], Spelling | None] = lambda _: None,
    ) -> None:
        """Without a history it knows only this request, and without a spelling, no escapes."""
        self._history = History() if history is None else history
        self._spelling_for = spelling_for
        self._rest: Sequence[int] | None = None
        """The prompt's last passage, once the reply has begun."""
        self._records: dict[_Kind, tuple[float, float]] = {}
        """Recent hits and tries."""

    def begin(self, context: DraftContext, tree: DraftTree) -> None:
        super().begin(context, tree)
        spelling = self._spelling_for(context)
        recall = self._history.recall(context, spelling)
        self._rest, self._matcher = recall.rest, Matcher(context, recall, spelling)
        for token in tree.committed:
            self._matcher.append(token)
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
                self._replacements[self._matcher.expected_by(best)] = token
            self._matcher.append(token)

    def remember(self, reply: Sequence[int]) -> None:
        if self._rest is not None:
            self._history.add_reply(self.context.owner, [*self._rest, *reply])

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
            token = self._matcher.expected_by(cursor)
            level = bisect_right(Tuning.RUN_BOUNDS, cursor.run)
            replacement = self._replacements.get(token, token)
            if not guesses and cursor.is_copying and replacement != token:
                return {replacement: _Kind("replacement"), token: _Kind("replaced")}
            role: Role = "rival" if guesses else "best"
            origin = Origin.PROMPT if cursor.origin is Origin.REPLY else cursor.origin
            guesses.setdefault(token, _Kind(role, level, cursor.strength > cursor.run, origin))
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
