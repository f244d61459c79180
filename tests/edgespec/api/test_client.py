import random
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from websockets.sync.server import serve

from edgespec import Client, LinkError, ModelError, ProtocolError, RequestError, Usage
from edgespec_engines.draft.model_source import ModelSource
from edgespec_protocols.wire.codec import encode
from edgespec_protocols.wire.messages import Commit, Started, Welcome
from tests import tiny
from tests.harness import CHAT, plain_reply, spy_on, wait_until

PROMPT = CHAT[0].content
OPTIONS = {"temperature": 0.8, "seed": 3, "max_tokens": 60}


@pytest.fixture
def truth(verifier):
    return plain_reply(verifier.engine, **OPTIONS)


@pytest.fixture
def inputs(verifier, truth):
    """Slows the verifier down, so that drafts arrive in time."""
    return spy_on(verifier.engine, delay_s=0.02)


@pytest.fixture
def client(url, draft_path, inputs):
    with Client(url, draft=str(draft_path)) as client:
        yield client


def test_a_drafted_reply_streams_the_target_s_own_sample(client, truth, capfd):
    stream = client.stream(PROMPT, **OPTIONS, logprobs=0)
    chunks = list(stream)
    reply, stats = stream.reply, stream.reply.stats
    assert reply.token_ids == [token for chunk in chunks for token in chunk.token_ids] == truth
    assert reply.text == "".join(chunk.text for chunk in chunks)
    assert (reply.finish_reason, reply.seed, len(reply.logprobs)) == ("length", 3, 60)
    assert stats.accepted_tokens == sum(stats.accepted_by_depth) == 60 - stats.verify_passes > 0
    assert stats.accepted_tokens == sum(len(one.token_ids) for one in chunks if one.is_drafted)
    assert stats.speedup == pytest.approx(59 / (stats.verify_passes - 1), rel=0.3)
    assert reply.usage == Usage(stats.prompt_tokens, 60, stats.prompt_tokens + 60)
    assert min(stats.ttft_s, stats.decode_s, stats.bytes_up, stats.bytes_down, stats.rtt_ms) > 0
    assert capfd.readouterr() == ("", "")


def test_the_seed_that_the_client_picked_reproduces_the_reply(client):
    first, other = (client.chat(PROMPT, max_tokens=12, temperature=2) for _ in range(2))
    again = client.chat(
        [{"role": "user", "content": PROMPT}], max_tokens=12, temperature=2, seed=first.seed
    )
    assert other.token_ids != first.token_ids == again.token_ids


def test_leaving_the_loop_cancels_and_nothing_leaks_into_the_next_reply(
    client, verifier, truth, inputs
):
    stream = client.stream("Go on for long.", max_tokens=200, seed=0)
    for _ in stream:
        break
    assert stream.reply.finish_reason == "cancelled"
    assert stream.reply.token_ids
    wait_until(lambda: not verifier.batch.running)
    assert len(inputs) < 25
    assert client.chat(PROMPT, **OPTIONS).token_ids == truth


def test_threads_share_a_client(client, truth):
    with ThreadPoolExecutor(3) as pool:
        replies = pool.map(lambda n: client.chat(PROMPT, **OPTIONS | {"max_tokens": n}), [9, 20, 5])
    assert [reply.token_ids for reply in replies] == [truth[:9], truth[:20], truth[:5]]


def test_the_drafter_turns_to_the_next_open_reply(client, truth):
    short = client.stream(PROMPT, **OPTIONS | {"max_tokens": 5})
    reply = client.chat(PROMPT, **OPTIONS)
    assert (short.reply.token_ids, reply.token_ids) == (truth[:5], truth)
    assert reply.stats.accepted_tokens > 0


@pytest.mark.parametrize(
    ("chat", "options", "message"),
    [
        (PROMPT, {"n": 2}, "'n' is not supported"),
        ([{"role": "user"}], {}, "has no content"),
        ("x" * 300, {}, "318 tokens"),
        (random.Random(0).randbytes(1_500_000).hex(), {}, "characters"),
    ],
    ids=["option", "message", "long", "over a megabyte"],
)
def test_a_refused_request_leaves_the_client_usable(client, truth, chat, options, message):
    with pytest.raises(RequestError, match=message):
        client.chat(chat, **options)
    assert client.chat(PROMPT, **OPTIONS | {"max_tokens": 3}).token_ids == truth[:3]


def test_a_drafter_that_does_not_load_is_reported_and_the_reply_completes(url, truth):
    with Client(url, draft="./missing.gguf") as client:
        reply = client.chat(PROMPT, **OPTIONS)
    assert reply.token_ids == truth
    assert "missing.gguf" in reply.stats.draft_problem


def test_a_drafter_that_dies_mid_reply_is_reported_and_comes_back(client, truth, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ModelSource, "_take_in", lambda *_: 1 / 0)
        reply = client.chat(PROMPT, **OPTIONS)
    assert reply.token_ids == truth
    assert "ZeroDivisionError" in reply.stats.draft_problem
    stats = client.chat(PROMPT, **OPTIONS).stats
    assert stats.draft_problem is None
    assert stats.accepted_tokens > 0


def test_a_mismatched_pair_is_bridged_and_its_first_difference_named(
    url, make_gguf, truth, inputs, caplog
):
    with Client(url, draft=str(make_gguf(merges=[*tiny.MERGES[:-1], "o r"]))) as client:
        reply = client.chat(PROMPT, **OPTIONS)
    assert (reply.token_ids, reply.stats.accepted_tokens > 5) == (truth, True)
    assert "token 263 is 'or' to the draft model and 'er'" in caplog.text


def test_an_unreachable_server_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"ws://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(
            LinkError, match=f"Cannot reach a verifier at {url}: Connection refused"
        ):
            Client(url, draft=None)
    with pytest.raises(LinkError, match="Use ws://HOST:PORT"):
        Client("localhost:8765", draft=None)


@pytest.mark.parametrize("key", [None, "wrong"])
def test_a_server_s_key_is_required(start_daemon, verifier, key):
    with pytest.raises(LinkError, match="API key"):
        Client(start_daemon(verifier, api_key="secret"), draft=None, api_key=key)


def test_loopback_ignores_proxy_variables(url, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{unused.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        with Client(url, draft=None) as client:
            assert client.model == "tiny"


@pytest.mark.parametrize(
    "frame",
    [
        b"junk",
        encode(Commit(0, (5,) * 15, "past the context", 0, 0, 0)),
        encode(Commit(0, (16,), "past the vocabulary", 0, 0, 0)),
        encode(Commit(0, (5,), "x" * 2**20, 0, 0, 0)),
    ],
    ids=["junk", "tokens", "id", "text"],
)
def test_a_frame_that_no_verifier_could_send_raises_and_the_verified_text_stays(frame):
    def fake_verifier(connection):
        connection.recv()
        connection.send(encode(Welcome(1, "fake", 16, 16, (), "f", (0.1,))))
        connection.recv()
        connection.send(encode(Started(0, (1,), 0)))
        connection.send(encode(Commit(0, (5,), "so far", 0, 0, 0)))
        connection.send(frame)

    with serve(fake_verifier, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with Client(f"ws://127.0.0.1:{server.socket.getsockname()[1]}", draft=None) as client:
            stream = client.stream("hi")
            with pytest.raises(ProtocolError):
                list(stream)
            assert stream.reply.text == "so far"
            with pytest.raises(ProtocolError):
                client.chat("again")


def test_a_closed_client_says_so(client):
    client.close()
    with pytest.raises(LinkError, match="closed"):
        client.chat(PROMPT)


def test_the_embedded_verifier_answers_and_ends_on_close(target_path, draft_path, truth):
    before = set(psutil.Process().children())
    with Client(model=str(target_path), draft=str(draft_path)) as client:
        (child,) = set(psutil.Process().children()) - before
        assert client.chat(PROMPT, **OPTIONS).token_ids == truth
    assert not child.is_running()


def test_the_embedded_verifier_ends_when_its_parent_is_killed(target_path):
    script = (
        "import sys, edgespec; c = edgespec.Client(model=sys.argv[1], draft=None); input('up\\n')"
    )
    command = [sys.executable, "-c", script, target_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"up\n"
        (child,) = psutil.Process(parent.pid).children()
        parent.kill()

    def has_ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended)


def test_the_embedded_verifier_s_load_error_reaches_the_caller(tmp_path):
    (tmp_path / "bad.gguf").write_text("not a model")
    with pytest.raises(ModelError, match=r"Could not load .*bad\.gguf"):
        Client(model=str(tmp_path / "bad.gguf"), draft=None)


def test_a_program_can_exit_in_the_middle_of_a_stream(url, inputs):
    script = (
        "import sys, edgespec; client = edgespec.Client(sys.argv[1], draft=None);"
        "chunks = iter(client.stream('hi')); next(chunks)"
    )
    done = subprocess.run([sys.executable, "-c", script, url], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


def test_an_unknown_dtype_is_named_before_any_download():
    with pytest.raises(ModelError, match="no dtype 'fp16'"):
        Client(dtype="fp16")
