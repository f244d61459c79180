"""MLX's state outside any model: its memory, and what it keeps for each thread."""

import threading

import mlx.core as mx
from mlx_lm.utils import maybe_set_recommended_wired_limit

_ROWS_BETWEEN_SWEEPS = 256  # as mlx-lm has it

_per_thread = threading.local()


class _ThreadGuard:
    """Lives in a thread's own storage, so Python deletes it on that thread as the thread ends.

    Left to itself, MLX cleans up after Python has let go of the thread. It needs the interpreter
    for that, and aborts the process if the interpreter is exiting by then.
    """

    def __init__(self) -> None:
        self._clear_streams = mx.clear_streams
        self._current_thread, self._thread = threading.get_ident, threading.get_ident()

    def __del__(self) -> None:
        if self._current_thread() == self._thread:  # else it is a daemon thread, at exit
            self._clear_streams()


def guard_thread() -> None:
    """Call this on each thread before it uses MLX. MLX itself sees to the main one."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main and not hasattr(_per_thread, "guard"):
        _per_thread.guard = _ThreadGuard()


class Memory:
    """Keeps the weights resident, and dead buffers from piling up.

    MLX keeps a freed buffer for the next of its size, and our sizes change with every pass.
    """

    def __init__(self) -> None:
        maybe_set_recommended_wired_limit()  # or macOS pages weights out between replies
        self._num_rows = 0

    def count_pass(self, num_rows: int) -> None:
        self._num_rows += num_rows
        if self._num_rows >= _ROWS_BETWEEN_SWEEPS:
            self.sweep()

    def sweep(self) -> None:
        self._num_rows = 0
        mx.clear_cache()
