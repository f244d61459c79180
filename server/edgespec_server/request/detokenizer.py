"""Tokens to text, and text that is safe to stream."""

import codecs
import re
from collections.abc import Mapping, Sequence

from edgespec_engines.dialect.control_tokens import AddedTokens
from edgespec_engines.interface import Tokenizer

_FIRST_SURROGATE = 0xD800  # no decoded text has one of these


class Detokenizer:
    """Holds back half a character, and gives some special tokens a character to stand in."""

    def __init__(
        self, tokenizer: Tokenizer, stand_ins: Mapping[int, str], *, drops_space: bool = False
    ) -> None:
        """`drops_space` is for the one that SentencePiece puts before a text's first word."""
        self._tokenizer, self._drops_space = tokenizer, drops_space
        self._stand_ins = stand_ins
        self._forged = dict.fromkeys(map(ord, stand_ins.values()), "\N{REPLACEMENT CHARACTER}")
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    @property
    def is_within_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def add(self, token: int) -> str:
        if token in self._stand_ins:
            return self.flush() + self._stand_ins[token]
        piece = self._tokenizer.reply_bytes(token)
        if self._drops_space:
            piece, self._drops_space = piece.removeprefix(b" "), False
        text = self._decoder.decode(piece)
        return text.translate(self._forged) if self._forged else text

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)


class StopStrings:
    """Holds back anything that may yet turn out to be a stop string."""

    def __init__(self, stops: Mapping[str, str]) -> None:
        """`stops` maps each text to stop at to the stop string that it stands for."""
        self.found = ""
        self._stops, self._held = stops, ""
        self._first_chars = {stop[0] for stop in stops}

    def add(self, text: str, *, may_stop: bool = True) -> str:
        """Return the text that this releases."""
        if not self._stops:
            return text
        text, self._held = self._held + text, ""
        starts = [i for i, char in enumerate(text) if char in self._first_chars] if may_stop else []
        for start in starts:
            if stops := [stop for stop in self._stops if text.startswith(stop, start)]:
                self.found = self._stops[min(stops, key=len)]
                return text[:start]
        tails = (i for i in starts if any(stop.startswith(text[i:]) for stop in self._stops))
        end = next(tails, len(text))
        self._held = text[end:]
        return text[:end]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def spell_stops(
    stops: Sequence[str], tokens: AddedTokens, stand_ins: Mapping[int, str]
) -> tuple[dict[str, str], dict[int, str]]:
    """Let stop strings also match the special tokens that they spell, which have no text.

    Returns the stop string behind each text to stop at, and the further stand-ins that those need.
    """
    more: dict[int, str] = {}

    def stand_in(special: re.Match[str]) -> str:
        token = tokens.special[special[0]]
        return stand_ins.get(token) or more.setdefault(token, chr(_FIRST_SURROGATE + len(more)))

    variants = {re.sub(tokens.special_pattern, stand_in, stop): stop for stop in stops}
    return variants | {stop: stop for stop in stops}, more
