"""Showing the verifier the next prompt while it is being written."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from edgespec import RequestError
from edgespec._api.arguments import append_turn
from edgespec_tui.chat.history import Turn
from edgespec_tui.chat.replier import Replier
from edgespec_tui.chat.writing.unsent import Unsent

_DELAY_S = 0.05  # it lets the key be drawn first, and takes a burst of keys as one


class TypeAhead:
    """Hands the client what Enter would send, whenever that may have changed."""

    def __init__(self, replier: Replier, find_unsent: Callable[[], Unsent | None]) -> None:
        self._replier, self._find_unsent = replier, find_unsent
        self._news = asyncio.Event()
        self._history: list[Turn] = []
        self._history_source: object = None

    def refresh(self) -> None:
        self._news.set()

    async def run(self) -> None:
        while True:
            await self._news.wait()
            await asyncio.sleep(_DELAY_S)
            self._news.clear()
            with suppress(RequestError):  # Enter will report it
                if self._replier.may_prefill and (unsent := self._find_unsent()):
                    self._replier.prefill(self._to_turns(unsent), unsent.chat.options)

    def _to_turns(self, unsent: Unsent) -> list[Turn]:
        # While no reply is running, a branch's last message stands for all of it.
        source = unsent.before[-1:], unsent.chat.system, unsent.cut
        if source != self._history_source:
            self._history = unsent.chat.to_turns(unsent.before, unsent.cut)
            self._history_source = source
        # Even an empty one, since many templates write a reply otherwise once a prompt follows.
        append_turn(turns := list(self._history), {"role": "user", "content": unsent.prompt.text})
        return turns
