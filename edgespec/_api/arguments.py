"""From the arguments of a client's call to a checked request."""

import json
import math
import secrets
from collections.abc import Mapping, Sequence, Sized
from typing import Any, TypedDict

import msgspec

from edgespec._network.request import Prompt, RawPrompt
from edgespec_protocols.errors import RequestError
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.thinking import ThinkLevel
from edgespec_protocols.wire.messages import MAX_MESSAGES, MAX_TOOL_CALLS, ChatMessage, ToolCall

Chat = str | Sequence[Mapping[str, Any]]
"""One user message, or a list of `{"role": ..., "content": ...}` as OpenAI has them."""
Content = str | Sequence[Mapping[str, Any]]
"""Text, or a list of `{"type": "text", "text": ...}`, which are joined by line breaks."""


class ReplyOptions(TypedDict, total=False):
    """docs/sampling.md describes them, or links to where. None stands for the default."""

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
    json_schema: Mapping[str, Any] | str | None
    regex: str | None
    grammar: str | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | None
    parallel_tool_calls: bool | None
    think: bool | ThinkLevel | None
    max_thinking_tokens: int | None
    chat_template_kwargs: Mapping[str, Any] | str | None
    continue_final_message: bool | None
    logit_bias: Mapping[int, float] | None
    ignore_eos: bool | None
    repeat_last_n: int | None
    system: Content | None
    """A system message to put before the chat."""
    prediction: Content | None
    """Text that much of the reply will repeat, such as a file before its edit. It only drafts."""
    timeout: float | None
    """Seconds for the whole reply. By default, the client's."""


class _Part(msgspec.Struct):
    """One part of a message's content."""

    type: str
    text: str = ""


class _Function(msgspec.Struct):
    """The name and the arguments of a call, in OpenAI's shape."""

    name: str
    arguments: str | dict[str, Any] = "{}"


class _Call(msgspec.Struct):
    """A tool call in a caller's chat, in OpenAI's shape."""

    function: _Function
    id: str = ""


class _Turn(msgspec.Struct, forbid_unknown_fields=True):
    """A turn of a chat, as a caller may write it."""

    role: str
    content: str | list[Any] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    def to_message(self) -> ChatMessage:
        reasoning = self.reasoning_content or self.reasoning or ""
        if self.content is None and not (self.tool_calls or reasoning):
            raise RequestError(f"A message of the role {self.role[:64]!r} has no content. Add it.")
        calls = (
            ToolCall(one.id, one.function.name, _to_json(one.function.arguments, "arguments"))
            for one in self.tool_calls or ()
        )
        return ChatMessage(
            self.role,
            parse_text(self.content, "content"),
            tuple(calls),
            self.tool_call_id,
            reasoning,
            self.name or "",
        )


def to_turns(chat: Chat) -> list[dict[str, Any]]:
    parse_chat(chat)
    return [{"role": "user", "content": chat}] if isinstance(chat, str) else [*map(dict, chat)]


def append_turn(turns: list[dict[str, Any]], turn: dict[str, Any]) -> None:
    """Append a turn. Two of the user's are joined, as many templates want roles to alternate."""
    if turns and turns[-1]["role"] == turn["role"] == "user":
        texts = (parse_text(one["content"], "content") for one in (turns[-1], turn))
        turns[-1] = turns[-1] | {"content": "\n\n".join(texts)}
    else:
        turns.append(turn)


def parse_chat(chat: Chat) -> list[ChatMessage]:
    if isinstance(chat, str):
        return [ChatMessage("user", chat)]
    if isinstance(chat, Sized) and len(chat) > MAX_MESSAGES:
        raise RequestError(f"The chat has {len(chat)} messages. Send at most {MAX_MESSAGES}.")
    try:
        turns = msgspec.convert(chat, list[_Turn])
    except msgspec.ValidationError as error:
        raise RequestError(f"Each message needs a role and a content: {error}.") from None
    if any(len(turn.tool_calls or ()) > MAX_TOOL_CALLS for turn in turns):
        raise RequestError(f"A message has over {MAX_TOOL_CALLS} tool calls. Leave some out.")
    return [turn.to_message() for turn in turns]


def parse_text(content: object, name: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    try:
        parts = msgspec.convert(content, list[_Part])
    except msgspec.ValidationError as error:
        raise RequestError(f"{name} must be text, or a list of text parts: {error}.") from None
    if others := [part.type for part in parts if part.type != "text"]:
        raise RequestError(f"Content of type {others[0][:64]!r} is not supported. Send text.")
    return "\n".join(part.text for part in parts)


def with_system(prompt: Prompt, system: object) -> Prompt:
    if system is None:
        return prompt
    if isinstance(prompt, RawPrompt):
        raise RequestError("Raw text has no system message. Use chat or stream, or leave it out.")
    return [*parse_system(system), *prompt]


def parse_system(system: object) -> list[ChatMessage]:
    return [] if system is None else [ChatMessage("system", parse_text(system, "system"))]


def to_raw_prompt(text: object) -> RawPrompt:
    if not isinstance(text, str):
        raise RequestError("A completion continues a string. For messages, use chat or stream.")
    return RawPrompt(text)


def for_verifier(options: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out those of a reply's options that the client applies itself."""
    own = "system", "prediction", "timeout"
    return {name: value for name, value in options.items() if name not in own}


def parse_options(values: Mapping[str, Any], recommended: Mapping[str, float]) -> Options:
    """`recommended` are the model's own, which apply where `values` has none."""
    given = {name: value for name, value in values.items() if value is not None}
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    if not given.get("logit_bias", True):  # which an older verifier need not know of
        del given["logit_bias"]
    if isinstance(given.get("think"), bool):
        given["think"] = "on" if given["think"] else "off"
    for name in given.keys() & {"json_schema", "chat_template_kwargs"}:
        given[name] = _to_json(given[name], name)
    if isinstance(given.get("tools"), list | tuple):
        given["tools"] = [_to_json(_unwrap(tool), "tools") for tool in given["tools"]]
    return Options.parse({"seed": secrets.randbits(32), **recommended, **given})


def check_timeout(timeout: object) -> float | None:
    if timeout is None or (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        return timeout
    raise RequestError(f"timeout is {timeout!r}, but must be a positive number of seconds.")


def _unwrap(tool: object) -> object:
    """Take a function's description out of OpenAI's wrapping, if it has that."""
    if callable(tool):
        raise RequestError("tools takes descriptions. To have functions run, use act.")
    if not isinstance(tool, Mapping):
        return tool
    if tool.get("type", "function") != "function":
        raise RequestError(f"Tools of type {tool['type']!r:.64} are not supported. Use function.")
    inner = tool.get("function", tool)
    is_mapping = isinstance(inner, Mapping)
    return {key: one for key, one in inner.items() if one is not None} if is_mapping else inner


def _to_json(value: object, name: str) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{name} must be plain JSON values: {error}.") from None
