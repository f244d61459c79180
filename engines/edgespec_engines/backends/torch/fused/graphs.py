"""Recording the kernels that a function launches, to launch them again all at once."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor


def waits_for_host(run: Callable[[], Tensor]) -> bool:
    """Return whether `run` exchanges values with the host, which a graph cannot record."""
    run()  # compiles kernels and sets up libraries, which waits just this once
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return any("called a synchronizing" in str(one.message) for one in caught)


def record(run: Callable[[], Tensor], pool: "torch.cuda._POOL_HANDLE") -> Callable[[], Tensor]:
    """Return a function that does again what `run` does, on the same memory. It must have run."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
        logits = run()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay
