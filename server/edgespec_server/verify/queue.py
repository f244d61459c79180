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
    has_yielded: bool = False
    """Whether it has been preempted for another key's fair share."""
    leader: Request | None = None
    """One that is computing the start of its prompt, which it waits for."""
    num_awaited: int = 0
    """The tokens that it has in common with its last leader."""
    max_cached: int | None = None
    """The most that it can resume from, where that has proved less than is cached."""

    @property
    def is_overdue(self) -> bool:
        return self.num_passers >= Tuning.MAX_PASSERS

    @property
    def is_protected(self) -> bool:
        """Whether it has given way enough. Or a stream of short requests could starve it."""
        return self.has_yielded or self.is_overdue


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

    def lines(self, *, is_background: bool) -> dict[object, list[Ticket]]:
        """Return each key's tickets of one priority, but for those that wait for a leader."""
        lines: dict[object, list[Ticket]] = {}
        for ticket in self.tickets:
            if ticket.request.is_background == is_background and not ticket.leader:
                lines.setdefault(ticket.request.owner, []).append(ticket)
        return lines

    def count_passer(self, passer: Ticket) -> None:
        """Note that a ticket leaves before the first of each line that is ahead of it."""
        ahead = takewhile(lambda one: one is not passer, self.tickets)
        firsts = {one.request.owner: one for one in reversed([*ahead]) if not one.leader}
        for ticket in firsts.values():
            ticket.num_passers += 1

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
