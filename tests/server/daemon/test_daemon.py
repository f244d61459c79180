"""The daemon as another client would meet it: frames over a real socket."""

import http.client
import threading

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from edgespec import Client, LinkError
from edgespec_protocols.wire.codec import decode, encode
from edgespec_protocols.wire.messages import (
    Commit,
    Draft,
    Fatal,
    Finished,
    Generate,
    Hello,
    Refused,
    Started,
    Welcome,
)
from edgespec_server.daemon import listener
from edgespec_server.daemon.access import Keys
from edgespec_server.daemon.connection import Connection
from edgespec_server.verify import worker
from tests.harness import CHAT, Transcript, make_verifier, plain_reply, spy_on, wait_until

GENERATE = Generate(0, CHAT, {"seed": 0, "max_tokens": 200})


def receive(socket, kind):
    while not isinstance(message := decode(socket.recv(timeout=30)), kind):
        pass
    return message


def health(url):
    connection = http.client.HTTPConnection(url.removeprefix("ws://"), timeout=30)
    connection.request("GET", "/health?probe=1")
    return connection.getresponse().status


@pytest.mark.parametrize(
    ("frames", "complaint"),
    [
        ([b"\x00garbage"], "Malformed frame"),
        (["hello"], "it is text"),
        ([encode(Hello((2, 3)))], "speaks protocol version 1, and the client [2, 3]"),
        ([encode(GENERATE)], "'generate' is not allowed"),
        ([encode(Hello((1,))), b"\x07"], "first byte"),
    ],
)
def test_a_bad_frame_gets_one_clear_error_and_the_daemon_serves_on(
    url, verifier, frames, complaint
):
    truth = plain_reply(verifier.engine, max_tokens=8)
    with Client(url, draft=None) as bystander, connect(url, proxy=None) as socket:
        for frame in frames:
            socket.send(frame)
        fatal = receive(socket, Fatal)
        assert fatal.code == "protocol"
        assert complaint in fatal.message
        with pytest.raises(ConnectionClosed):
            socket.recv(timeout=30)
        assert bystander.chat(CHAT[0].content, seed=0, max_tokens=8).token_ids == truth


@pytest.mark.parametrize("farewell", [None, b"\x07"], ids=["closed", "bad frame"])
def test_a_connection_that_ends_mid_reply_frees_the_verifier(url, verifier, farewell):
    inputs = spy_on(verifier.engine, delay_s=0.05)
    with connect(url, proxy=None, max_queue=None) as socket:
        socket.send(encode(Hello((1,))))
        socket.send(encode(GENERATE))
        wait_until(lambda: len(inputs) > 3)
        if farewell:
            socket.send(farewell)
            assert "first byte" in receive(socket, Fatal).message
    wait_until(lambda: not verifier.batch.running)
    assert len(inputs) < 100


def test_a_bad_option_fails_its_request_and_not_the_connection(url):
    with connect(url, proxy=None) as socket:
        socket.send(encode(Hello((1,))))
        socket.send(encode(Generate(0, CHAT, {"seed": 0, "mirostat": 2})))
        refusal = receive(socket, Refused)
        assert (refusal.request_id, refusal.code) == (0, "invalid_request")
        assert "'mirostat' is not supported" in refusal.message
        socket.send(encode(Generate(1, CHAT, {"seed": 0, "max_tokens": 2})))
        assert receive(socket, Finished).reason == "length"


def test_the_vocabulary_travels_only_when_the_digests_differ(url, verifier):
    tokenizer = verifier.engine.tokenizer
    for digest, pieces in [(None, None), (tokenizer.digest, None), (b"x", tuple(tokenizer.pieces))]:
        with connect(url, proxy=None) as socket:
            socket.send(encode(Hello((1,), digest)))
            assert receive(socket, Welcome).pieces == pieces


def test_health_answers_during_a_pass_and_without_the_key(start_daemon, verifier):
    entered, release, forward = threading.Event(), threading.Event(), verifier.engine.forward
    verifier.engine.forward = lambda inputs: (entered.set(), release.wait(30), forward(inputs))[-1]
    url = start_daemon(verifier, api_key="secret")
    with Client(url, draft=None, api_key="secret") as client:
        client.stream("hi", max_tokens=1)
        assert entered.wait(30)
        assert health(url) == 200
        release.set()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_health_turns_red_when_the_verifier_has_died(start_daemon, verifier):
    verifier.step = lambda: 1 / 0
    url = start_daemon(verifier)
    wait_until(lambda: health(url) == 503)


def test_health_turns_red_while_a_pass_is_stuck(start_daemon, verifier, monkeypatch):
    release, forward = threading.Event(), verifier.engine.forward
    verifier.engine.forward = lambda inputs: (release.wait(30), forward(inputs))[-1]
    monkeypatch.setattr(worker, "_STUCK_AFTER_S", 0.2)
    url = start_daemon(verifier)
    with Client(url, draft=None) as client:
        client.stream("hi", max_tokens=1)
        wait_until(lambda: health(url) == 503)
        release.set()
        wait_until(lambda: health(url) == 200)


def test_a_dead_engine_turns_health_red_and_lets_its_clients_go(start_daemon, verifier):
    forward, verifier.engine.forward = verifier.engine.forward, lambda _: 1 / 0
    url = start_daemon(verifier)
    with connect(url, proxy=None) as socket:
        socket.send(encode(Hello((1,))))
        socket.send(encode(GENERATE))
        receive(socket, Refused)
        with pytest.raises(ConnectionClosed):
            socket.recv(timeout=30)
    assert health(url) == 503
    with pytest.raises(LinkError, match="HTTP 503"):
        Client(url, draft=None)
    verifier.engine.forward = forward
    wait_until(lambda: health(url) == 200)


def test_a_client_that_comes_back_ends_its_earlier_connection(url):
    with connect(url, proxy=None) as earlier, connect(url, proxy=None) as later:
        for socket in (earlier, later):
            socket.send(encode(Hello((1,), None, b"s" * 16)))
            receive(socket, Welcome)
        with pytest.raises(ConnectionClosed):
            earlier.recv(timeout=30)
        later.send(encode(Generate(0, CHAT, {"seed": 0, "max_tokens": 2})))
        assert receive(later, Finished).reason == "length"


def test_web_pages_are_turned_away(url):
    with (
        pytest.raises(InvalidStatus, match="403"),
        connect(url, origin="http://localhost", proxy=None),
    ):
        pass


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (Generate(1, CHAT * 65_537, {"seed": 0}), "length <= 65536"),
        (Generate(1, CHAT, {"seed": 0, "stop": [["nested"]]}), "got `array`"),
        (Generate(1, ({"role": "user", "content": "", "new": 1},), {}), "unknown field `new`"),
        (Draft(1, b"cut"), "draft block"),
    ],
    ids=["messages", "option", "field", "block"],
)
def test_what_one_request_does_wrong_fails_it_alone(
    start_daemon, open_engine, target_path, fault, complaint
):
    """Release 0.1 sends such a chat without checking it."""
    verifier = make_verifier(open_engine(target_path, cache_tokens=1000))
    truth = plain_reply(verifier.engine, max_tokens=200)
    spy_on(verifier.engine, delay_s=0.003)
    with connect(start_daemon(verifier), proxy=None, max_queue=None) as socket:
        socket.send(encode(Hello((1,))))
        socket.send(encode(GENERATE))
        heard = Transcript([])

        def read_until(is_enough):
            while not is_enough():
                heard.messages.append(decode(socket.recv(timeout=30)))

        if isinstance(fault, Draft):
            socket.send(encode(Generate(1, CHAT, GENERATE.options)))
            read_until(lambda: len(heard.of(Started)) == 2)
        socket.send(encode(fault))
        read_until(lambda: heard.of(Refused) and heard.of(Finished))
    (refused,) = heard.of(Refused)
    assert (refused.request_id, complaint in refused.message) == (1, True)
    assert [
        token for one in heard.of(Commit) if not one.request_id for token in one.tokens
    ] == truth


def test_a_writer_that_fails_ends_its_connection_and_the_reply_resumes(
    url, verifier, monkeypatch, caplog
):
    truth, send, faults = plain_reply(verifier.engine, max_tokens=8), Connection._send, [KeyError]

    async def failing_once(connection, message):
        if isinstance(message, Commit) and faults:
            raise faults.pop()
        await send(connection, message)

    monkeypatch.setattr(Connection, "_send", failing_once)
    with Client(url, draft=None) as client:
        reply = client.chat(CHAT[0].content, seed=0, max_tokens=8, timeout=30)
    assert (reply.token_ids, reply.stats.reconnects) == (truth, 1)
    assert "KeyError" in caplog.text


def test_health_turns_red_if_the_watchdog_fails(start_daemon, verifier, monkeypatch, caplog):
    monkeypatch.setattr(listener, "_WATCH_INTERVAL_S", 0.01)
    url = start_daemon(verifier)
    assert health(url) == 200
    monkeypatch.setattr(Keys, "refresh", lambda _: 1 / 0)
    wait_until(lambda: health(url) == 503)
    assert "ZeroDivisionError" in caplog.text
