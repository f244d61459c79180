"""The one request into which every API's is read."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from edgespec._api.arguments import parse_chat
from edgespec._network.request import Prompt, RawPrompt
from edgespec_protocols.errors import RequestError
from edgespec_protocols.wire.messages import ChatMessage, Count, Infill

Json = dict[str, Any]
RawPrompts = str | list[str | Count | list[Count]]
"""Text or token ids, or a list of those."""
Trim = Callable[[str], tuple[str, bool]]
"""Takes a reply's next text. Returns what to pass on, and whether the reply ends with that."""

MAX_CHOICES = 128
# Claude Code puts a new checksum in it each time, so no prompt after it would ever be cached.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


@dataclass(frozen=True, slots=True, kw_only=True)
class GatewayRequest:
    """Asks for `num_replies` to each of its prompts. Each reply is a *choice*."""

    prompts: Sequence[Prompt]
    options: Json = field(default_factory=dict)
    """As the client takes them. `max_tokens` may also be 0, to have just the prompt read."""
    num_replies: int = 1
    is_streamed: bool = False
    make_trim: Callable[[], Trim] | None = None

    def __post_init__(self) -> None:
        if not self.prompts:
            raise RequestError("prompt is empty. Send at least one.")
        if not 1 <= (count := self.num_replies * len(self.prompts)) <= MAX_CHOICES:
            raise RequestError(
                f"n is {self.num_replies}, which makes {count} replies. Ask for 1 to {MAX_CHOICES}."
            )


def to_chat(turns: Sequence[Json]) -> list[ChatMessage]:
    """Check turns that are in the client's shape, and take a tool's bookkeeping out."""
    if not turns:
        raise RequestError("messages is empty. Send at least one.")
    first, *rest = (
        replace(one, role="system") if one.role == "developer" else one for one in parse_chat(turns)
    )
    if first.role != "system" or not _BILLING_LINE.match(first.content):
        return [first, *rest]
    content = _BILLING_LINE.sub("", first.content)
    return [replace(first, content=content), *rest] if content else rest


def to_raw_prompts(
    given: RawPrompts, infill: Infill | None = None, *, adds_start: bool = True
) -> list[RawPrompt]:
    if isinstance(given, str):
        return [RawPrompt(given, adds_start=adds_start, infill=infill)]
    prompts = [one for one in given if not isinstance(one, int)]
    if ids := [one for one in given if isinstance(one, int)]:
        if prompts:
            raise RequestError("prompt mixes token ids with other things. Send one or the other.")
        prompts = [ids]
    if infill and not all(isinstance(one, str) for one in prompts):
        raise RequestError("A suffix goes with a prompt of text. Send that instead of token ids.")
    return [
        RawPrompt(one, (), adds_start, infill) if isinstance(one, str) else RawPrompt(ids=(*one,))
        for one in prompts
    ]


def to_call(call_id: str, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def ends_in_reply(chat: Sequence[ChatMessage]) -> bool:
    """Anthropic's and Ollama's APIs take such a chat as a reply that has been begun."""
    return any(last.role == "assistant" and not last.tool_calls for last in chat[-1:])
