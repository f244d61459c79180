"""From matches to guesses, each with the chance that guesses of its kind have earned."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from edgespec_protocols.draft.retrieval.escapes import Spelling
from edgespec_protocols.draft.retrieval.history import History
from edgespec_protocols.draft.retrieval.matching import Match, Matcher, Origin
from edgespec_protocols.draft.retrieval.record import Record
from edgespec_protocols.draft.source import Demand, DraftContext, Source
from edgespec_protocols.draft.tree import DraftTree, Node
from edgespec_protocols.draft.tuning import RetrievalTuning as Tuning

Role = Literal["best", "rival", "replaced", "replacement", "detour"]


class _Kind(NamedTuple):
    """Guesses of one kind share a record."""

    role: Role
    level: int = 0
    """How long the match is."""
    has_carried: bool = False
    origin: Origin = Origin.PROMPT
    """The reply counts as its prompt does."""

    @property
    def prior(self) -> float:
        if self.role in Tuning.EDIT_PRIORS:
            return Tuning.EDIT_PRIORS[self.role]
        level = self.level + Tuning.CARRIED_LEVELS * self.has_carried
        level += Tuning.PREDICTED_LEVELS * (self.origin is Origin.PREDICTION)
        level -= Tuning.EARLIER_LEVELS * (self.origin is Origin.EARLIER_CHAT)
        chance = Tuning.PRIORS[min(max(level, 0), len(Tuning.PRIORS) - 1)]
        return chance if self.role == "best" else Tuning.RIVAL_SHARE * chance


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

    def begin(self, context: DraftContext, tree: DraftTree) -> None:
        super().begin(context, tree)
        spelling = self._spelling_for(context)
        recall = self._history.recall(context, spelling)
        self._rest, self._matcher = recall.rest, Matcher(context, recall, spelling)
        for token in tree.committed:
            self._matcher.append(token)
        self._matches: dict[Node, Match] = {}
        self._skipped: list[int] = []
        """Committed tokens that the matcher has yet to read."""
        self._records = recall.record, Record()
        """The owner's, which gives the prior for this reply's own."""

    def update(self, old_root: Node, tokens: Sequence[int]) -> None:
        self._catch_up()
        for token in tokens:
            for guess, kind in self._guess(self._matcher.match).items():
                for record in self._records:
                    record.count(kind, is_hit=guess == token)
            self._matcher.append(token)

    def skip(self, old_root: Node, tokens: Sequence[int]) -> None:
        self._skipped += tokens

    def remember(self, reply: Sequence[int]) -> None:
        if self._rest is not None:
            self._history.add_reply(self.context.owner, [*self._rest, *reply])

    def propose(self, demand: Demand) -> bool:
        self._catch_up()
        tree, known, has_guessed = self.tree, self._matches, False
        matches = self._matches = {tree.root: self._matcher.match}
        for _, node in self.likely_nodes(Tuning.MIN_SURVIVAL, Tuning.MAX_DEPTH):
            if above := node.parent:
                matches[node] = known.get(node) or self._matcher.advance(matches[above], node.token)
            if self not in node.guesses and tree.num_nodes < Tuning.MAX_TREE_NODES:
                has_guessed |= tree.propose(self, node, self._estimate(matches[node]))
        return has_guessed

    def _catch_up(self) -> None:
        if self._skipped:
            self._matcher.jump(self._skipped)
            self._skipped = []

    def _guess(self, match: Match) -> dict[int, _Kind]:
        if match.detour:
            return {match.detour.tokens[0]: _Kind("detour")}
        if not (cursors := match.cursors):
            return {}
        if edit := self._matcher.edit_at(cursors[0]):
            return {edit.new[0]: _Kind("replacement"), edit.old[0]: _Kind("replaced")}
        if not cursors[0].run:  # a copy that has not gone on after an edit may have ended
            cursors = sorted(cursors, key=lambda one: one.run < Tuning.MIN_FRESH_RUN)
        guesses: dict[int, _Kind] = {}
        for cursor in cursors:
            token = self._matcher.expected_by(cursor)
            level = bisect_right(Tuning.RUN_BOUNDS, cursor.run)
            role: Role = "rival" if guesses else "best"
            origin = Origin.PROMPT if cursor.origin is Origin.REPLY else cursor.origin
            guesses.setdefault(token, _Kind(role, level, cursor.strength > cursor.run, origin))
            if len(guesses) == Tuning.MAX_GUESSES:
                break
        return guesses

    def _estimate(self, match: Match) -> dict[int, float]:
        owners, own = self._records
        chances = {
            token: own.chance(kind, owners.chance(kind, kind.prior))
            for token, kind in self._guess(match).items()
        }
        total = max(sum(chances.values()), 1)
        return {token: one / total for token, one in chances.items() if one >= Tuning.MIN_SURVIVAL}
