"""Errors in each API's shape, with the codes and the words that its clients act on."""

from dataclasses import dataclass
from http import HTTPStatus
from typing import Self

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Scope

from edgespec._gateway.request import Json
from edgespec._gateway.request_log import entry_of
from edgespec_protocols.errors import BusyError, EdgespecError, Overflow, RequestError

_SHARED_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _SHARED_TYPES | {404: "not_found_error", 413: "request_too_large"}
_OPENAI_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


class CodedError(RequestError):
    """A refusal for which OpenAI has a code."""

    def __init__(self, message: str, openai_code: str, parameter: str) -> None:
        super().__init__(message)
        self.openai_code, self.parameter = openai_code, parameter


@dataclass(frozen=True, slots=True)
class Failure:
    """Why a request got no whole response."""

    status: int
    message: str
    overflow: Overflow | None = None
    openai_code: str | None = None
    parameter: str | None = None

    @classmethod
    def of(cls, error: EdgespecError) -> Self:
        # The message may quote the request, whose text need not be valid Unicode.
        message = str(error).encode(errors="replace").decode()
        if isinstance(error, CodedError):
            return cls(HTTPStatus.BAD_REQUEST, message, None, error.openai_code, error.parameter)
        if isinstance(error, RequestError):
            return cls(HTTPStatus.BAD_REQUEST, message, error.overflow)
        is_busy = isinstance(error, BusyError)
        return cls(HTTPStatus.TOO_MANY_REQUESTS if is_busy else HTTPStatus.BAD_GATEWAY, message)

    def respond(self, scope: Scope) -> JSONResponse:
        """Return the response in the shape of the API that was asked."""
        entry_of(scope).problem = self.message
        if scope["path"].startswith("/api/"):
            return JSONResponse(self.for_ollama(), self.status)
        is_anthropic = scope["path"].startswith("/messages") or is_from_anthropic(scope)
        return JSONResponse(
            self.for_anthropic() if is_anthropic else self.for_openai(), self.status
        )

    def for_openai(self) -> Json:
        default = "invalid_request_error" if self.status < 500 else "server_error"
        error: Json = {
            "message": self.message,
            "type": _SHARED_TYPES.get(self.status, default),
            "param": self.parameter,
            "code": self.openai_code or _OPENAI_CODES.get(self.status),
        }
        if self.overflow:  # LiteLLM, and so aider, goes by these words. The counts are llama.cpp's
            count, limit = self.overflow
            message = f"This model's maximum context length is {limit} tokens. {self.message}"
            error |= {"message": message, "code": "context_length_exceeded"}
            error |= {"n_prompt_tokens": count, "n_ctx": limit}
        return {"error": error}

    def for_anthropic(self) -> Json:
        message = self.message
        if self.overflow:  # Claude Code goes by these words, and reads the counts from them
            count, limit = self.overflow
            counts = f": {count} tokens > {limit - 1} maximum" if count else ""
            message = f"prompt is too long{counts}. {message}"
        default = "invalid_request_error" if self.status < 500 else "api_error"
        error = {"type": _ANTHROPIC_TYPES.get(self.status, default), "message": message}
        return {"type": "error", "error": error}

    def for_ollama(self) -> Json:
        lead = "the input length exceeds the context length. " if self.overflow else ""
        return {"error": lead + self.message}


def is_from_anthropic(scope: Scope) -> bool:
    return "anthropic-version" in Headers(scope=scope)
