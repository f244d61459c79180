"""Which message may come when. Both ends run the same tables over what they send and receive.

Request ids only go up, so an id that is neither open nor new belongs to a request that has ended.
Drafts and cancels cross such an ending on the wire; they are dropped, and reach no later reply.
"""

from enum import Enum

from edgespec_protocols.errors import ProtocolError
from edgespec_protocols.wire import codec
from edgespec_protocols.wire.messages import (
    Cancel,
    ClientMessage,
    Commit,
    Draft,
    Fatal,
    Finished,
    Generate,
    Hello,
    Message,
    Refused,
    Started,
    Welcome,
)


class Role(Enum):
    """Which end of the connection sends a message."""

    CLIENT = "client"
    SERVER = "server"


class State(Enum):
    """Where a connection stands (the first four), or one of its requests (the others)."""

    NEW = "new"
    GREETED = "greeted"
    OPEN = "open"
    CLOSED = "closed"

    UNUSED = "unused"
    QUEUED = "queued"
    RUNNING = "running"
    ENDED = "ended"


Transitions = dict[tuple[State, type[Message]], State]

CONNECTION_TRANSITIONS: Transitions = {
    (State.NEW, Hello): State.GREETED,
    (State.NEW, Fatal): State.CLOSED,
    (State.GREETED, Welcome): State.OPEN,
    (State.GREETED, Fatal): State.CLOSED,
    (State.OPEN, Fatal): State.CLOSED,
}

REQUEST_TRANSITIONS: Transitions = {
    (State.UNUSED, Generate): State.QUEUED,
    (State.QUEUED, Cancel): State.QUEUED,
    (State.QUEUED, Started): State.RUNNING,
    (State.QUEUED, Finished): State.ENDED,
    (State.QUEUED, Refused): State.ENDED,
    (State.RUNNING, Draft): State.RUNNING,
    (State.RUNNING, Commit): State.RUNNING,
    (State.RUNNING, Cancel): State.RUNNING,
    (State.RUNNING, Finished): State.ENDED,
    (State.RUNNING, Refused): State.ENDED,
    (State.ENDED, Draft): State.ENDED,
    (State.ENDED, Cancel): State.ENDED,
}


class ProtocolState:
    """One end of a connection: messages and frames go in, frames and messages come out."""

    def __init__(self, role: Role) -> None:
        self._role = role
        self._state = State.NEW
        self._requests: dict[int, State] = {}
        self._last_request_id = -1

    def send(self, message: Message) -> bytes:
        """Return the frame to write. Sending out of turn is a bug of ours."""
        frame = codec.encode(message)
        assert _sender(message) is self._role
        try:
            self._advance(message)
        except ProtocolError as error:
            raise AssertionError(error) from None
        return frame

    def receive(self, frame: bytes | str) -> Message:
        """Return the message, which may be for a request that has ended. Raises `ProtocolError`.

        After an `UnreadableRequestError` the connection can go on, and that request is open.
        """
        try:
            message = codec.decode(frame)
        except codec.UnreadableRequestError as error:
            self._advance(Generate(error.request_id, (), {}))
            raise
        if _sender(message) is self._role:
            raise ProtocolError(f"Only a {self._role.value} may send {_name(message)}.")
        self._advance(message)
        return message

    def _advance(self, message: Message) -> None:
        if isinstance(message, Hello | Welcome | Fatal) or self._state is not State.OPEN:
            self._state = _transition(
                CONNECTION_TRANSITIONS, self._state, message, "the connection"
            )
            return
        request_id = message.request_id
        absent = State.UNUSED if request_id > self._last_request_id else State.ENDED
        state = self._requests.get(request_id, absent)
        state = _transition(REQUEST_TRANSITIONS, state, message, f"request {request_id}")
        self._last_request_id = max(self._last_request_id, request_id)
        self._requests[request_id] = state
        if state is State.ENDED:
            del self._requests[request_id]


def _transition(table: Transitions, state: State, message: Message, subject: str) -> State:
    if (state, type(message)) not in table:
        raise ProtocolError(f"{_name(message)} is not allowed while {subject} is {state.value}.")
    return table[state, type(message)]


def _sender(message: Message) -> Role:
    return Role.CLIENT if isinstance(message, ClientMessage) else Role.SERVER


def _name(message: Message) -> str:
    return repr(type(message).__name__.lower())
