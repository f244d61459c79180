"""`edgespec gateway`: the APIs that editors and agents speak, in front of a client."""

import asyncio
import ipaddress
import logging
import os
import socket
from argparse import Namespace
from typing import Any

import uvicorn

from edgespec import AsyncClient, RequestError
from edgespec._gateway.app import make_app
from edgespec_tui.commands import client_setup
from edgespec_tui.output.terminal import Notices, say


def main(args: Namespace) -> None:
    options = client_setup.read_options(args)
    with _listen(args) as listener:  # before the models load; early requests then wait for them
        asyncio.run(_serve(args, options, listener))


def _listen(args: Namespace) -> socket.socket:
    try:
        found = socket.getaddrinfo(args.host or None, args.port, flags=socket.AI_PASSIVE)
        family, *_, address = min(found, key=lambda one: one[0] != socket.AF_INET)
        if not (args.key or _is_loopback(str(address[0]))):
            raise RequestError(
                f"On {args.host!r}, anyone who reaches this machine could use the model. Add --key."
            )
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        raise RequestError(
            f"Cannot listen on port {args.port} of {args.host!r}: "
            f"{os.strerror(number) if number > 0 else error}. Choose another --port or --host."
        ) from None


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


async def _serve(args: Namespace, options: dict[str, Any], listener: socket.socket) -> None:
    with client_setup.connecting(args) as progress:
        client = AsyncClient(
            **client_setup.client_arguments(args), progress=progress, confirm=progress.confirm
        )
        await client.connect()
    try:
        client_setup.report_no_drafts(client.draft_problem)
        logging.getLogger("edgespec").handlers = [Notices("%(asctime)s %(message)s")]
        host, port, *_ = listener.getsockname()
        origins = [origin.rstrip("/") for origin in args.allow_origin or ()]
        app = make_app(client, options, args.key, origins, is_public=not _is_loopback(host))
        say(f"Serving {client.model} on http://{f'[{host}]' if ':' in host else host}:{port}/v1")
        config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=5)
        await uvicorn.Server(config).serve([listener])
    finally:
        await client.close()
