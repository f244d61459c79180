"""Ollama's API."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Literal, Self

import msgspec
from msgspec import Struct
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from edgespec._gateway.answer import Answer
from edgespec._gateway.apis.turn_fields import Call
from edgespec._gateway.backend import Backend
from edgespec._gateway.errors import Failure
from edgespec._gateway.events import Choice, Event, Part
from edgespec._gateway.parameters.body import Body
from edgespec._gateway.parameters.decoding import read_json
from edgespec._gateway.request import GatewayRequest, Json, ends_in_reply, to_call, to_chat
from edgespec._gateway.writer import Writer, describe_logprobs
from edgespec._network.request import Prompt, RawPrompt
from edgespec_protocols.errors import RequestError
from edgespec_protocols.wire.messages import Infill, Logprobs, Welcome

_VERSION = "0.13.0"
"""Of the API that we follow. Clients go by it to learn what they may send."""
_CAPABILITIES = {"thinking": "thinking", "infill": "insert"}
_FAMILY = "edgespec"


def make_routes(backend: Backend) -> list[Route]:
    started_at = _now()

    async def answer(request: Request, kind: type[_ChatBody | _GenerateBody]) -> Answer | Response:
        body = kind.parse(await read_json(request))
        prompt, options = body.to_prompt(), body.options()
        writer = _LineWriter((await backend.connect()).model, is_chat=kind is _ChatBody)
        if prompt is None:  # which asks to have the model loaded
            return JSONResponse(writer.line() | {"done": True, "done_reason": "load"})
        if not isinstance(prompt, RawPrompt):
            options["continue_final_message"] = ends_in_reply(prompt)
        asked = GatewayRequest(prompts=[prompt], options=options, is_streamed=body.stream)
        return Answer(backend, asked, writer)

    async def chat(request: Request) -> Answer | Response:
        return await answer(request, _ChatBody)

    async def generate(request: Request) -> Answer | Response:
        return await answer(request, _GenerateBody)

    async def tags(_: Request) -> Response:
        target = await backend.connect()
        model = {
            **dict.fromkeys(["name", "model"], target.model),
            "modified_at": started_at,
            "size": 0,  # it takes no room on this machine
            "digest": hashlib.sha256(target.fingerprint.encode()).hexdigest(),
            "details": _details(target),
            "context_length": target.context_length,
        }
        return JSONResponse({"models": [model]})

    async def show(_: Request) -> Response:
        return JSONResponse(_describe(await backend.connect()) | {"modified_at": started_at})

    async def version(_: Request) -> Response:
        return JSONResponse({"version": _VERSION})

    return [
        Route("/api/chat", chat, methods=["POST"]),
        Route("/api/generate", generate, methods=["POST"]),
        Route("/api/show", show, methods=["POST"]),
        Route("/api/tags", tags),
        Route("/api/ps", tags),
        Route("/api/version", version),
    ]


def _details(target: Welcome) -> Json:
    precision = target.placement.precision if target.placement else ""
    unknown = dict.fromkeys(["parent_model", "format", "parameter_size"], "")
    return {"family": _FAMILY, "families": [_FAMILY], "quantization_level": precision, **unknown}


def _describe(target: Welcome) -> Json:
    abilities = [theirs for ours, theirs in _CAPABILITIES.items() if ours in target.capabilities]
    length = target.context_length
    return {
        "capabilities": ["completion", "tools", *abilities],
        "details": _details(target),
        "model_info": {"general.architecture": _FAMILY, f"{_FAMILY}.context_length": length},
        "parameters": f"num_ctx {length}",
        # Older clients look in here to learn what a model can do.
        "template": "{{ .Tools }}{{ .Prompt }}" + "{{ .Suffix }}" * ("insert" in abilities),
    }


class _OllamaBody(Body, kw_only=True):
    """The fields of both routes that reply."""

    ignores_unknown = True

    stream: bool = True
    format: Literal["", "json"] | Json = ""
    logprobs: bool = False
    top_logprobs: int = 0

    @classmethod
    def parse(cls, fields: Json) -> Self:
        body = super().parse(fields)
        body.max_tokens = -1 if body.max_tokens == 0 else body.max_tokens  # no limit there
        return body

    def _translated(self) -> Json:
        schema = {"type": "object"} if self.format == "json" else self.format
        return super()._translated() | {
            "logprobs": self.top_logprobs if self.logprobs else None,
            **({"json_schema": schema} if schema else {}),
        }


class _Message(Struct):
    """One of a body's `messages`."""

    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[object] | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None
    tool_name: str | None = None


class _ChatBody(_OllamaBody, kw_only=True):
    """The body of a request to /api/chat."""

    messages: list[_Message] = []
    tools: list[Json] | None = None

    def to_prompt(self) -> Prompt | None:
        if any(message.images for message in self.messages):
            raise RequestError("Content of type 'images' is not supported. Send text.")
        return to_chat([*self._turns()]) if self.messages else None

    def _turns(self) -> Iterator[Json]:
        """A result with no id belongs to the first open call of its tool."""
        open_calls: dict[str, str] = {}
        for number, message in enumerate(self.messages):
            turn: Json = {"role": message.role.lower(), "content": message.content or ""}
            if message.tool_calls:
                calls = {
                    one.id or f"call_{number}_{index}": one.function
                    for index, one in enumerate(message.tool_calls)
                }
                turn["tool_calls"] = [
                    to_call(k, one.name, one.arguments) for k, one in calls.items()
                ]
                open_calls = {call_id: one.name for call_id, one in calls.items()}
            elif turn["role"] == "tool":
                own = (key for key, name in open_calls.items() if message.tool_name in (None, name))
                turn["tool_call_id"] = message.tool_call_id or next(own, "")
                open_calls.pop(turn["tool_call_id"], None)
            yield turn | {"reasoning": message.thinking}

    def _translated(self) -> Json:
        return super()._translated() | {"tools": self.tools}


class _GenerateBody(_OllamaBody, kw_only=True):
    """The body of a request to /api/generate."""

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False

    def to_prompt(self) -> Prompt | None:
        if self.suffix:
            return RawPrompt(self.prompt, infill=Infill(self.suffix))
        if not self.prompt:
            return None
        if self.raw:
            return RawPrompt(self.prompt)
        system = [{"role": "system", "content": self.system}] if self.system else []
        return to_chat([*system, {"role": "user", "content": self.prompt}])


class _LineWriter(Writer):
    """A stream is one JSON object on each line. A call goes as a whole, or not at all."""

    media_type = "application/x-ndjson"

    def __init__(self, model: str, *, is_chat: bool) -> None:
        self._model, self._is_chat = model, is_chat

    def line(
        self,
        text: str = "",
        reasoning: str = "",
        calls: Sequence[Json] = (),
        logprobs: Sequence[Logprobs] = (),
    ) -> Json:
        extras: Json = {"thinking": reasoning, "tool_calls": calls}
        said = {name: value for name, value in extras.items() if value}
        message = {"role": "assistant", "content": text, **said}
        return {
            "model": self._model,
            "created_at": _now(),
            **({"message": message} if self._is_chat else {"response": text, **said}),
            **({"logprobs": describe_logprobs(logprobs)} if logprobs else {}),
            "done": False,
        }

    def whole(self, choices: Sequence[Choice]) -> Json:
        (choice,) = choices
        calls = _describe_calls(choice, choice.of_kind("call"))
        texts = choice.text_of("text"), choice.text_of("reasoning")
        return self.line(*texts, calls, choice.logprobs) | _ending(choice)

    def write(self, choice: Choice, event: Event) -> Iterable[Json]:
        match event.kind, event.part.kind:
            case "grown", "text":
                yield self.line(event.text, logprobs=event.logprobs)
            case "grown", "reasoning":
                yield self.line(reasoning=event.text)
            case "ended", "call" if calls := _describe_calls(choice, [event.part]):
                yield self.line(calls=calls)

    def finish(self, choice: Choice) -> Iterable[Json]:
        return [self.line() | _ending(choice)]

    def fail(self, failure: Failure) -> Iterable[Json]:
        return [failure.for_ollama()]

    def heartbeat(self) -> bytes:
        return self.frame(self.line())

    def frame(self, data: Json) -> bytes:
        return msgspec.json.encode(data) + b"\n"


def _describe_calls(choice: Choice, calls: Iterable[Part]) -> list[Json]:
    index_of = choice.of_kind("call").index
    return [
        {
            "id": one.call_id,
            "function": {"index": index_of(one), "name": one.name, "arguments": arguments},
        }
        for one in calls
        if (arguments := one.arguments) is not None
    ]


def _ending(choice: Choice) -> Json:
    prefill_ns, decode_ns = (round(1e9 * s) for s in (choice.stats.ttft_s, choice.stats.decode_s))
    return {
        "done": True,
        "done_reason": "length" if choice.finish_reason == "length" else "stop",
        "total_duration": prefill_ns + decode_ns,
        "load_duration": 0,
        "prompt_eval_count": choice.stats.prompt_tokens,
        "prompt_eval_duration": prefill_ns,
        "eval_count": len(choice.token_ids),
        "eval_duration": max(decode_ns, 1),  # clients divide by it
    }


def _now() -> str:
    return datetime.now(UTC).isoformat()
