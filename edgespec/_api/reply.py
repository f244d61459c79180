"""What the client hands to its caller."""

from dataclasses import dataclass, field
from typing import Any, Literal

from edgespec._api.stats import Stats
from edgespec_protocols.errors import EdgespecError
from edgespec_protocols.wire.messages import FinishReason, Logprobs, ToolCall


@dataclass(frozen=True, slots=True)
class Chunk:
    """The next tokens of a reply."""

    text: str
    """May lag behind the tokens: half a character or a possible stop string is held back."""
    reasoning: str = ""
    """A thinking model's thoughts, which come before its text."""
    token_ids: tuple[int, ...] = ()
    is_drafted: bool = False
    """Whether a draft had guessed these tokens. They are the target's own either way."""
    logprobs: tuple[Logprobs, ...] = ()
    """One per token, if the `logprobs` option is set."""
    tool_calls: tuple[ToolCall, ...] = ()
    """The calls that have begun or grown, each with only the new part of its arguments."""


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts, under OpenAI's names."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


@dataclass(slots=True)
class Reply:
    """A reply, whole or so far."""

    seed: int
    """Pass it again with the same chat and options to repeat the reply, up to rounding."""
    text: str = ""
    reasoning: str = ""
    token_ids: list[int] = field(default_factory=list)
    """These include the end token, or the tokens of a stop string; the text does not."""
    logprobs: list[Logprobs] = field(default_factory=list)
    finish_reason: FinishReason | Literal["tool_calls"] | None = None
    """None until the reply has ended, and after an error."""
    stats: Stats = field(default_factory=Stats)
    tool_calls: list[ToolCall] = field(default_factory=list)
    """They are whole, and meant to be run, only if `finish_reason` is "tool_calls"."""

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a turn of a chat."""
        calls = {"tool_calls": [*map(to_openai, self.tool_calls)]} if self.tool_calls else {}
        reasoning = {"reasoning_content": self.reasoning} if self.reasoning else {}
        return {"role": "assistant", "content": self.text, **reasoning, **calls}

    @property
    def usage(self) -> Usage:
        prompt, reply = self.stats.prompt_tokens, self.stats.reply_tokens
        return Usage(prompt, reply, prompt + reply)


class ParseError(EdgespecError):
    """A reply was cut off, or failed a check that no grammar can enforce."""

    def __init__(self, message: str, reply: Reply) -> None:
        super().__init__(message)
        self.reply = reply


def to_openai(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
