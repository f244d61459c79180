"""OpenAI's requests, in edgespec's terms. What we cannot honour is refused by name."""

from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from edgespec._gateway.thinking_fields import ThinkingFields
from edgespec_protocols.errors import RequestError
from edgespec_protocols.reply.schemas import close_objects

_SAME_NAME = (
    *("temperature", "top_k", "top_p", "min_p", "max_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "regex", "grammar"),
)
# The gateway has one model, whatever a tool calls it. The others have no bearing on the reply.
_IGNORED = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "prediction"),
}
# Tools often spell out defaults that ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (False, True),
}


class _StreamOptions(Struct):
    """A body's `stream_options`."""

    include_usage: bool | None = None


class _Schema(Struct):
    """The `json_schema` of a `response_format`."""

    schema: dict[str, Any] | None = None


class _ResponseFormat(Struct):
    """A body's `response_format`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None
    schema: dict[str, Any] | None = None
    """Where llama.cpp takes it, which allows no keys but those that it names."""

    def to_schema(self) -> dict[str, Any] | None:
        if self.schema is not None and self.type != "text" and self.json_schema is None:
            return close_objects(self.schema)
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None or self.json_schema.schema is None:
            raise RequestError("response_format needs json_schema.schema. Add the schema there.")
        return self.json_schema.schema


class Body(ThinkingFields, kw_only=True):
    """The fields that both kinds of completion share, and their translation into our options."""

    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    max_tokens: int | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    response_format: _ResponseFormat = msgspec.field(default_factory=_ResponseFormat)
    regex: str | None = None
    grammar: str | None = None

    def options(self) -> dict[str, Any]:
        """Return those that the request sets."""
        values = {name: getattr(self, name) for name in _SAME_NAME} | self._translated()
        return {name: value for name, value in values.items() if value is not None}

    def _translated(self) -> dict[str, Any]:
        return {
            "seed": self.seed and self.seed % 2**64,  # OpenAI's is signed
            "top_k": 0 if self.top_k == -1 else self.top_k,  # vLLM's way to keep all
            "stop": self.stop or None,
            "json_schema": self.response_format.to_schema(),
        }


class _Part(Struct):
    """One part of a message's content."""

    type: str
    text: str = ""


class _Message(Struct):
    """One of a body's `messages`."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    def to_turn(self) -> dict[str, Any]:
        content = self.content or ""
        if isinstance(content, list):
            if others := [part.type for part in content if part.type != "text"]:
                raise RequestError(
                    f"Content of type {others[0][:64]!r} is not supported. Send text."
                )
            content = "\n".join(part.text for part in content)
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": content,
            "tool_calls": self.tool_calls,
            "tool_call_id": self.tool_call_id or "",
            "name": self.name,
            "reasoning": self.reasoning_content or self.reasoning,
        }


class _Named(Struct):
    """The function that a `tool_choice` names."""

    name: str


class _ToolChoice(Struct):
    """A `tool_choice` that forces one function."""

    type: Literal["function"]
    function: _Named


class ChatBody(Body, kw_only=True):
    """The body of a request to /v1/chat/completions."""

    messages: list[_Message]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "required", "none"] | _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    def chat(self) -> list[dict[str, Any]]:
        if not self.messages:
            raise RequestError("messages is empty. Send at least one.")
        return [message.to_turn() for message in self.messages]

    def _translated(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs. Set that to true.")
        limit, choice = self.max_completion_tokens, self.tool_choice
        variables = self.chat_template_kwargs or {}
        if not (self.add_generation_prompt or self.continue_final_message):
            variables = variables | {"add_generation_prompt": False}
        return super()._translated() | {
            **self.to_options(),
            "chat_template_kwargs": variables or None,
            "continue_final_message": self.continue_final_message,
            "max_tokens": self.max_tokens if limit is None else limit,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tools": self.tools,
            "tool_choice": choice if isinstance(choice, str) else choice.function.name,
            "parallel_tool_calls": self.parallel_tool_calls,
        }


class TextBody(Body, kw_only=True):
    """The body of a request to /v1/completions."""

    prompt: str | list[str]
    logprobs: int | None = None

    def text(self) -> str:
        prompts = [self.prompt] if isinstance(self.prompt, str) else self.prompt
        if len(prompts) != 1:
            raise RequestError(f"prompt has {len(prompts)} strings. Send one per request.")
        return prompts[0]

    def _translated(self) -> dict[str, Any]:
        return super()._translated() | {"logprobs": self.logprobs}


B = TypeVar("B", bound=Body)


def parse(data: bytes, kind: type[B]) -> B:
    """Read a request's body, or raise `RequestError`."""
    try:
        fields = msgspec.json.decode(data, type=dict[str, Any])
        given = {name: value for name, value in fields.items() if value is not None}
        for name in given.keys() - _IGNORED - set(kind.__struct_fields__):
            if given[name] not in _NEUTRAL.get(name, ()):
                raise RequestError(f"The parameter {name[:64]!r} is not supported. Leave it out.")
        return msgspec.convert(given, kind)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"Bad request: {str(error).replace('$.', '')[:200]}.") from None
