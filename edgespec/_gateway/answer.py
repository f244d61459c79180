"""Sending a request's replies over HTTP: when the status goes, and what fills a silence."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import msgspec
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from edgespec._gateway.backend import Backend
from edgespec._gateway.errors import Failure
from edgespec._gateway.generation import Generation, Step
from edgespec._gateway.request import GatewayRequest, Json
from edgespec._gateway.request_log import entry_of
from edgespec._gateway.writer import Writer
from edgespec_protocols.errors import EdgespecError
from edgespec_protocols.tasks import spawn

HEARTBEAT_S = 2.0
"""The longest silence once the status has gone."""
WHOLE_PREFILL_S = 5.0
"""After this much prefill, a response that is not streamed gets its status too."""
REFUSAL_S = 12.0
"""A request that the verifier has not begun on by now is in its queue, and will not be refused."""
_POLL_S = 0.25
_JSON = "application/json"
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # the last, for nginx


@dataclass(slots=True)
class Answer:
    """An ASGI response that runs a request, and cancels it as soon as its reader has left.

    The status waits for the first token, so that a refusal is not sent as a 200. But a prefill may
    take longer than a client waits for a byte. The status then goes ahead, and heartbeats follow.
    """

    backend: Backend
    request: GatewayRequest
    writer: Writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation, entry = Generation(self.backend, self.request), entry_of(scope)
        entry.choices = generation.choices
        watcher = spawn(_fail_on_disconnect(receive, generation), generation.fail)
        body = _Body(send)
        try:
            first = await self._wait_for_token(generation)
            if self.request.is_streamed:
                await self._send_stream(generation, first, body)
            else:
                await self._send_whole(generation, first, body)
        except _ReaderLeftError:
            entry.problem = "Its reader left."
        except EdgespecError as error:
            if body.sent_at is None:
                raise
            entry.problem, failure = str(error), Failure.of(error)
            if self.request.is_streamed:
                await body.end(self._frames(self.writer.fail(failure)))
            else:  # left unfinished, since a client takes any whole body after a 200 for a reply
                await body.add(msgspec.json.encode(failure.for_openai()))
        finally:
            generation.cancel()
            watcher.cancel()

    async def _wait_for_token(self, generation: Generation) -> Step | None:
        """Return None if the status can wait no longer."""
        started = time.monotonic()
        prefill_s = HEARTBEAT_S if self.request.is_streamed else WHOLE_PREFILL_S
        while time.monotonic() - started < (prefill_s if generation.is_accepted else REFUSAL_S):
            if step := await generation.next_step(_POLL_S):
                return step
        return None

    async def _send_stream(self, generation: Generation, step: Step | None, body: "_Body") -> None:
        writer = self.writer
        await body.begin(writer.media_type)
        await body.add(self._frames(writer.open(generation.choices)))
        while True:
            if frames := b"".join(self._write(step) if step else ()):
                await body.add(frames)
            elif body.is_idle:
                await body.add(writer.heartbeat())
            if generation.is_finished:
                return await body.end(writer.close(generation.choices))
            step = await generation.next_step(_POLL_S)

    async def _send_whole(self, generation: Generation, step: Step | None, body: "_Body") -> None:
        if step is None:
            await body.begin(_JSON)
        while True:
            for _ in step.events() if step else ():
                pass
            if generation.is_finished:
                break
            if body.is_idle:
                await body.add(b" ")  # JSON may begin with any amount of white space
            step = await generation.next_step(_POLL_S)
        whole = msgspec.json.encode(self.writer.whole(generation.choices))
        if body.sent_at is None:
            await body.begin(_JSON, len(whole))
        await body.end(whole)

    def _write(self, step: Step) -> Iterator[bytes]:
        for event in step.events():
            yield self._frames(self.writer.write(step.choice, event))
        if step.reason:
            yield self._frames(self.writer.finish(step.choice))

    def _frames(self, items: Iterable[Json]) -> bytes:
        return b"".join(map(self.writer.frame, items))


@dataclass(slots=True)
class _Body:
    """The response as it goes out."""

    send: Send
    sent_at: float | None = None
    """None until the status has gone."""

    @property
    def is_idle(self) -> bool:
        return self.sent_at is not None and time.monotonic() - self.sent_at >= HEARTBEAT_S

    async def begin(self, media_type: str, length: int | None = None) -> None:
        headers = _STREAM_HEADERS if length is None else {"Content-Length": str(length)}
        raw = Headers({"Content-Type": media_type, **headers}).raw
        self.sent_at = time.monotonic()
        await self.send({"type": "http.response.start", "status": 200, "headers": raw})

    async def add(self, data: bytes) -> None:
        self.sent_at = time.monotonic()
        await self.send({"type": "http.response.body", "body": data, "more_body": True})

    async def end(self, data: bytes) -> None:
        await self.send({"type": "http.response.body", "body": data})


class _ReaderLeftError(EdgespecError):
    """The HTTP connection has closed."""


async def _fail_on_disconnect(receive: Receive, generation: Generation) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    generation.fail(_ReaderLeftError())
