"""OpenAI's Chat Completions API."""

from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec
from msgspec import Struct
from starlette.requests import Request
from starlette.routing import Route

from edgespec._api.reply import to_openai
from edgespec._gateway.answer import Answer
from edgespec._gateway.apis.openai_shared import CompletionBody, CompletionWriter
from edgespec._gateway.apis.tool_lists import keep_allowed
from edgespec._gateway.apis.turn_fields import Call, ContentPart
from edgespec._gateway.backend import Backend
from edgespec._gateway.events import Choice, Event, Part
from edgespec._gateway.parameters.decoding import read_json
from edgespec._gateway.request import GatewayRequest, Json, to_chat
from edgespec._gateway.writer import describe_logprobs
from edgespec_protocols.errors import RequestError
from edgespec_protocols.wire.messages import ToolCall


def make_routes(backend: Backend) -> list[Route]:
    async def create(request: Request) -> Answer:
        body = ChatBody.parse(await read_json(request))
        asked = body.to_request()
        writer = _ChatWriter(await backend.connect(), body, has_logprobs=bool(body.logprobs))
        return Answer(backend, asked, writer)

    return [Route("/chat/completions", create, methods=["POST"])]


class _Message(Struct):
    """One of a body's `messages`. Its other keys are a client's own notes."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] = ""
    tool_calls: list[Call] = []
    tool_call_id: str = ""
    name: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    function_call: Json = {}

    def to_turn(self) -> Json:
        turn: Json = msgspec.to_builtins(self)
        if turn.pop("function_call"):
            raise RequestError("A message's function_call is not supported. Use tool_calls.")
        if isinstance(self.content, list):
            turn["content"] = [part.to_part(("text", "refusal")) for part in self.content]
        return turn


class _OneTool(Call, tag="function"):
    """A `tool_choice` that forces one function."""


class _Allowed(Struct):
    """The tools that may be called, and whether one must."""

    mode: Literal["auto", "required"]
    tools: list[Call]


class _SomeTools(Struct, tag="allowed_tools"):
    """A `tool_choice` that narrows the tools down."""

    allowed_tools: _Allowed


class ChatBody(CompletionBody, kw_only=True):
    """The body of a request to /v1/chat/completions."""

    messages: list[_Message]
    logprobs: bool | int = False
    """Some servers take the number of rivals here."""
    top_logprobs: int = 0
    tools: list[Json] = []
    tool_choice: Literal["auto", "required", "any", "none"] | _OneTool | _SomeTools = "auto"
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    def to_request(self) -> GatewayRequest:
        return GatewayRequest(
            prompts=[to_chat([message.to_turn() for message in self.messages])],
            options=self.options(),
            num_replies=self.n,
            is_streamed=self.stream,
        )

    def _translated(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs. Set that to true.")
        num_rivals = self.top_logprobs or (0 if self.logprobs is True else self.logprobs)
        variables = self.chat_template_kwargs or {}
        if not (self.add_generation_prompt or self.continue_final_message):
            variables = variables | {"add_generation_prompt": False}
        return super()._translated() | {
            "chat_template_kwargs": variables or None,
            "continue_final_message": self.continue_final_message,
            "logprobs": num_rivals if self.logprobs else None,
            **self._tools(),
            "parallel_tool_calls": self.parallel_tool_calls,
        }

    def _tools(self) -> Json:
        match self.tool_choice:
            case _SomeTools(allowed):
                names = [tool.function.name for tool in allowed.tools]
                return {"tools": keep_allowed(self.tools, names), "tool_choice": allowed.mode}
            case _OneTool(function):
                return {"tools": self.tools, "tool_choice": function.name}
            case mode:
                return {"tools": self.tools, "tool_choice": "required" if mode == "any" else mode}


class _ChatWriter(CompletionWriter):
    """Clients concatenate whatever a stream repeats, so a role, an id and a name go once."""

    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def describe(self, choice: Choice) -> Json:
        text, calls = choice.text_of("text"), [*map(_describe_call, choice.of_kind("call"))]
        message = {"role": "assistant", "content": text, **_reasoning(choice.text_of("reasoning"))}
        if calls:
            message |= {"content": text or None, "tool_calls": calls}
        logprobs = {"content": describe_logprobs(choice.logprobs)} if self._has_logprobs else None
        return {"message": message, "logprobs": logprobs}

    def open(self, choices: Sequence[Choice]) -> Iterable[Json]:
        for choice in choices:
            yield from self.chunk(choice, {"delta": {"role": "assistant", "content": ""}})

    def write(self, choice: Choice, event: Event) -> Iterable[Json]:
        index = len(choice.of_kind("call")) - 1
        match event.kind, event.part.kind:
            case "begun", "call":
                delta: Json = {"tool_calls": [{"index": index, **_describe_call(event.part)}]}
            case "grown", "call":
                delta = {"tool_calls": [{"index": index, "function": {"arguments": event.text}}]}
            case "grown", "reasoning":
                delta = _reasoning(event.text)
            case "grown", "text":
                delta = {"content": event.text}
            case _:
                return ()
        logprobs = {"content": describe_logprobs(event.logprobs)} if event.logprobs else None
        return self.chunk(choice, {"delta": delta, "logprobs": logprobs})

    def finish(self, choice: Choice) -> Iterable[Json]:
        return self.chunk(choice, {"delta": {}}, is_last=True)


def _reasoning(text: str) -> Json:
    return {"reasoning": text, "reasoning_content": text} if text else {}  # tools disagree on it


def _describe_call(call: Part) -> Json:
    return to_openai(ToolCall(call.call_id, call.name, call.text))
