"""The listening socket: WebSocket connections and `GET /health`, on one port."""

import asyncio
import hmac
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from http import HTTPStatus

from websockets.asyncio.server import Server, ServerConnection, serve
from websockets.frames import CloseCode
from websockets.http11 import Request, Response

from edgespec_protocols.codec import MAX_FRAME_BYTES
from edgespec_protocols.errors import VerifierError
from edgespec_server.peer import Peer
from edgespec_server.verifier import Verifier
from edgespec_server.worker import ThreadWorker, Worker

_WATCH_INTERVAL_S = 1


@asynccontextmanager
async def listen(
    verifier: Verifier,
    host: str,
    port: int,
    api_key: str | None = None,
    start_worker: Callable[[Verifier], Worker] = ThreadWorker,
) -> AsyncIterator[int]:
    """Serve while the context lasts. Yields the port, which the system picks if `port` is 0."""
    worker, sessions = start_worker(verifier), dict[bytes, Peer]()
    try:
        try:
            server = await serve(
                lambda socket: Peer(socket, worker, sessions).serve(),
                host,
                port,
                process_request=partial(_route, worker, api_key),
                origins=[None],  # no web page may reach a daemon on the user's machine
                compression=None,  # the codec compresses the frames that gain from it
                max_size=MAX_FRAME_BYTES,
            )
        except (OSError, UnicodeError) as error:
            number = getattr(error, "errno", None) or 0
            cause = os.strerror(number) if number > 0 else error
            raise VerifierError(
                f"Cannot listen on {host}:{port}: {cause}. Choose another --host or --port."
            ) from None
        async with server:
            watchdog = asyncio.create_task(_release_clients(server, worker))
            try:
                yield server.sockets[0].getsockname()[1]
            finally:
                watchdog.cancel()
    finally:
        await worker.stop()


async def _release_clients(server: Server, worker: Worker) -> None:
    """Their pings would still be answered, so they would wait forever instead of moving on."""
    while True:
        await asyncio.sleep(_WATCH_INTERVAL_S)
        if not worker.is_healthy:
            await asyncio.gather(
                *(one.close(CloseCode.INTERNAL_ERROR) for one in server.connections)
            )


def _route(
    worker: Worker, api_key: str | None, socket: ServerConnection, request: Request
) -> Response | None:
    """Answer plain HTTP, or return None to let the WebSocket handshake go on."""
    if not worker.is_healthy:
        return socket.respond(
            HTTPStatus.SERVICE_UNAVAILABLE, "The verifier has failed or is stuck.\n"
        )
    if request.path.partition("?")[0] == "/health":
        return socket.respond(HTTPStatus.OK, "ok\n")
    offered = ",".join(request.headers.get_all("Authorization")).encode(errors="surrogateescape")
    if api_key and not hmac.compare_digest(offered, f"Bearer {api_key}".encode()):
        return socket.respond(HTTPStatus.UNAUTHORIZED, "A valid API key is required.\n")
    return None
