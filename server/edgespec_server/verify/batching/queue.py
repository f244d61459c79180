"""The requests that wait for a place in the batch."""

from collections import Counter, deque
from dataclasses import dataclass
from itertools import takewhile

from edgespec_protocols.errors import BusyError
from edgespec_server.request.request import Request
from edgespec_server.tuning import BatchTuning as Tuning

MAX_QUEUED_REQUESTS = 256


@dataclass(eq=False, slots=True)
class Ticket:
    """A request's record with the batch. It lasts through preemptions."""

    request: Request
    num_passers: int = 0
    """The later requests that have joined while it was the first in its key's line."""
    obstacles: frozenset[Request] | None = None
    """Those that ran as it became overdue. All that join later must leave it room."""
    protected_until: int = 0
    """It has given way enough until its trunk is so long. Or short requests could starve it."""
    leader: Request | None = None
    """One that is computing the start of its prompt, which it waits for."""
    num_awaited: int = 0
    """The tokens that it has in common with its last leader."""
    max_cached: int | None = None
    """The most that it can resume from, where that has proved less than is cached."""

    @property
    def is_overdue(self) -> bool:
        return self.num_passers >= Tuning.MAX_PASSERS

    def protect(self, trunk_length: int) -> None:
        """Have it give way to no other key, until it has got a little further than this."""
        self.protected_until = max(self.protected_until, trunk_length + Tuning.PROTECTED_TOKENS)


class Queue:
    """Holds tickets in order of arrival, with those of preempted requests in front."""

    def __init__(self) -> None:
        self._tickets: deque[Ticket] = deque()

    def __len__(self) -> int:
        return len(self._tickets)

    @property
    def tickets(self) -> list[Ticket]:
        return list(self._tickets.copy())

    def add(self, request: Request) -> None:
        """Raises `BusyError`. One other thread may call this at any time."""
        if len(self) >= MAX_QUEUED_REQUESTS:
            self._make_room_for(request)
        self._tickets.append(Ticket(request))

    def put_back(self, ticket: Ticket) -> None:
        self._tickets.appendleft(ticket)

    def remove(self, ticket: Ticket) -> None:
        self._tickets.remove(ticket)

    def ready(self, *, is_background: bool) -> list[Ticket]:
        """Return those of one priority, but for any that have ended or wait for a leader."""
        return [
            ticket
            for ticket in self.tickets
            if ticket.request.is_background == is_background
            and not (ticket.leader or ticket.request.finish_reason)
        ]

    def let_in(self, passer: Ticket, num_cached: int) -> None:
        """Remove one that joins the batch. It passes the first of each key that is ahead of it."""
        line = self.ready(is_background=passer.request.is_background)
        ahead = list(takewhile(lambda one: one is not passer, line))
        for ticket in {one.request.owner: one for one in reversed(ahead)}.values():
            ticket.num_passers += 1
        if passer.is_overdue:
            passer.protect(num_cached)
        passer.obstacles = passer.max_cached = None
        self.remove(passer)

    def _make_room_for(self, request: Request) -> None:
        """Refuse a request in the background, or else the last of the key that has the most."""
        waiting = [one.request for one in self.tickets if not one.request.finish_reason]
        if len(waiting) < MAX_QUEUED_REQUESTS:
            return
        everyone = [*waiting, request]
        counts = Counter(one.owner for one in everyone)
        last = max(reversed(everyone), key=lambda one: (one.is_background, counts[one.owner]))
        error = BusyError(f"{MAX_QUEUED_REQUESTS} requests are waiting already. Try again later.")
        if last is request:
            raise error
        last.cancel(error)
