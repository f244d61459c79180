"""Whose prompt gets how much of a pass: equal shares for keys, and then for a key's requests."""

from collections import deque
from collections.abc import Hashable, Sequence


def share_prefill(
    owners: Sequence[Hashable], num_pending: Sequence[int], sizes: range, turn: int = 0
) -> list[int]:
    """Return how many of its pending tokens each request runs. The oldest come first.

    The total is the largest of `sizes`, or a smaller one that ends some key's prefill sooner. What
    cannot be split between keys goes round them, as `turn` counts up.
    """
    members: dict[Hashable, list[int]] = {}
    for index, owner in enumerate(owners):
        members.setdefault(owner, []).append(index)
    keys = deque(members.values())
    keys.rotate(-turn)
    needs = [sum(num_pending[index] for index in own) for own in keys]
    size = min(max(len(needs) * min(needs, default=0), sizes.start), sizes.stop - 1)
    shares = [0] * len(owners)
    for own, total in zip(keys, _split_evenly(needs, size), strict=True):
        parts = _split_evenly([num_pending[index] for index in own], total)
        for index, part in zip(own, parts, strict=True):
            shares[index] = part
    return shares


def _split_evenly(needs: Sequence[int], total: int) -> list[int]:
    """What one does not need goes to the others, and what cannot be split goes to the first."""
    shares = [0] * len(needs)
    while total > 0 and (short := [i for i, need in enumerate(needs) if shares[i] < need]):
        each = max(total // len(short), 1)
        for index in short:
            more = min(each, needs[index] - shares[index], total)
            shares[index] += more
            total -= more
    return shares
