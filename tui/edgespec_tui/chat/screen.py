"""The chat screen: keys and the replier's messages come in, and widgets are told."""

from argparse import Namespace
from collections.abc import Sequence
from typing import ClassVar

from textual import events, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.screen import Screen
from textual.widgets import Footer, Static

from edgespec_tui.chat import replier, tools
from edgespec_tui.chat.history import Chat, Message
from edgespec_tui.chat.notices import Notice, reporting, tell
from edgespec_tui.chat.rendering.markdown import code_blocks
from edgespec_tui.chat.store import Store
from edgespec_tui.chat.widgets.browser import Browser
from edgespec_tui.chat.widgets.composer import Composer
from edgespec_tui.chat.widgets.dialogs import Choose, Help, literal
from edgespec_tui.chat.widgets.settings import SettingsDialog
from edgespec_tui.chat.widgets.status import Status
from edgespec_tui.chat.widgets.transcript import Transcript
from edgespec_tui.commands.client_setup import read_options
from edgespec_tui.output.progress import download_question

_TICK_S = 0.3
_TOGGLES = {
    "origins": "Tokens that a draft foresaw are {}coloured.",
    "guess": "The unverified draft is {}shown.",
}


class ChatScreen(Screen[None]):
    """Shows one chat, and carries out what the user asks of it."""

    AUTO_FOCUS = "Composer"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "stop", "Stop", show=False),
        Binding("ctrl+n", "new", "New"),
        Binding("ctrl+o", "browse", "Chats"),
        Binding("ctrl+s", "settings", "Settings"),
        Binding("ctrl+t", "switch('origins')", "Origins"),
        Binding("ctrl+g", "switch('guess')", "Draft"),
        Binding("f1", "help", "Keys"),
        Binding("ctrl+r", "regenerate", show=False),
        Binding("ctrl+y", "copy", show=False, priority=True),
        Binding("pageup", "page(-1)", show=False, priority=True),
        Binding("pagedown", "page(1)", show=False, priority=True),
    ]

    def __init__(self, args: Namespace, store: Store) -> None:
        super().__init__()
        self._system, self._options, self._store = args.system or "", read_options(args), store
        self._preferences = store.preferences()
        self._context_length = 0
        self._edit: tuple[Message, str] | None = None
        """The message that is being rewritten, and what the composer held before."""
        self.chat = self._new_chat()
        self._model_options: dict[str, float] = {}
        self.replier = replier.Replier(args, self.post_message, self._save)
        self.transcript, self.status = Transcript(), Status()
        self.composer = Composer(placeholder="Enter sends, Ctrl+J adds a line, ↑ selects messages")

    def compose(self) -> ComposeResult:
        yield Horizontal(Static(id="title"), Static(id="model"), id="header")
        yield from (self.transcript, self.composer, self.status)
        yield Footer(show_command_palette=False)

    def on_mount(self) -> None:
        self._ticker = self.set_interval(_TICK_S, self._tick, pause=True)
        self.transcript.shows_origins = bool(self._preferences.get("origins"))
        self._show(self.chat)
        self.run_worker(self.replier.warm_up())

    async def on_unmount(self) -> None:
        await self.replier.close()

    def on_loading(self, event: replier.Loading) -> None:
        self.status.show_activity(event.label, event.done, event.total)

    @work
    async def on_recommended(self, event: replier.Recommended) -> None:
        question = Choose(download_question(event.model), ["Go on without it", "Download it"])
        event.answer.set_result(bool(await self.app.push_screen_wait(question)))

    @work
    async def on_approval_requested(self, event: tools.ApprovalRequested) -> None:
        call = event.call
        # Escaped, so that no character of it can hide.
        detail = "".join(one if one.isprintable() else ascii(one)[1:-1] for one in call.arguments)
        question = Choose(f"The model wants to run {call.name} with:", tools.CHOICES, detail)
        event.answer.add_done_callback(lambda _: question.dismiss())  # the reply may be stopped
        choice = await self.app.push_screen_wait(question)
        if not event.answer.done():
            event.answer.set_result(choice or 0)

    def on_connected(self, event: replier.Connected) -> None:
        self._context_length, self._model_options = event.context_length, event.model_options
        label = f"{event.model} ({event.runs_on})" if event.runs_on else event.model
        self.query_one("#model", Static).update(literal(label))
        self.status.show_idle("ready")
        self._show_context()

    def on_not_connected(self, event: replier.NotConnected) -> None:
        self.status.show_idle("not connected; sending tries again")
        tell(self.app, event.problem, "error")

    def on_notice(self, event: Notice) -> None:
        tell(self.app, event.text, event.severity)

    def on_grown(self, event: replier.Grown) -> None:
        if event.reply is self.replier.reply:
            self.transcript.painter.follow(event.reply, is_live=True, guess=self._guess())

    def on_ended(self, event: replier.Ended) -> None:
        self.transcript.painter.follow(event.reply, is_live=False)
        if self.replier.reply is None:
            self._ticker.pause()
            if event.reply.details.error:
                self.status.show_idle("failed; Ctrl+R tries again")
            elif self.replier.stream:
                self.status.show_stats(self.replier.stream.reply.stats, is_live=False)
            self._show_context()

    async def on_composer_submitted(self, event: Composer.Submitted) -> None:
        if self.replier.reply and not self._edit:
            self.composer.fill(event.text + self.composer.text)
            return tell(self.app, "The reply is still coming. Esc stops it.")
        last = self.transcript.branch[-1].id if self.transcript.branch else None
        parent_id = self._edit[0].parent_id if self._edit else last
        self._end_edit()
        return await self._answer(self.chat.add(Message("user", event.text, parent_id=parent_id)))

    def on_paste(self, event: events.Paste) -> None:
        if self.focused is not self.composer:
            self.set_focus(self.composer)
            self.composer.post_message(events.Paste(event.text))

    def on_composer_left(self) -> None:
        if self.transcript.branch:
            self.transcript.focus(scroll_visible=False)

    async def action_stop(self) -> None:
        if self.focused is not self.composer:
            self.composer.focus()
            self.transcript.scroll_end(animate=False)
        elif self._edit:
            self._end_edit()
        else:
            await self.replier.stop()

    async def action_new(self) -> None:
        await self._open(self._new_chat())

    @work
    async def action_browse(self) -> None:
        chat = await self.app.push_screen_wait(Browser(self._store, self.chat, self.action_new))
        if chat and not (chat.id == self.chat.id and self.replier.reply):
            await self._open(chat)
        self._show_title()

    @work
    async def action_settings(self) -> None:
        if await self.app.push_screen_wait(SettingsDialog(self.chat, self._model_options)):
            with reporting(self.app):
                self._store.save_settings(self.chat)

    def action_help(self) -> None:
        self.app.push_screen(Help())

    def action_switch(self, name: str) -> None:
        is_on = self._preferences[name] = not self._preferences.get(name)
        self.transcript.shows_origins = bool(self._preferences.get("origins"))
        self.transcript.painter.repaint()
        tell(self.app, _TOGGLES[name].format("" if is_on else "no longer "))
        with reporting(self.app):
            self._store.prefer(name, is_on)

    def action_page(self, step: int) -> None:
        scroll = self.transcript.scroll_page_down if step > 0 else self.transcript.scroll_page_up
        scroll(animate=False)

    async def action_switch_version(self, step: int) -> None:
        if message := self.transcript.selected:
            siblings = self.chat.siblings(message)
            if 0 <= (index := siblings.index(message) + step) < len(siblings):
                await self.replier.stop()
                self._show(self.chat, siblings[index])
                self.transcript.action_select(0)

    def action_edit(self) -> None:
        if prompt := self._selected_prompt():
            self._edit = prompt, self._edit[1] if self._edit else self.composer.text
            self.composer.border_title = "Editing · Enter resends · Esc gives up"
            self.composer.fill(prompt.text)

    async def action_regenerate(self) -> None:
        if prompt := self._selected_prompt():
            await self._answer(prompt)

    @work
    async def action_copy(self) -> None:
        if not (message := self.transcript.selected):
            return
        blocks, index = code_blocks(message.text), 0
        if blocks:
            firsts = [(name or "code", code.strip().partition("\n")[0]) for name, code in blocks]
            choices = ["The whole message", *(f"{name}: {line}" for name, line in firsts)]
            if (choice := await self.app.push_screen_wait(Choose("Copy", choices))) is None:
                return
            index = choice
        self.app.copy_to_clipboard([message.text, *(code for _, code in blocks)][index])

    def _selected_prompt(self) -> Message | None:
        branch = self.transcript.branch
        if (message := self.transcript.selected) and message.role == "assistant":
            return branch[branch.index(message) - 1]
        return message

    async def _answer(self, prompt: Message) -> None:
        await self.replier.stop()
        reply = self.chat.add(Message("assistant", parent_id=prompt.id))
        self.replier.start(self.chat, self.chat.branch(reply))
        self.transcript.painter.follow(reply, is_live=True)
        self.composer.focus()
        self._ticker.resume()
        self._show(self.chat, reply)

    async def _open(self, chat: Chat) -> None:
        await self.replier.stop()
        self._end_edit()
        self.composer.focus()
        self._show(chat)

    def _show(self, chat: Chat, through: Message | None = None) -> None:
        self.chat = chat
        self.transcript.show(chat, chat.branch(through))
        self._show_title()
        self._show_context()

    def _show_title(self) -> None:
        self.query_one("#title", Static).update(literal(self.chat.title or "New chat"))

    def _show_context(self) -> None:
        counts = [message.details.context_tokens for message in self.transcript.branch]
        if self.replier.reply and self.replier.stream:
            counts.append(self.replier.stream.reply.usage.total_tokens)
        if self._context_length:
            self.status.show_context(next(filter(None, counts[::-1]), 0), self._context_length)

    def _tick(self) -> None:
        if (reply := self.replier.reply) and self.replier.stream:
            self.status.show_stats(self.replier.stream.reply.stats, is_live=True)
            self._show_context()
            if self._preferences.get("guess"):
                self.transcript.painter.follow(reply, is_live=True, guess=self._guess())

    def _guess(self) -> str | None:
        stream = self.replier.stream
        return stream.guess if stream and self._preferences.get("guess") else None

    def _end_edit(self) -> None:
        if self._edit:
            self.composer.fill(self._edit[1])
        self._edit, self.composer.border_title = None, ""

    def _new_chat(self) -> Chat:
        return Chat(system=self._system, options=dict(self._options))

    def _save(self, chat: Chat, branch: Sequence[Message]) -> None:
        with reporting(self.app):
            self._store.save(chat, branch)
