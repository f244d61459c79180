"""The application around the chat screen: its theme, its clipboard and its log."""

import asyncio
import logging
import os
from argparse import Namespace

import pyperclip
from textual.app import App
from textual.theme import Theme

from edgespec_tui.chat.notices import reporting, tell
from edgespec_tui.chat.screen import ChatScreen
from edgespec_tui.chat.store import Store


class ChatApp(App[None]):
    """The Textual application that `edgespec chat` runs."""

    TITLE = "edgespec"
    CSS_PATH = "chat.tcss"

    def __init__(self, args: Namespace, store: Store) -> None:
        super().__init__()
        self._store = store
        self.chat_screen = ChatScreen(args, store)
        self.animation_level = "none"  # frames would take time from the models
        if (theme := store.preferences().get("theme")) in self.available_themes:
            self.theme = theme

    def get_default_screen(self) -> ChatScreen:
        return self.chat_screen

    def on_mount(self) -> None:
        self.theme_changed_signal.subscribe(self, self._keep_theme)
        self._log_handler = _Toasts(self)
        logging.getLogger("edgespec").addHandler(self._log_handler)

    def on_unmount(self) -> None:
        logging.getLogger("edgespec").removeHandler(self._log_handler)

    def action_help_quit(self) -> None:
        """Ctrl+C, with nothing selected to copy."""
        if self.chat_screen.replier.reply:
            self.run_worker(self.chat_screen.replier.stop())
        else:
            super().action_help_quit()

    def copy_to_clipboard(self, text: str) -> None:
        self._clipboard = text
        self.screen.clear_selection()  # so that the next Ctrl+C stops a reply again
        self.run_worker(self._copy(text))

    async def _copy(self, text: str) -> None:
        """Some terminals ignore OSC 52, but over SSH it alone reaches the user's clipboard."""
        if "SSH_CONNECTION" not in os.environ and await asyncio.to_thread(_copy_natively, text):
            tell(self, "Copied.")
        else:
            super().copy_to_clipboard(text)
            tell(self, "Sent to the terminal's clipboard.")

    def _keep_theme(self, theme: Theme) -> None:
        with reporting(self):
            self._store.prefer("theme", theme.name)


def _copy_natively(text: str) -> bool:
    try:
        pyperclip.copy(text)
        return pyperclip.paste() == text  # a helper without a display fails silently
    except (pyperclip.PyperclipException, OSError, UnicodeError):
        return False


class _Toasts(logging.Handler):
    """Shows the client's warnings, among them the embedded verifier's. One at a time is enough."""

    def __init__(self, app: ChatApp) -> None:
        super().__init__(logging.WARNING)
        self._app = app

    def emit(self, record: logging.LogRecord) -> None:
        self._app.call_later(self._app.clear_notifications)
        self._app.call_later(tell, self._app, record.getMessage(), "warning")
