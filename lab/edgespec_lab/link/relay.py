"""The link emulator: a loopback relay that gives a near server the shape of a far one.

It tells time by its event loop alone, so it serves the benchmark and the simulator alike.
"""

import asyncio
import math
import random
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, suppress

from edgespec._draft.controller import DraftController
from edgespec._network.dial import Address, UnreachableError
from edgespec._network.link_estimator import PACKET_OVERHEAD_BYTES
from edgespec._network.session import Session
from edgespec_lab.link.shape import LinkShape
from edgespec_protocols.tasks import spawn

_PACKET_BYTES = 1400
_STALL_S = (0.3, 1.7)
_NUM_ATTEMPTS = 20


@asynccontextmanager
async def connect_over(
    port: int,
    shape: LinkShape,
    seed: int,
    controller: DraftController | None,
    key: str | None = None,
) -> AsyncIterator[Session]:
    """Yield a session with the daemon at `port`, over a link whose faults may hit the handshake."""
    async with relay(port, shape, seed) as near_port:
        for _ in range(_NUM_ATTEMPTS):
            with suppress(UnreachableError):
                session = await Session.open(
                    Address(f"ws://127.0.0.1:{near_port}", key), controller
                )
                break
        else:
            raise UnreachableError("No connection over this link outlasts its handshake. Ease it.")
        async with session:
            yield session


@asynccontextmanager
async def relay(
    port: int, shape: LinkShape, seed: int = 0, host: str = "127.0.0.1"
) -> AsyncIterator[int]:
    """Yield a local port that leads to `port` over a link of that shape."""
    connections: list[asyncio.Task[None]] = []
    failures: list[BaseException] = []

    async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, number: int) -> None:
        with closing(writer), suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection(host, port)
            with closing(far_writer):
                path = _Path(shape, random.Random(f"{seed} {number}"))
                await path.carry((reader, far_writer, shape.up), (far_reader, writer, shape.down))

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connections.append(spawn(join(reader, writer, len(connections)), failures.append))

    with closing(await asyncio.start_server(accept, "127.0.0.1", 0)) as server:
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            for connection in connections:
                connection.cancel()
            await asyncio.gather(*connections, return_exceptions=True)
    if failures:  # they would have passed for faults of the link
        raise failures[0]


Direction = tuple[asyncio.StreamReader, asyncio.StreamWriter, float]
"""From where, to where, and at how many kbit/s."""


class _Path:
    """One connection's way over the link."""

    def __init__(self, shape: LinkShape, rng: random.Random) -> None:
        self._shape = shape
        self._rng = rng
        self._loop = asyncio.get_running_loop()
        self._active_at = now = self._loop.time()
        self._cut_at = now + _interval(rng, shape.cut)
        self._frozen_at = now + _interval(rng, shape.freeze)
        self._stall_seed = rng.random()

    async def carry(self, *directions: Direction) -> None:
        """Return once both ends have closed, or the connection is cut."""
        carrying = asyncio.gather(*(self._forward(*direction) for direction in directions))
        try:
            while not carrying.done() and (left_s := self._end_at() - self._loop.time()) > 1e-6:
                await asyncio.wait([carrying], timeout=left_s if left_s < math.inf else None)
        finally:
            carrying.cancel()
            with suppress(asyncio.CancelledError):
                await carrying

    def _end_at(self) -> float:
        end_at = min(self._cut_at, self._active_at + (self._shape.idle or math.inf))
        return end_at if end_at < self._frozen_at else math.inf

    async def _forward(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, kbit_s: float
    ) -> None:
        """Time each packet from when it was read, so that only the bandwidth makes them queue."""
        in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def receive() -> None:
            free_at = 0.0
            with suppress(OSError):
                while data := await reader.read(_PACKET_BYTES):
                    self._active_at = self._loop.time()
                    num_kbits = (len(data) + PACKET_OVERHEAD_BYTES) / 125
                    free_at = max(free_at, self._active_at) + num_kbits / (kbit_s or math.inf)
                    in_flight.put_nowait((free_at + self._delay_s(), data))
            in_flight.put_nowait((self._loop.time() + self._delay_s(), b""))

        async def deliver() -> None:
            stalls = self._stalls()
            start, end = next(stalls)
            while True:
                due, data = await in_flight.get()
                while end < due:
                    start, end = next(stalls)
                due = end if start <= due else due
                await asyncio.sleep(due - self._loop.time())
                if due >= self._frozen_at:
                    return None
                if not data or writer.is_closing():
                    return writer.close()
                writer.write(data)

        await asyncio.gather(receive(), deliver())

    def _delay_s(self) -> float:
        """One way has half of the RTT's mean and variance, and a long tail as real delays do."""
        mean, variance = self._shape.rtt / 2, self._shape.jitter**2 / 2
        return (
            self._rng.gammavariate(mean**2 / variance, variance / mean) if variance else mean
        ) / 1000

    def _stalls(self) -> Iterator[tuple[float, float]]:
        """Yield the start and end of each, the same for both directions."""
        rng, end = random.Random(self._stall_seed), self._loop.time()
        while True:
            start = end + _interval(rng, self._shape.stall)
            end = start + rng.uniform(*_STALL_S)
            yield start, end


def _interval(rng: random.Random, mean_s: float) -> float:
    return rng.expovariate(1 / mean_s) if mean_s else math.inf
