"""The gateway as an ASGI application: the routes of all APIs, behind the guard and the log."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from edgespec._api.client import AsyncClient
from edgespec._gateway.apis import chat, completions, llama_cpp, messages, ollama, status
from edgespec._gateway.apis.responses import routes as responses
from edgespec._gateway.backend import Backend
from edgespec._gateway.errors import Failure
from edgespec._gateway.guard import Guard
from edgespec._gateway.request_log import RequestLog
from edgespec_protocols.errors import EdgespecError

_APIS = (chat, completions, responses, messages, ollama, llama_cpp, status)


def make_app(
    client: AsyncClient,
    defaults: Mapping[str, Any],
    key: str | None = None,
    origins: Collection[str] = (),
    *,
    is_public: bool = False,
) -> ASGIApp:
    """`defaults` are the sampling options for requests that do not set them."""
    backend = Backend(client, defaults)
    return Starlette(
        routes=[route for api in _APIS for route in api.make_routes(backend)],
        middleware=[
            Middleware(RequestLog),
            Middleware(_WithoutVersion),
            Middleware(
                CORSMiddleware,
                allow_origins=list(origins),
                allow_methods=["GET", "POST", "DELETE"],
                allow_headers=["*"],
            ),
            Middleware(Guard, key, origins, is_public),
        ],
        exception_handlers=dict.fromkeys([EdgespecError, HTTPException, ClientDisconnect], _refuse),
    )


@dataclass(frozen=True, slots=True)
class _WithoutVersion:
    """Middleware that takes /v1 off a path. Some clients add it to a base URL, and some do not."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            path = re.sub(r"^(/+v1(?=/|$))*/*", "/", scope["path"].rstrip("/"))
            scope = {**scope, "path": path}
        await self.app(scope, receive, send)


async def _refuse(request: Request, error: Exception) -> Response:
    match error:
        case EdgespecError():
            failure = Failure.of(error)
        case HTTPException(detail="Not Found" | "Method Not Allowed"):
            path = request.scope["raw_path"].decode("latin-1")[:200]
            failure = Failure(
                error.status_code,
                f"There is no {request.method} {path}. To get a reply, POST to "
                "/v1/chat/completions, /v1/responses, /v1/messages or /api/chat.",
            )
        case HTTPException():
            failure = Failure(error.status_code, error.detail)
        case _:
            failure = Failure(400, "The request was cut short.")
    return failure.respond(request.scope)
