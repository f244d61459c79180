"""Opening the WebSocket, and saying plainly why when that fails."""

import ipaddress
import os

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, InvalidURI, WebSocketException
from websockets.uri import parse_uri

from edgespec_protocols.codec import MAX_FRAME_BYTES
from edgespec_protocols.errors import LinkError

OPEN_TIMEOUT_S = 10


async def open_socket(url: str, api_key: str | None) -> ClientConnection:
    """Connect to a verifier, or raise `LinkError`."""
    try:
        host = parse_uri(url).host
    except (InvalidURI, ValueError):
        raise LinkError(f"{url!r} is not a verifier's address. Use ws://HOST:PORT.") from None
    try:
        return await connect(
            url,
            additional_headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            proxy=None if _is_loopback(host) else True,  # proxy variables would capture loopback
            compression=None,
            max_size=MAX_FRAME_BYTES,
            open_timeout=OPEN_TIMEOUT_S,
            close_timeout=2,
        )
    except InvalidStatus as error:
        status = error.response.status_code
        if status == 401:
            raise LinkError(f"The verifier at {url} wants a valid API key. Pass its key.") from None
        cause = f"it answered HTTP {status}"
    except TimeoutError:
        cause = f"no answer in {OPEN_TIMEOUT_S} s"
    except ConnectionError as error:
        cause = os.strerror(error.errno) if error.errno else "the connection was dropped"
    except (OSError, ValueError, ImportError, WebSocketException) as error:
        cause = str(error)
    raise LinkError(
        f"Cannot reach a verifier at {url}: {cause}. "
        "Check the address, and that `edgespec serve` is running there."
    )


def wire_bytes(frame: bytes | str, *, is_masked: bool) -> int:
    """Return a frame's size with its WebSocket header. Clients mask their frames."""
    length_bytes = 0 if len(frame) < 126 else 2 if len(frame) < 2**16 else 8
    return len(frame) + 2 + length_bytes + 4 * is_masked


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
