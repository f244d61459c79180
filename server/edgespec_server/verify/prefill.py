"""Whose prompt gets how much of a pass: equal shares for keys, and then for a key's requests."""

from collections.abc import Hashable, Sequence

from edgespec_server.tuning import BatchTuning as Tuning


def share_prefill(owners: Sequence[Hashable], num_pending: Sequence[int], size: int) -> list[int]:
    """Return how many of its pending tokens each request runs, of `size` in all. Oldest first."""
    members: dict[Hashable, list[int]] = {}
    for index, owner in enumerate(owners):
        members.setdefault(owner, []).append(index)
    needs = [sum(num_pending[index] for index in own) for own in members.values()]
    # The others get no more than the key that is done first, whose first token would wait for it.
    size = min(size, max(len(needs) * min(needs, default=0), Tuning.MIN_PREFILL_SIZE))
    shares = [0] * len(owners)
    for own, total in zip(members.values(), _split_evenly(needs, size), strict=True):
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
