"""Made-up traces, and a way to run a scene in the simulator's world."""

import asyncio
import random
from dataclasses import replace

from edgespec_lab.link.shape import parse_shape
from edgespec_lab.sim.hardware import assumed_drafter, assumed_verifier
from edgespec_lab.sim.loop import run_virtually
from edgespec_lab.sim.speed import chat_of
from edgespec_lab.sim.traces import MISS, Position, Trace, Traces
from edgespec_lab.sim.world import Setup, World
from edgespec_protocols.sampling.options import Options

CPU_VERIFIER = (0.2, 0.2, 0.225, 0.23, 0.25, 0.275, *(0.037 * n + 0.06 for n in range(7, 34)))
CPU_DRAFTER = (0.018, 0.03, 0.04, 0.045)


def good(rng):
    """A position whose scores say truly how likely each rank is."""
    gaps = tuple(sorted(rng.uniform(0.3, 4) + rank for rank in range(3)))
    weights = [1, *(2.718**-gap for gap in gaps)]
    return Position(rng.choices(range(4), weights)[0], gaps)


def useless(rng):
    return Position(MISS, good(rng).gaps)


def make_traces(*stretches, num_replies=1):
    """Each stretch is a kind of position, and how many of them."""
    rng = random.Random(0)
    replies = tuple(
        Trace(tuple(kind(rng) for kind, count in stretches for _ in range(count)))
        for _ in range(num_replies)
    )
    length = len(replies[0].positions)
    return Traces(1, "target", "draft", 0, length + 8, CPU_VERIFIER, CPU_DRAFTER, replies)


def cpu(link="50", **changes):
    return replace(Setup(CPU_VERIFIER, CPU_DRAFTER, parse_shape(link)), **changes)


def gpu(link="20", **changes):
    return replace(Setup(assumed_verifier(40), assumed_drafter(5), parse_shape(link)), **changes)


def play(traces, setup, scene):
    """Run `scene(world)` with the daemon up."""

    async def main(loop):
        world = World(loop, traces, setup)
        await world.start_daemon()
        try:
            return await asyncio.wait_for(scene(world), 10**4)
        finally:
            await world.stop_daemon()

    return run_virtually(main)


class Listener:
    """Starts a reply, and keeps what it hears."""

    def __init__(self, session, number=0, **options):
        self.chunks, self.states = [], []
        self.end = asyncio.get_running_loop().create_future()
        """Comes to hold the error, or None."""
        options = Options(seed=0, temperature=0, **options)
        self.request = session.start(chat_of(number), options, self._hear)
        self.reply = self.request.reply

    def _hear(self, event):
        if event is None or isinstance(event, Exception):
            self.end.set_result(event)
        else:
            assert not self.end.done()
            self.chunks.append(event)
            self.states.append(self.reply.stats.state)


def truth(traces, number=0):
    return [*(position.rank for position in traces.replies[number].positions[:-1]), MISS + 1]


def now():
    return asyncio.get_running_loop().time()
