"""Every error that edgespec raises on purpose. Messages name the cause and the remedy."""

from typing import ClassVar, NamedTuple


class Overflow(NamedTuple):
    """By how much a prompt is too long."""

    prompt_tokens: int | None
    """None if it is so long that it was not tokenized."""
    context_length: int


class EdgespecError(Exception):
    """The root of all edgespec errors."""

    code: ClassVar[str] = "internal"
    """How the error is named on the wire."""


class RequestError(EdgespecError):
    """A prompt or a setting was refused. The connection stays usable."""

    code = "invalid_request"
    overflow: Overflow | None = None
    """Set if the prompt does not fit the context, which is an agent's cue to shorten its chat."""


class BusyError(EdgespecError):
    """The verifier's queue is full. Trying again later may work."""

    code = "busy"


class ProtocolError(EdgespecError):
    """The other end sent something that the protocol does not allow."""

    code = "protocol"


class VerifierError(EdgespecError):
    """The verifier could not start, or failed through no fault of the request."""


class LinkError(EdgespecError):
    """The verifier could not be reached, turned us away, or the connection was lost."""


class ReplyTimeoutError(EdgespecError, TimeoutError):
    """A reply was not whole within its timeout, and has been cancelled."""


class ModelError(EdgespecError):
    """A model could not be found, converted, loaded or run."""


def too_long(message: str, overflow: Overflow) -> RequestError:
    error = RequestError(message)
    error.overflow = overflow
    return error


def from_wire(code: str, message: str, overflow: Overflow | None = None) -> EdgespecError:
    """Rebuild an error that a verifier reported. Codes from later versions count as its fault."""
    kinds = {kind.code: kind for kind in (RequestError, BusyError, ProtocolError)}
    return too_long(message, overflow) if overflow else kinds.get(code, VerifierError)(message)
