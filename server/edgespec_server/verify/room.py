"""Whether some requests can run together, and who gives way if they cannot.

Two things can run out: seats in the batch, and tokens of cache. Each key that is present has a fair
share of both, an equal one. It may take more for as long as no other key wants its own.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from edgespec_engines.interface import Extent
from edgespec_server.request.request import Request
from edgespec_server.tuning import BatchTuning as Tuning

Plan = Mapping[Request, Extent]
"""Requests that would run together, oldest first, each with the trunk that it needs."""
_Measure = Callable[[Sequence[Extent]], float]
"""The share of seats or of the cache that some trunks take, of 1."""


@dataclass(frozen=True, slots=True)
class Room:
    """What there is to share."""

    num_seats: int
    cache_tokens: int
    footprint: Callable[[Sequence[Extent]], int]

    def share_of(self, owner: object, plan: Plan) -> float:
        """Return how much a key has of whichever it has more of."""
        own = _foreground_by_owner(plan).get(owner, [])
        return max(self._seats(own), self._tokens(own))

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
        if len(extents) > self.num_seats:
            return self._seats
        headroom = Tuning.HEADROOM_TOKENS * (len(extents) - 1)
        return self._tokens if self.footprint(extents) + headroom > self.cache_tokens else None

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
        return len(extents) / self.num_seats

    def _tokens(self, extents: Sequence[Extent]) -> float:
        return self.footprint(extents) / self.cache_tokens


def _foreground_by_owner(plan: Plan) -> dict[object, list[Extent]]:
    extents: dict[object, list[Extent]] = {}
    for request, extent in plan.items():
        if not request.is_background:
            extents.setdefault(request.owner, []).append(extent)
    return extents
