"""What an API must supply to have its responses sent."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar

import msgspec

from edgespec._gateway.errors import Failure
from edgespec._gateway.events import Choice, Event
from edgespec._gateway.request import Json
from edgespec_protocols.wire.messages import Candidate, Logprobs


class Writer(ABC):
    """Writes one response: either `whole`, or as a stream with the other methods."""

    media_type: ClassVar[str] = "text/event-stream; charset=utf-8"

    @abstractmethod
    def whole(self, choices: Sequence[Choice]) -> object: ...

    def open(self, choices: Sequence[Choice]) -> Iterable[Json]:
        return ()

    @abstractmethod
    def write(self, choice: Choice, event: Event) -> Iterable[Json]: ...

    @abstractmethod
    def finish(self, choice: Choice) -> Iterable[Json]:
        """End one choice."""

    def close(self, choices: Sequence[Choice]) -> bytes:
        """Return what follows the last choice's end."""
        return b""

    def fail(self, failure: Failure) -> Iterable[Json]:
        """A stream that just ended would pass for a whole reply."""
        return [failure.for_openai()]

    def heartbeat(self) -> bytes:
        """Return something that says nothing, and shows that the stream is alive."""
        return b": waiting\n\n"

    def frame(self, data: Json) -> bytes:
        return b"data: " + msgspec.json.encode(data) + b"\n\n"


def named_frame(data: Json) -> bytes:
    """Return a server-sent event that has its type as its name."""
    return f"event: {data['type']}\ndata: ".encode() + msgspec.json.encode(data) + b"\n\n"


def spell(candidate: Candidate) -> str:
    return candidate.piece.decode(errors="replace")


def describe_logprobs(logprobs: Iterable[Logprobs]) -> list[Json]:
    """In the shape that OpenAI, Ollama and llama.cpp share."""

    def entry(one: Candidate) -> Json:
        return {"token": spell(one), "logprob": one.logprob, "bytes": list(one.piece)}

    return [entry(one) | {"top_logprobs": [*map(entry, one.top)]} for one in logprobs]
