"""Messages to frames and back. A frame is one byte that names the encoding, then the payload."""

from contextlib import suppress

import msgspec
import zstandard

from edgespec_protocols.errors import ProtocolError, RequestError
from edgespec_protocols.wire.messages import Count, Message

MAX_PAYLOAD_BYTES = 8 * 2**20
"""The limit holds both on the wire and after decompression."""
MAX_FRAME_BYTES = MAX_PAYLOAD_BYTES + 1

_PLAIN, _ZSTD = b"\x00", b"\x01"
_MIN_COMPRESSED_BYTES = 128  # below this, zstandard's header outweighs what it saves
_UNREADABLE = (ValueError, OverflowError, RecursionError, zstandard.ZstdError)

_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


class UnreadableRequestError(ProtocolError):
    """A `Generate` of which only the id can be read. That is enough to refuse it alone."""

    def __init__(self, request_id: int, cause: str) -> None:
        super().__init__(f"The request is malformed or past a limit of the protocol: {cause}.")
        self.request_id = request_id


class _RequestHead(msgspec.Struct, array_like=True, tag="generate"):
    """The start of a `Generate`."""

    request_id: Count


def encode(message: Message) -> bytes:
    """Return the frame for a message, or raise `RequestError` if no frame can hold it."""
    payload = to_payload(message)
    if len(payload) >= _MIN_COMPRESSED_BYTES:
        compressed = zstandard.compress(payload)
        if len(compressed) < len(payload):
            return _ZSTD + compressed
    return _PLAIN + payload


def to_payload(message: Message) -> bytes:
    """The quick half of `encode`, and the one that may raise."""
    try:
        payload = msgspec.msgpack.encode(message)
    except UnicodeEncodeError:
        raise RequestError("The text is not valid Unicode. Save it as UTF-8.") from None
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise RequestError(
            f"The message takes {len(payload)} bytes, and the limit is {MAX_PAYLOAD_BYTES}. "
            "Shorten the prompt."
        )
    return payload


def decode(frame: bytes | str) -> Message:
    """Return the message in a frame. Whatever the frame holds, only `ProtocolError` is raised."""
    if isinstance(frame, str):
        raise ProtocolError("Malformed frame: it is text, and edgespec frames are binary.")
    encoding, payload = frame[:1], frame[1:]
    if encoding not in (_PLAIN, _ZSTD):
        raise ProtocolError("Malformed frame: its first byte must be 0 (plain) or 1 (zstandard).")
    try:
        payload = _decompress(payload) if encoding == _ZSTD else payload
        return _decoder.decode(payload)
    except _UNREADABLE as error:
        cause = str(error)[:200]
    with suppress(*_UNREADABLE):
        head = msgspec.msgpack.decode(payload, type=_RequestHead)
        raise UnreadableRequestError(head.request_id, cause)
    raise ProtocolError(f"Malformed frame: {cause}.")


def payload_bytes(frame: bytes | str) -> int:
    """Return how much decoding a frame would go through, without doing so."""
    with suppress(zstandard.ZstdError):
        if isinstance(frame, bytes) and frame[:1] == _ZSTD:
            size = zstandard.frame_content_size(frame[1:32])
            return size if 0 <= size <= MAX_PAYLOAD_BYTES else len(frame)  # or it is refused
    return len(frame)


def _decompress(payload: bytes) -> bytes:
    # zstandard holds a frame to its declared size, so checking that size bounds the work.
    if not 0 <= zstandard.frame_content_size(payload) <= MAX_PAYLOAD_BYTES:
        raise ValueError(
            f"it must declare a decompressed size of at most {MAX_PAYLOAD_BYTES} bytes"
        )
    return zstandard.ZstdDecompressor().decompress(payload, allow_extra_data=False)
