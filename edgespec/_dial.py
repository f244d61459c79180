"""Opening the WebSocket, and saying plainly why when that fails."""

import ipaddress
import os
from collections.abc import Callable
from dataclasses import dataclass, field

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, InvalidURI, WebSocketException
from websockets.uri import parse_uri

from edgespec_protocols.codec import MAX_FRAME_BYTES
from edgespec_protocols.errors import LinkError

OPEN_TIMEOUT_S = 15


class UnreachableError(LinkError):
    """A failure that may pass, unlike a wrong key or a wrong model."""


@dataclass(frozen=True, slots=True)
class Address:
    url: str
    api_key: str | None = field(default=None, repr=False)
    check: Callable[[], None] = lambda: None
    """Raises if the verifier is known to be gone for good."""


async def dial(address: Address) -> ClientConnection:
    """Connect to a verifier, or raise `LinkError`."""
    url, api_key = address.url, address.api_key
    try:
        host = parse_uri(url).host
    except (InvalidURI, ValueError):
        raise LinkError(f"{url!r} is not a verifier's address. Use ws://HOST:PORT.") from None
    address.check()
    try:
        return await connect(
            url,
            additional_headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            proxy=None if _is_loopback(host) else True,  # proxy variables would capture loopback
            compression=None,
            max_size=MAX_FRAME_BYTES,
            open_timeout=OPEN_TIMEOUT_S,
            ping_interval=None,  # the channel pings, and knows better how long to wait
            close_timeout=1,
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
    raise UnreachableError(
        f"Cannot reach a verifier at {url}: {cause}. "
        "Check the address, and that `edgespec serve` is running there."
    )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
