"""Finding the text that a reply is repeating, at a small cost per token.

A few cursors follow the places where the latest tokens have occurred before. One that has matched
for long carries some strength over a mismatch, so a copy is picked up again right after an edit.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from edgespec_protocols.draft.retrieval.corpus import GAP, MAX_GRAM_LENGTH, Corpus, grams_ending
from edgespec_protocols.draft.retrieval.edits import Edit, Edits
from edgespec_protocols.draft.retrieval.escapes import Spelling, respell
from edgespec_protocols.draft.retrieval.history import Recall
from edgespec_protocols.draft.source import DraftContext
from edgespec_protocols.draft.tuning import MatchTuning as Tuning


class Origin(IntEnum):
    """Which text a match is in. Of two equal matches, the one listed later wins."""

    EARLIER_CHAT = 0
    PROMPT = 1
    REPLY = 2
    PREDICTION = 3


class Cursor(NamedTuple):
    """A place in some text that the reply may be copying from. The greater is the likelier."""

    strength: int
    """Its run, and what is left of its runs before that."""
    origin: Origin
    place: int
    """Where in the text the token is that it expects next."""
    run: int
    """How many tokens it has matched in a row."""

    @property
    def is_copying(self) -> bool:
        return self.strength >= Tuning.MIN_EDIT_STRENGTH


class Detour(NamedTuple):
    """A known edit that the reply is in the middle of."""

    tokens: tuple[int, ...]
    """Those that are still to come."""
    after: Cursor
    """Where the copy then goes on."""


class Match(NamedTuple):
    """The state after some tokens, committed or guessed."""

    tail: tuple[int, ...] = ()
    cursors: Sequence[Cursor] = ()
    """Strongest first."""
    detour: Detour | None = None


class Matcher:
    """Moves cursors along all the text that one reply may repeat, as tokens are added."""

    def __init__(self, context: DraftContext, recall: Recall, spelling: Spelling | None) -> None:
        tail = tuple(context.prompt_ids[-MAX_GRAM_LENGTH:])
        self._recall, self._reply = recall, Corpus(Tuning.REPLY_TOKENS)
        self._reply.extend([*respell(recall.rest, spelling), GAP, *recall.rest])
        self._corpora = {Origin.PROMPT: recall.corpus, Origin.REPLY: self._reply}
        if predicted := context.prediction_ids[: Tuning.MAX_PREDICTED_TOKENS]:
            # Behind the prompt's end, it is found as any text is that the reply goes on with.
            text = [*respell(predicted, spelling), GAP, *tail, *predicted]
            corpus = self._corpora[Origin.PREDICTION] = Corpus(max(len(text), Tuning.REPLY_TOKENS))
            corpus.extend(text)
        self._texts = {origin: corpus.tokens for origin, corpus in self._corpora.items()}
        self._texts[Origin.EARLIER_CHAT] = recall.corpus.tokens
        self._edits = Edits()
        self.match = Match(tail, self._settle(tail, []))
        """That at the end of the reply."""

    def expected_by(self, cursor: Cursor) -> int:
        return self._texts[cursor.origin][cursor.place]

    def edit_at(self, cursor: Cursor) -> Edit | None:
        """Return what the reply has made of the text that a copy has now come to, if anything."""
        text = self._texts[cursor.origin]
        return self._edits.find(text, cursor.place) if cursor.is_copying else None

    def append(self, token: int) -> None:
        for best in self.match.cursors[:1]:
            if best.is_copying and best.run and self.expected_by(best) != token:
                self._edits.open(self._texts[best.origin], best.place)
        self._edits.append(token)
        self._reply.append(token)
        self.match = self.advance(self.match, token)

    def jump(self, tokens: Sequence[int]) -> None:
        """Add many tokens at little cost. No cursor follows them, so matches are found afresh."""
        self._edits.abandon()
        self._reply.extend(tokens)
        tail = (*self.match.tail, *tokens)[-MAX_GRAM_LENGTH:]
        self.match = Match(tail, self._settle(tail, []))

    def advance(self, match: Match, token: int) -> Match:
        """Return the state after one more token, which need not be in the reply."""
        moved = [
            Cursor(strength + 1, origin, place + 1, run + 1)
            for strength, origin, place, run in match.cursors
            if self._texts[origin][place] == token
        ]
        tail, detour = (*match.tail, token)[-MAX_GRAM_LENGTH:], match.detour
        if match.cursors and self.expected_by(best := match.cursors[0]) != token:
            moved += self._past_edit(best, token)
            if not detour and (edit := self.edit_at(best)):
                detour = Detour(edit.new, best._replace(place=best.place + len(edit.old)))
        if detour and detour.tokens[0] == token:
            if rest := detour.tokens[1:]:
                return Match(tail, self._settle(tail, moved), Detour(rest, detour.after))
            moved.append(detour.after)
        return Match(tail, self._settle(tail, moved))

    def _past_edit(self, cursor: Cursor, token: int) -> Iterator[Cursor]:
        if cursor.is_copying:
            strength, origin, place, run = cursor
            carried = min(int(Tuning.CARRIED_SHARE * strength), Tuning.MAX_CARRIED)
            # The first strange token replaces one, and any more are inserted.
            yield Cursor(carried, origin, place + bool(run), 0)
            ahead = self._texts[origin][place : place + Tuning.MAX_SKIPPED + 1]
            if token in ahead:
                yield Cursor(carried + 1, origin, place + ahead.index(token) + 1, 1)

    def _settle(self, tail: tuple[int, ...], moved: list[Cursor]) -> list[Cursor]:
        """Return the best of the cursors that have moved, and of those that `tail` finds."""
        best: dict[tuple[Origin, int], Cursor] = {}
        for cursor in sorted([*moved, *self._search(tail)], reverse=True):
            _, origin, place, _ = cursor
            if place < len(text := self._texts[origin]) and text[place] != GAP:
                best.setdefault((origin, place), cursor)
                if len(best) == Tuning.NUM_CURSORS:
                    break
        return list(best.values())

    def _search(self, tail: tuple[int, ...]) -> Iterator[Cursor]:
        grams = grams_ending(tail)
        for origin, corpus in self._corpora.items():
            for place, length in corpus.find(grams):
                is_earlier = origin is Origin.PROMPT and not self._recall.is_in_prompt(place)
                yield Cursor(length, Origin.EARLIER_CHAT if is_earlier else origin, place, length)
