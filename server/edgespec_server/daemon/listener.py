"""The listening socket: WebSocket connections, health and metrics, on one port."""

import asyncio
import logging
import os
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from http import HTTPStatus
from typing import Any

from websockets.asyncio.server import Server, serve
from websockets.frames import CloseCode
from websockets.http11 import Request, Response

from edgespec_protocols.errors import VerifierError
from edgespec_protocols.tasks import spawn
from edgespec_protocols.wire.codec import MAX_FRAME_BYTES
from edgespec_server.daemon import limits
from edgespec_server.daemon.access import Access
from edgespec_server.daemon.connection import Connection, Sessions
from edgespec_server.daemon.transport import NOT_AN_API, Socket
from edgespec_server.telemetry.metrics import CONTENT_TYPE, Metrics
from edgespec_server.verify.verifier import Verifier
from edgespec_server.verify.worker import ThreadWorker, Worker

logger = logging.getLogger(__name__)

_WATCH_INTERVAL_S = 1
_DRAIN_INTERVAL_S = 0.05


class Daemon:
    """Answers HTTP, admits connections, and drains them when it is told to stop."""

    def __init__(self, worker: Worker, access: Access, port: int) -> None:
        self.port = port
        self.metrics = Metrics(worker.verifier.engine.name, worker.verifier.batch)
        self._worker = worker
        self._access = access
        self._connections: set[Connection] = set()
        self._sessions: Sessions = {}
        self._is_draining = self._has_failed = False

    @property
    def is_healthy(self) -> bool:
        return self._worker.is_healthy and not self._has_failed

    def fail(self, _failure: BaseException) -> None:
        """Without its watchdog it would hold nobody to the limits, so health turns red."""
        self._has_failed = True

    async def drain(self, timeout_s: float) -> None:
        """Admit nobody more, and let each client go once its replies are whole, or time is up.

        A reply that is cut off then goes on wherever its client reconnects.
        """
        self._is_draining, clock = True, asyncio.get_running_loop().time
        logger.info(
            "Draining", extra={"requests": sum(one.num_requests for one in self._connections)}
        )
        deadline = clock() + timeout_s
        while self._connections and clock() < deadline:
            for connection in self._connections:
                if not connection.num_requests:
                    connection.dismiss(CloseCode.SERVICE_RESTART, "The verifier is shutting down.")
            await asyncio.sleep(_DRAIN_INTERVAL_S)
        logger.info(
            "Drained", extra={"handed_over": sum(one.num_requests for one in self._connections)}
        )

    async def serve(self, socket: Any) -> None:
        connection = Connection(
            socket, self._worker, self._sessions, self.metrics, self._access.max_requests
        )
        self._connections.add(connection)
        try:
            await connection.serve()
        finally:
            self._connections.remove(connection)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_INTERVAL_S)
            self._access.keys.refresh()
            is_healthy, now = self._worker.is_healthy, asyncio.get_running_loop().time()
            for connection in self._connections:
                connection.check(now)
                if not is_healthy:  # its pings would still be answered, so it would wait forever
                    connection.dismiss(
                        CloseCode.INTERNAL_ERROR, "The verifier has failed or is stuck."
                    )

    def abort(self) -> None:
        for connection in self._connections:
            connection.socket.transport.abort()

    def route(self, socket: Socket, request: Request) -> Response | None:
        """Answer plain HTTP, or return None to let the WebSocket handshake go on."""
        path, headers, access = request.path.partition("?")[0], request.headers, self._access

        def refuse(status: HTTPStatus, reason: str, text: str) -> Response:
            socket.note_refusal(reason)
            return socket.respond(status, f"{text}\n")

        if path in ("/health", "/health/live"):
            return self._why_not_ready(socket, path == "/health") or socket.respond(200, "ok\n")
        if path.startswith("/v1") and "Upgrade" not in headers:
            return refuse(HTTPStatus.NOT_FOUND, "misdirected", NOT_AN_API.rstrip())
        if any(origin not in access.origins for origin in headers.get_all("Origin")):
            return refuse(HTTPStatus.FORBIDDEN, "origin", "Web pages may not use this verifier.")
        if (account := access.keys.find(",".join(headers.get_all("Authorization")))) is None:
            return refuse(HTTPStatus.UNAUTHORIZED, "key", "A valid API key is required.")
        if path == "/metrics":
            response = socket.respond(HTTPStatus.OK, self.metrics.render())
            del response.headers["Content-Type"]
            response.headers["Content-Type"] = CONTENT_TYPE
            return response
        if account.num_connections >= access.max_connections:
            text = f"This key has {access.max_connections} connections already. Close some."
            return refuse(HTTPStatus.TOO_MANY_REQUESTS, "connections", text)
        if not (refusal := self._why_not_ready(socket, minds_draining=True)):
            socket.admit(account)
        return refusal

    def _why_not_ready(self, socket: Socket, minds_draining: bool) -> Response | None:
        if not self.is_healthy:
            return socket.respond(503, "The verifier has failed or is stuck.\n")
        if minds_draining and self._is_draining:
            return socket.respond(503, "The verifier is shutting down.\n")
        return None


class Listener:
    """The port. It opens before there is a verifier, so that health answers while that loads."""

    port: int
    _server: Server

    def __init__(self) -> None:
        self._daemon: Daemon | None = None
        self._pending: dict[Socket, None] = {}

    async def open(self, host: str, port: int, tls: ssl.SSLContext | None = None) -> None:
        """If `port` is 0, the system picks one. Raises `VerifierError`."""
        make_socket: Any = self._make_socket
        try:
            self._server = await serve(
                self._serve,
                host,
                port,
                create_connection=make_socket,
                process_request=self._route,
                compression=None,  # the codec compresses the frames that gain from it
                max_size=MAX_FRAME_BYTES,
                max_queue=4,
                open_timeout=limits.HANDSHAKE_S,
                ping_timeout=None,  # the socket judges that itself
                close_timeout=2,
                server_header=None,
                ssl=tls,
                backlog=limits.MAX_PENDING_HANDSHAKES,
            )
        except (OSError, UnicodeError) as error:
            raise cannot_listen(host, port, error) from None
        self.port = self._server.sockets[0].getsockname()[1]

    @asynccontextmanager
    async def serving(
        self,
        verifier: Verifier,
        access: Access | None = None,
        start_worker: Callable[[Verifier], Worker] = ThreadWorker,
    ) -> AsyncIterator[Daemon]:
        """Admit clients while the context lasts, and then close the port."""
        async with AsyncExitStack() as stack:
            worker = start_worker(verifier)
            stack.push_async_callback(worker.stop)
            stack.push_async_callback(self.close)
            daemon = self._daemon = Daemon(worker, access or Access(), self.port)
            for socket in self._pending:
                socket.metrics = daemon.metrics
            stack.callback(spawn(daemon.watch(), daemon.fail).cancel)
            yield daemon

    async def close(self) -> None:
        """A client that does not read, or never spoke, does not hold this up."""
        if self._daemon:
            asyncio.get_running_loop().call_later(1, self._daemon.abort)
        for socket in list(self._pending):
            socket.transport.abort()
        self._server.close()
        await self._server.wait_closed()

    def _make_socket(self, *args: Any, **kwargs: Any) -> Socket:
        metrics = self._daemon.metrics if self._daemon else None
        return Socket(metrics, self._pending, *args, **kwargs)

    def _route(self, socket: Any, request: Request) -> Response | None:
        assert isinstance(socket, Socket)
        if self._daemon:
            return self._daemon.route(socket, request)
        if request.path.partition("?")[0] == "/health/live":
            return socket.respond(200, "ok\n")
        return socket.respond(503, "The verifier is loading its model.\n")

    async def _serve(self, socket: Any) -> None:
        assert self._daemon is not None
        await self._daemon.serve(socket)


@asynccontextmanager
async def listen(
    verifier: Verifier,
    host: str,
    port: int,
    access: Access | None = None,
    start_worker: Callable[[Verifier], Worker] = ThreadWorker,
) -> AsyncIterator[Daemon]:
    """Serve a loaded verifier while the context lasts. If `port` is 0, the system picks one."""
    listener = Listener()
    await listener.open(host, port)
    async with listener.serving(verifier, access, start_worker) as daemon:
        yield daemon


def cannot_listen(host: str, port: int, error: Exception) -> VerifierError:
    number = getattr(error, "errno", None) or 0
    cause = os.strerror(number) if number > 0 else error
    return VerifierError(
        f"Cannot listen on {host}:{port}: {cause}. Choose another --host or --port."
    )
