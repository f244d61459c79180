import random
from contextlib import suppress

import msgspec
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from edgespec_protocols import errors
from edgespec_protocols.errors import ProtocolError, RequestError
from edgespec_protocols.wire.codec import MAX_PAYLOAD_BYTES, decode, encode, payload_bytes
from edgespec_protocols.wire.messages import (
    Cancel,
    Candidate,
    ChatMessage,
    Commit,
    Draft,
    Fatal,
    Finished,
    Generate,
    Hello,
    Logprobs,
    PassReport,
    Refused,
    Started,
    Welcome,
)

MESSAGES = [
    Hello((1,), b"d" * 32),
    Welcome(1, "model", 8192, 2, (1,), "f", (0.1, 0.2), (b"a", b"\xff")),
    Generate(1, (ChatMessage("user", "héllo " * 100),), {"seed": 2**64 - 1}),
    Started(1, (1, 2, 3), 2),
    Draft(1, b"block"),
    Commit(
        1,
        (5, 6),
        "ab",
        1,
        3,
        2,
        PassReport(0.2, 0.1, 1.5, 0.3, 2),
        (Logprobs(5, b"a", -0.5, (Candidate(5, b"a", -0.5),)),),
    ),
    Cancel(1),
    Finished(1, "stop", ""),
    Refused(1, "busy", "Later."),
    Fatal("protocol", "No."),
]


def plain(value):
    return b"\x00" + msgspec.msgpack.encode(value)


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: type(message).__name__)
def test_messages_survive_the_round_trip(message):
    assert decode(encode(message)) == message


def test_a_frame_s_cost_is_known_before_it_is_decoded():
    assert 1000 < payload_bytes(encode(Draft(0, bytes(1000)))) < 1020
    assert [payload_bytes(frame) for frame in (b"\x00abc", b"\x01abc", "text")] == [4] * 3


def test_the_layout_on_the_wire_is_fixed():
    assert encode(Cancel(7)) == b"\x00\x92\xa6cancel\x07"


def test_fields_from_a_later_release_are_skipped():
    assert decode(plain(["cancel", 7, "why"])) == Cancel(7)


def test_only_frames_that_shrink_are_compressed():
    assert len(encode(Draft(0, bytes(1000)))) < 50
    assert encode(Draft(0, random.Random(0).randbytes(1000)))[0] == 0


@pytest.mark.parametrize(
    "frame",
    [
        "text",
        encode(Commit(1, (5,), "", 0, 0, 0, PassReport(seconds=float("nan")))),
        b"",
        b"\x02abc",
        b"\x00",
        b"\x01not zstandard",
        plain(["launch", 1]),
        plain(["cancel"]),
        plain(["cancel", -1]),
        plain(["cancel", 1]) + b"tail",
        plain(["commit", 1, [], "", 0, 0, 0]),
        b"\x00\x93\xa6cancel\x01" + b"\x91" * 100_000,
        b"\x01"
        + zstandard.ZstdCompressor(write_content_size=False).compress(b"\x92\xa6cancel\x07"),
    ],
    ids=lambda frame: repr(frame[:16]),
)
def test_malformed_frames_are_protocol_errors(frame):
    with pytest.raises(ProtocolError, match="Malformed frame"):
        decode(frame)


def test_a_frame_that_inflates_past_the_limit_is_refused():
    bomb = zstandard.compress(msgspec.msgpack.encode(Draft(0, bytes(MAX_PAYLOAD_BYTES))))
    assert len(bomb) < 1000
    with pytest.raises(ProtocolError, match="decompressed size"):
        decode(b"\x01" + bomb)


@pytest.mark.parametrize(
    ("text", "message"),
    [("x" * MAX_PAYLOAD_BYTES, "Shorten"), ("\udc80", "UTF-8")],
    ids=["long", "bad"],
)
def test_a_prompt_that_no_frame_can_hold_is_refused(text, message):
    with pytest.raises(RequestError, match=message):
        encode(Generate(0, (ChatMessage("user", text),), {}))


@given(st.sampled_from(MESSAGES), st.integers(0, 200), st.binary(max_size=4))
def test_damaged_frames_raise_nothing_but_protocol_errors(message, offset, damage):
    frame = encode(message)
    offset %= len(frame)
    with suppress(ProtocolError):
        decoded = decode(frame[:offset] + damage + frame[offset + 1 :])
        assert type(decoded) in map(type, MESSAGES)


def test_errors_keep_their_kind_across_the_wire():
    for kind in (RequestError, errors.BusyError, ProtocolError, errors.VerifierError):
        assert type(errors.from_wire(kind.code, "why")) is kind
    assert type(errors.from_wire("from_the_future", "why")) is errors.VerifierError
