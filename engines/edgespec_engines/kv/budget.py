"""The pool's size, and the share of it that trunks take, in tokens.

A token is a slot in every group of layers. So where windows let slots go, a trunk takes fewer
tokens than it has. The pool has room for the draft nodes of one pass on top of its tokens.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from edgespec_engines.interface import Capacity, Extent
from edgespec_engines.kv.groups import Groups
from edgespec_engines.kv.pages import NO_PAGE, PAGE_SLOTS
from edgespec_engines.kv.sequence import KVSequence
from edgespec_engines.kv.windows import most_slots
from edgespec_protocols.errors import ModelError

_UNFILLED_SLOTS = PAGE_SLOTS - 1
"""Each sequence may leave so many of its last page empty, wherever its nodes end."""


def fit_capacity(
    asked: Capacity, groups: Groups, model_limit: int, num_affordable: int
) -> Capacity:
    """As `Capacity.within`, for a cache in which a long context may take less than its length."""

    def tokens_for(length: int) -> int:
        held = (
            min(length, most_slots(one, asked.max_batch)) if one else length
            for one in groups.windows
        )
        return -(-sum(held) // len(groups))

    wanted = asked.longest_context(model_limit)
    in_tokens = replace(asked, context_length=asked.context_length and tokens_for(wanted))
    fitted = in_tokens.within(tokens_for(model_limit), num_affordable)
    length = bisect_right(range(1, wanted + 1), fitted.cache_tokens, key=tokens_for)
    return replace(fitted, context_length=length)


def no_room_for(capacity: Capacity) -> ModelError:
    return ModelError(
        f"There is not enough memory for {capacity.cache_tokens:,} tokens of KV cache. "
        "Ask for fewer, or for a shorter context."
    )


def count_pages(capacity: Capacity, groups: Groups) -> int:
    num_slots = capacity.cache_tokens + capacity.max_nodes + _UNFILLED_SLOTS
    return len(groups) * num_slots // PAGE_SLOTS


def footprint(
    extents: Sequence[Extent], sequences: Mapping[int, KVSequence], groups: Groups, max_batch: int
) -> int:
    """See `Engine.footprint`. Only whole pages stay shared as their holders grow."""
    whole_pages, num_slots = bytearray(), 0
    for sequence, num_cached, length in extents:
        num_whole = num_cached // PAGE_SLOTS
        for group, window in enumerate(groups.windows):
            pages = sequences[sequence].tables[group].pages[:num_whole] if num_whole else b""
            whole_pages += pages
            num_own = length - num_whole * PAGE_SLOTS
            if window:
                num_held = num_whole - pages.count(NO_PAGE) if pages else 0
                num_own = min(num_own, _most_growth(window, num_held, max_batch))
            num_slots += num_own + _UNFILLED_SLOTS
    holders = np.bincount(np.frombuffer(whole_pages, np.intc) - NO_PAGE)[1:]
    num_slots += int(np.count_nonzero(holders)) * PAGE_SLOTS
    return max(-(-num_slots // len(groups)) - _UNFILLED_SLOTS, 0)


def _most_growth(window: int, num_pages: int, max_batch: int) -> int:
    """Return the most slots that a window's table of so many pages gains: at least one pass's."""
    return max(most_slots(window, max_batch) - num_pages * PAGE_SLOTS, max_batch + PAGE_SLOTS)
