"""Where a sequence's state is saved, since a state cannot be cut back as keys and values can.

The next turn of a chat mostly agrees with the cache up to the end of some message: templates drop
earlier thinking, and users edit what they wrote. So that is where states are saved. One more moves
along with the trunk, for a reply that resumes a few tokens back, and for text without messages.
"""

from collections.abc import Collection, Sequence
from typing import Generic, Self, TypeVar

T = TypeVar("T")

STRIDE = 256
_NUM_RECENT = 2  # an edit of the last message goes back to the end of the one before


class Checkpoints(Generic[T]):
    """The saved states of one sequence, by the length of its trunk at each."""

    def __init__(self, end_tokens: Collection[int], max_messages: int) -> None:
        self.saved: dict[int, T] = {}
        self._end_tokens, self._max_messages = end_tokens, max_messages
        self._message_ends: set[int] = set()

    def plan(self, start: int, tokens: Sequence[int]) -> list[int]:
        """Return the lengths to save as `tokens` follow a trunk of `start`, and make room."""
        lengths = range(start + 1, start + len(tokens) + 1)
        pairs = zip(lengths, tokens, strict=True)
        new_ends = [length for length, token in pairs if token in self._end_tokens]
        ends = sorted(self._message_ends.intersection(self.saved).union(new_ends))
        while len(ends) > self._max_messages:  # the one goes that saves the fewest tokens
            gaps = {end: end - before for before, end in zip([0, *ends], ends, strict=False)}
            ends.remove(min(ends[:-_NUM_RECENT], key=gaps.__getitem__))
        strides = [length for length in (*self.saved, *lengths) if length % STRIDE == 0]
        self._message_ends, wanted = set(ends), {*ends, max(strides, default=0)}
        self.saved = {length: one for length, one in self.saved.items() if length in wanted}
        return sorted(length for length in wanted if length in lengths)

    def by_use(self) -> list[int]:
        """Return the saved lengths, with the one first that the next turn is likeliest to need."""
        return sorted(self.saved, key=lambda length: (length not in self._message_ends, -length))

    def up_to(self, length: int) -> Self:
        """Return those that a trunk of `length` tokens still has."""
        kept = type(self)(self._end_tokens, self._max_messages)
        kept.saved = {end: one for end, one in self.saved.items() if end <= length}
        kept._message_ends = {end for end in self._message_ends if end <= length}
        return kept
