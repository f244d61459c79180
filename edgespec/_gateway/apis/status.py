"""The routes that say whether the gateway works, and what it serves."""

import time
from datetime import UTC, datetime

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from edgespec._gateway.backend import Backend
from edgespec._gateway.errors import Failure, is_from_anthropic
from edgespec._gateway.request import Json
from edgespec._gateway.request_log import entry_of
from edgespec_protocols.errors import EdgespecError


def make_routes(backend: Backend) -> list[Route]:
    created = int(time.time())

    async def describe(request: Request) -> Json:
        target = await backend.connect()
        if is_from_anthropic(request.scope):
            return {
                "id": target.model,
                "type": "model",
                "display_name": target.model,
                "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
                "lifecycle": "active",
                "max_input_tokens": target.context_length,
            }
        return {
            "id": target.model,
            "object": "model",
            "created": created,
            "owned_by": "edgespec",
            "max_model_len": target.context_length,
        }

    async def models(request: Request) -> Response:
        only = await describe(request)
        page = {"first_id": only["id"], "last_id": only["id"], "has_more": False}
        return JSONResponse({"object": "list", "data": [only], **page})

    async def model(request: Request) -> Response:
        return JSONResponse(await describe(request))

    async def health(request: Request) -> Response:
        try:
            await backend.check()
        except EdgespecError as error:  # this route needs no key, so only the log has the address
            failure = Failure(503, "The verifier cannot be reached. The gateway's log says why.")
            response = failure.respond(request.scope)
            entry_of(request.scope).problem = str(error)
            return response
        return JSONResponse({"status": "ok"})

    async def root(request: Request) -> Response:
        if "upgrade" in request.headers:  # our own client knows a gateway by its error
            raise HTTPException(404)
        return PlainTextResponse("edgespec's gateway is running\n")

    return [
        Route("/", root),
        Route("/health", health),
        Route("/models", models),
        Route("/models/{name:path}", model),
    ]
