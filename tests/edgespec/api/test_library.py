"""The clients as a library: asynchronous use, raw text, timeouts, reasoning and guesses."""

import asyncio
import signal
import threading

import psutil
import pytest

from edgespec import AsyncClient, Client, LinkError, ReplyTimeoutError, RequestError
from tests import tiny
from tests.harness import CHAT, make_verifier, plain_reply, script, spy_on, wait_until

PROMPT = CHAT[0].content
OPTIONS = {"temperature": 0.8, "seed": 3, "max_tokens": 30}


async def test_concurrent_replies_share_an_async_client(url, verifier):
    truth = plain_reply(verifier.engine, **OPTIONS)
    inputs = spy_on(verifier.engine, delay_s=0.005)
    async with AsyncClient(url, draft=None) as client:
        stream = client.stream(PROMPT, **OPTIONS)
        replies = await asyncio.gather(*(client.chat(PROMPT, **OPTIONS) for _ in range(2)))
        text = "".join([chunk.text async for chunk in stream])
    assert [(reply.token_ids, reply.text) for reply in replies] == [(truth, text)] * 2
    assert len({seq_input.sequence for seq_input in inputs}) == 3
    with pytest.raises(LinkError, match="closed"):
        await client.chat(PROMPT)


@pytest.mark.parametrize("how", ["break", "with", "task"])
async def test_every_way_out_of_an_async_stream_frees_the_verifier(url, verifier, how):
    inputs = spy_on(verifier.engine, delay_s=0.02)
    async with AsyncClient(url, draft=None) as client:
        stream = client.stream(PROMPT, seed=0, max_tokens=200)

        async def read():
            async for _ in stream:
                if how == "break":
                    break
                if how == "task":
                    asyncio.current_task().cancel()

        if how == "with":
            async with stream:
                await asyncio.to_thread(wait_until, lambda: stream.reply.token_ids)
        else:
            await asyncio.wait([asyncio.create_task(read())])
        await asyncio.to_thread(wait_until, lambda: not verifier.batch.running)
        assert stream.reply.finish_reason == "cancelled"
        assert 0 < stream.reply.usage.completion_tokens < len(inputs) + 1 < 100


async def test_an_async_client_must_connect_and_may_try_again(start_daemon, verifier):
    client = AsyncClient(start_daemon(verifier, api_key="secret"), draft=None)
    with pytest.raises(LinkError, match="not connected"):
        client.stream(PROMPT)
    attempts = []
    for _ in range(2):
        with pytest.raises(LinkError, match="API key") as caught:
            await client.connect()
        attempts.append(caught.value)
    assert attempts[0] is not attempts[1]


async def test_giving_up_on_connecting_leaves_no_verifier_behind(target_path):
    before = set(psutil.Process().children())

    def children():
        return set(psutil.Process().children()) - before

    entering = asyncio.create_task(AsyncClient(model=str(target_path), draft=None).__aenter__())
    await asyncio.to_thread(wait_until, children)
    entering.cancel()
    await asyncio.wait([entering])
    await asyncio.to_thread(wait_until, lambda: not children())


async def test_the_blocking_client_works_inside_a_running_loop_as_in_a_notebook(url):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    threads = set(threading.enumerate())
    with Client(url, draft=None) as client:
        assert len(client.chat(PROMPT, **OPTIONS).token_ids) == 30
        assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
    assert "link" not in {thread.name for thread in set(threading.enumerate()) - threads}


def test_a_completion_continues_raw_text(url):
    templated = f"<|im_start|>user\n{PROMPT}<|im_end|>\n<|im_start|>assistant\n"
    with Client(url, draft=None) as client:
        chat = client.chat(PROMPT, **OPTIONS)
        assert client.complete(templated, **OPTIONS).token_ids == chat.token_ids
        assert client.complete("abc", **OPTIONS).usage.prompt_tokens == 3
        for bad, message in [("", "empty"), ([{"role": "user"}], "continues a string")]:
            with pytest.raises(RequestError, match=message):
                client.complete(bad)


def test_a_timeout_cancels_and_keeps_what_arrived(url, verifier):
    spy_on(verifier.engine, delay_s=0.05)
    with Client(url, draft=None, timeout=1) as client:
        stream = client.stream(PROMPT, seed=0, max_tokens=200)
        with pytest.raises(ReplyTimeoutError, match="over 1 s"):
            list(stream)
        assert stream.reply.finish_reason == "cancelled"
        wait_until(lambda: not verifier.batch.running)
        assert client.chat(PROMPT, **OPTIONS, timeout=60).finish_reason == "length"
        with pytest.raises(RequestError, match="timeout is 0"):
            client.chat(PROMPT, timeout=0)


@pytest.mark.parametrize("opener", ["model", "template"])
def test_reasoning_is_kept_apart_from_the_text(start_daemon, open_engine, make_gguf, opener):
    template = tiny.TEMPLATE + "<think>\n\n" * (opener == "template")
    verifier = make_verifier(open_engine(make_gguf(template=template)))
    script(verifier, "<think>" * (opener == "model") + "Hm.</think>\nYes.")
    with Client(start_daemon(verifier), draft=None) as client:
        reply = client.chat(PROMPT)
        assert (reply.reasoning, reply.text) == ("Hm.", "Yes.")
        assert "</think>" in client.complete("raw").text


def test_the_guess_of_a_perfect_drafter_is_the_text_to_come(
    url, verifier, target_path, monkeypatch
):
    # Retrieval's guesses may be wrong.
    monkeypatch.setattr("edgespec._draft.sources.Retrieval", lambda *_: None)
    spy_on(verifier.engine, delay_s=0.05)
    with Client(url, draft=str(target_path)) as client:
        stream = client.stream(PROMPT, temperature=0, max_tokens=80)
        guesses = [stream.guess for _ in stream]
    whole = stream.reply.text.replace("\ufffd", "")
    assert any(guesses)
    assert all(guess in whole for guess in guesses if guess.isascii())
    assert stream.guess == ""
