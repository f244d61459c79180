"""64 clients on a tiny model, with random cancels, cuts and bad frames.

python -m tests.long.soak [MINUTES]
"""

import asyncio
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from edgespec import Chunk
from edgespec._draft.controller import DraftController
from edgespec._draft.drafter import Drafter
from edgespec._network.dial import Address
from edgespec._network.session import Session
from edgespec_engines.interface import Capacity
from edgespec_engines.loading import load, prepare
from edgespec_protocols.draft.retrieval import Retrieval
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.wire.messages import ChatMessage
from tests import tiny
from tests.daemons import run_daemon
from tests.harness import at_random, plain_reply
from tests.server.daemon.test_access import metrics
from tests.server.fuzzing import frames_from

NUM_CLIENTS, NUM_CASES, KEYS = 64, 200, ["a", "b", "c", "d"]
GAUGES = ["vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"]
GAUGES += ["edgespec_connections"]


def make_cases(model):
    engine, rng = load(model, Capacity(256, 0, 2, 0, 64), threads=1), random.Random(0)
    for seed in range(NUM_CASES):
        chat = [ChatMessage("user", f"Question {seed}: " + "why " * rng.randrange(12))]
        options = {"seed": seed, "temperature": rng.choice([0, 0.8]), "max_tokens": 10 + seed % 90}
        yield chat, Options(**options), plain_reply(engine, chat, **options)


async def converse(url, rng, cases, deadline, tally):
    while time.monotonic() < deadline:
        controller = DraftController(lambda: Drafter([Retrieval()]))
        session = await Session.open(Address(url, rng.choice(KEYS)), controller)
        for _ in range(rng.randint(1, 8)):
            await reply(session, rng, *rng.choice(cases), tally)
        await session.close()


async def reply(session, rng, chat, options, truth, tally):
    events, guesser = asyncio.Queue(), at_random(truth)
    guesser.begin(None)
    request = session.start(chat, options, events.put_nowait)
    while isinstance(event := await events.get(), Chunk):
        guesser.update(event.token_ids)
        if (luck := rng.random()) < 0.004:
            session.cancel(request)
        elif luck < 0.008 and session.connection:
            session.connection.abort()
        elif luck < 0.3 and request.draft:
            request.draft.send(guesser.propose(None))
    result = request.reply
    expected = truth[: len(result.token_ids)] if result.finish_reason == "cancelled" else truth
    tally.update(
        {
            result.finish_reason or repr(event): 1,
            "tokens": len(result.token_ids),
            "accepted": result.stats.accepted_tokens,
            "reconnects": result.stats.reconnects,
            "wrong": result.token_ids != expected,
        }
    )


async def spoil(url, rng, deadline, tally):
    while time.monotonic() < deadline:
        headers = {"Authorization": f"Bearer {rng.choice(KEYS)}"}
        with suppress(ConnectionClosed):
            async with connect(url, additional_headers=headers, proxy=None) as socket:
                for frame in frames_from(rng.randbytes(8))[::2]:  # mostly the client's
                    await socket.send(frame)
                    await asyncio.sleep(rng.uniform(0, 0.05))
        tally["bad connections"] += 1


async def soak(url, pid, cases, minutes):
    deadline, tally = time.monotonic() + 60 * minutes, Counter()
    async with asyncio.TaskGroup() as group:
        for number in range(NUM_CLIENTS):
            group.create_task(converse(url, random.Random(number), cases, deadline, tally))
        group.create_task(spoil(url, random.Random(0), deadline, tally))
        for minute in range(1, minutes + 1):
            await asyncio.sleep(60)
            megabytes = psutil.Process(pid).memory_info().rss / 1e6
            print(f"minute {minute}: {megabytes:.1f} MB, {dict(tally)}", flush=True)
    return tally


def main(minutes):
    with tempfile.TemporaryDirectory() as folder:
        soak_model(
            prepare(str(tiny.write_model(Path(folder, "tiny"))), "f32", engine="cpu"), minutes
        )


def soak_model(model, minutes):
    cases = list(make_cases(model))
    flags = ["--api-key", ",".join(KEYS), "--cache-tokens", "4096", "--retrieval"]
    flags += ["--engine", "cpu", "--dtype", "f32"]
    with run_daemon(
        model.path, *flags, delay_s=0, keep=lambda line: line["level"] == "error"
    ) as daemon:
        url = f"ws://127.0.0.1:{daemon.port}"
        tally = asyncio.run(soak(url, daemon.pid, cases, minutes))
        time.sleep(3)
        figures = metrics(url, Authorization="Bearer a")
    gauges = {name: figures[name] for name in GAUGES}
    print(dict(tally), gauges, f"{figures['vllm:num_preemptions_total']:.0f} preemptions")
    assert (tally["wrong"], daemon.log, set(gauges.values())) == (0, [], {0})
    assert not [name for name in tally if "Error" in name]


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20)
