"""A loopback relay that makes a near server look far away."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress


@asynccontextmanager
async def relay(port: int, rtt_s: float) -> AsyncIterator[int]:
    """Yield a local port that leads to `port`, with half of `rtt_s` added each way."""
    connections: set[asyncio.Task[object]] = set()

    async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(
                _forward(reader, far_writer, rtt_s / 2), _forward(far_reader, writer, rtt_s / 2)
            )

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connections.add(asyncio.create_task(join(reader, writer)))

    with closing(await asyncio.start_server(accept, "127.0.0.1", 0)) as server:
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            for connection in connections:
                connection.cancel()
            await asyncio.gather(*connections, return_exceptions=True)


async def _forward(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay_s: float
) -> None:
    """Delay each piece from when it was read, so that pieces in flight delay no others."""
    loop = asyncio.get_running_loop()
    in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

    async def receive() -> None:
        with suppress(OSError):
            while data := await reader.read(2**16):
                in_flight.put_nowait((loop.time() + delay_s, data))
        in_flight.put_nowait((loop.time() + delay_s, b""))

    async def deliver() -> None:
        while True:
            due, data = await in_flight.get()
            await asyncio.sleep(due - loop.time())
            if not data:
                return
            writer.write(data)

    with closing(writer):
        await asyncio.gather(receive(), deliver())
