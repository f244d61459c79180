"""Who may use the gateway.

Any web page can send requests to loopback, and can read the answers if it points its own name
there. The first shows in the Origin header, and the second in Host.
"""

import hmac
import re
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from edgespec._gateway.errors import error_response

_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Guard:
    """Middleware that turns a request away unless its key, host and origin are allowed."""

    app: ASGIApp
    key: str | None
    origins: Collection[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refuse(Headers(scope=scope)) if scope["type"] == "http" else None
        await (refusal or self.app)(scope, receive, send)

    def _refuse(self, headers: Headers) -> Response | None:
        if not _LOOPBACK.fullmatch(headers.get("host", "")):
            return error_response(403, "The gateway answers only as localhost or 127.0.0.1.")
        if (origin := headers.get("origin")) is not None and origin not in self.origins:
            return error_response(
                403, f"Pages from {origin} may not use the gateway. Admit them with --allow-origin."
            )
        scheme, _, offered = headers.get("authorization", "").partition(" ")
        if self.key and not (
            scheme.lower() == "bearer"
            and hmac.compare_digest(offered.encode("latin-1"), self.key.encode())
        ):
            return error_response(401, "The API key is wrong or missing. Send the gateway's --key.")
        return None
