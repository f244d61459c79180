"""Faster replies from a self-hosted model, which are still that model's own sample.

The names here are the whole public Python interface of edgespec.
"""

from edgespec._client import Client, Stream
from edgespec._reply import Chunk, Reply
from edgespec._stats import Stats
from edgespec_protocols.errors import (
    BusyError,
    EdgespecError,
    LinkError,
    ModelError,
    PairError,
    ProtocolError,
    RequestError,
    VerifierError,
)
from edgespec_protocols.messages import Logprobs

__all__ = [
    "BusyError",
    "Chunk",
    "Client",
    "EdgespecError",
    "LinkError",
    "Logprobs",
    "ModelError",
    "PairError",
    "ProtocolError",
    "Reply",
    "RequestError",
    "Stats",
    "Stream",
    "VerifierError",
]
