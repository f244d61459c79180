"""Anthropic's Messages API."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, Literal

import msgspec
from msgspec import Struct
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from edgespec._gateway.answer import Answer
from edgespec._gateway.backend import Backend
from edgespec._gateway.errors import Failure
from edgespec._gateway.events import Choice, Event, Part, Usage
from edgespec._gateway.parameters import Body, convert, keep_own_tools, read_json
from edgespec._gateway.request import GatewayRequest, Json, ends_in_reply, to_call, to_chat
from edgespec._gateway.thinking_fields import Effort
from edgespec._gateway.writer import Writer, named_frame

_SIGNATURE = "edgespec"  # nothing checks it, but clients drop thinking that has none
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def make_routes(backend: Backend) -> list[Route]:
    async def create(request: Request) -> Answer:
        asked = _MessagesBody.parse(await read_json(request)).to_request()
        return Answer(backend, asked, _MessageWriter((await backend.connect()).model))

    async def count_tokens(request: Request) -> Response:
        asked = _MessagesBody.parse(await read_json(request)).to_request()
        read = await backend.tokenize(asked.prompts[0], asked.options)
        return JSONResponse({"input_tokens": len(read.prompt_ids)})

    return [
        Route("/messages", create, methods=["POST"]),
        Route("/messages/count_tokens", count_tokens, methods=["POST"]),
    ]


class _Block(Struct):
    """A block of content, with the fields of all kinds that we read."""

    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: Any = None
    tool_name: str = ""

    def to_part(self) -> Json:
        """Any kind but these is refused, by its name, when the chat is checked."""
        if self.type == "tool_reference":
            return {"type": "text", "text": f"The tool {self.tool_name} can be called."}
        return {"type": self.type, "text": self.text}


class _Message(Struct):
    """One of a body's `messages`."""

    role: Literal["system", "user", "assistant"]
    content: str | list[_Block]

    def to_turns(self) -> Iterator[Json]:
        if isinstance(self.content, str):
            yield {"role": self.role, "content": self.content}
        elif self.role == "assistant":
            yield _assistant_turn(self.content)
        else:
            for is_result, blocks in groupby(self.content, lambda one: one.type == "tool_result"):
                if is_result:
                    yield from map(_result_turn, blocks)
                else:
                    yield {"role": self.role, "content": [one.to_part() for one in blocks]}


def _assistant_turn(blocks: Sequence[_Block]) -> Json:
    others = ("thinking", "redacted_thinking", "tool_use")
    return {
        "role": "assistant",
        "content": [one.to_part() for one in blocks if one.type not in others],
        "reasoning": "".join(one.thinking for one in blocks),
        "tool_calls": [
            to_call(one.id, one.name, one.input) for one in blocks if one.type == "tool_use"
        ],
    }


def _result_turn(result: _Block) -> Json:
    content = result.content or ""
    if not isinstance(content, str):
        content = [one.to_part() for one in convert(content, list[_Block])]
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}


class _Tool(Struct):
    """One of a body's `tools`."""

    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Any = None
    strict: bool | None = None

    def to_function(self) -> Json:
        facts = {"description": self.description, "parameters": self.input_schema}
        return {"name": self.name, **facts, "strict": self.strict}


class _ToolChoice(Struct):
    """A body's `tool_choice`."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Format(Struct):
    """The schema of the reply."""

    schema: Json


class _OutputConfig(Struct):
    """A body's `output_config`."""

    effort: Effort | None = None
    format: _Format | None = None


class _MessagesBody(Body, kw_only=True):
    """The body of a request to /v1/messages."""

    ignores_unknown = True

    messages: list[_Message]
    system: str | list[Json] = ""
    tools: list[_Tool] = []
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    output_format: _Format | None = None

    def to_request(self) -> GatewayRequest:
        turns = [turn for message in self.messages for turn in message.to_turns()]
        system = [{"role": "system", "content": self.system}] if self.system and turns else []
        chat = to_chat([*system, *turns])
        if self.thinking:  # by itself, an effort does not turn thinking on
            self.reasoning_effort = self.reasoning_effort or self.output_config.effort
        options = self.options() | {"continue_final_message": ends_in_reply(chat)}
        return GatewayRequest(prompts=[chat], options=options, is_streamed=self.stream)

    def _translated(self) -> Json:
        own = [tool.to_function() for tool in self.tools if tool.type in (None, "custom")]
        hosted = [tool.type for tool in self.tools if tool.type and tool.type != "custom"]
        choice, wanted = self.tool_choice, self.output_config.format or self.output_format
        return super()._translated() | {
            "tools": keep_own_tools(own, hosted),
            "tool_choice": {"any": "required", "tool": choice.name}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            **({"json_schema": wanted.schema} if wanted else {}),
        }


class _MessageWriter(Writer):
    """Each part of the choice is a block of the message."""

    def __init__(self, model: str) -> None:
        identity = f"msg_{secrets.token_hex(12)}"
        self._head = {"id": identity, "type": "message", "role": "assistant", "model": model}

    def whole(self, choices: Sequence[Choice]) -> Json:
        (choice,) = choices
        content = [*map(_describe_block, choice.parts)]
        return self._head | {"content": content, **_ending(choice), "usage": _usage(choice)}

    def open(self, choices: Sequence[Choice]) -> Iterable[Json]:
        return [{"type": "message_start", "message": self.whole(choices)}]

    def write(self, choice: Choice, event: Event) -> Iterable[Json]:
        part, place = event.part, {"index": event.part.index}
        if event.kind == "begun":
            block = _describe_block(part) | ({"signature": ""} if part.kind == "reasoning" else {})
            yield {"type": "content_block_start", **place, "content_block": block}
        elif event.kind == "grown":
            kind, key = _DELTAS[part.kind]
            yield {"type": "content_block_delta", **place, "delta": {"type": kind, key: event.text}}
        else:
            if part.kind == "reasoning":
                signed = {"type": "signature_delta", "signature": _SIGNATURE}
                yield {"type": "content_block_delta", **place, "delta": signed}
            yield {"type": "content_block_stop", **place}

    def finish(self, choice: Choice) -> Iterable[Json]:
        yield {"type": "message_delta", "delta": _ending(choice), "usage": _usage(choice)}
        yield {"type": "message_stop"}

    def fail(self, failure: Failure) -> Iterable[Json]:
        return [failure.for_anthropic()]

    def heartbeat(self) -> bytes:
        return self.frame({"type": "ping"})

    def frame(self, data: Json) -> bytes:
        return named_frame(data)


def _describe_block(part: Part) -> Json:
    if part.kind == "call":
        arguments = part.arguments or {}
        return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": arguments}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": _SIGNATURE}
    return {"type": "text", "text": part.text}


def _ending(choice: Choice) -> Json:
    if choice.stop_string and choice.finish_reason == "stop":
        return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_string}
    return {"stop_reason": _STOP_REASONS.get(choice.finish_reason or ""), "stop_sequence": None}


def _usage(choice: Choice) -> Json:
    """Here the input does not include what was cached."""
    usage = Usage.of(choice)
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.reply,
    }
