"""The daemon's certificate, which can be renewed while it serves."""

import asyncio.sslproto
import ssl
from pathlib import Path

from edgespec_protocols.errors import VerifierError


class Tls:
    """The TLS context of the listening socket, and the files that it is loaded from."""

    def __init__(self, certificate: Path, key: Path | None) -> None:
        """Raises `VerifierError`. Without `key`, that is in the certificate's file."""
        self._certificate, self._key = certificate, key
        self.context = self._load(ssl.create_default_context(ssl.Purpose.CLIENT_AUTH))
        # asyncio would keep a buffer of 256 KiB for each connection, however idle.
        asyncio.sslproto.SSLProtocol.max_size = 2**15

    def reload(self) -> None:
        """A failure, which raises `VerifierError`, leaves the old certificate in use."""
        self._load(ssl.create_default_context(ssl.Purpose.CLIENT_AUTH))
        self._load(self.context)

    def _load(self, context: ssl.SSLContext) -> ssl.SSLContext:
        try:
            context.load_cert_chain(self._certificate, self._key, password="")  # never prompt
        except OSError as error:
            cause = "they do not fit" if isinstance(error, ssl.SSLError) else error.strerror
            raise VerifierError(
                f"Cannot use the certificate {self._certificate} and its key: {cause}. "
                "Give a PEM certificate chain, and as --tls-key its unencrypted PEM key."
            ) from None
        return context
