"""The fuzz target: any bytes become a conversation, of which only our own errors may come."""

from contextlib import suppress

from edgespec_lab.sim.engine import TraceTokenizer
from edgespec_protocols.errors import ProtocolError, RequestError
from edgespec_protocols.wire import codec
from edgespec_protocols.wire.block import Block, BlockNode
from edgespec_protocols.wire.messages import (
    Cancel,
    Candidate,
    ChatMessage,
    ClientMessage,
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
from edgespec_protocols.wire.states import ProtocolState, Role
from edgespec_server.request.request import Request
from edgespec_server.verify.calibration import Calibration

_BLOCK = Block(0, (BlockNode(0, 1, 0.9), BlockNode(1, 2, 0.5), BlockNode(0, 3, 0.1)))
_OPTIONS = {"seed": 1, "temperature": 0.5, "stop": ["a"], "max_tokens": 9, "logprobs": None}
SCRIPT = [
    codec.encode(message)
    for message in (
        Hello((1,), b"d" * 32, b"s" * 16),
        Welcome(1, "m", 64, 4, (1,), "f", (0.1,), (b"a", b"b"), "a/b"),
        Generate(0, (ChatMessage("user", "text " * 30),), _OPTIONS),
        Started(0, (1, 2), 1, True),
        Draft(0, _BLOCK.pack()),
        Commit(
            0,
            (1,),
            "a",
            1,
            3,
            2,
            PassReport(1, 1),
            (Logprobs(1, b"a", -1, (Candidate(1, b"", 0),)),),
        ),
        Generate(1, (), _OPTIONS, (1, 2), (3,), "raw"),
        Cancel(0),
        Finished(0, "stop", ""),
        Refused(1, "busy", "Later."),
        Draft(0, _BLOCK.pack()),
        Fatal("protocol", "No."),
    )
]
_CALIBRATION = Calibration()


class _Tokenizer(TraceTokenizer):
    def encode(self, text, *, with_start=False):
        return [byte % 16 for byte in text.encode()[:32]]


def frames_from(data):
    """Each four bytes spoil the script: by a byte, a cut, a swap, or the rest as a raw frame."""
    frames = list(SCRIPT)
    for start in range(0, len(data) - 3, 4):
        kind, which, where, value = data[start : start + 4]
        frame = frames[which := which % len(frames)]
        head, tail = frame[: where % (len(frame) + 1)], frame[where % (len(frame) + 1) :]
        match kind % 6:
            case 0 | 1 | 2:
                frames[which] = head + bytes([value]) * (kind % 6 < 2) + tail[kind % 6 != 1 :]
            case 3:
                frames.insert(where % len(frames), frame)
            case 4:
                frames.insert(where % len(frames), frames.pop(which))
            case 5:
                frames[which] = head + data[start + 4 :]
                break
    return frames


def exercise(data):
    """Return how many frames both ends took before one refused."""
    client, server, requests, count = ProtocolState(Role.CLIENT), ProtocolState(Role.SERVER), {}, 0
    with suppress(ProtocolError):
        for frame in frames_from(data):
            assert codec.payload_bytes(frame) <= codec.MAX_FRAME_BYTES
            message = codec.decode(frame)
            is_upward = isinstance(message, ClientMessage)
            sender, receiver = (client, server) if is_upward else (server, client)
            received = receiver.receive(frame)
            sender.send(message)  # whatever one end takes, the other must be able to send
            _serve(received, requests)
            count += 1
    return count


def _serve(message, requests):
    if isinstance(message, Generate):
        with suppress(RequestError):
            requests[message.request_id] = Request(message, _Tokenizer(), 64, _CALIBRATION, print)
    elif isinstance(message, Draft) and (request := requests.get(message.request_id)):
        request.receive(Block.unpack(message.block))
        request.merge_drafts()
        assert all(0 <= survival <= 1 for survival, _ in request.offer())
