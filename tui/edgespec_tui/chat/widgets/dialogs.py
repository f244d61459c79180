"""Small questions, and the help on the keys."""

from collections.abc import Sequence
from typing import ClassVar, TypeVar

from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.await_complete import AwaitComplete
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Input, Label, OptionList, Static

from edgespec_tui.output.terminal import printable

T = TypeVar("T")

_KEYS = (
    ("Enter", "send"),
    ("Ctrl+J, Shift+Enter", "new line"),
    ("Esc, Ctrl+C", "stop the reply"),
    ("Ctrl+R", "regenerate the last reply"),
    ("Ctrl+Y", "copy it, or one of its code blocks"),
    ("PgUp, PgDn", "scroll"),
    ("↑", "select a message, and then:"),
    ("  c, e, r", "copy, edit and resend, regenerate"),
    ("  t", "unfold its thinking and its tool calls"),
    ("  ←, →", "switch between its versions"),
    ("Ctrl+N", "new chat"),
    ("Ctrl+O", "search, resume, rename, export, delete"),
    ("Ctrl+S", "this chat's system prompt and sampling"),
    ("Ctrl+T", "colour the tokens that drafts foresaw"),
    ("Ctrl+G", "show the unverified draft, dimmed"),
    ("Ctrl+P", "themes"),
    ("Ctrl+Q", "quit"),
)


def literal(text: str) -> Content:
    """Textual would read brackets in a string as markup."""
    return Content(printable(text))


class Dialog(ModalScreen[T | None]):
    """Esc closes it with None."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "Close")]

    def dismiss(self, result: T | None = None) -> AwaitComplete:
        """A key that was queued twice must not close the screen below as well."""
        return super().dismiss(result) if self.app.screen is self else AwaitComplete()


class Ask(Dialog[str]):
    """Asks for a line of text."""

    def __init__(self, question: str, value: str) -> None:
        super().__init__()
        self._question, self._value = question, value

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Label(literal(self._question))
            yield Input(printable(self._value))

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.dismiss(event.value.strip() or None)


class Choose(Dialog[int]):
    """Asks for one of several choices, and returns its index."""

    AUTO_FOCUS = "OptionList"

    def __init__(self, question: str, choices: Sequence[str], detail: str = "") -> None:
        super().__init__()
        self._question, self._choices, self._detail = question, choices, detail

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Label(literal(self._question))
            if self._detail:
                yield VerticalScroll(Static(literal(self._detail)), id="detail")
            yield OptionList(*map(literal, self._choices))

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(event.option_index)


class Help(Dialog[None]):
    """Lists the keys."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("f1", "dismiss", show=False)]

    def compose(self) -> ComposeResult:
        table = Table.grid(padding=(0, 3))
        for keys, action in _KEYS:
            table.add_row(Text(keys, "bold"), Text(action))
        with VerticalScroll(classes="dialog") as dialog:
            dialog.border_title, dialog.border_subtitle = "Keys", "Esc closes"
            yield Static(table)
