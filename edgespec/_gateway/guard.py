"""Who may use the gateway.

Any web page can send requests to it, and can read the answers if it points its own name there. The
first shows in the Origin header, and the second in Host. Beyond loopback the gateway cannot know
its own names, so there the key keeps such a page out.
"""

import hmac
import re
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from edgespec._gateway.errors import Failure

_LOOPBACK = re.compile(r"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Guard:
    """Middleware that turns a request away unless its key, host and origin are allowed."""

    app: ASGIApp
    key: str | None
    origins: Collection[str]
    is_public: bool

    def __post_init__(self) -> None:
        assert self.key or not self.is_public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refuse(scope) if scope["type"] == "http" else None
        await (refusal.respond(scope) if refusal else self.app)(scope, receive, send)

    def _refuse(self, scope: Scope) -> Failure | None:
        headers = Headers(scope=scope)
        if not (self.is_public or _LOOPBACK.fullmatch(headers.get("host", ""))):
            return Failure(
                403,
                "The gateway answers only as localhost or 127.0.0.1. To reach it by another name, "
                "as from a container, start it with --host and --key.",
            )
        if (origin := headers.get("origin")) is not None and origin not in self.origins:
            return Failure(
                403, f"Pages from {origin} may not use the gateway. Admit them with --allow-origin."
            )
        if scope["path"] != "/health" and not self._has_key(headers):
            return Failure(401, "The API key is wrong or missing. Send the gateway's --key.")
        return None

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offers = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        return not self.key or any(
            hmac.compare_digest(offer.encode("latin-1"), self.key.encode()) for offer in offers
        )
