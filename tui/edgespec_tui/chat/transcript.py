"""The messages of one branch of a chat, painted in the background."""

import asyncio
import time
from collections.abc import Sequence
from typing import ClassVar

from rich.style import Style
from textual.containers import VerticalScroll
from textual.strip import Strip

from edgespec_tui.chat.history import Chat, Message
from edgespec_tui.chat.markdown import Look
from edgespec_tui.chat.message_view import Changed, MessageView
from edgespec_tui.chat.painting import Scene, paint

_PAGE = 100  # messages; earlier ones are mounted as the reader gets to them
_MARGIN_CELLS = 3  # a message's border and padding
_VIEWS_PER_FRAME = 10
_FRAME_S = 0.1
_REST_PER_WORK = 3  # the models need the cores, and keys need the interpreter


class Transcript(VerticalScroll, can_focus=False):
    COMPONENT_CLASSES: ClassVar = {
        f"transcript--{name}" for name in ("accent", "muted", "code", "drafted")
    }

    def __init__(self) -> None:
        super().__init__()
        self.branch: list[Message] = []
        self.views: list[MessageView] = []
        self.shows_origins = False
        self._chat = Chat()
        self._live: Message | None = None
        self._guess: str | None = None
        self._look: Look | None = None
        self._stale: set[MessageView] = set()
        self._news = asyncio.Event()
        self.is_painted = True

    async def show(self, chat: Chat, branch: Sequence[Message]) -> None:
        """Show a branch, down to its end. The views of the messages that stay are kept."""
        self._chat, self.branch = chat, list(branch)
        kept = [view for view in self.views if view.message in branch]
        gone = [view for view in self.views if view not in kept]
        start = branch.index(kept[-1].message) + 1 if kept else max(len(branch) - _PAGE, 0)
        added = self._make_views(branch[start:])
        self.views = kept + added
        with self.app.batch_update():
            await self.remove_children(gone)
            await self.mount_all(added)
        self.anchor()

    async def show_earlier(self) -> None:
        if end := len(self.branch) - len(self.views):
            first, added = self.views[0], self._make_views(self.branch[max(end - _PAGE, 0) : end])
            self.views = added + self.views
            await self.mount_all(added, before=first)
            await self._paint_stale(added)
            self.call_after_refresh(self.scroll_to_widget, first, animate=False, top=True)

    def follow(self, message: Message, *, is_live: bool, guess: str | None = None) -> None:
        """Paint a reply again, soon."""
        if is_live or message is self._live:
            self._live, self._guess = (message, guess) if is_live else (None, None)
        self.repaint([view for view in self.views if view.message is message])

    def repaint(self, views: Sequence[MessageView] = ()) -> None:
        """Paint those views soon, and all if the look has changed."""
        self._stale.update(views)
        self.is_painted = False
        self._news.set()

    def on_mount(self) -> None:
        self.run_worker(self._keep_painting())
        self.app.theme_changed_signal.subscribe(
            self, lambda _: self.call_after_refresh(self.repaint)
        )

    def on_resize(self) -> None:
        self.repaint()

    def on_changed(self, event: Changed) -> None:
        self.repaint([event.view])

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        if old_value > new_value == 0 and self.max_scroll_y:
            self.call_later(self.show_earlier)

    def _make_views(self, messages: Sequence[Message]) -> list[MessageView]:
        views = [MessageView(message) for message in messages]
        for view in views:
            if len(siblings := self._chat.siblings(view.message)) > 1:
                view.version = f"{siblings.index(view.message) + 1}/{len(siblings)}"
        self.repaint(views)
        return views

    async def _keep_painting(self) -> None:
        while True:
            await self._news.wait()
            self._news.clear()
            if (look := self._read_look()) != self._look:
                self._look, self._stale = look, set(self.views)
            self._stale.intersection_update(self.views)
            # The newest come first, since the reader is most likely there.
            stale = [view for view in reversed(self.views) if view in self._stale]
            seconds = await self._paint_stale(stale[:_VIEWS_PER_FRAME])
            if self._stale:
                self._news.set()
            self.is_painted = not self._news.is_set()
            if self._live:
                await asyncio.sleep(max(_FRAME_S, _REST_PER_WORK * seconds))

    async def _paint_stale(self, views: Sequence[MessageView]) -> float:
        """Returns the processor time that it took."""
        self._stale.difference_update(views)
        look, scenes = self._look or self._read_look(), [self._scene(view) for view in views]

        def paint_all() -> tuple[list[list[Strip]], float]:
            started = time.thread_time()
            painted = [
                paint(one, view.blocks, look) for view, one in zip(views, scenes, strict=True)
            ]
            return painted, time.thread_time() - started

        painted, seconds = await asyncio.to_thread(paint_all)
        for view, lines in zip(views, painted, strict=True):
            view.show(lines)
        return seconds

    def _scene(self, view: MessageView) -> Scene:
        is_live = view.message is self._live
        return view.scene(is_live=is_live, guess=self._guess if is_live else None)

    def _read_look(self) -> Look:
        def style(name: str, *, has_background: bool = False) -> Style:
            full = self.get_component_rich_style(f"transcript--{name}")
            return Style.from_color(full.color, full.bgcolor if has_background else None)

        return Look(
            width=max(self.scrollable_content_region.width - _MARGIN_CELLS, 10),
            is_dark=self.app.current_theme.dark,
            accent=style("accent"),
            muted=style("muted"),
            code=style("code", has_background=True),
            drafted=style("drafted", has_background=True),
            shows_origins=self.shows_origins,
        )
