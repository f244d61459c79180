"""Whether some requests can run together, and who gives way if they cannot.

Two things can run out: seats in the batch, and tokens of cache. Each key that is present has a fair
share of both, an equal one. It may take more for as long as no other key wants its own.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence

from edgespec_engines.interface import Engine, Extent
from edgespec_server.request.request import Request
from edgespec_server.tuning import BatchTuning as Tuning

Plan = Mapping[Request, Extent]
"""Requests that would run together, oldest first, each with the trunk that it needs."""
_Measure = Callable[[Sequence[Extent]], float]
"""The share of seats or of the cache that some trunks take, of 1."""


class Room:
    """What there is to share, for as long as no running trunk changes."""

    def __init__(self, engine: Engine, num_seats: int) -> None:
        self._num_seats, self._cache_tokens = num_seats, engine.capacity.cache_tokens
        self._footprint = functools.cache(engine.footprint)

    def fits(self, plan: Plan) -> bool:
        return self._scarce(plan) is None

    def shares(self, plan: Plan) -> dict[object, float]:
        """Return how much each key has, of whichever it has more of."""
        owned = _foreground_by_owner(plan).items()
        return {owner: max(self._seats(own), self._tokens(own)) for owner, own in owned}

    def can_spare(self, extent: Extent, others: Mapping[object, Sequence[Extent]]) -> bool:
        """Return whether a trunk is within a fair share, or needs none of other keys' `others`."""
        everything = [extent, *(one for own in others.values() for one in own)]
        return self._tokens([extent]) <= 1 / (1 + len(others)) or self._tokens(everything) <= 1

    def first_to_go(self, plan: Plan) -> Request:
        """Return who gives way once the running requests have outgrown the cache."""
        return self._rank(plan, self._tokens)[0]

    def make_way(
        self, newcomer: Request, plan: Plan, protected: Collection[Request]
    ) -> list[Request] | None:
        """Return those that must leave a plan for its newcomer, or None if that has to wait."""
        staying, leaving = dict(plan), []
        while measure := self._scarce(staying):
            if (request := self._find_yielder(newcomer, staying, measure, protected)) is None:
                return None
            leaving.append(request)
            del staying[request]
        return leaving

    def _scarce(self, plan: Plan) -> _Measure | None:
        extents = list(plan.values())
        if len(extents) == 1:  # the context is what fits alone
            return None
        if len(extents) > self._num_seats:
            return self._seats
        headroom = Tuning.HEADROOM_TOKENS * (len(extents) - 1)
        return (
            self._tokens
            if self._footprint(tuple(extents)) + headroom > self._cache_tokens
            else None
        )

    def _find_yielder(
        self, newcomer: Request, plan: Plan, measure: _Measure, protected: Collection[Request]
    ) -> Request | None:
        if newcomer.is_background:
            return None
        if background := [request for request in plan if request.is_background]:
            return background[-1]
        shares = {owner: measure(own) for owner, own in _foreground_by_owner(plan).items()}
        if shares[newcomer.owner] > (fair := 1 / len(shares)):
            return None
        ranked = (one for one in self._rank(plan, measure) if one not in protected)
        return next((one for one in ranked if shares[one.owner] > fair), None)

    def _rank(self, plan: Plan, measure: _Measure) -> list[Request]:
        """The background goes first, and then the key that has the most, from its youngest on."""
        shares = {owner: measure(own) for owner, own in _foreground_by_owner(plan).items()}
        youngest_first = reversed(list(plan))
        return sorted(
            youngest_first, key=lambda one: (not one.is_background, -shares.get(one.owner, 0))
        )

    def _seats(self, extents: Sequence[Extent]) -> float:
        return len(extents) / self._num_seats

    def _tokens(self, extents: Sequence[Extent]) -> float:
        return self._footprint(tuple(extents)) / self._cache_tokens


def _foreground_by_owner(plan: Plan) -> dict[object, list[Extent]]:
    extents: dict[object, list[Extent]] = {}
    for request, extent in plan.items():
        if not request.is_background:
            extents.setdefault(request.owner, []).append(extent)
    return extents
