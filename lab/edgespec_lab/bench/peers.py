"""Another server as a rival: anything with OpenAI's API, over the same emulated link."""

import asyncio
import http.client
import json
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import SplitResult, unquote, urlsplit

from edgespec import Reply
from edgespec_lab.link.relay import relay
from edgespec_lab.link.shape import LinkShape
from edgespec_protocols.errors import RequestError, VerifierError
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.wire.messages import ChatMessage

_TIMEOUT_S = 600  # a prefill on a CPU is silent for minutes
_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True, slots=True)
class Peer:
    """A rival server, as `--peer` names it."""

    name: str
    url: SplitResult = field(repr=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `NAME=http://[KEY@]HOST:PORT/v1[#MODEL]`, or raise `RequestError`."""
        name, _, rest = text.partition("=")
        try:
            url = urlsplit(rest)
            is_fit = bool(name and url.scheme in _PORTS and url.hostname) and url.port != 0
        except ValueError:
            is_fit = False
        if not is_fit:
            raise RequestError("A peer is a name and a URL, as in llama=http://127.0.0.1:8080/v1.")
        return cls(name, url)

    async def ask(self, chat: list[ChatMessage], options: Options, shape: LinkShape) -> Reply:
        """The reply has its text, its length and its times. Raises `VerifierError`."""
        host, port = self.url.hostname or "", self.url.port or _PORTS[self.url.scheme]
        async with relay(port, shape, options.seed, host) as near_port:
            try:
                return await asyncio.to_thread(self._stream, near_port, chat, options)
            except (
                OSError,
                http.client.HTTPException,
                ValueError,
                LookupError,
                AttributeError,
                TypeError,
            ) as error:
                raise VerifierError(
                    f"The peer {self.name} gave no whole reply ({error}). Check that it serves "
                    f"OpenAI's API on {host}:{port}, and run again to resume."
                ) from None

    def _stream(self, port: int, chat: list[ChatMessage], options: Options) -> Reply:
        body: dict[str, Any] = {
            "model": unquote(self.url.fragment) or self._only_model(port),
            "messages": [{"role": one.role, "content": one.content} for one in chat],
            **{name: getattr(options, name) for name in ("temperature", "seed", "max_tokens")},
            "top_p": 1,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if options.json_schema:
            schema = {"name": "reply", "schema": json.loads(options.json_schema)}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        reply, started = Reply(options.seed), time.perf_counter()
        with self._request(port, "chat/completions", body) as response:
            for line in response:
                if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                    _count_event(reply, json.loads(line[5:]), time.perf_counter() - started)
        if not reply.stats.reply_tokens:
            raise ValueError("its stream had no count of tokens")
        return reply

    def _only_model(self, port: int) -> str:
        with self._request(port, "models") as response:
            first, *others = [one["id"] for one in json.load(response)["data"]]
        if others:
            raise RequestError(
                f"The peer {self.name} has several models. Name one after its URL, as in #{first}."
            )
        return str(first)

    @contextmanager
    def _request(
        self, port: int, route: str, body: dict[str, Any] | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        url, headers = self.url, {"Content-Type": "application/json"}
        if url.username:
            headers["Authorization"] = f"Bearer {unquote(url.username)}"
        with closing(http.client.HTTPConnection(url.netloc.rpartition("@")[2])) as connection:
            connection.sock = socket.create_connection(("127.0.0.1", port), _TIMEOUT_S)
            if url.scheme == "https":
                context = ssl.create_default_context()
                connection.sock = context.wrap_socket(connection.sock, server_hostname=url.hostname)
            path = f"{url.path.rstrip('/') or '/v1'}/{route}"
            method, data = ("POST", json.dumps(body)) if body else ("GET", None)
            connection.request(method, path, data, headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    raise ValueError(f"{path} answered with status {response.status}")
                yield response


def _count_event(reply: Reply, event: dict[str, Any], elapsed_s: float) -> None:
    stats = reply.stats
    if "error" in event:
        raise ValueError(f"it sent the error {event['error']!r:.200}")
    if usage := event.get("usage"):
        stats.prompt_tokens, stats.reply_tokens = usage["prompt_tokens"], usage["completion_tokens"]
    for choice in event.get("choices") or ():
        delta = choice.get("delta") or {}
        reply.text += delta.get("content") or ""
        has_text = any(delta.get(name) for name in ("content", "reasoning_content", "reasoning"))
        if has_text or choice.get("finish_reason"):  # an end token has no text, but takes its pass
            stats.ttft_s = stats.ttft_s or elapsed_s
            stats.decode_s = elapsed_s - stats.ttft_s
