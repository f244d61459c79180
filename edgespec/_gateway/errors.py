"""Errors in OpenAI's shape."""

from http import HTTPStatus
from typing import Any

from starlette.responses import JSONResponse

from edgespec_protocols.errors import BusyError, EdgespecError, RequestError


def status_of(error: EdgespecError) -> int:
    if isinstance(error, RequestError):
        return HTTPStatus.BAD_REQUEST
    return HTTPStatus.TOO_MANY_REQUESTS if isinstance(error, BusyError) else HTTPStatus.BAD_GATEWAY


def error_body(status: int, message: str) -> dict[str, Any]:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = kinds.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


def error_response(status: int, message: str) -> JSONResponse:
    # The message may quote the request, whose text need not be valid Unicode.
    return JSONResponse(error_body(status, message.encode(errors="replace").decode()), status)
