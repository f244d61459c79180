"""Link control and fallback, end to end on the virtual clock."""

import asyncio
from itertools import groupby, pairwise

import pytest

from edgespec._network.connection import Connection
from edgespec_lab.link import relay
from edgespec_lab.sim.engine import TraceEngine
from edgespec_lab.sim.speed import replay, speedups
from edgespec_protocols.wire.block import Block
from edgespec_protocols.wire.messages import Draft
from edgespec_server.request.request import Request
from tests.lab.sim.helpers import Listener, cpu, good, gpu, make_traces, now, play, useless

GOOD = make_traces((good, 300))
LINEAR = tuple(0.2 * size for size in range(1, 34))


def follow(traces, setup):
    async def scene(world):
        async with world.connect() as session:
            listener = Listener(session)
            await listener.end
            return listener

    return play(traces, setup, scene)


@pytest.mark.parametrize("setup", [cpu("50"), cpu("500"), cpu("lte"), gpu("20"), gpu("100")])
def test_a_good_drafter_beats_plain_streaming_and_stop_and_wait_and_never_rests(setup):
    result = speedups(make_traces((good, 100)), setup)
    assert result.edgespec > max(1.2, result.stop_and_wait)
    assert result.rest_reason is None
    assert result.bytes_up_per_pass < 2000


@pytest.mark.parametrize(
    ("traces", "setup", "reason"),
    [
        (make_traces((useless, 600)), cpu(), "poor acceptance"),
        (GOOD, cpu(draft_seconds=(0.3,)), "slow device"),
        (GOOD, cpu(draft_duty=0.05), "low duty"),
        (make_traces((good, 1500)), gpu("2000"), "long link"),
        (make_traces((good, 1500)), gpu("20,up=4"), "slow uplink"),
        (GOOD, cpu(verify_seconds=LINEAR), "costly drafts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_when_drafting_does_not_pay_the_drafter_rests_and_says_why(traces, setup, reason):
    listener = follow(traces, setup)
    stats = listener.reply.stats
    assert stats.reason == reason
    assert stats.tokens_per_s * setup.verify_seconds[0] >= 0.97
    assert stats.draft_s < 0.1 * stats.decode_s
    assert "drafting" not in listener.states[listener.states.index("resting") :]


def test_a_full_verifier_rests_the_drafter_until_there_is_room():
    async def scene(world):
        async with world.connect() as session, world.connect(drafts=False) as crowd:
            others = [Listener(crowd, max_tokens=60) for _ in range(24)]
            listener = Listener(session)
            await asyncio.sleep(45)
            assert listener.reply.stats.reason == "full verifier"
            await asyncio.gather(listener.end, *(other.end for other in others))
            assert listener.reply.stats.state == "drafting"

    play(GOOD, cpu(), scene)


def test_the_drafter_comes_back_when_the_subject_changes_and_does_not_flap():
    listener = follow(make_traces((good, 100), (useless, 300), (good, 500)), cpu())
    states = [state for state, _ in groupby(listener.states)]
    assert states[:2] == ["drafting", "resting"]
    assert states[-2:] == ["probing", "drafting"]
    assert states.count("drafting") == 2


def test_a_resting_drafter_notices_that_a_long_link_has_got_short(monkeypatch):
    monkeypatch.setattr(relay._Path, "_delay_s", lambda _: 1 if now() < 15 else 0.01)
    listener = follow(make_traces((good, 1200)), gpu())
    assert "resting" in listener.states
    assert listener.states[-1] == "drafting"


def test_a_lower_duty_saves_work_and_costs_speed():
    full, eased = (replay(GOOD, cpu(draft_duty=duty))[0].stats for duty in (1, 0.25))
    assert eased.draft_s <= 0.25 * (eased.ttft_s + eased.decode_s) < 0.6 * full.draft_s
    assert 1.2 / 0.2 < eased.tokens_per_s < full.tokens_per_s


def test_the_link_is_estimated():
    stats = follow(GOOD, cpu("120,up=16")).reply.stats
    assert stats.rtt_ms == pytest.approx(120, abs=25)
    assert 12 < stats.uplink_kbit_s < 32  # it creeps up until a queue shows
    stats = follow(GOOD, cpu("lte")).reply.stats
    assert stats.rtt_ms == pytest.approx(80, abs=30)
    assert stats.jitter_ms == pytest.approx(30, abs=18)


def test_drafts_do_not_queue_behind_a_slow_uplink(monkeypatch):
    sent_at, waits, send, receive = [], [], Connection.send, Request.receive

    def sending(connection, message):
        if isinstance(message, Draft):
            sent_at.append(now())
        return send(connection, message)

    def receiving(request, block):
        waits.append(now() - sent_at[len(waits)])
        receive(request, block)

    monkeypatch.setattr(Connection, "send", sending)
    monkeypatch.setattr(Request, "receive", receiving)
    stats = follow(GOOD, cpu("50,up=16")).reply.stats
    assert max(waits[40:]) < 0.25
    assert stats.tokens_per_s * 0.2 > 1.5


def test_a_longer_link_makes_the_drafter_aim_deeper(monkeypatch):
    def mean_depth(link):
        depths, pack = [], Block.pack

        def packing(block):
            levels = [0]
            for node in block.nodes:
                levels.append(levels[node.parent] + 1)
            depths.append(max(levels))
            return pack(block)

        with monkeypatch.context() as patch:
            patch.setattr(Block, "pack", packing)
            follow(make_traces((good, 100)), cpu(link))
        return sum(depths) / len(depths)

    assert mean_depth("600") > mean_depth("10") + 1


def test_a_fast_drafter_sends_at_most_2_kb_a_pass():
    async def scene(world):
        async with world.connect() as session:
            listener, sent = Listener(session), {}
            while not listener.end.done():
                sent[listener.reply.stats.verify_passes] = listener.reply.stats.bytes_up
                await asyncio.sleep(0.001)
        totals = list(sent.values())
        return max(after - before for before, after in pairwise(totals))

    setup = gpu("1", verify_seconds=(0.5,) * 33, draft_seconds=(0.002,))
    assert 1500 < play(make_traces((good, 60)), setup, scene) <= 2000


def test_all_open_replies_are_drafted_for_in_shared_passes(monkeypatch):
    widths, forward = [], TraceEngine.forward

    def spying(engine, inputs):
        widths.extend([len(inputs)] * (engine.capacity.max_batch < 100))  # the draft model's
        return forward(engine, inputs)

    async def scene(world):
        async with world.connect() as session:
            listeners = [Listener(session, number) for number in range(3)]
            await asyncio.gather(*(one.end for one in listeners))
            return [one.reply.stats for one in listeners]

    monkeypatch.setattr(TraceEngine, "forward", spying)
    for stats in play(make_traces((good, 60), num_replies=3), gpu(), scene):
        assert stats.reply_tokens > 1.5 * stats.verify_passes
    assert widths.count(3) > len(widths) / 4


def test_a_reply_beyond_the_draft_model_s_room_is_told_so_and_gets_the_next_place():
    async def scene(world):
        async with world.connect() as session:
            *first, last = [Listener(session, max_tokens=n) for n in (*[20] * 8, 80)]
            await asyncio.sleep(0.2)
            assert {one.reply.stats.reason for one in first} == {None}
            assert last.reply.stats.reason == "another reply"
            await last.end
            assert last.reply.stats.state == "drafting"
            assert last.reply.stats.accepted_tokens > 10

    play(GOOD, gpu(), scene)
