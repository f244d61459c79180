"""Which tokens the engine's cache holds, and for whom.

A trunk outlives its request. It then lies idle, for the next turn of the chat or the same request
after a preemption, until its room is needed. Only its owner's requests can reuse it: how much of a
prompt was cached shows in the time to the first token, and would give away what others have asked.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from edgespec_engines.interface import Engine, reusable_length

_MAX_CUT_TOKENS = 32
"""A cached trunk that would lose more is another chat's, which only shares a system prompt."""


@dataclass(eq=False, slots=True)
class Trunk:
    """The settled tokens that one of the engine's sequences holds, and whose they are."""

    sequence: int
    ids: list[int] = field(default_factory=list)
    owner: object = None


class PrefixCache:
    """Hands out trunks, each with as much of its prompt as earlier requests have left."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._trunks = [Trunk(sequence) for sequence in range(engine.capacity.max_sequences)]
        self._idle = list(self._trunks)
        """In the order of their last use."""

    @property
    def has_idle_trunk(self) -> bool:
        return bool(self._idle)

    @property
    def num_idle_tokens(self) -> int:
        return sum(len(trunk.ids) for trunk in self._idle)

    def acquire(self, token_ids: Sequence[int], owner: object) -> Trunk:
        """Return an idle trunk with the longest prefix of `token_ids` that `owner` has cached."""
        lengths = {
            trunk: reusable_length(trunk.ids, token_ids) if trunk.owner is owner else 0
            for trunk in self._trunks
        }
        source = max(lengths, key=lambda trunk: (lengths[trunk], trunk in self._idle))
        length = lengths[source]
        loses_little = len(source.ids) - length <= min(length, _MAX_CUT_TOKENS)
        is_ours = source in self._idle and (loses_little or length == len(token_ids) - 1)
        trunk = source if is_ours else min(self._idle, key=lambda trunk: bool(trunk.ids))
        self._idle.remove(trunk)
        trunk.owner = owner
        if trunk is source:
            self.cut(trunk, length)
        else:
            self.cut(trunk, 0)
            trunk.ids = source.ids[: self._engine.fork(source.sequence, trunk.sequence, length)]
        return trunk

    def release(self, trunk: Trunk) -> None:
        self._idle.append(trunk)

    def cut(self, trunk: Trunk, length: int) -> None:
        """Drop the trunk's nodes, and its tokens from `length` on."""
        del trunk.ids[self._engine.rewind(trunk.sequence, length) :]

    def shrink_idle(self, num_tokens: int) -> None:
        """Cut idle trunks, least recently used first, until they hold at most `num_tokens`."""
        excess = self.num_idle_tokens - num_tokens
        for trunk in self._idle:
            if excess > 0:
                length = len(trunk.ids)
                self.cut(trunk, max(length - excess, 0))
                excess -= length - len(trunk.ids)
