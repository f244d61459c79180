"""What idle and excessive clients cost the daemon and an active reply, on SmolLM2-135M.

python -m tests.long.crowd
"""

import asyncio
import resource
import statistics
import time

import psutil

from edgespec import AsyncClient, Client
from edgespec._network.dial import Address
from edgespec._network.session import Session
from edgespec_engines.models.catalog import DEFAULT_DRAFT
from edgespec_lab.bench.summary import interval
from tests.daemons import run_daemon
from tests.server.daemon.test_limits import excesses, refusal_of

NUM_IDLE, NUM_ROUNDS = 1000, 6
LONG = {"seed": 0, "temperature": 5, "max_tokens": 400}  # never ends by itself


async def measure_idle(url, process):
    """The idle clients are our own, so they ping as real ones do. A reply spans their interval."""

    async def speed():
        return (await client.chat("Go on.", **LONG)).stats.tokens_per_s

    async def speed_in_crowd():
        sessions = [await Session.open(Address(url), None) for _ in range(NUM_IDLE)]
        await asyncio.sleep(5)
        crowded = await speed()
        sizes.append(process.memory_info().rss)
        await asyncio.gather(*(session.close() for session in sessions))
        return crowded

    async with AsyncClient(url, draft=None) as client:
        await speed()
        sizes, ratios = [process.memory_info().rss], []
        for number in range(NUM_ROUNDS):
            order = (speed, speed_in_crowd)[:: -1 if number % 2 else 1]
            speeds = {way: await way() for way in order}
            ratios.append(speeds[speed_in_crowd] / speeds[speed])
    low, high = interval(ratios, statistics.geometric_mean)
    print(
        f"{NUM_IDLE} idle connections: {(max(sizes) - sizes[0]) / 1e6:.0f} MB more, and a reply at"
    )
    print(f"{statistics.geometric_mean(ratios):.3f}x ({low:.3f}-{high:.3f}) its speed alone")


def measure_refusals(url):
    with Client(url, draft=None) as bystander, bystander.stream("Go on.", **LONG):
        for frames, complaint in excesses():
            started = time.perf_counter()
            assert complaint in refusal_of(url, frames)
            print(f"{1000 * (time.perf_counter() - started):5.0f} ms: {complaint}")


if __name__ == "__main__":
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(limit, 4096), limit))
    with run_daemon(DEFAULT_DRAFT, "--engine", "llama", "--dtype", "q8", delay_s=0) as daemon:
        address = f"ws://127.0.0.1:{daemon.port}"
        asyncio.run(measure_idle(address, psutil.Process(daemon.pid)))
        measure_refusals(address)
