"""Replies outlive the network."""

import asyncio
import random

import msgspec
import pytest

from edgespec import LinkError, RequestError
from edgespec._network.dial import Address
from edgespec._network.request import Extras
from edgespec._network.session import PATIENCE_S
from edgespec_engines.heads.arrays import NumpyArrays
from edgespec_engines.kv.cache import KVCache
from edgespec_engines.kv.groups import Groups, Stage
from edgespec_lab.link.shape import LinkShape
from edgespec_lab.sim.engine import TraceEngine, TraceTokenizer
from edgespec_lab.sim.speed import chat_of
from edgespec_lab.sim.world import Setup
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.wire.messages import ChatMessage
from edgespec_server.verify.batching import queue
from tests.harness import count_used_pages
from tests.lab.sim.helpers import (
    CPU_VERIFIER,
    Listener,
    cpu,
    good,
    gpu,
    make_traces,
    now,
    play,
    truth,
)

SHORT = make_traces((good, 12), num_replies=8)
# Only the last is ever cancelled. It would outlast every wait here, so a lost cancel shows.
_ENDLESS = make_traces((good, 1000))
MIXED = msgspec.structs.replace(_ENDLESS, replies=SHORT.replies + _ENDLESS.replies)
LONG = make_traces((good, 80), num_replies=2)
FALSE_START = ("\ufffd\ufffd\ufffd!",)  # keeps text held back when the link fails


def text_of(tokens):
    return b"".join(TraceTokenizer.pieces[token] for token in tokens[:-1]).decode(errors="replace")


class PagedTraceEngine(TraceEngine):
    """Also takes each call to a paged cache, whose accounting the verifier then goes by."""

    def __init__(self, replies, capacity, *rest, is_draft):
        super().__init__(replies, capacity, *rest, is_draft=is_draft)
        self.cache = KVCache(Groups([Stage(NumpyArrays(), num_layers=1, width=1)]), capacity)
        self.footprint = self.cache.footprint

    def forward(self, inputs):
        self.cache.extend(inputs)
        return super().forward(inputs)

    def keep(self, sequence, path):
        self.cache.keep(sequence, path)
        super().keep(sequence, path)

    def rewind(self, sequence, length):
        return super().rewind(sequence, self.cache.rewind(sequence, length))

    def fork(self, source, target, length):
        return super().fork(source, target, self.cache.fork(source, target, length))


def assert_clean(verifier):
    assert not verifier.batch.running
    assert not verifier.batch.queue
    assert not any(verifier.engine.nodes.values())
    verifier.forget()
    assert not verifier.engine.trunks
    if isinstance(verifier.engine, PagedTraceEngine):
        assert count_used_pages(verifier.engine.cache.pool) == 0


def disturbed_run(seed):
    rng = random.Random(seed)
    faults = {name: rng.choice([0, s]) for name, s in {"stall": 4, "cut": 3, "freeze": 8}.items()}
    link = LinkShape(
        rtt=(rtt := rng.choice([2, 60, 300])), jitter=rtt / 4, up=rng.choice([0, 32]), **faults
    )

    async def restart(world):
        await asyncio.sleep(rng.uniform(0, 2))
        await rng.choice([world.kill_daemon, world.stop_daemon])()
        await asyncio.sleep(rng.expovariate(1))
        await world.start_daemon()

    async def scene(world):
        async with world.connect(seed) as session:
            numbers = rng.sample(range(8), rng.choice([1, 1, 2]))
            if cancels := rng.random() < 0.3:
                numbers[0] = 8
            listeners = [Listener(session, number, stop=FALSE_START) for number in numbers]
            if cancels:
                loop = asyncio.get_running_loop()
                loop.call_later(rng.uniform(0, 2), session.cancel, listeners[0].request)
            if rng.random() < 0.4:
                await restart(world)
            for number, listener in zip(numbers, listeners, strict=True):
                assert await listener.end is None
                reply, tokens = listener.reply, truth(MIXED, number)
                assert reply.text == "".join(chunk.text for chunk in listener.chunks)
                if reply.finish_reason == "cancelled":
                    assert reply.token_ids == tokens[: len(reply.token_ids)]
                    assert text_of(tokens).startswith(reply.text)
                else:
                    assert (reply.token_ids, reply.text) == (tokens, text_of(tokens))
            for _ in range(30):  # a cancel may die with its link, until the daemon's ping finds out
                await asyncio.sleep(2)
                if not world.verifier.batch.running:
                    break
            assert not session._requests
            assert not session._controller._drafters
            assert_clean(world.verifier)
        return [listener.reply for listener in listeners]

    return play(MIXED, Setup(CPU_VERIFIER, (0.06,), link), scene)


def test_a_thousand_disturbed_runs_give_the_undisturbed_replies_and_leak_nothing(
    caplog, monkeypatch
):
    replies = [reply for seed in range(750) for reply in disturbed_run(seed)]
    monkeypatch.setattr("edgespec_lab.sim.world.TraceEngine", PagedTraceEngine)
    replies += [reply for seed in range(750, 1000) for reply in disturbed_run(seed)]
    assert sum(reply.stats.reconnects > 0 for reply in replies) > 400
    assert sum(reply.finish_reason == "cancelled" for reply in replies) > 150
    assert sum(reply.stats.accepted_tokens > 0 for reply in replies) > 400
    assert [record.getMessage() for record in caplog.records if record.levelno > 20] == []


def test_a_dead_socket_is_noticed_within_seconds():
    async def scene(world):
        async with world.connect(drafts=False) as session:
            listener = Listener(session)
            await asyncio.sleep(2)
            session.connection._socket.transport.pause_reading()
            await listener.end
            return listener.reply

    reply = play(LONG, cpu(), scene)
    assert (reply.token_ids, reply.stats.reconnects) == (truth(LONG), 1)
    assert reply.stats.decode_s < 80 * 0.2 + 10


def test_an_upload_that_takes_a_minute_is_not_taken_for_a_dead_link():
    async def scene(world):
        async with world.connect(drafts=False) as session:
            connection = session.connection
            chat = [*chat_of(0), ChatMessage(random.Random(0).randbytes(90_000).hex(), "")]
            with pytest.raises(RequestError, match="characters"):
                await session.chat(chat, Options(seed=0))
            assert (session.connection, now() > 60) == (connection, True)

    play(SHORT, cpu("50,up=10"), scene)


def test_drafting_goes_on_after_a_restart():
    async def scene(world):
        async with world.connect() as session:
            listener = Listener(session)
            await asyncio.sleep(1)
            await world.kill_daemon()
            accepted = listener.reply.stats.accepted_tokens
            await asyncio.sleep(60)
            await world.start_daemon()
            assert await listener.end is None
            assert listener.reply.token_ids == truth(LONG)
            assert listener.reply.stats.accepted_tokens > accepted + 25

    play(LONG, cpu(), scene)


def test_another_model_is_reported_and_not_continued():
    async def scene(world):
        async with world.connect() as session:
            listener = Listener(session)
            await asyncio.sleep(1)
            await world.kill_daemon()
            await world.start_daemon(fingerprint="other")
            assert "now serves another model" in str(await listener.end)
            assert truth(LONG)[: len(listener.reply.token_ids)] == listener.reply.token_ids != []
            assert "now serves another model" in str(await Listener(session).end)
            assert not world.verifier.engine.trunks
            await world.stop_daemon()
            await world.start_daemon()
            assert await Listener(session).end is None

    play(LONG, cpu(), scene)


def test_the_client_backs_off_and_gives_up_in_the_end():
    async def scene(world):
        async with world.connect() as session:
            listener = Listener(session)
            await asyncio.sleep(1)
            await world.kill_daemon()
            attempts = []
            session._address = Address(session._address.url, check=lambda: attempts.append(now()))
            error = await listener.end
            assert isinstance(error, LinkError)
            assert PATIENCE_S < now() < PATIENCE_S + 10
            assert attempts[0] < 1.2
            assert 30 < len(attempts) < 60
            assert listener.reply.text
            num_attempts = len(attempts)
            await asyncio.sleep(600)
            assert len(attempts) == num_attempts

    play(LONG, cpu(), scene)


def test_a_resumed_reply_waits_for_room_on_a_busy_verifier(monkeypatch):
    async def scene(world):
        async with world.connect() as session:
            listener = Listener(session)
            await asyncio.sleep(1)
            with monkeypatch.context() as patch:
                patch.setattr(queue, "MAX_QUEUED_REQUESTS", 0)
                session.connection.abort()
                await asyncio.sleep(20)
                assert "waiting already" in str(await Listener(session).end)
            assert await listener.end is None
            assert listener.reply.token_ids == truth(LONG)

    play(LONG, cpu(), scene)


def test_neither_a_long_pass_nor_an_idle_chat_is_cut_by_a_proxy_or_a_keepalive():
    async def scene(world):
        async with world.connect() as session:
            connection = session.connection
            assert await Listener(session, max_tokens=2).end is None
            await asyncio.sleep(600)
            assert await Listener(session, max_tokens=2).end is None
            assert session.connection is connection

    play(SHORT, cpu("50,idle=15", verify_seconds=(90, 91)), scene)


@pytest.mark.parametrize("phase", ["queued", "prefill", "decoding"])
def test_a_cancel_frees_the_verifier_within_one_step_and_touches_no_other(phase):
    async def scene(world):
        async with world.connect() as session:
            other = Listener(session, 1)
            await asyncio.sleep(1)
            listener = Listener(session)
            await asyncio.sleep({"queued": 0, "prefill": 0.3, "decoding": 2}[phase])
            assert bool(listener.reply.token_ids) == (phase == "decoding")
            session.cancel(listener.request)
            await asyncio.sleep(0.025 + 0.45)
            assert len(world.verifier.batch.running) + len(world.verifier.batch.queue) == 1
            assert await other.end is None
            assert other.reply.token_ids == truth(LONG, 1)

    play(LONG, cpu(), scene)


def test_a_run_is_repeatable():
    async def scene(world):
        async with world.connect(seed=5) as session:
            listener = Listener(session)
            await listener.end
            return listener.reply

    first, second = (play(LONG, gpu("lte,cut=1,stall=2"), scene) for _ in range(2))
    assert first == second
    assert first.stats.reconnects


@pytest.mark.parametrize("is_down", [False, True])
def test_a_hurried_request_outlives_a_dead_socket_but_not_a_dead_verifier(is_down):
    async def scene(world):
        async with world.connect(drafts=False) as session:
            session.connection._socket.transport.pause_reading()
            if is_down:
                await world.kill_daemon()
            events, started = asyncio.Queue(), now()
            session.start(chat_of(0), Options(seed=0), events.put_nowait, None, Extras(reach_s=4))
            assert isinstance(await events.get(), LinkError) == is_down
            assert now() - started < 12

    play(SHORT, cpu(), scene)
