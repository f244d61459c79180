"""Opening the WebSocket, and saying plainly why when that fails."""

import ipaddress
import os
import re
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidMessage, InvalidStatus, InvalidURI, WebSocketException
from websockets.uri import parse_uri

from edgespec_protocols.errors import LinkError
from edgespec_protocols.wire.codec import MAX_FRAME_BYTES

OPEN_TIMEOUT_S = 15
_OPENAI_ERROR = re.compile(rb'\{"error": ?\{"message":')
_NOT_A_GATEWAY = (
    "A gateway is for editors and agents; edgespec itself connects to the address that "
    "`edgespec serve` prints."
)


class UnreachableError(LinkError):
    """A failure that may pass, unlike a wrong key or a wrong model."""


@dataclass(frozen=True, slots=True)
class Address:
    """Where a verifier is, and what it takes to be let in."""

    url: str
    api_key: str | None = field(default=None, repr=False)
    check: Callable[[], None] = lambda: None
    """Raises if the verifier is known to be gone for good."""
    ca_file: str | os.PathLike[str] | None = None
    """The authority to trust instead of the system's."""
    core_speedup: float | None = None
    """Of an embedded verifier: how much faster it would be with the draft model's cores too."""
    has_draft_model: bool = False
    """Whether an embedded verifier runs the draft model in the client's place."""

    @property
    def is_loopback(self) -> bool:
        return _is_loopback(parse_uri(self.url).host)


async def dial(address: Address) -> ClientConnection:
    """Connect to a verifier, or raise `LinkError`."""
    url, api_key = address.url, address.api_key
    try:
        uri = parse_uri(url)
    except (InvalidURI, ValueError):
        raise LinkError(f"{url!r} is not a verifier's address. {_correct(url)}") from None
    if api_key and not re.fullmatch(r"[!-~]+", api_key):
        raise LinkError("The API key has spaces or characters beyond ASCII. Copy it again.")
    address.check()
    tls: dict[str, Any] = {"ssl": _trust(address.ca_file, uri.secure)} if address.ca_file else {}
    remedy = "Check the address, and that `edgespec serve` is running there."
    try:
        return await connect(
            url,
            additional_headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            proxy=None if _is_loopback(uri.host) else True,  # proxy variables would capture it
            compression=None,
            max_size=MAX_FRAME_BYTES,
            open_timeout=OPEN_TIMEOUT_S,
            ping_interval=None,  # `Connection` pings, and knows better how long to wait
            close_timeout=1,
            max_queue=4,
            **tls,
        )
    except InvalidStatus as error:
        status = error.response.status_code
        is_gateway = status < 500 and _OPENAI_ERROR.match(error.response.body or b"")
        if status == 401 and not is_gateway:
            raise LinkError(_explain_refused_key(url, api_key)) from None
        cause = f"it answered HTTP {status}"
        if is_gateway:
            cause, remedy = "what answers there is a gateway, with OpenAI's API", _NOT_A_GATEWAY
        elif status == 429:
            remedy = "This key has too many connections. Close some."
        elif status == 503:
            remedy = "It may be loading its model, or shutting down. Try again shortly."
    except ssl.SSLCertVerificationError as error:
        cause = f"its certificate is not trusted ({error.verify_message})"
        remedy = (
            "Check the host name. For a private authority, give its certificate as the CA file."
        )
    except TimeoutError:
        cause = f"no answer in {OPEN_TIMEOUT_S} s"
    except (ssl.SSLError, ConnectionResetError, InvalidMessage) as error:
        # This is also how each end of a connection looks to the other, if only one speaks TLS.
        if not uri.secure:
            cause = "it closed the connection without an answer"
            remedy = f"If it serves TLS, use wss://. {remedy}"
        else:
            cause = f"TLS failed ({getattr(error, 'reason', None) or 'the connection was dropped'})"
            remedy = "If it was started without --tls-cert, use ws://."
    except ConnectionError as error:
        cause = os.strerror(error.errno) if error.errno else "the connection was dropped"
    except (OSError, ValueError, ImportError, WebSocketException) as error:
        cause = str(error)
    raise UnreachableError(f"Cannot reach a verifier at {url}: {cause}. {remedy}")


def _correct(url: str) -> str:
    if url.startswith("http") and "/v1" in url:
        return f"Use ws://HOST:PORT. {_NOT_A_GATEWAY}"
    if url.startswith(("http://", "https://")):
        return f"Use ws{url.removeprefix('http')}."
    return "Use ws://HOST:PORT."


def _explain_refused_key(url: str, api_key: str | None) -> str:
    if api_key:
        return f"The verifier at {url} does not accept this API key. Check it against its keys."
    return f"The verifier at {url} wants an API key, and none was given. Pass its key."


def _trust(ca_file: str | os.PathLike[str], is_secure: bool) -> ssl.SSLContext:
    if not is_secure:
        raise LinkError("A CA file is given, but the address is not encrypted. Use wss://.")
    try:
        return ssl.create_default_context(cafile=os.path.expanduser(ca_file))
    except OSError as error:
        cause = "it is not PEM" if isinstance(error, ssl.SSLError) else error.strerror
        raise LinkError(f"Cannot use the CA file {ca_file}: {cause}. Check it.") from None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
