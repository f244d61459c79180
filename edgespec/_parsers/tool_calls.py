"""Telling a reply's tool calls from its text, as it streams.

The verifier's grammar fixes every character around the arguments, so there is nothing to guess.
"""

from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from edgespec_protocols.tools import ToolFormat
from edgespec_protocols.wire.messages import ToolCall

Phase = Literal["start", "text", "plain", "head", "arguments"]


class ToolCallParser:
    """Its state is all immutable values, so a shallow copy can read on by itself."""

    def __init__(
        self, tool_format: ToolFormat, names: Sequence[str], id_prefix: str, *, allows_text: bool
    ) -> None:
        """`allows_text` says whether text may come before the calls."""
        self.calls: tuple[ToolCall, ...] = ()
        """The last may still be growing."""
        self._tool_format, self._id_prefix = tool_format, id_prefix
        self._heads = {tool_format.head(name): name for name in names}
        self._phase: Phase = "text" if allows_text and tool_format.trigger else "start"
        self._held = ""
        self._depth, self._is_quoted, self._is_escaped = 0, False, False

    @property
    def is_calling(self) -> bool:
        return self._phase in ("head", "arguments")

    @property
    def whole_calls(self) -> tuple[ToolCall, ...]:
        return self.calls[:-1] if self._phase == "arguments" else self.calls

    @property
    def is_whole(self) -> bool:
        """Whether there are calls, and all that closes them. A stop string can cut them short."""
        return (
            self._phase == "head"
            and bool(self.calls)
            and self._held == f"}}{self._tool_format.closing}"
        )

    def add(self, text: str) -> tuple[str, tuple[ToolCall, ...]]:
        """Return the text that this releases, and the calls that grew, with what each gained."""
        self._held, released, parts = self._held + text, "", []
        if not self.is_calling:
            released = self._read_start() if self._phase == "start" else self._read_text()
        while self.is_calling and self._held and (self._phase == "arguments" or self._read_head()):
            parts.append(self._read_arguments())
        return released, tuple(parts)

    def flush(self) -> str:
        """Return the text that is still held when the reply ends."""
        return "" if self.is_calling else self._take(len(self._held))

    def _read_start(self) -> str:
        starts = [
            self._tool_format.trigger + self._tool_format.opening + head for head in self._heads
        ]
        if self._held.startswith(tuple(starts)):
            self._phase = "head"
        elif not any(start.startswith(self._held) for start in starts):
            self._phase = "plain"
            return self._read_text()
        return ""

    def _read_text(self) -> str:
        text, trigger = self._held, self._tool_format.trigger
        if self._phase == "plain":
            return self._take(len(text))
        if (end := text.find(trigger)) >= 0:
            self._phase = "head"
        else:
            starts = range(max(len(text) - len(trigger), 0), len(text) + 1)
            end = next(start for start in starts if trigger.startswith(text[start:]))
        return self._take(len(text[:end].rstrip()))  # templates add their own line break

    def _read_head(self) -> bool:
        found = [(start, head) for head in self._heads if (start := self._held.find(head)) >= 0]
        if found:
            start, head = min(found)
            self._take(start + len(head))
            self.calls += (ToolCall(f"{self._id_prefix}{len(self.calls)}", self._heads[head], ""),)
            self._phase = "arguments"
        return bool(found)

    def _read_arguments(self) -> ToolCall:
        length = 0
        while length < len(self._held) and self._phase == "arguments":
            self._scan(self._held[length])
            length += 1
        *before, call = self.calls
        gained = self._take(length)
        self.calls = (*before, replace(call, arguments=call.arguments + gained))
        return replace(call, arguments=gained)

    def _scan(self, char: str) -> None:
        if self._is_escaped or char == "\\":
            self._is_escaped = not self._is_escaped
        elif char == '"':
            self._is_quoted = not self._is_quoted
        elif char in "{}" and not self._is_quoted:
            self._depth += 1 if char == "{" else -1
            if self._depth == 0:
                self._phase = "head"

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken
