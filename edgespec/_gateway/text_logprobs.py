"""Log-probabilities that spell exactly the text that they go out with.

A reply has one for every token: also for its markup, its thinking, a stop string and the end token.
And its text lags behind its tokens. So the text is looked up among the tokens that have come.
"""

import codecs
import re
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher

import msgspec

from edgespec._api.reply import Chunk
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

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._words, self._unfinished = list[_Word](), _Word()
        self._text = ""

    def align(self, chunk: Chunk, *, is_last: bool = False) -> Chunk:
        for token in chunk.logprobs:
            if not _CONTINUATION.match(token.piece):
                self._end_word()
            self._unfinished.tokens.append(token)
            self._unfinished.text += self._decoder.decode(token.piece)
            if not self._decoder.getstate()[0]:
                self._end_word()
        if is_last:
            self._end_word()
        self._text += chunk.text
        text, logprobs = self._release(may_wait=not (is_last or chunk.tool_calls))
        if chunk.tool_calls or (chunk.reasoning and not chunk.text):
            self._words.clear()
        return replace(chunk, text=text, logprobs=tuple(logprobs))

    def _end_word(self) -> None:
        if self._unfinished.tokens:
            self._unfinished.text += self._decoder.decode(b"", final=True)
            self._words.append(self._unfinished)
            self._unfinished = _Word()

    def _release(self, *, may_wait: bool) -> tuple[str, list[Logprobs]]:
        places, start = self._find_text(), 0
        last, spelled, logprobs = max(places, default=-1), "", list[Logprobs]()
        while start <= last:
            word = self._words[0]
            if may_wait and start + len(word.text) - 1 > last:
                break
            own = "".join(char for i, char in enumerate(word.text, start) if i in places)
            logprobs += word.cut_to(own)
            spelled, start = spelled + own, start + len(word.text)
            del self._words[0]
        size = len(spelled) if may_wait else len(self._text)
        text, self._text = self._text[:size], self._text[size:]
        return text, logprobs

    def _find_text(self) -> set[int]:
        """Return where its characters are among those of the words."""
        spelled, text = "".join(word.text for word in self._words), self._text
        if spelled.startswith(text):
            return set(range(len(text)))
        # Backwards, since whatever else could match, such as thinking, comes before the text.
        blocks = SequenceMatcher(None, spelled[::-1], text[::-1], False).get_matching_blocks()
        return {len(spelled) - 1 - block.a - i for block in blocks for i in range(block.size)}
