"""Finding the earlier text that a reply is repeating, at a small cost per token.

A few cursors follow the places where the latest tokens have occurred before. One that has matched
for long carries some strength over a mismatch, so a copy is picked up again right after an edit.
"""

import heapq
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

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
        self.tokens = list(tokens)
        self._start = np.array(self.tokens, np.uint32)
        """Searched as it is. To index a long prompt would delay the first token."""
        self._places: dict[tuple[int, ...], tuple[int, ...]] = {}
        """Those of the grams that later tokens have followed."""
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
            Cursor(place, length, 0)
            for length, places in self._search_start(tail)
            for place in (*places, *self._places.get(tail[-length:], ()))[-Tuning.PLACES_PER_GRAM :]
        )
        ranked = sorted((*found, *moved), key=_rank)
        best = {cursor.place: cursor for cursor in ranked if cursor.place < len(self.tokens)}
        return Match(tail, tuple(heapq.nlargest(Tuning.NUM_CURSORS, best.values(), key=_rank)))

    def _search_start(self, tail: tuple[int, ...]) -> Iterator[tuple[int, list[int]]]:
        """Yield the length of each gram that ends `tail`, and its latest places in `_start`."""
        places = np.empty(0, np.intp)
        for length, token in enumerate(reversed(tail), 1):
            if length == 1:
                places = (self._start[:-1] == token).nonzero()[0] + 1
            elif len(places):
                places = places[int(places[0] < length) :]
                places = places[self._start[places - length] == token]
            if length in Tuning.GRAM_LENGTHS:
                yield length, places[-Tuning.PLACES_PER_GRAM :].tolist()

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
