"""An event loop with a clock, threads and a network of its own, all virtual and repeatable."""

# The overrides take just the arguments that our code and websockets pass.
# mypy: disable-error-code="override"

import asyncio
import itertools
import selectors
import socket
from collections.abc import Callable, Coroutine
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

T = TypeVar("T")


class VirtualLoop(asyncio.SelectorEventLoop):
    """Time passes only when there is nothing to do, or when a thread's work says `spend`.

    Whatever is meant for a thread runs at once, and its effects on the loop are held back until the
    time that it spent has passed.
    """

    def __init__(self) -> None:
        self._selector_clock = _SkippingSelector()
        self._spent_s = 0.0
        self._held: list[Callable[[], object]] | None = None
        self._servers: dict[int, _Server] = {}
        self._ports = itertools.count(1)
        super().__init__(self._selector_clock)

    def time(self) -> float:
        return self._selector_clock.now + self._spent_s

    def spend(self, seconds: float) -> None:
        assert self._held is not None, "only a thread's work may take time"
        self._spent_s += seconds

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:
        future = self.create_future()
        held = self._held = []
        try:
            settle = partial(future.set_result, func(*args))
        except Exception as error:
            settle = partial(future.set_exception, error)
        finally:
            done_at, self._spent_s, self._held = self.time(), 0.0, None

        def finish() -> None:
            for callback in held:
                callback()
            if not future.cancelled():
                settle()

        self.call_at(done_at, finish)
        return future

    def call_soon_threadsafe(self, callback: Any, *args: Any, context: Any = None) -> Any:
        if self._held is None:
            return super().call_soon_threadsafe(callback, *args, context=context)
        return self._held.append(partial(callback, *args))

    async def create_server(self, factory: Any, host: Any = None, port: Any = 0, **_: Any) -> Any:
        port = port or next(self._ports)
        server = self._servers[port] = _Server(self, factory, port)
        return server

    async def create_connection(
        self, factory: Any, host: Any = None, port: Any = 0, **_: Any
    ) -> Any:
        server = self._servers.get(port)
        if server is None or not server.is_serving():
            raise ConnectionRefusedError
        ours, theirs = socket.socketpair()  # what one end writes, the other can read at once
        try:
            transport, _protocol = await self.connect_accepted_socket(server.factory, theirs)
        except BaseException:
            ours.close()
            raise
        server.transports.append(transport)
        return await super().create_connection(factory, sock=ours)

    def kill(self, port: int) -> None:
        """Close a server's sockets without a word, as the system does when its process dies."""
        server = self._servers.pop(port)
        server.close()
        for transport in server.transports:
            transport.abort()


def run_virtually(main: Callable[[VirtualLoop], Coroutine[Any, Any, T]]) -> T:
    loop = VirtualLoop()
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(main(loop))


class _SkippingSelector(selectors.DefaultSelector):
    """Moves the clock on where a real selector would wait."""

    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if not (events := super().select(0)):
            assert timeout is not None, "every task is waiting for another"
            self.now += timeout
        return events


class _Server:
    """As much of an `asyncio.Server` as the daemon and the relay use."""

    def __init__(
        self, loop: VirtualLoop, factory: Callable[[], asyncio.Protocol], port: int
    ) -> None:
        self.factory = factory
        self.transports: list[asyncio.Transport] = []
        self.sockets = [
            SimpleNamespace(family=socket.AF_INET, getsockname=lambda: ("virtual", port))
        ]
        self._loop = loop

    def get_loop(self) -> VirtualLoop:
        return self._loop

    def is_serving(self) -> bool:
        return bool(self.sockets)

    def close(self) -> None:
        self.sockets = []

    async def wait_closed(self) -> None:
        pass
