"""The Responses API's routes, and its requests."""

from typing import Literal

import msgspec
from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from edgespec._gateway.answer import Answer
from edgespec._gateway.apis.responses.items import to_turns
from edgespec._gateway.apis.responses.response_writer import ResponseWriter
from edgespec._gateway.apis.responses.store import ResponseStore, describe_missing
from edgespec._gateway.apis.responses.tools import Functions, Tool, flat_name
from edgespec._gateway.backend import Backend
from edgespec._gateway.parameters import Body, read_json
from edgespec._gateway.request import GatewayRequest, Json, to_chat
from edgespec_protocols.errors import RequestError

_REPEATED: Json = {
    **dict.fromkeys(["instructions", "previous_response_id", "max_output_tokens", "reasoning"]),
    **dict.fromkeys(["temperature", "top_p"]),
    "metadata": {},
    "parallel_tool_calls": True,
    "store": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}
"""The settings that a response repeats, with their defaults."""


def make_routes(backend: Backend) -> list[Route]:
    store = ResponseStore()

    async def create(request: Request) -> Answer:
        body = _ResponsesBody.parse(fields := await read_json(request))
        items, functions = body.to_items(store), Functions(body.tools)
        asked = body.to_request(items, functions)
        given = {name: fields[name] for name in _REPEATED if fields.get(name) is not None}
        settings = _REPEATED | given | {"model": (await backend.connect()).model}

        def keep(response: Json) -> None:
            if body.store:
                store.add(response, items)

        return Answer(backend, asked, ResponseWriter(settings, functions, keep))

    async def count_tokens(request: Request) -> Response:
        body = _ResponsesBody.parse(await read_json(request))
        asked = body.to_request(body.to_items(store), Functions(body.tools))
        count = len((await backend.tokenize(asked.prompts[0], asked.options)).prompt_ids)
        return JSONResponse({"object": "response.input_tokens", "input_tokens": count})

    async def stored(request: Request) -> Response:
        response_id = request.path_params["id"]
        if request.method != "DELETE" and (response := store.get(response_id)):
            return JSONResponse(response)
        if request.method == "DELETE" and store.remove(response_id):
            return JSONResponse({"id": response_id, "object": "response", "deleted": True})
        raise HTTPException(404, describe_missing(response_id))

    return [
        Route("/responses", create, methods=["POST"]),
        Route("/responses/input_tokens", count_tokens, methods=["POST"]),
        Route("/responses/{id}", stored, methods=["GET", "DELETE"]),
    ]


class _Format(Struct):
    """The `format` of a body's `text`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: Json | None = None

    def to_options(self) -> Json:
        if self.type == "json_schema" and self.schema is None:
            raise RequestError("text.format needs a schema. Add it there.")
        schema = self.schema if self.type == "json_schema" else {"type": "object"}
        return {} if self.type == "text" else {"json_schema": schema}


class _Text(Struct):
    """A body's `text`."""

    format: _Format | None = None


class _ToolChoice(Struct):
    """A `tool_choice` that forces one tool."""

    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class _ResponsesBody(Body, kw_only=True):
    """The body of a request to /v1/responses."""

    ignores_unknown = True

    input: str | list[Json] = []
    instructions: str = ""
    previous_response_id: str = ""
    store: bool = True
    text: _Text = msgspec.field(default_factory=_Text)
    tools: list[Tool] = []
    tool_choice: Literal["auto", "required", "none"] | _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    include: list[str] = []
    top_logprobs: int = 0
    stream_options: Json = {}

    def to_items(self, store: ResponseStore) -> list[Json]:
        """Return the whole chat, but for the instructions, which no later request inherits."""
        own = (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )
        earlier = store.chat_of(self.previous_response_id) if self.previous_response_id else []
        return [*earlier, *map(store.resolve, own)]

    def to_request(self, items: list[Json], functions: Functions) -> GatewayRequest:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if not (turns := [*system, *to_turns(items)]):
            raise RequestError("input is empty. Send some text, or at least one item.")
        options = self.options() | {"tools": functions.offered}
        return GatewayRequest(prompts=[to_chat(turns)], options=options, is_streamed=self.stream)

    def _translated(self) -> Json:
        choice = self.tool_choice
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return super()._translated() | {
            **(self.text.format or _Format()).to_options(),
            "tool_choice": choice
            if isinstance(choice, str)
            else flat_name(choice.name, choice.namespace),
            "parallel_tool_calls": self.parallel_tool_calls,
            "logprobs": self.top_logprobs if has_logprobs else None,
        }
