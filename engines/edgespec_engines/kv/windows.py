"""What layers with a sliding window keep of a trunk.

They keep what they can still see. But a trunk can only resume where the window before it is whole,
so they also keep the windows at a few checkpoints, as recurrent layers keep their states.
"""

from collections.abc import Collection, Sequence
from typing import Self

from edgespec_engines.kv.pages import NO_PAGE, PAGE_SLOTS, PageTable, pages_for
from edgespec_engines.states.checkpoints import STRIDE, Checkpoints

_MAX_MESSAGE_CHECKPOINTS = 3  # the last two, and mostly the end of a long system prompt

WindowTables = Sequence[tuple[int, PageTable]]
"""Each with the length of its window."""


class Windows:
    """Follows one trunk, to know its checkpoints."""

    def __init__(self, end_tokens: Collection[int]) -> None:
        self._end_tokens = end_tokens
        self._checkpoints = Checkpoints[None](end_tokens, _MAX_MESSAGE_CHECKPOINTS)
        self._slid_to = 0
        self.new_tokens: list[int] = []
        """Those that the trunk has gained since the windows last slid."""

    def slide(self, tables: WindowTables) -> None:
        """Let go of the pages that no checkpoint sees, nor the trunk's end, nor one just before."""
        if len(self.new_tokens) < PAGE_SLOTS:
            return
        planned = self._checkpoints.plan(self._slid_to, self.new_tokens)
        self._checkpoints.saved |= dict.fromkeys(planned)
        self._slid_to, self.new_tokens = self._slid_to + len(self.new_tokens), []
        for window, table in tables:
            unseen = set(range(seen_pages(self._slid_to - PAGE_SLOTS, window).start))
            for length in self._checkpoints.saved:
                unseen.difference_update(seen_pages(length, window))
            table.forget([place for place in unseen if table.pages[place] != NO_PAGE])

    def up_to(self, length: int) -> Self:
        """Return those of a trunk that is cut to `length`."""
        cut = type(self)(self._end_tokens)
        cut._checkpoints, cut._slid_to = self._checkpoints.up_to(length), min(self._slid_to, length)
        cut.new_tokens = self.new_tokens[: length - cut._slid_to]
        return cut


def seen_pages(length: int, window: int) -> range:
    """Return the places in a page table that a trunk of `length` tokens needs, to go on."""
    return range(max(length - window, 0) // PAGE_SLOTS, pages_for(length))


def resumable_length(tables: WindowTables, length: int) -> int:
    """Return the most tokens, up to `length`, from which a trunk can go on."""
    while gaps := [
        place
        for window, table in tables
        for place in seen_pages(length, window)
        if table.pages[place] == NO_PAGE
    ]:
        length = min(gaps) * PAGE_SLOTS
    return length


def most_slots(window: int, max_batch: int) -> int:
    """Return about the most that a sequence holds for a window: pages go a pass late."""
    return (_MAX_MESSAGE_CHECKPOINTS + 1) * (window + 2 * PAGE_SLOTS) + STRIDE + 2 * max_batch
