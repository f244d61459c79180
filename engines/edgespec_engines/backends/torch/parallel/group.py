"""This process's ranks, and what they tell each other beside the model's own collectives.

All of that goes over gloo, also between cards. A follower that waits there takes no processor time,
and is out of reach of NCCL's watchdog, so a daemon may be idle for any time.
"""

import atexit
import functools
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from edgespec_engines.backends.torch.parallel import launch
from edgespec_engines.backends.torch.parallel.lifeline import Lifeline, watch_follower
from edgespec_protocols.errors import ModelError

_NEVER = timedelta(days=3650)  # the lifeline notices a lost rank
_JOINING = timedelta(minutes=10)
_FAILING = timedelta(seconds=2)
_POLL_S = 0.002
_FRAME_BYTES = 4096  # which has room for the orders of nearly any pass
_LENGTH_BYTES = 4

_stores: Any = dist  # it declares no types for them
_loading: "ContextVar[Group | None]" = ContextVar("loading", default=None)


def least_of_ranks(n: int) -> int:
    """Return the least `n` of the ranks that are loading a model together. Each must ask.

    For a model that one process loads alone, such as the leader's draft model, that is `n`.
    """
    group = _loading.get()
    return group.least(n) if group else n


def count_ranks_here() -> int:
    """Return how many of the ranks that are loading a model together share this machine."""
    group = _loading.get()
    return group.num_local_ranks if group else 1


def fail_with_ranks(error: Exception) -> None:
    """Call this before recovering from a failed pass while loading. See `Group.fail_together`."""
    if group := _loading.get():
        group.fail_together(error)


def device_type() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def check_machine(num_ranks: int) -> None:
    """Raise `ModelError` unless it can hold its share of the ranks. Without a card, it has CPUs."""
    if not (dist.is_available() and dist.is_gloo_available()):
        raise ModelError("This torch is built without gloo. Leave --tensor-parallel out.")
    if device_type() == "cpu":
        return
    num_local, num_cards = launch.count_local_ranks(num_ranks), torch.cuda.device_count()
    if num_cards < num_local:
        raise ModelError(
            f"Each of the {num_local} ranks on this machine needs a card, and torch finds "
            f"{num_cards}. Use fewer ranks, or check CUDA_VISIBLE_DEVICES."
        )
    if not dist.is_nccl_available():
        raise ModelError("This torch is built without NCCL. Leave --tensor-parallel out.")


@functools.cache
def join(num_ranks: int) -> "Group":
    """Return this process's ranks, starting them unless a launcher has. Raises `ModelError`."""
    check_machine(num_ranks)
    if dist.is_initialized():
        raise ModelError("This process has other ranks already. Serve the model from another.")
    try:
        return Group(num_ranks)
    except (RuntimeError, ValueError, OSError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise ModelError(
            f"The {num_ranks} ranks could not reach each other: {cause}. Check that all have "
            "started, and that GLOO_SOCKET_IFNAME names an interface on their network."
        ) from None


class Group:
    """The ranks of one daemon. They last as long as its process."""

    def __init__(self, num_ranks: int) -> None:
        self._followers = {}
        if launched := launch.find_launch(num_ranks):
            store, self.rank, _ = next(_stores.rendezvous("env://", timeout=_JOINING))
        else:
            store, self.rank = _open_store(), 0
            self._followers = launch.start_followers(num_ranks, store.port)
        for rank, process in self._followers.items():
            watch_follower(rank, process)
        self.num_local_ranks = launched.num_local_ranks if launched else num_ranks
        _wait_for_all(store, num_ranks)
        backend = "nccl" if device_type() == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=num_ranks)
        self._orders = dist.new_group(backend="gloo", timeout=_NEVER)
        self._failures = dist.new_group(backend="gloo", timeout=_FAILING)
        self._num_broadcasts = 0
        self.lifeline = Lifeline()
        if self.rank == 0:
            atexit.register(self._leave)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """All ranks load a model within this, so that `least_of_ranks` asks them."""
        token = _loading.set(self)
        try:
            yield
            self.least(0)  # each has loaded
        except Exception:
            self.lifeline.await_losses()
            raise
        finally:
            _loading.reset(token)

    def least(self, n: int) -> int:
        value = torch.tensor([n], dtype=torch.long)
        work = dist.all_reduce(value, dist.ReduceOp.MIN, self._orders, async_op=True)
        while not work.is_completed():  # another rank may load for long, and `wait` ignores Ctrl-C
            time.sleep(_POLL_S)
        work.wait()
        return int(value)

    def broadcast(self, data: bytes = b"") -> bytes:
        """Return the leader's `data` on each rank. What overflows one frame takes a second."""
        self._num_broadcasts += 1
        whole = len(data).to_bytes(_LENGTH_BYTES) + data
        frame = self._share(whole[:_FRAME_BYTES], _FRAME_BYTES)
        end = _LENGTH_BYTES + int.from_bytes(frame[:_LENGTH_BYTES])
        if end > _FRAME_BYTES:
            frame += self._share(whole[_FRAME_BYTES:], end - _FRAME_BYTES)
        return bytes(frame[_LENGTH_BYTES:end])

    def fail_together(self, error: Exception) -> None:
        """Return if this pass has failed on every rank. Otherwise end them all.

        A rank that fails alone leaves the others in a collective, from which nothing brings them
        back. If all arrive here, none is in one, so all have made the same number.
        """
        extremes = torch.tensor([self._num_broadcasts, -self._num_broadcasts])
        with suppress(RuntimeError):
            if device_type() == "cuda":
                _finish_queued_work()
            dist.all_reduce(extremes, dist.ReduceOp.MIN, self._failures)
            if not extremes.sum():
                return
        self.lifeline.fail(describe(error))

    def _share(self, data: bytes, size: int) -> bytearray:
        buffer = bytearray(data.ljust(size))
        dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0, self._orders)
        return buffer

    def _leave(self) -> None:
        self.lifeline.dismiss_followers()
        for process in self._followers.values():
            process.communicate()
        dist.destroy_process_group()


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, ModelError) else repr(error)


def _open_store() -> Any:
    """Left to itself, it would listen on every interface."""
    listener = socket.create_server((launch.LOOPBACK, 0))
    host, port = listener.getsockname()
    return _stores.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _wait_for_all(store: Any, num_ranks: int) -> None:
    """As torch would, but Ctrl-C ends this."""
    deadline, key = time.monotonic() + _JOINING.total_seconds(), "edgespec/joined"
    store.add(key, 1)
    while (num_joined := store.add(key, 0)) < num_ranks:
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {num_joined} have come")
        time.sleep(10 * _POLL_S)


def _finish_queued_work() -> None:
    """A card runs its collectives later than they are called, and one may never be answered."""
    deadline, stream = time.monotonic() + _FAILING.total_seconds(), torch.cuda.current_stream()
    while not stream.query():
        if time.monotonic() > deadline:
            raise RuntimeError("the card is still waiting")
        time.sleep(_POLL_S)
