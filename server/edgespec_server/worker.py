"""The thread that steps the verifier, so that a long pass never blocks the event loop."""

import threading

from edgespec_server.request import Request
from edgespec_server.verifier import Verifier


class Worker:
    def __init__(self, verifier: Verifier) -> None:
        self.verifier = verifier
        self._has_work = threading.Event()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="verifier")
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, request: Request) -> None:
        """Queue a request, or raise `BusyError`."""
        self.verifier.submit(request)
        self._has_work.set()

    def stop(self) -> None:
        """Wait for the running pass, and run no more."""
        self._is_stopping = True
        self._has_work.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._is_stopping:
            if not self.verifier.step():
                self._has_work.wait()
                self._has_work.clear()
