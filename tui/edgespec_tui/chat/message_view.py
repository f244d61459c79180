"""One message on the screen."""

import copy
from typing import ClassVar

from rich.cells import cell_len
from rich.segment import Segment
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.message import Message as Event
from textual.selection import Selection
from textual.strip import Strip
from textual.widget import Widget

from edgespec_tui.chat.history import Message
from edgespec_tui.chat.markdown import Blocks
from edgespec_tui.chat.painting import Scene


class MessageView(Widget, can_focus=True):
    """Shows the lines that it is given. A widget per block would make a long chat slow."""

    FOCUS_ON_CLICK = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "screen.select(-1)", show=False),
        Binding("down", "screen.select(1)", show=False),
        Binding("left", "screen.switch_version(-1)", show=False),
        Binding("right", "screen.switch_version(1)", show=False),
        Binding("c", "screen.copy", "Copy"),
        Binding("e", "screen.edit", "Edit"),
        Binding("r", "screen.regenerate", "Regenerate"),
        Binding("t", "unfold", "Thinking"),
    ]

    def __init__(self, message: Message) -> None:
        super().__init__(classes=message.role)
        self.message = message
        self.version = ""
        self.is_unfolded = False
        self.blocks = Blocks()
        self.lines: list[Strip] = []

    def scene(self, *, is_live: bool, guess: str | None) -> Scene:
        message = copy.copy(self.message)
        message.details = copy.copy(message.details)
        message.details.drafted = list(message.details.drafted)
        return Scene(message, self.version, self.is_unfolded, is_live, guess)

    def show(self, lines: list[Strip]) -> None:
        has_grown, self.lines = len(lines) != len(self.lines), lines
        self.set_class(bool(self.message.details.error), "failed")
        self.refresh(layout=has_grown)

    def action_unfold(self) -> None:
        self.is_unfolded = not self.is_unfolded
        self.post_message(Changed(self))

    def on_click(self, event: events.Click) -> None:
        if self.message.reasoning and event.y == 0:
            self.action_unfold()

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return max(len(self.lines), 1)

    def render_line(self, y: int) -> Strip:
        line = self.lines[y] if y < len(self.lines) else Strip([])
        if self.text_selection and (span := self.text_selection.get_span(y)):
            line = self._highlight(line, *span)
        line = line.adjust_cell_length(self.size.width).apply_style(self.rich_style)
        return line.apply_offsets(0, y)

    def get_selection(self, selection: Selection) -> tuple[str, str]:
        return selection.extract("".join(f"{line.text.rstrip()}\n" for line in self.lines)), "\n"

    def _highlight(self, line: Strip, start: int, end: int) -> Strip:
        start, end = cell_len(line.text[:start]), cell_len(line.text[: None if end < 0 else end])
        style = self.screen.get_component_rich_style("screen--selection")
        selected = Strip(Segment.apply_style(line.crop(start, end), post_style=style))
        return Strip.join([line.crop(0, start), selected, line.crop(end)])


class Changed(Event):
    """A message needs painting again."""

    def __init__(self, view: MessageView) -> None:
        super().__init__()
        self.view = view
