"""One call holds up no other, and one request's fault or one task's is nobody else's."""

import asyncio
import threading
from contextlib import contextmanager

import pytest

from edgespec import AsyncClient, Client, EdgespecError, LinkError, RequestError
from edgespec._api import client as client_module
from edgespec._draft.controller import DraftController
from edgespec._network.request import Request
from tests.harness import CHAT, make_verifier, plain_reply, spy_on, wait_until

PROMPT, OPTIONS = CHAT[0].content, {"seed": 0, "max_tokens": 60}


@pytest.fixture
def verifier(open_engine, target_path):
    return make_verifier(open_engine(target_path, cache_tokens=1000))


@pytest.fixture
def truth(verifier):
    truth = plain_reply(verifier.engine, **OPTIONS)
    spy_on(verifier.engine, delay_s=0.005)
    return truth


def test_a_chat_of_too_many_messages_is_refused_and_other_replies_go_on(url, truth):
    with Client(url, draft=None) as client:
        bystander = client.stream(PROMPT, **OPTIONS)
        with pytest.raises(RequestError, match=r"65537 messages\. Send at most 4096"):
            client.chat([{"role": "user", "content": "Hi"}] * 65_537)
        assert [token for chunk in bystander for token in chunk.token_ids] == truth
    assert bystander.reply.stats.reconnects == 0


def test_a_fault_in_reading_one_reply_fails_it_alone(url, verifier, truth, monkeypatch):
    commit = Request.commit
    monkeypatch.setattr(
        Request, "commit", lambda one, news: 1 / 0 if one.options.seed else commit(one, news)
    )
    with Client(url, draft=None) as client:
        bystander = client.stream(PROMPT, **OPTIONS)
        with pytest.raises(EdgespecError, match="ZeroDivisionError"):
            client.chat(PROMPT, seed=1, max_tokens=200)
        assert [token for chunk in bystander for token in chunk.token_ids] == truth
        wait_until(lambda: not verifier.batch.running)
    assert bystander.reply.stats.reconnects == 0


@contextmanager
def stalled(client):
    """Keep the session's thread busy. The test fails if anything inside waits for that thread."""
    has_stalled, may_go_on, in_time = threading.Event(), threading.Event(), []

    def stall():
        has_stalled.set()
        in_time.append(may_go_on.wait(10))

    client._device.session._loop.call_soon_threadsafe(stall)
    has_stalled.wait()
    yield
    assert not in_time
    may_go_on.set()


async def test_stream_and_cancel_do_not_wait_for_the_session_s_thread(url, verifier, truth):
    async with AsyncClient(url, draft=None) as client:
        cancelled = client.stream(PROMPT, seed=0, max_tokens=200)
        await asyncio.to_thread(wait_until, lambda: cancelled.reply.token_ids)
        with stalled(client):
            later, never = client.stream(PROMPT, **OPTIONS), client.stream(PROMPT)
            for stream in (cancelled, never):
                stream.cancel()
                assert stream.reply.finish_reason == "cancelled"
            kept = list(cancelled.reply.token_ids)
        assert [token async for chunk in later for token in chunk.token_ids] == truth
        await asyncio.to_thread(wait_until, lambda: not verifier.batch.running)
    assert [token async for chunk in cancelled for token in chunk.token_ids] == kept
    assert (cancelled.reply.token_ids, cancelled.reply.usage.completion_tokens) == (kept, len(kept))
    assert never.reply.token_ids == []


@pytest.fixture
def attempts(monkeypatch):
    """The first attempt to connect fails once its gate opens. The others add their devices."""
    gate, made, make = threading.Event(), [], client_module.Device

    def attempt(settings):
        made.append(None)
        if len(made) == 1:
            gate.wait(30)
            raise LinkError("Not yet.")
        made[-1] = make(settings)
        return made[-1]

    monkeypatch.setattr(client_module, "Device", attempt)
    return gate, made


async def test_callers_that_retry_connecting_share_one_attempt(url, attempts):
    (gate, made), client = attempts, AsyncClient(url, draft=None)

    async def insist():
        with pytest.raises(LinkError, match="Not yet"):
            await client.connect()
        await client.connect()

    callers = [asyncio.create_task(insist()) for _ in range(3)]
    await asyncio.sleep(0)
    gate.set()
    await asyncio.gather(*callers)
    await client.close()
    assert len(made) == 2
    assert not made[1]._loop._thread.is_alive()


async def test_a_retry_does_not_get_the_error_of_an_attempt_that_was_given_up(url, attempts):
    (gate, _), client = attempts, AsyncClient(url, draft=None)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(client.connect(), 0.01)
    gate.set()
    await asyncio.to_thread(wait_until, client._opening.done)
    async with client:
        assert client.model == "tiny"


def test_if_the_drafting_task_fails_replies_go_on_and_say_why(url, truth, monkeypatch):
    monkeypatch.setattr(DraftController, "_work", lambda *_: 1 / 0)
    with Client(url, draft="retrieval") as client:
        for reply in (client.chat(PROMPT, **OPTIONS) for _ in range(2)):
            assert reply.token_ids == truth
            assert "ZeroDivisionError" in reply.stats.draft_problem


def test_if_a_connection_s_task_fails_its_replies_end_with_the_cause(url, truth, monkeypatch):
    with Client(url, draft=None) as client:
        with monkeypatch.context() as patch:
            patch.setattr(client._device.session.connection._socket, "send", lambda _: 1 / 0)
            with pytest.raises(EdgespecError, match="ZeroDivisionError"):
                client.chat(PROMPT, timeout=30)
        assert client.chat(PROMPT, **OPTIONS).token_ids == truth


def test_a_fault_in_reading_one_reply_s_draft_costs_no_other_its_drafts(url, truth, monkeypatch):
    def predict_calls(request):
        if request.options.seed and not request.lock._is_owned():  # not while it reads a commit
            raise KeyError

    monkeypatch.setattr(Request, "predict_calls", predict_calls)
    with Client(url, draft="retrieval") as client:
        assert "KeyError" in client.chat("ab ab ab", seed=1, max_tokens=99).stats.draft_problem
        assert client.chat(PROMPT, **OPTIONS).stats.draft_problem is None
