"""Faster replies from a self-hosted model, which are still that model's own sample.

The names here are the whole public Python interface of edgespec.
"""

import logging

from edgespec._client import AsyncClient, Client
from edgespec._reply import Chunk, Reply, Usage
from edgespec._stats import Stats
from edgespec._stream import AsyncStream, Stream
from edgespec_protocols.errors import (
    BusyError,
    EdgespecError,
    LinkError,
    ModelError,
    ProtocolError,
    ReplyTimeoutError,
    RequestError,
    VerifierError,
)
from edgespec_protocols.messages import Candidate, Logprobs

logging.getLogger("edgespec").addHandler(logging.NullHandler())  # else Python would print warnings

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "BusyError",
    "Candidate",
    "Chunk",
    "Client",
    "EdgespecError",
    "LinkError",
    "Logprobs",
    "ModelError",
    "ProtocolError",
    "Reply",
    "ReplyTimeoutError",
    "RequestError",
    "Stats",
    "Stream",
    "Usage",
    "VerifierError",
]
