"""Background threads: one with an event loop for blocking code to drive, and one for a call."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from edgespec._network.session import CLOSED
from edgespec_protocols.errors import LinkError

T = TypeVar("T")


class BackgroundLoop:
    """An event loop on a thread of its own, so that the link never waits for the caller."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._lock, self._is_closed = threading.RLock(), False
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="link", daemon=True)
        self._thread.start()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the loop and wait for it. An interrupt cancels it."""
        with self._lock:  # so that whatever gets in is ahead of the closing
            if self._is_closed:
                coroutine.close()
                raise LinkError(CLOSED)
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        except CancelledError:
            raise LinkError(CLOSED) from None
        finally:
            future.cancel()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # cancels what is left
            runner.run(self._closing.wait())


def in_thread(function: Callable[[], T], name: str) -> Future[T]:
    """An executor's thread would keep the program from exiting until the function has returned."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except StopIteration as error:  # asyncio would refuse to pass it on
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future
