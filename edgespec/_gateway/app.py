"""The gateway's routes, as an ASGI application."""

import time
from collections.abc import AsyncIterator, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from edgespec._api.client import AsyncClient
from edgespec._api.reply import Chunk
from edgespec._api.stream import AsyncStream
from edgespec._gateway.errors import error_body, error_response, status_of
from edgespec._gateway.guard import Guard
from edgespec._gateway.requests import Body, ChatBody, TextBody, parse
from edgespec._gateway.responses import ChatWriter, Json, TextWriter, Writer
from edgespec_protocols.errors import EdgespecError
from edgespec_protocols.tasks import spawn
from edgespec_protocols.wire.codec import MAX_PAYLOAD_BYTES

_COMPLETION_TOKENS = 16  # OpenAI's default; raw text seldom comes to an end by itself


def make_app(
    client: AsyncClient,
    defaults: Mapping[str, Any],
    key: str | None = None,
    origins: Collection[str] = (),
) -> ASGIApp:
    """`defaults` are the sampling options for requests that do not set them."""
    created = int(time.time())

    async def describe_model() -> Json:
        await client.connect()
        return {
            "id": client.model,
            "object": "model",
            "created": created,
            "owned_by": "edgespec",
            "max_model_len": client.context_length,
        }

    async def models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": [await describe_model()]})

    async def model(_: Request) -> Response:
        return JSONResponse(await describe_model())

    async def chat(request: Request) -> ASGIApp:
        body = parse(await _read(request), ChatBody)
        await client.connect()
        stream = client.stream(body.chat(), **{**defaults, **body.options()})
        return _Answer(body, stream, ChatWriter(client.model))

    async def apply_template(request: Request) -> Response:
        body = parse(await _read(request), ChatBody)
        await client.connect()
        prompt = await client._render(body.chat(), **{**defaults, **body.options()})
        return JSONResponse({"prompt": prompt})

    async def complete(request: Request) -> ASGIApp:
        body = parse(await _read(request), TextBody)
        options: dict[str, Any] = {"max_tokens": _COMPLETION_TOKENS, **defaults, **body.options()}
        await client.connect()
        stream = client.stream_completion(body.text(), **options)
        return _Answer(body, stream, TextWriter(client.model))

    return Starlette(
        routes=[
            Route("/v1/chat/completions", chat, methods=["POST"]),
            Route("/v1/completions", complete, methods=["POST"]),
            Route("/apply-template", apply_template, methods=["POST"]),
            Route("/v1/models", models),
            Route("/v1/models/{name:path}", model),
        ],
        middleware=[
            Middleware(
                CORSMiddleware,
                allow_origins=list(origins),
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
            ),
            Middleware(Guard, key, origins),
        ],
        exception_handlers=dict.fromkeys([EdgespecError, HTTPException, ClientDisconnect], _refuse),
    )


@dataclass(frozen=True, slots=True)
class _Answer:
    """Sends a reply, and cancels it as soon as its reader has left."""

    body: Body
    stream: AsyncStream
    writer: Writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = spawn(self._cancel_on_disconnect(receive), lambda _: self.stream.cancel())
        try:
            async with self.stream:
                await (await self._respond())(scope, receive, send)
        finally:
            watcher.cancel()

    async def _respond(self) -> Response:
        chunks = aiter(self.stream)
        if self.body.stream:
            # The status waits for the first token, so that a refusal is not sent as a 200.
            events = self._events(await anext(chunks, None), chunks)
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(events, headers=headers, media_type="text/event-stream")
        async for _ in chunks:
            pass
        whole = msgspec.json.encode(self.writer.whole(self.stream.reply))
        return Response(whole, media_type="application/json")

    async def _events(
        self, chunk: Chunk | None, chunks: AsyncIterator[Chunk]
    ) -> AsyncIterator[bytes]:
        writer, reply = self.writer, self.stream.reply
        yield _event(writer.delta(Chunk("")))
        try:
            while chunk:
                yield _event(writer.delta(chunk))
                chunk = await anext(chunks, None)
        except EdgespecError as error:  # a stream that just ended would pass for a whole reply
            yield _event(error_body(status_of(error), str(error)))
            return
        yield _event(writer.delta(Chunk(""), reply.finish_reason))
        if self.body.stream_options.include_usage:
            yield _event(writer.usage(reply))
        yield b"data: [DONE]\n\n"

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.stream.cancel()


async def _read(request: Request) -> bytes:
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > MAX_PAYLOAD_BYTES:
            raise HTTPException(413, f"The request is over {MAX_PAYLOAD_BYTES} bytes. Shorten it.")
    return bytes(data)


def _event(data: Json) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


async def _refuse(request: Request, error: Exception) -> Response:
    match error:
        case EdgespecError():
            return error_response(status_of(error), str(error))
        case HTTPException(status_code=404 | 405):
            return error_response(
                error.status_code,
                f"There is no {request.method} {request.url.path}. Use POST /v1/chat/completions, "
                "POST /v1/completions, POST /apply-template or GET /v1/models.",
            )
        case HTTPException():
            return error_response(error.status_code, error.detail)
    return error_response(400, "The request was cut short.")
