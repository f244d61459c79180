"""The simulator and the link emulator themselves."""

import asyncio
import json
import statistics

import msgspec
import pytest

from edgespec import RequestError
from edgespec._network.connection import Connection
from edgespec_lab.link.relay import relay
from edgespec_lab.link.shape import LinkShape, parse_shape
from edgespec_lab.sim.hardware import assumed_verifier
from edgespec_lab.sim.loop import run_virtually
from edgespec_lab.sim.speed import replay, speedups
from edgespec_lab.sim.traces import BUILT_IN, Position, read_traces
from edgespec_protocols.wire.messages import Draft
from edgespec_tui.cli import main
from tests.lab.sim.helpers import cpu, good, gpu, make_traces, now, truth


def over(link, talk):
    """Run `talk(reader, writer)` against an echo server behind that link."""

    async def echo(reader, writer):
        while data := await reader.read(2**16):
            writer.write(data)
        writer.close()

    async def scene(_):
        server = await asyncio.start_server(echo, "127.0.0.1", 0)
        async with relay(server.sockets[0].getsockname()[1], parse_shape(link)) as port:
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            try:
                return await talk(reader, writer)
            finally:
                writer.close()

    return run_virtually(scene)


async def ping_often(reader, writer):
    times = []
    for _ in range(400):
        started = now()
        writer.write(b"x")
        await reader.readexactly(1)
        times.append(1000 * (now() - started))
    return times


def test_the_emulator_has_the_rtt_and_jitter_of_its_preset():
    times = over("lte", ping_often)
    assert statistics.mean(times) == pytest.approx(70, rel=0.07)
    assert statistics.stdev(times) == pytest.approx(30, rel=0.15)


def test_the_emulator_keeps_the_order_and_the_bandwidth():
    data = bytes(range(250)) * 400

    async def upload(reader, writer):
        writer.write(data)
        return await reader.readexactly(len(data)), now()

    assert over("lte,up=80", upload) == (data, pytest.approx(10.3, abs=0.3))


def test_the_emulator_stalls_cuts_and_freezes():
    times = sorted(over("50,stall=5", ping_often))
    assert (round(times[200]), times[-1] > 500) == (50, True)

    async def listen(reader, _):
        return await asyncio.wait_for(reader.read(), 1000), now()

    assert over("50,idle=30", listen) == (b"", pytest.approx(30))
    assert over("50,cut=5", listen)[0] == b""
    with pytest.raises(TimeoutError):
        over("50,freeze=1", lambda *ends: asyncio.wait_for(ping_often(*ends), 1000))


def test_a_link_is_an_rtt_or_a_preset_with_changes():
    assert parse_shape("200") == LinkShape(rtt=200)
    assert parse_shape("LTE, up=16,cut=30") == LinkShape(70, 30, 16, 20_000, cut=30)


@pytest.mark.parametrize("text", ["", "5g", "-1", "nan", "lte,loss=1", "50,lte", "jitter=5", "1e9"])
def test_a_bad_link_is_refused(text):
    with pytest.raises(RequestError, match="link"):
        parse_shape(text)


def test_plain_streaming_takes_one_step_a_token():
    traces = make_traces((good, 30))
    (reply,) = replay(traces, cpu("200"), drafts=False)
    assert reply.token_ids == truth(traces)
    assert reply.stats.decode_s == pytest.approx(29 * 0.2)


def test_the_drafter_learns_nothing_of_a_token_before_its_commit(monkeypatch):
    """With the target's pick changed, the same blocks leave until that pick has arrived."""
    traces, sent, send = make_traces((good, 40)), [], Connection.send

    def sending(connection, message):
        if isinstance(message, Draft) and int.from_bytes(message.block[:4], "little") <= 20:
            sent[-1].append((now(), message.block))
        return send(connection, message)

    monkeypatch.setattr(Connection, "send", sending)
    for rank in (0, 1):
        # With equal scores everywhere, only a leak could make the true path look different.
        positions = [Position(0, (1.5, 2.5))] * 40
        positions[20] = Position(rank, (1.5, 2.5))
        reply = msgspec.structs.replace(traces.replies[0], positions=tuple(positions))
        sent.append([])
        replay(msgspec.structs.replace(traces, replies=(reply,)), cpu())
    shared = min(map(len, sent))
    assert sent[0][:shared] == sent[1][:shared]
    assert shared > 20


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("{}", "does not hold traces"),
        ("[1", "does not hold traces"),
        ('{"format_version": 2}', "later release"),
    ],
)
def test_a_bad_trace_file_is_named(tmp_path, content, complaint):
    (tmp_path / "t.json").write_text(content)
    with pytest.raises(RequestError, match=complaint):
        read_traces(tmp_path / "t.json")


@pytest.mark.parametrize(
    ("step_ms", "link", "floor"),
    [(40, "20", 2.4), (40, "100", 1.55), (20, "20", 1.7), (20, "100", 1.15)],
)
def test_the_policies_keep_their_speed_on_the_built_in_traces(step_ms, link, floor):
    setup = gpu(link, verify_seconds=assumed_verifier(step_ms))
    assert speedups(read_traces(BUILT_IN), setup).edgespec >= floor


def test_traces_are_recorded_replayed_and_drawn(url, draft_path, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    path, plot = tmp_path / "traces.json", tmp_path / "plot.svg"
    record = f"simulate --record {path} --server {url} --draft {draft_path} --num-prompts 2"
    assert main([*record.split(), "--max-tokens", "24"]) == 0
    ranks = [one.rank for reply in read_traces(path).replies for one in reply.positions]
    assert len(ranks) == 48 > ranks.count(0) > 12
    assert main(record.split()) == 1
    assert "must be a new file" in capsys.readouterr().err

    command = f"simulate --traces {path} --step 40 --link 10 intercontinental".split()
    assert main([*command, "--json", "--plot", str(plot)]) == 0
    near, far = json.loads(capsys.readouterr().out)
    assert near["edgespec"] > far["edgespec"] > far["stop_and_wait"]
    assert "server-side" in plot.read_text()
    assert main(command) == 0
    assert "Simulated speed" in capsys.readouterr().out
