"""`edgespec gateway`: OpenAI's API on loopback."""

import asyncio
import os
import socket
from argparse import Namespace
from typing import Any

import uvicorn

from edgespec import AsyncClient, RequestError
from edgespec._gateway.app import make_app
from edgespec_tui.commands import client_setup
from edgespec_tui.output.terminal import say


def main(args: Namespace) -> None:
    options = client_setup.read_options(args)
    try:  # before the models load; early requests then wait for them
        listener = socket.create_server(("127.0.0.1", args.port))
    except OSError as error:
        raise RequestError(
            f"Cannot listen on port {args.port}: {os.strerror(error.errno or 0)}. "
            "Choose another --port."
        ) from None
    with listener:
        asyncio.run(_serve(args, options, listener))


async def _serve(args: Namespace, options: dict[str, Any], listener: socket.socket) -> None:
    with client_setup.connecting(args) as progress:
        client = AsyncClient(
            **client_setup.client_arguments(args), progress=progress, confirm=progress.confirm
        )
        await client.connect()
    try:
        client_setup.report_no_drafts(client.draft_problem)
        origins = [origin.rstrip("/") for origin in args.allow_origin or ()]
        app = make_app(client, options, args.key, origins)
        say(f"Serving {client.model} on http://127.0.0.1:{listener.getsockname()[1]}/v1")
        config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=5)
        await uvicorn.Server(config).serve([listener])
    finally:
        await client.close()
