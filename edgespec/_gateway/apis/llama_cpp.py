"""llama.cpp's own routes, which editors use for completing code and for counting tokens."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from edgespec._gateway.answer import Answer
from edgespec._gateway.apis.chat import ChatBody
from edgespec._gateway.backend import Backend
from edgespec._gateway.events import Choice, Event
from edgespec._gateway.parameters import Body, convert, read_json
from edgespec._gateway.request import GatewayRequest, Json, RawPrompts, to_raw_prompts
from edgespec._gateway.writer import Writer, describe_logprobs
from edgespec._network.request import RawPrompt
from edgespec_protocols.errors import RequestError
from edgespec_protocols.wire.messages import MAX_INFILL_FILES, Count, Infill, Logprobs, Started

_NO_TOKENS = Started(0, (), 0)


def make_routes(backend: Backend) -> list[Route]:
    async def answer(body: _RawBody, prompts: Sequence[RawPrompt]) -> Answer:
        has_limits = body.n_indent > 0 or body.t_max_predict_ms > 0
        asked = GatewayRequest(
            prompts=prompts,
            options=body.options(),
            num_replies=body.n,
            is_streamed=body.stream,
            make_trim=partial(_LineLimits, body.n_indent, body.t_max_predict_ms)
            if has_limits
            else None,
        )
        return Answer(backend, asked, _RawWriter((await backend.connect()).model))

    async def complete(request: Request) -> Answer:
        body = _CompletionBody.parse(await read_json(request))
        return await answer(body, to_raw_prompts(body.prompt))

    async def infill(request: Request) -> Answer:
        body = _InfillBody.parse(await read_json(request))
        files = tuple((one.filename, one.text) for one in body.input_extra)
        around = Infill(body.input_suffix, files, body.prompt)
        return await answer(body, [RawPrompt(body.input_prefix, infill=around)])

    async def read_chat(fields: Json) -> Started:
        asked = ChatBody.parse(fields).to_request()
        return await backend.tokenize(asked.prompts[0], asked.options)

    async def read_raw(prompt: RawPrompt) -> Started:
        return await backend.tokenize(prompt) if prompt.text or prompt.ids else _NO_TOKENS

    async def apply_template(request: Request) -> Response:
        return JSONResponse({"prompt": (await read_chat(await read_json(request))).prompt_text})

    async def tokenize(request: Request) -> Response:
        fields = await read_json(request)
        body = convert(fields, _TokenizeBody)
        read = await (read_chat(fields) if "messages" in fields else read_raw(body.to_prompt()))
        tokens: Sequence[object] = read.prompt_ids
        if body.with_pieces:
            tokens = [*map(_describe_piece, read.prompt_ids, read.prompt_pieces)]
        limit = (await backend.connect()).context_length
        return JSONResponse({"tokens": tokens, "count": len(tokens), "max_model_len": limit})

    async def detokenize(request: Request) -> Response:
        body = convert(await read_json(request), _DetokenizeBody)
        pieces = (await read_raw(RawPrompt(ids=body.tokens))).prompt_pieces
        text = b"".join(pieces).decode(errors="replace")
        return JSONResponse({"content": text, "prompt": text})  # the second is vLLM's name

    return [
        Route("/completion", complete, methods=["POST"]),
        Route("/infill", infill, methods=["POST"]),
        Route("/apply-template", apply_template, methods=["POST"]),
        Route("/tokenize", tokenize, methods=["POST"]),
        Route("/detokenize", detokenize, methods=["POST"]),
    ]


class _TokenizeBody(Struct):
    """llama.cpp's `content`, or vLLM's `prompt`. Only vLLM adds the start token unless asked."""

    content: str | None = None
    add_special: bool = False
    prompt: str | None = None
    add_special_tokens: bool = True
    parse_special: bool = True
    with_pieces: bool = False

    def to_prompt(self) -> RawPrompt:
        if not self.parse_special:
            raise RequestError("The parameter 'parse_special' is not supported. Leave it out.")
        if self.prompt is not None:
            return RawPrompt(self.prompt, adds_start=self.add_special_tokens)
        if self.content is None:
            raise RequestError("There is nothing to tokenize. Send content, prompt or messages.")
        return RawPrompt(self.content, adds_start=self.add_special)


class _DetokenizeBody(Struct):
    """The body of a request to /detokenize."""

    tokens: tuple[Count, ...]


class _RawBody(Body, kw_only=True):
    """The fields of both routes that reply."""

    n: int = 1
    n_probs: int = 0
    n_indent: int = 0
    t_max_predict_ms: float = 0
    samplers: list[str] | None = None
    """Those that it leaves out are off. Their order is ours."""

    def _translated(self) -> Json:
        listed = self.samplers
        off = {} if listed is None else {k: v for k, v in _SAMPLERS_OFF.items() if k not in listed}
        return super()._translated() | off | {"logprobs": self.n_probs or None}


_SAMPLERS_OFF = {"top_k": 0, "top_p": 1, "min_p": 0}


class _CompletionBody(_RawBody, kw_only=True):
    """The body of a request to /completion."""

    prompt: RawPrompts


class _File(Struct):
    """One of `input_extra`."""

    text: str
    filename: str = "file"


class _InfillBody(_RawBody, kw_only=True):
    """The body of a request to /infill."""

    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[_File], Meta(max_length=MAX_INFILL_FILES)] = []
    prompt: str = ""


@dataclass(slots=True)
class _LineLimits:
    """Ends a reply at a line that is indented too little, or at a line end past its time."""

    min_indent: int
    max_ms: float
    _started: float | None = None
    _indent: int | None = None
    """That of a further line, for as long as it has nothing else."""

    def __call__(self, text: str) -> tuple[str, bool]:
        self._started = self._started or time.monotonic()
        is_late = 0 < self.max_ms < 1000 * (time.monotonic() - self._started)
        for index, char in enumerate(text):
            if char == "\n":
                if is_late:
                    return text[: index + 1], True
                self._indent = 0
            elif self._indent is not None and char != "\r":
                if char not in " \t" and self._indent < self.min_indent:
                    return text[:index], True
                self._indent = self._indent + 1 if char in " \t" else None
        return text, False


class _RawWriter(Writer):
    """Writes the responses of /completion and /infill."""

    def __init__(self, model: str) -> None:
        self._model = model

    def whole(self, choices: Sequence[Choice]) -> object:
        listed = [
            _content(one, one.text_of("text"), one.logprobs) | self._ending(one) for one in choices
        ]
        return listed if listed[1:] else listed[0]

    def write(self, choice: Choice, event: Event) -> Iterable[Json]:
        return [_content(choice, event.text, event.logprobs)] if event.text else ()

    def finish(self, choice: Choice) -> Iterable[Json]:
        return [_content(choice, "", ()) | self._ending(choice)]

    def _ending(self, choice: Choice) -> Json:
        stats, count = choice.stats, len(choice.token_ids)
        num_read = stats.prompt_tokens - stats.cached_tokens
        ended_by = "word" if choice.stop_string else "eos"
        return {
            "stop": True,
            "stop_type": "limit" if choice.finish_reason == "length" else ended_by,
            "stopping_word": choice.stop_string,
            "model": self._model,
            "truncated": False,
            "has_new_line": "\n" in choice.text_of("text"),
            "tokens": choice.token_ids,
            "tokens_predicted": count,
            "tokens_evaluated": stats.prompt_tokens,
            "tokens_cached": stats.cached_tokens,
            "timings": {
                "cache_n": stats.cached_tokens,
                "prompt_n": num_read,
                "prompt_ms": 1000 * stats.ttft_s,
                "prompt_per_second": stats.ttft_s and num_read / stats.ttft_s,
                "predicted_n": count,
                "predicted_ms": 1000 * stats.decode_s,
                "predicted_per_second": stats.tokens_per_s,
            },
        }


def _content(choice: Choice, text: str, logprobs: Sequence[Logprobs]) -> Json:
    chances = {"completion_probabilities": describe_logprobs(logprobs)} if logprobs else {}
    return {"index": choice.index, "content": text, "stop": False, **chances}


def _describe_piece(token: int, piece: bytes) -> Json:
    """A piece that is part of a character goes as its bytes."""
    text = piece.decode(errors="ignore")
    return {"id": token, "piece": text if text.encode() == piece else list(piece)}
