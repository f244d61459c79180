"""From the arguments of a client's call to a checked request."""

import math
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import msgspec

from edgespec_protocols.errors import RequestError
from edgespec_protocols.messages import ChatMessage
from edgespec_protocols.options import Options

Chat = str | Sequence[Mapping[str, Any]]
"""One user message, or a list of `{"role": ..., "content": ...}`."""


class ReplyOptions(TypedDict, total=False):
    """docs/sampling.md describes each. None stands for the default."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    max_tokens: int | None
    stop: str | Sequence[str] | None
    logprobs: int | None
    timeout: float | None
    """Seconds for the whole reply. By default, the client's."""


def parse_chat(chat: Chat) -> list[ChatMessage]:
    if isinstance(chat, str):
        return [ChatMessage("user", chat)]
    try:
        return msgspec.convert(chat, list[ChatMessage])
    except msgspec.ValidationError as error:
        raise RequestError(f"Each message needs just a role and a content: {error}.") from None


def check_text(text: object) -> str:
    if not isinstance(text, str):
        raise RequestError("A completion continues a string. For messages, use chat or stream.")
    return text


def parse_options(values: Mapping[str, Any]) -> Options:
    given = {name: value for name, value in values.items() if value is not None}
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    return Options.parse({"seed": secrets.randbits(32), **given})


def check_timeout(timeout: object) -> float | None:
    if timeout is None or (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        return timeout
    raise RequestError(f"timeout is {timeout!r}, but must be a positive number of seconds.")
