"""Finding the earlier text that a reply is repeating, at a fixed cost per token.

A few cursors follow the places where the latest tokens have occurred before. One that has matched
for long carries some strength over a mismatch, so a copy is picked up again right after an edit.
"""

import heapq
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from edgespec_protocols.draft.tuning import MatchTuning as Tuning


class Cursor(NamedTuple):
    """A place in earlier text that the reply may be copying from."""

    place: int
    """Where in the text the token is that it expects next."""
    run: int
    """How many tokens it has matched in a row."""
    carried: int
    """What is left of its runs before that."""

    @property
    def strength(self) -> int:
        return self.run + self.carried

    @property
    def is_copying(self) -> bool:
        return self.strength >= Tuning.MIN_EDIT_STRENGTH


class Match(NamedTuple):
    """The state after some tokens, committed or guessed."""

    tail: tuple[int, ...] = ()
    cursors: tuple[Cursor, ...] = ()
    """Strongest first."""


class Matcher:
    """An index of the text so far, which moves cursors along it as tokens are added."""

    def __init__(self, tokens: Iterable[int]) -> None:
        self.tokens: list[int] = []
        self._places: dict[tuple[int, ...], tuple[int, ...]] = {}
        for token in tokens:
            self._index(token)
        tail = tuple(self.tokens[-Tuning.GRAM_LENGTHS[-1] :])
        self.match = self._settle(tail, ())
        """That at the end of the text."""

    def append(self, token: int) -> None:
        self._index(token)
        self.match = self.advance(self.match, token)

    def advance(self, match: Match, token: int) -> Match:
        """Return the state after one more token, which need not be in the text."""
        moved = [
            Cursor(place + 1, run + 1, carried)
            for place, run, carried in match.cursors
            if self.tokens[place] == token
        ]
        if match.cursors and self.tokens[(best := match.cursors[0]).place] != token:
            moved += self._past_edit(best, token)
        return self._settle((*match.tail, token)[-Tuning.GRAM_LENGTHS[-1] :], moved)

    def _past_edit(self, cursor: Cursor, token: int) -> Iterator[Cursor]:
        if cursor.is_copying:
            place, carried = cursor.place, min(cursor.strength * 3 // 4, Tuning.MAX_CARRIED)
            # The first strange token replaces one, and any more are inserted.
            yield Cursor(place + bool(cursor.run), 0, carried)
            ahead = self.tokens[place : place + Tuning.MAX_SKIPPED + 1]
            if token in ahead:
                yield Cursor(place + ahead.index(token) + 1, 1, carried)

    def _settle(self, tail: tuple[int, ...], moved: Iterable[Cursor]) -> Match:
        found = (
            Cursor(place, min(length, len(tail)), 0)
            for length in Tuning.GRAM_LENGTHS
            for place in self._places.get(tail[-length:], ())
        )
        ranked = sorted((*found, *moved), key=_rank)
        best = {cursor.place: cursor for cursor in ranked if cursor.place < len(self.tokens)}
        return Match(tail, tuple(heapq.nlargest(Tuning.NUM_CURSORS, best.values(), key=_rank)))

    def _index(self, token: int) -> None:
        """A gram is listed once a token follows it."""
        place = len(self.tokens)
        for length in Tuning.GRAM_LENGTHS:
            if length <= place:
                gram = tuple(self.tokens[-length:])
                self._places[gram] = (
                    *self._places.get(gram, ())[1 - Tuning.PLACES_PER_GRAM :],
                    place,
                )
        self.tokens.append(token)


def _rank(cursor: Cursor) -> tuple[int, int]:
    return cursor.strength, cursor.place
