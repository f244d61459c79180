"""The changes that a reply makes to what it copies. A new name, say, is likely to come again."""

from collections.abc import Sequence
from typing import NamedTuple

from edgespec_protocols.draft.tuning import MatchTuning as Tuning


class Edit(NamedTuple):
    """Some tokens of the text, and those that the reply wrote in their place."""

    old: tuple[int, ...]
    new: tuple[int, ...]


class Edits:
    """Learns an edit once the copy has gone on after it."""

    def __init__(self) -> None:
        self._known: dict[int, Edit] = {}
        """The latest for each first old token."""
        self._ahead: tuple[int, ...] = ()
        """While an edit is open: the text from where the copy left it."""
        self._written: tuple[int, ...] = ()

    def find(self, text: Sequence[int], place: int) -> Edit | None:
        """Return one that fits the text at this place."""
        edit = self._known.get(text[place])
        return edit if edit and tuple(text[place : place + len(edit.old)]) == edit.old else None

    def open(self, text: Sequence[int], place: int) -> None:
        """Learn that the reply's next token leaves a copy at this place."""
        if not self._ahead:
            end = place + Tuning.MAX_SKIPPED + Tuning.RESUMING_TOKENS
            self._ahead, self._written = tuple(text[place:end]), ()

    def abandon(self) -> None:
        """Learn nothing from the edit that is open, if one is."""
        self._ahead = ()

    def append(self, token: int) -> None:
        if not (ahead := self._ahead):
            return
        self._written += (token,)
        count = Tuning.RESUMING_TOKENS
        new, last = self._written[:-count], self._written[-count:]
        for start in range(len(ahead) - count + 1):
            if ahead[start : start + count] == last:
                if start and new:  # what is only inserted or deleted seldom is so again
                    self._known[ahead[0]] = Edit(ahead[:start], new)
                self._ahead = ()
                return
        if len(new) >= Tuning.MAX_WRITTEN:
            self._ahead = ()
