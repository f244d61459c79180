"""What OpenAI's chat completions and its raw completions have in common."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar

import msgspec
from msgspec import Struct

from edgespec._gateway.events import Choice, Usage
from edgespec._gateway.parameters import Body, ResponseFormat
from edgespec._gateway.request import Json
from edgespec._gateway.writer import Writer
from edgespec_protocols.wire.messages import Welcome


class _StreamOptions(Struct):
    """A body's `stream_options`."""

    include_usage: bool | None = None


class CompletionBody(Body, kw_only=True):
    """The fields of both kinds of completion."""

    n: int = 1
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    response_format: ResponseFormat = msgspec.field(default_factory=ResponseFormat)

    def _translated(self) -> Json:
        schema = self.response_format.to_schema()
        return super()._translated() | ({} if schema is None else {"json_schema": schema})


class CompletionWriter(Writer):
    """Writes the frame around the choices."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, target: Welcome, body: CompletionBody, *, has_logprobs: bool) -> None:
        self._has_usage, self._has_logprobs = body.stream_options.include_usage, has_logprobs
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": target.model,
            "system_fingerprint": target.fingerprint,
        }

    @abstractmethod
    def describe(self, choice: Choice) -> Json:
        """Return a whole choice's content and log-probabilities."""

    def whole(self, choices: Sequence[Choice]) -> Json:
        listed = [
            {"index": one.index, **self.describe(one), "finish_reason": one.finish_reason}
            for one in choices
        ]
        return self._head | {"object": self.whole_object, "choices": listed, **_usage(choices)}

    def chunk(self, choice: Choice, content: Json, *, is_last: bool = False) -> Iterable[Json]:
        reason = choice.finish_reason if is_last else None
        entry = {"index": choice.index, "logprobs": None, **content, "finish_reason": reason}
        return [self._head | {"choices": [entry]}]

    def close(self, choices: Sequence[Choice]) -> bytes:
        usage = self.frame(self._head | {"choices": [], **_usage(choices)})
        return (usage if self._has_usage else b"") + b"data: [DONE]\n\n"


def _usage(choices: Sequence[Choice]) -> Json:
    usage = Usage.of(*choices)
    return {
        "usage": {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.reply,
            "total_tokens": usage.prompt + usage.reply,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }
    }
