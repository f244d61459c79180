from pathlib import Path

import pytest

from edgespec_protocols.errors import ProtocolError
from edgespec_protocols.wire.codec import UnreadableRequestError, encode
from edgespec_protocols.wire.messages import (
    Cancel,
    Draft,
    Finished,
    Generate,
    Hello,
    Refused,
    Started,
    Welcome,
)
from edgespec_protocols.wire.states import (
    CONNECTION_TRANSITIONS,
    REQUEST_TRANSITIONS,
    ProtocolState,
    Role,
)

WELCOME = Welcome(1, "model", 16, 16, (), "f", (0.1,))


@pytest.fixture
def ends():
    client, server = ProtocolState(Role.CLIENT), ProtocolState(Role.SERVER)
    server.receive(client.send(Hello((1,))))
    client.receive(server.send(WELCOME))
    server.receive(client.send(Generate(5, (), {})))
    client.receive(server.send(Started(5, (1,), 0)))
    return client, server


def test_frames_that_cross_a_reply_s_end_are_no_fault(ends):
    client, server = ends
    assert server.receive(client.send(Draft(5, b""))) == Draft(5, b"")
    late = [client.send(Draft(5, b"")), client.send(Cancel(5))]
    assert client.receive(server.send(Finished(5, "stop", ""))) == Finished(5, "stop", "")
    server.receive(client.send(Generate(6, (), {})))
    assert [encode(server.receive(frame)) for frame in late] == list(late)


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        (Hello((1,)), "'hello' is not allowed while the connection is open"),
        (Generate(5, (), {}), "request 5 is running"),
        (Generate(4, (), {}), "request 4 is ended"),
        (Draft(6, b""), "request 6 is unused"),
        (WELCOME, "Only a server may send 'welcome'"),
    ],
)
def test_a_message_out_of_turn_is_the_peer_s_fault(ends, message, complaint):
    with pytest.raises(ProtocolError, match=complaint):
        ends[1].receive(encode(message))


def test_nothing_comes_before_the_handshake():
    with pytest.raises(ProtocolError, match="the connection is new"):
        ProtocolState(Role.SERVER).receive(encode(Generate(0, (), {})))


def test_sending_out_of_turn_is_our_bug():
    with pytest.raises(AssertionError):
        ProtocolState(Role.CLIENT).send(Cancel(0))


def test_the_documented_diagrams_are_the_tables():
    page = (Path(__file__).parents[3] / "docs/protocol.md").read_text()
    arrows = {
        f"{source.value} --> {target.value}: {kind.__name__.lower()}"
        for (source, kind), target in (CONNECTION_TRANSITIONS | REQUEST_TRANSITIONS).items()
    }
    assert {line.strip() for line in page.splitlines() if " --> " in line} == arrows


def test_a_request_that_cannot_be_read_is_open_and_can_be_refused():
    server = ProtocolState(Role.SERVER)
    server.receive(encode(Hello((1,))))
    server.send(Welcome(1, "model", 64, 256, (), "", (0.1,)))
    with pytest.raises(UnreadableRequestError, match="Expected `array`") as caught:
        server.receive(encode(Generate(7, "no list", {})))
    assert caught.value.request_id == 7
    assert server.receive(encode(Cancel(7))) == Cancel(7)
    server.send(Refused(7, "invalid_request", "No."))
    assert server.receive(encode(Cancel(7))) == Cancel(7)  # which may have crossed the refusal
