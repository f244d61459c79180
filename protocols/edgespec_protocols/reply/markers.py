"""Finding markers in text that may end in the middle of one."""

from collections.abc import Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar

import regex

from edgespec_protocols.reply.format import HOLE, ID, ID_PATTERN

T = TypeVar("T")


class Found(NamedTuple, Generic[T]):
    """A marker, or as much of one as the text has."""

    meaning: T
    match: regex.Match[str]


class Markers(Generic[T]):
    """The markers that may come at one point of a reply, each with what it means there.

    Whitespace around a marker is no part of it, and that within it may be of any length.
    """

    def __init__(
        self, markers: Iterable[tuple[str, T]], holes: Mapping[str, str] | None = None
    ) -> None:
        """`holes` has a regular expression for each. A blank marker is never found."""
        fillings = {ID: ID_PATTERN, **(holes or {})}
        self._patterns = [
            (_compile(marker.strip(), fillings), meaning)
            for marker, meaning in markers
            if marker.strip()
        ]

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def at_start(self, text: str) -> Found[T] | None:
        """Return the marker with which `text` begins, or may yet begin."""
        start = len(text) - len(text.lstrip())
        return _best((one.match(text, start, partial=True), t) for one, t in self._patterns)

    def has(self, text: str) -> bool:
        """Whether `text` is a whole marker."""
        return any(one.fullmatch(text.strip()) for one, _ in self._patterns)

    def first_in(self, text: str) -> Found[T] | None:
        """Return the earliest marker. If there is none, one may always begin at the very end."""
        return _best((one.search(text, partial=True), t) for one, t in self._patterns)


def _best(matches: Iterable[tuple[regex.Match[str] | None, T]]) -> Found[T] | None:
    """The longest wins, so a whole one must wait for as long as another may outgrow it."""
    return min(
        (Found(meaning, match) for match, meaning in matches if match),
        key=lambda one: (one.match.start(), not one.match.partial, -one.match.end()),
        default=None,
    )


def _compile(marker: str, holes: Mapping[str, str]) -> regex.Pattern[str]:
    parts = (
        holes.get(part) or r"\s*".join(map(regex.escape, regex.split(r"\s+", part)))
        for part in HOLE.split(marker)
    )
    return regex.compile("".join(parts))
