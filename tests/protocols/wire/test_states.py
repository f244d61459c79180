from pathlib import Path

import pytest

from edgespec_protocols.errors import ProtocolError
from edgespec_protocols.wire.codec import encode
from edgespec_protocols.wire.messages import (
    Cancel,
    Draft,
    Finished,
    Generate,
    Hello,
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


def test_frames_that_cross_a_reply_s_end_are_dropped(ends):
    client, server = ends
    assert server.receive(client.send(Draft(5, b""))) == Draft(5, b"")
    late = [client.send(Draft(5, b"")), client.send(Cancel(5))]
    assert client.receive(server.send(Finished(5, "stop", ""))) == Finished(5, "stop", "")
    server.receive(client.send(Generate(6, (), {})))
    assert [server.receive(frame) for frame in late] == [None, None]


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
