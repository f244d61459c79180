"""One line of log for each request, with its speed and its gain. It has no text of the chat's."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from edgespec._gateway.events import Choice, Usage

logger = logging.getLogger("edgespec")


@dataclass(slots=True)
class Entry:
    """What is known of one request."""

    status: int | None = None
    choices: Sequence[Choice] = ()
    problem: str = ""

    def __str__(self) -> str:
        facts = [str(self.status or "-")]
        if answered := [one.stats for one in self.choices if one.stats.verify_passes]:
            usage = Usage.of(*self.choices)
            facts.append(
                f"{usage.prompt} tokens in ({usage.cached} cached), "
                f"first after {answered[0].ttft_s:.2f} s, {usage.reply} out"
            )
        if timed := [stats for stats in answered if stats.decode_s and stats.verify_s]:
            speed = sum(one.reply_tokens - 1 for one in timed) / sum(one.decode_s for one in timed)
            gain = sum(one.plain_s for one in timed) / sum(one.verify_s for one in timed)
            facts.append(f"at {speed:.1f} tokens/s, {gain:.2f}x plain streaming")
        return " ".join([*facts, *self.problem.split()])


def entry_of(scope: Scope) -> Entry:
    entry: Entry = scope.setdefault("edgespec.entry", Entry())
    return entry


@dataclass(frozen=True, slots=True)
class RequestLog:
    """Middleware that logs a request's entry once it is over."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry = entry_of(scope)

        async def noting(message: Message) -> None:
            entry.status = message.get("status", entry.status)
            await send(message)

        try:
            await self.app(scope, receive, noting)
        finally:
            is_routine = entry.status == 200 and scope.get("path", "").endswith("/health")
            if scope["type"] == "http" and not is_routine:
                path = scope["raw_path"][:200].decode("latin-1")  # still escaped, so on one line
                logger.info("%s %s %s", scope["method"], path, entry)
