"""The tool loop, over a real socket."""

import asyncio
import datetime
import json
import os
import socket
import subprocess
import sys
import threading

import psutil
import pytest

from edgespec import (
    ActError,
    AsyncClient,
    Client,
    LinkError,
    RequestError,
    Toolbox,
    ToolCall,
    ToolResult,
)
from edgespec_protocols.reply.format import NAMED_FORMATS
from tests.edgespec.tools import mcp_server
from tests.harness import script, spy_on, wait_until


def calling(*calls):
    calls = [ToolCall("", name, json.dumps(arguments)) for name, arguments in calls]
    return NAMED_FORMATS["smollm2"].spell(calls)


@pytest.fixture
def verifier(roomy_verifier):
    return roomy_verifier


@pytest.fixture
def client(url):
    with Client(url, draft=None) as client:
        yield client


def weekday(day: datetime.date) -> dict:
    """Name a date's day."""
    return {"day": day.strftime("%A"), "date": day}


async def fail() -> str:
    raise OSError("no disk")


def test_results_and_failures_go_back_to_the_model(verifier, client):
    released = threading.Event()

    def hang():
        released.wait()

    def wipe():
        raise AssertionError

    calls = [("weekday", {"day": "2024-02-29"}), ("fail", {}), ("hang", {}), ("wipe", {})]
    prompts = script(
        verifier, calling(*calls), calling(("weekday", {"day": "0000-01-01"})), "Done."
    )
    toolbox = Toolbox(
        [weekday, fail, hang, wipe], timeout=1, approve=lambda call: call.name != "wipe"
    )
    heard = []
    transcript = client.act("Go.", toolbox, listener=heard.append)
    released.set()
    assert [one.content for one in transcript.results[:4]] == [
        '{"day": "Thursday", "date": "2024-02-29"}',
        "Error: OSError: no disk",
        "Error: the tool took over 1 s",
        "Error: the user did not allow this call",
    ]
    assert transcript.results[4].content.startswith("Error: day: ")
    assert [one for one in heard if isinstance(one, ToolResult)] == transcript.results
    assert all(one.content in prompts[2] for one in transcript.results)
    assert "Name a date's day." in prompts[0]
    assert (transcript.text, len(transcript.messages)) == ("Done.", 9)


async def test_at_the_step_limit_the_model_must_answer(verifier, url):
    script(verifier, calling(("fail", {})))
    async with AsyncClient(url, draft=None) as client:
        transcript = await client.act("Go.", Toolbox([fail]), max_steps=2)
    assert (len(transcript.results), transcript.replies[-1].finish_reason) == (2, "stop")
    assert transcript.reached_limit


def test_a_failure_after_tools_have_run_keeps_their_results(verifier, client):
    def flood() -> str:
        return "x" * 10**6

    def first() -> str:
        return next(iter(()))

    script(verifier, calling(("first", {}), ("flood", {})))
    with pytest.raises(ActError, match="context holds") as caught:
        client.act("Go.", Toolbox([first, flood]))
    failure, flooded = caught.value.transcript.results
    assert "StopIteration" in failure.content
    assert flooded.content.endswith("x\n[992000 more characters were cut]")


async def test_cancelling_the_loop_cancels_its_tool(verifier, url):
    entered, left = asyncio.Event(), asyncio.Event()

    async def wait():
        entered.set()
        try:
            await asyncio.Future()
        finally:
            left.set()

    script(verifier, calling(("wait", {})))
    async with AsyncClient(url, draft=None) as client:
        task = asyncio.create_task(client.act("Go.", Toolbox([wait])))
        await entered.wait()
        task.cancel()
        await left.wait()
        with pytest.raises(asyncio.CancelledError):
            await task


@pytest.mark.parametrize(
    ("arguments", "kind", "complaint"),
    [
        ({"functions": [weekday], "early": ["weekdy"]}, RequestError, "tools are: weekday"),
        ({"functions": [weekday, weekday]}, RequestError, "its own name"),
        ({"functions": [len]}, RequestError, "is no tool"),
        ({"mcp_servers": {"a": {"args": []}}}, RequestError, "a command or a url"),
        ({"mcp_servers": {"a": {"command": "/no/such"}}}, LinkError, "'a' did not start"),
        (
            {"mcp_servers": {"a": {"command": sys.executable, "args": ["-c", "exit('No key')"]}}},
            LinkError,
            "did not start: No key",
        ),
    ],
)
def test_a_bad_toolbox_is_refused_with_the_cause(arguments, kind, complaint):
    with pytest.raises(kind, match=complaint):
        Toolbox(**arguments)


def test_an_mcp_server_s_own_hint_starts_nothing_early(verifier, client, tmp_path, capfd):
    reads = [calling(("read", {"name": "a"}))] * 3
    script(verifier, *reads, calling(("crash", {})), reads[0], "Done.")
    before = set(psutil.Process().children())
    with Toolbox(mcp_servers=mcp_server.settings(tmp_path / "calls")) as toolbox:
        transcript = client.act("Go.", toolbox)
    assert [one.content for one in transcript.results[:3]] == ["note a"] * 3
    assert [one.is_error for one in transcript.results[3:]] == [True, True]
    assert (transcript.early_calls, (tmp_path / "calls").read_text()) == ([], "a\n" * 3)
    assert (set(psutil.Process().children()), capfd.readouterr().err) == (before, "")


def test_an_mcp_server_is_reached_by_its_url(verifier, client, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    script(verifier, calling(("b.read", {"name": "a"})), "Done.")
    command = [sys.executable, mcp_server.__file__, str(port)]
    with subprocess.Popen(command, env=os.environ | {"CALLS": str(tmp_path / "calls")}) as server:
        try:
            wait_until(
                lambda: any(one.laddr for one in psutil.Process(server.pid).net_connections())
            )
            with Toolbox(
                mcp_servers={name: {"url": f"http://127.0.0.1:{port}/mcp"} for name in "ab"}
            ) as toolbox:
                assert client.act("Go.", toolbox).results[0].content == "note a"
        finally:
            server.kill()


def test_the_transcript_is_the_same_with_early_calls_and_across_reconnects(
    verifier, url, make_gguf
):
    """The random target chooses each call, and a similar model drafts."""
    state = {"sum": 0, "adds": 0}

    def peek(is_double: bool, is_negative: bool) -> int:
        return state["sum"] * (1 + is_double) * (1 - 2 * is_negative)

    def add(is_large: bool) -> int:
        state.update(sum=state["sum"] + 1 + 9 * is_large, adds=state["adds"] + 1)
        return state["sum"]

    def play(client, budget, cuts):
        state.update(sum=0, adds=0)
        toolbox, messages = Toolbox([peek, add], early=["peek"], early_budget=budget), []
        options = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 105}
        device, early_calls, count = client._device, [], iter(range(10**6))

        def cut(_):
            if cuts and next(count) % 50 == 20 and (connection := device.session.connection):
                device.session._loop.call_soon_threadsafe(connection.abort)

        for seed in range(6):
            choice = {"tool_choice": "add"} if seed % 3 == 1 else {"tool_choice": "peek"}
            transcript = client.act(
                "Go.", toolbox, max_steps=1, listener=cut, seed=seed, **options | choice
            )
            messages += transcript.messages
            early_calls += transcript.early_calls
        assert state["adds"] == 2
        return messages, early_calls

    draft = make_gguf(noise=0.08, max_position_embeddings=2048)
    with Client(url, draft=str(draft)) as client:
        truth, none = play(client, 0, cuts=False)
        spy_on(verifier.engine, delay_s=0.02)
        messages, early_calls = play(client, 4, cuts=True)
    assert (messages, none) == (truth, [])
    assert any(one.is_used for one in early_calls)
