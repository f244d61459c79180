"""Which requests run. The key that has the least goes first, and within a key the oldest.

The cache is not reserved for whole replies, which mostly end long before their limit. A preempted
request goes back to the head of the queue, and later goes on from its prompt and its reply so far,
which is all that the sampling rule depends on.
"""

from collections import deque
from collections.abc import Iterator, Sequence

from edgespec_engines.interface import Engine, Extent, reusable_length
from edgespec_engines.prefix_cache import PrefixCache, Trunk
from edgespec_protocols.errors import BusyError
from edgespec_server.request.request import Request
from edgespec_server.tuning import BatchTuning as Tuning
from edgespec_server.verify.queue import Queue, Ticket
from edgespec_server.verify.room import Room
from edgespec_server.verify.scheduler import Scheduler

_DROPPED = "This request ran in the background, and others needed its room. Try again later."


class Batch:
    """The running requests, each with its trunk in the cache, and the queue of those that wait."""

    def __init__(self, engine: Engine, scheduler: Scheduler) -> None:
        self.cache = PrefixCache(engine)
        self.queue = Queue()
        self.running: dict[Request, Trunk] = {}
        """Oldest first."""
        self.num_preemptions = 0
        self.cache_share = 0.0
        """That of the running requests, of 1."""
        self._tickets: dict[Request, Ticket] = {}
        self._engine, self._scheduler = engine, scheduler
        self._last_tried: object = None
        """Who ran and who waited then. Until that changes, nobody else can fit."""

    @property
    def num_queued(self) -> int:
        return len(self.queue)

    def refresh(self) -> None:
        """Let requests leave and join, so that the next pass fits into the cache."""
        self._dismiss_finished()
        capacity = self._engine.capacity
        num_seats = min(capacity.max_sequences, self._scheduler.max_running())
        room = Room(num_seats, capacity.cache_tokens, self._engine.footprint)
        while self._measure() > 1 and len(self.running) > 1:
            self.preempt(room.first_to_go(self._plan()))
        self._release_followers()
        waiting = [ticket for ticket in self.queue.tickets if not ticket.leader]
        if waiting and (present := (num_seats, [*self.running], waiting)) != self._last_tried:
            self._last_tried = present
            if self._admit(room, is_background=False):
                self._admit(room, is_background=True)
            self._measure()
        elif not waiting:
            self._last_tried = None
        self.cache.make_room(list(self._plan().values()))

    def remove(self, request: Request) -> Ticket:
        self.cache.release(self.running.pop(request))
        return self._tickets.pop(request)

    def preempt(self, request: Request) -> None:
        ticket = self.remove(request)
        if request.is_background:
            request.finish(BusyError(_DROPPED))
        else:
            self.queue.put_back(ticket)
            self.num_preemptions += 1

    def _dismiss_finished(self) -> None:
        for request in [one for one in self.running if one.finish_reason]:
            self.remove(request)
            request.finish()
        for ticket in [one for one in self.queue.tickets if one.request.finish_reason]:
            self.queue.remove(ticket)
            ticket.request.finish()

    def _plan(self) -> dict[Request, Extent]:
        return {
            request: Extent(trunk.sequence, len(trunk.ids), request.length)
            for request, trunk in self.running.items()
        }

    def _measure(self) -> float:
        num_tokens = self._engine.footprint(list(self._plan().values()))
        self.cache_share = num_tokens / self._engine.capacity.cache_tokens
        return self.cache_share

    def _admit(self, room: Room, *, is_background: bool) -> bool:
        """Let in those of one priority that fit. Returns whether all did."""
        lines = self.queue.lines(is_background=is_background)
        turns = {owner: self._take_turns(room, line) for owner, line in lines.items()}
        shares = {owner: room.share_of(owner, self._plan()) for owner in lines}
        refused: list[Ticket] = []
        while shares and not any(ticket.is_overdue for ticket in refused):
            owner = min(shares, key=shares.__getitem__)
            match next(turns[owner], None):
                case None:
                    del shares[owner]
                case ticket if ticket.request in self.running:
                    shares[owner] = room.share_of(owner, self._plan())
                case ticket if not ticket.leader:
                    refused.append(ticket)
        return not refused

    def _take_turns(self, room: Room, line: Sequence[Ticket]) -> Iterator[Ticket]:
        """Try one key's tickets, and yield each. The shortest may pass one that does not fit."""
        rest, num_refused = deque(line), 0
        while rest and num_refused < Tuning.MAX_REFUSED:
            ticket = rest.popleft()
            if not self._try_to_join(room, ticket) and not ticket.leader:
                rest = deque(sorted(rest, key=lambda one: one.request.length))
                num_refused += 1
            yield ticket

    def _try_to_join(self, room: Room, ticket: Ticket) -> bool:
        request, ids = ticket.request, ticket.request.token_ids
        source, num_cached = self.cache.find(ids, request.owner)
        if self._follow_leader(ticket, ids, num_cached):
            return False
        if ticket.max_cached is not None:
            num_cached = min(num_cached, ticket.max_cached)
        plan = self._plan() | {request: Extent(source.sequence, num_cached, len(ids))}
        protected = {one for one, own in self._tickets.items() if own.is_protected}
        if (leaving := room.make_way(request, plan, protected)) is None:
            return False
        for other in leaving:
            self._tickets[other].has_yielded = True
            self.preempt(other)
        trunk = self.running[request] = self.cache.acquire(ids, request.owner)
        if len(trunk.ids) < num_cached and len(self.running) > 1 and self._measure() > 1:
            ticket.max_cached = len(trunk.ids)
            self.cache.release(self.running.pop(request))
            return False
        self.queue.count_passer(ticket)
        self.queue.remove(ticket)
        self._tickets[request] = ticket
        request.start(num_cached=len(trunk.ids))
        return True

    def _follow_leader(self, ticket: Ticket, ids: Sequence[int], num_cached: int) -> bool:
        """Have it wait, if a running request is about to compute much more of its prompt."""
        request, enough = ticket.request, max(num_cached, ticket.num_awaited) + Tuning.MIN_AWAITED
        for other, trunk in self.running.items():
            is_alike = (other.owner, other.is_background) == (request.owner, request.is_background)
            if is_alike and len(trunk.ids) < len(other.prompt_ids) and len(ids) > enough:
                common = reusable_length(other.prompt_ids, ids)
                if common >= enough:
                    ticket.leader, ticket.num_awaited, enough = other, common, common + 1
        return ticket.leader is not None

    def _release_followers(self) -> None:
        for ticket in self.queue.tickets:
            trunk = self.running.get(ticket.leader) if ticket.leader else None
            if trunk is None or len(trunk.ids) >= ticket.num_awaited:
                ticket.leader = None
