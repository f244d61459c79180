"""Token bytes to text that is safe to stream."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Holds back half a character, and anything that may yet turn out to be a stop string."""

    def __init__(self, stops: Sequence[str], call_marker: str | None = None) -> None:
        """From `call_marker` on, nothing stops the text: half a tool call is of no use."""
        self._stops, self._call_marker, self._tail = stops, call_marker, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.has_stopped = False

    def add(self, piece: bytes) -> str:
        """Take one token's bytes, and return the text that this releases."""
        return self._release(self._decoder.decode(piece), is_final=False)

    def flush(self) -> str:
        """Return what is still held when the reply ends."""
        if self.has_stopped:
            return ""
        return self._release(self._decoder.decode(b"", final=True), is_final=True)

    def _release(self, decoded: str, *, is_final: bool) -> str:
        if marker := self._call_marker:
            self._tail = self._tail[-len(marker) :] + decoded
            self._stops = () if marker in self._tail else self._stops
        text = self._held + decoded
        matches = [index for stop in self._stops if (index := text.find(stop)) >= 0]
        if matches:
            self.has_stopped = True
            return text[: min(matches)]
        end = len(text) if is_final else self._possible_stop(text)
        self._held = text[end:]
        return text[:end]

    def _possible_stop(self, text: str) -> int:
        """Return where the longest tail of `text` starts that begins a stop string."""
        return next(
            (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops)),
            len(text),
        )
