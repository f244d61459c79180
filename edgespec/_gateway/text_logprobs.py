"""Log-probabilities that spell exactly the text that they go out with.

A reply has one for every token: also for its markup, its thinking, a stop string and the end token.
So each token is found in what the verifier has written, of which the parser knows what was text.
"""

import codecs
import re
from collections import deque
from dataclasses import dataclass, field, replace
from itertools import compress

import msgspec

from edgespec._api.reply import Chunk
from edgespec._network.request import Request
from edgespec_protocols.wire.messages import Logprobs

_CONTINUATION = re.compile(rb"[\x80-\xbf]")  # of a character in UTF-8


@dataclass(slots=True)
class _Word:
    """The fewest tokens that make whole characters."""

    tokens: list[Logprobs] = field(default_factory=list)
    text: str = ""

    def cut_to(self, text: str) -> list[Logprobs]:
        """A token may be part markup, or run into a stop string."""
        if text == self.text:
            return self.tokens
        return [msgspec.structs.replace(self.tokens[-1], piece=text.encode())] if text else []


class TextLogprobs:
    """Rewrites one reply's chunks. Text waits until the fate of its whole token is known."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._words, self._unfinished = deque[_Word](), _Word()
        self._place = 0
        """Of the first of those words, in what is written."""
        self._text = ""
        """That which waits."""

    def align(self, chunk: Chunk, *, is_last: bool = False) -> Chunk:
        for token in chunk.logprobs:
            self._add(token)
        if is_last:
            self._end_word()
        waiting, logprobs = self._text + chunk.text, list[Logprobs]()
        self._text = waiting
        with self._request.lock:
            while self._words and self._text and (found := self._find_next(is_last)):
                size, text = found
                logprobs += self._words.popleft().cut_to(text[: len(self._text)])
                self._place, self._text = self._place + size, self._text[len(text) :]
        text = waiting if is_last else waiting.removesuffix(self._text)
        return replace(chunk, text=text, logprobs=tuple(logprobs))

    def _add(self, token: Logprobs) -> None:
        if not _CONTINUATION.match(token.piece):
            self._end_word()
        self._unfinished.tokens.append(token)
        self._unfinished.text += self._decoder.decode(token.piece)
        if not self._decoder.getstate()[0]:
            self._end_word()

    def _end_word(self) -> None:
        if self._unfinished.tokens:
            self._unfinished.text += self._decoder.decode(b"", final=True)
            self._words.append(self._unfinished)
            self._unfinished = _Word()

    def _find_next(self, is_last: bool) -> tuple[int, str] | None:
        """Return how much the next word has written, and its text. None if that is still open."""
        request, word, start = self._request, self._words[0], self._place
        if stand_in := request.stand_ins.get(word.tokens[0].token_id):
            return int(request.written.startswith(stand_in, start)), ""
        spelled = word.text
        if start == 0 and not request.written.startswith(" "):  # as SentencePiece drops it
            spelled = spelled.removeprefix(" ")
        written = request.written[start : start + len(spelled)]
        if not spelled.startswith(written):  # it is a special token, which writes nothing
            return 0, ""
        is_text = request.is_text
        flags = b"\1" * len(written) if is_text is None else is_text[start : start + len(written)]
        text = "".join(compress(written, flags))
        is_settled = len(flags) == len(spelled) and len(text) <= len(self._text)
        return (len(written), text) if is_settled or is_last else None
