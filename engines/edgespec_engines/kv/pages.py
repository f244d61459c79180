"""Who holds which page of the KV cache, in plain integers.

A sequence's slots are numbered from 0, and its page table says where each run of them lies in the
pool. Sequences that begin alike hold the same pages, and copy one only to write into it.
"""

import heapq
from array import array
from collections.abc import Iterable
from typing import Self

PAGE_SLOTS = 32
"""As in attention.h, which scores that many at once."""
NO_PAGE = -1
"""In a page table, in place of a page that a sliding window has left behind."""


def pages_for(num_slots: int) -> int:
    return -(-num_slots // PAGE_SLOTS)


class PagePool:
    """Counts the holders of each page."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._num_holders: list[int] = []
        """Of the pages that have ever been taken."""
        self._free: list[int] = []
        """A heap of those among them that are free again."""

    def take(self) -> int:
        """Return the lowest free page, so that memory is touched only as far as it is needed."""
        if self._free:
            page = heapq.heappop(self._free)
        elif (page := len(self._num_holders)) < self.num_pages:
            self._num_holders.append(0)
        else:
            raise MemoryError(f"all {self.num_pages} pages of the KV cache are in use")
        self._num_holders[page] = 1
        return page

    def is_shared(self, page: int) -> bool:
        return self._num_holders[page] > 1

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page != NO_PAGE:
                self._num_holders[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page != NO_PAGE:
                self._num_holders[page] -= 1
                if self._num_holders[page] == 0:
                    heapq.heappush(self._free, page)


class PageTable:
    """The pages that one sequence holds for one group of layers."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self.pages = array("i")

    def locate(self, slots: Iterable[int]) -> list[int]:
        """Return the numbers that some of the sequence's slots have in the pool."""
        pages = self.pages
        return [pages[slot // PAGE_SLOTS] * PAGE_SLOTS + slot % PAGE_SLOTS for slot in slots]

    def grow(self, start: int, end: int) -> dict[int, int]:
        """Make the slots from its end `start` up to `end` its own to write.

        Returns the pool's slots that must first be filled, each with the one to copy.
        """
        copies = {}
        if start % PAGE_SLOTS and self._pool.is_shared(shared := self.pages[-1]):
            filled = range(start - start % PAGE_SLOTS, start)
            sources = self.locate(filled)
            self.pages[-1] = self._pool.take()
            self._pool.release([shared])
            copies = dict(zip(self.locate(filled), sources, strict=True))
        while len(self.pages) < pages_for(end):
            self.pages.append(self._pool.take())
        return copies

    def cut(self, num_slots: int) -> None:
        if (count := pages_for(num_slots)) < len(self.pages):
            self._pool.release(self.pages[count:])
            del self.pages[count:]

    def fork(self, num_slots: int) -> Self:
        forked = type(self)(self._pool)
        forked.pages = self.pages[: pages_for(num_slots)]
        self._pool.share(forked.pages)
        return forked

    def forget(self, places: Iterable[int]) -> None:
        """Let go of the pages at some places in the table."""
        for place in places:
            self._pool.release([self.pages[place]])
            self.pages[place] = NO_PAGE
