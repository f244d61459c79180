"""Where messages are written."""

import re
from dataclasses import dataclass

from textual import events
from textual.message import Message
from textual.widgets import TextArea

from edgespec_tui.output.terminal import printable

# Many terminals send Shift+Enter as Enter, but all can send Ctrl+J.
_NEWLINE_KEYS = ("ctrl+j", "shift+enter", "alt+enter")


class Editor(TextArea):
    """A text area that takes any paste."""

    def on_mount(self) -> None:
        self.cursor_blink = False  # each blink would take time from the models
        self.highlight_cursor_line = False

    def on_paste(self, event: events.Paste) -> None:
        event.text = printable(re.sub(r"\r\n?", "\n", event.text))


class Composer(Editor):
    """The editor at the foot of the screen, in which Enter sends."""

    @dataclass
    class Submitted(Message):
        """The user has sent this text."""

        text: str

    class Left(Message):
        """The cursor went up from the very start."""

    def on_key(self, event: events.Key) -> None:
        if event.key == "enter":
            if self.text.strip():
                self.post_message(self.Submitted(self.text))
                self.text = ""  # now, since further keys may be queued
        elif event.key in _NEWLINE_KEYS:
            self.replace("\n", *self.selection, maintain_selection_offset=False)
        elif event.key == "up" and self.cursor_at_start_of_text:
            self.post_message(self.Left())
        else:
            return
        event.stop()
        event.prevent_default()

    def fill(self, text: str) -> None:
        self.text = printable(text)
        self.move_cursor(self.document.end)
        self.focus()
