"""The tools of MCP servers."""

import asyncio
import json
import tempfile
from collections.abc import Mapping
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, TextIO

import httpx2
import mcp
import msgspec
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from edgespec._tools.tool import Tool, ToolFailedError, ToolLostError
from edgespec_protocols.errors import LinkError, RequestError
from edgespec_protocols.tasks import report_failure
from edgespec_protocols.tools import ToolSpec

_CONNECT_S = 60  # its command may first have to fetch it


class _Entry(msgspec.Struct):
    """One server, as the `mcpServers` files of other programs have it."""

    command: str = ""
    args: list[str] = []
    env: dict[str, str] | None = None
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = {}


class McpServer:
    """It lives on the loop that opens it, and any loop may call its tools."""

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        try:
            self._entry = msgspec.convert(settings, _Entry)
        except msgspec.ValidationError as error:
            raise RequestError(f"The MCP server {name!r} has a bad setting: {error}.") from None
        if bool(self._entry.command) == bool(self._entry.url):
            raise RequestError(f"The MCP server {name!r} needs either a command or a url.")
        self._name = name
        self._closing = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def open(self) -> list[Tool]:
        """Raises `LinkError`."""
        self._loop = asyncio.get_running_loop()
        listed: asyncio.Future[list[Tool]] = self._loop.create_future()
        # Its log must not reach our terminal, but may say why it did not start.
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            task = self._task = asyncio.create_task(self._serve(listed, log))  # noqa: TID251
            either: list[asyncio.Future[Any]] = [listed, task]
            await asyncio.wait(either, timeout=_CONNECT_S, return_when=asyncio.FIRST_COMPLETED)
            if listed.done():  # from now on, nobody waits for the task
                report_failure(task, lambda _: self._closing.set())
                return listed.result()
            cause = (
                _first_cause(task.exception()) if task.done() else f"no answer in {_CONNECT_S} s"
            )
            log.seek(0)
            last_words = log.read().strip().rpartition("\n")[2][:300]
        raise LinkError(
            f"The MCP server {self._name!r} did not start: {last_words or cause}. "
            "Check its command or url."
        )

    async def close(self) -> None:
        if self._task:
            self._closing.set()
            if not hasattr(self, "_client"):
                self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)

    async def _serve(self, listed: asyncio.Future[list[Tool]], log: TextIO) -> None:
        """The library's contexts must end in the task in which they began."""
        entry = self._entry
        async with AsyncExitStack() as stack:
            if entry.url:
                http = httpx2.AsyncClient(headers=entry.headers, timeout=None)
                transport: Any = streamable_http_client(
                    entry.url,
                    http_client=await stack.enter_async_context(http),
                    keep_open_on_network_error=True,
                )
            else:
                start = mcp.StdioServerParameters(
                    command=entry.command, args=entry.args, env=entry.env, cwd=entry.cwd
                )
                transport = stdio_client(start, log)
            client = await stack.enter_async_context(mcp.Client(transport))
            pages = [await client.list_tools()]
            while cursor := pages[-1].next_cursor:
                pages.append(await client.list_tools(cursor=cursor))
            specs = [
                ToolSpec(one.name, one.description or "", one.input_schema)
                for page in pages
                for one in page.tools
            ]
            self._client = client
            listed.set_result([Tool(spec, partial(self._call, spec.name)) for spec in specs])
            await self._closing.wait()

    async def _call(self, name: str, arguments: dict[str, Any]) -> str:
        if self._closing.is_set():
            raise ToolFailedError("its server has been closed")
        call = asyncio.run_coroutine_threadsafe(self._client.call_tool(name, arguments), self._loop)
        try:
            result = await asyncio.wrap_future(call)
        except Exception as error:
            raise ToolLostError(_first_cause(error)) from None
        text = "\n".join(map(_text_of, result.content))
        if result.is_error:
            raise ToolFailedError(text)
        return text if result.content else json.dumps(result.structured_content, ensure_ascii=False)


def _text_of(block: Any) -> str:
    return getattr(getattr(block, "resource", block), "text", f"[{block.type}, which is not text]")


def _first_cause(error: BaseException | None) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__
