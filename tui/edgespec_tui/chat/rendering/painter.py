"""Keeping the lines of a branch's messages up to date, in batches and off the event loop."""

import asyncio
import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from edgespec_tui.chat.history import Chat, Cut, Message, find_cut, without_refused
from edgespec_tui.chat.rendering.markdown import Blocks, Line, Look
from edgespec_tui.chat.rendering.message_view import MessageView, paint

_VIEWS_PER_FRAME = 10
_FRAME_S = 0.1
_REST_PER_WORK = 3  # the models need the cores, and keys need the interpreter


@dataclass(eq=False, slots=True)
class PaintedMessage:
    """A message with its lines as they were last painted."""

    message: Message
    version: str
    is_unfolded: bool = False
    is_stale: bool = True
    is_left_out: bool = False
    cut_below: Cut | None = None
    blocks: Blocks = field(default_factory=Blocks)
    lines: list[Line] = field(default_factory=list)


class Painter:
    """Paints stale messages on a thread, and says when their lines are ready."""

    def __init__(self, read_look: Callable[[], Look], on_painted: Callable[[], None]) -> None:
        self.views: list[PaintedMessage] = []
        self.look: Look | None = None
        self.guess: str | None = None
        self.is_idle = True
        """Whether every message is painted. The tests wait for this before they read the screen."""
        self._read_look, self._on_painted = read_look, on_painted
        self._live: Message | None = None
        self._news = asyncio.Event()

    def show(self, chat: Chat, branch: Sequence[Message]) -> None:
        def version(message: Message) -> str:
            siblings = chat.siblings(message)
            return f"{siblings.index(message) + 1}/{len(siblings)}" if len(siblings) > 1 else ""

        known = {view.message: view for view in self.views}
        self.views = [
            known.get(message) or PaintedMessage(message, version(message)) for message in branch
        ]
        self.repaint()

    def follow(self, reply: Message, *, is_live: bool, guess: str | None = None) -> None:
        """Take note that a reply has grown or ended."""
        if is_live or reply is self._live:
            self._live, self.guess = (reply, guess) if is_live else (None, None)
        self.repaint(*(view for view in self.views if view.message is reply))

    def repaint(self, *views: PaintedMessage) -> None:
        """Paint those views soon, and all if the look has changed."""
        for view in views:
            view.is_stale = True
        self.is_idle = False
        self._news.set()

    async def run(self) -> None:
        while True:
            await self._news.wait()
            self._news.clear()
            if (look := self._read_look()) != self.look:
                self.look = look
                self.repaint(*self.views)
            self._follow_cut()
            # The newest come first, since the reader is most likely there.
            stale = [view for view in reversed(self.views) if view.is_stale]
            seconds = await self._paint(stale[:_VIEWS_PER_FRAME], look) if stale else 0
            if stale[_VIEWS_PER_FRAME:]:
                self._news.set()
            self.is_idle = not self._news.is_set()
            if self._live:
                await asyncio.sleep(max(_FRAME_S, _REST_PER_WORK * seconds))

    def _follow_cut(self) -> None:
        branch = [view.message for view in self.views]
        cut = find_cut(branch)
        seen = {*without_refused(branch[cut.num_messages :]), *branch[-2:]}
        for number, view in enumerate(self.views, 1):
            place = view.message not in seen, cut if number == cut.num_messages else None
            view.is_stale |= place != (view.is_left_out, view.cut_below)
            view.is_left_out, view.cut_below = place

    async def _paint(self, views: Sequence[PaintedMessage], look: Look) -> float:
        """Returns the processor time that it took."""
        jobs = [(self._snapshot(view), view.blocks) for view in views]

        def paint_all() -> tuple[list[list[Line]], float]:
            started = time.thread_time()
            return [paint(*job, look) for job in jobs], time.thread_time() - started

        painted, seconds = await asyncio.to_thread(paint_all)
        for view, lines in zip(views, painted, strict=True):
            view.lines = lines
        self._on_painted()
        return seconds

    def _snapshot(self, view: PaintedMessage) -> MessageView:
        view.is_stale, is_live = False, view.message is self._live
        message = copy.copy(view.message)
        message.details = copy.copy(message.details)
        message.details.drafted = list(message.details.drafted)
        message.details.tool_uses = list(message.details.tool_uses)
        guess = self.guess if is_live else None
        place = view.is_left_out, view.cut_below
        return MessageView(message, view.version, view.is_unfolded, is_live, guess, *place)
