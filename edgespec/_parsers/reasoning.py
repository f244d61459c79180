"""Telling a thinking model's reasoning from its answer, as the text streams."""

from typing import Literal

from edgespec_protocols.wire.messages import THINK_CLOSE, THINK_OPEN

Phase = Literal["opening", "thinking", "closing", "answering"]


class ReasoningParser:
    """Only a block at the very start is reasoning. Later tags are the answer's own words."""

    def __init__(self, phase: Phase) -> None:
        self._phase = phase
        self._held = ""
        self._has_reasoned = False

    def add(self, text: str) -> tuple[str, str]:
        """Return the reasoning and the answer that `text` releases."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._phase == "opening":
            start = text.lstrip()
            if start.startswith(THINK_OPEN):
                self._phase, text = "thinking", start.removeprefix(THINK_OPEN)
            elif THINK_OPEN.startswith(start):
                self._held, text = text, ""
            else:
                self._phase = "answering"
        if self._phase == "thinking":
            reasoning, text = self._think(text)
        if self._phase == "closing" and (text := text.lstrip()):
            self._phase = "answering"
        return reasoning, text

    def flush(self) -> tuple[str, str]:
        """Return what is still held when the reply ends."""
        held, self._held = self._held, ""
        return (held.rstrip(), "") if self._phase == "thinking" else ("", held)

    def _think(self, text: str) -> tuple[str, str]:
        text = text if self._has_reasoned else text.lstrip()
        inside, tag, after = text.partition(THINK_CLOSE)
        if tag:
            self._phase = "closing"
            return inside.rstrip(), after
        start = text.rfind("<")
        may_close = start >= 0 and THINK_CLOSE.startswith(text[start:])
        released = (text[:start] if may_close else text).rstrip()
        self._held = text[len(released) :]
        self._has_reasoned |= bool(released)
        return released, ""
