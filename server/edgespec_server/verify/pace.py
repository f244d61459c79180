"""How each reply has fared against plain decoding, so that no one pays for the drafts of others.

Nodes make a pass slower for every request in it, and repay only those whose guesses come true. So
each reply has a lead: the tokens that it has had beyond its due. One with a lead can afford a
slow pass. One without holds the next passes close to plain ones, unless it has good nodes itself.
"""

from weakref import WeakKeyDictionary

from edgespec_server.request.request import Request
from edgespec_server.tuning import PaceTuning as Tuning


class Pace:
    """Keeps the lead of each reply."""

    def __init__(self) -> None:
        self._leads = WeakKeyDictionary[Request, float]()

    def least_speedup(self, request: Request) -> float:
        """Return the speed that the next pass must be expected to give it, as a share of plain."""
        lead = self._leads.get(request, Tuning.FIRST_LEAD)
        return min(Tuning.FLOOR - lead / Tuning.HORIZON_PASSES, Tuning.MAX_DEMAND)

    def is_behind(self, request: Request) -> bool:
        return self._leads.get(request, 0) < 0

    def count(self, request: Request, num_tokens: int, slowdown: float) -> None:
        """Learn of a pass that gave it so many tokens, in the time of `slowdown` plain ones."""
        lead = self._leads.get(request, Tuning.FIRST_LEAD) + num_tokens - Tuning.FLOOR * slowdown
        self._leads[request] = min(max(lead, -Tuning.MAX_DEBT), Tuning.MAX_LEAD)
