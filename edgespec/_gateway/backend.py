"""The client, as the gateway uses it."""

import asyncio
from collections.abc import Mapping
from typing import Any, cast

from edgespec._api.arguments import ReplyOptions
from edgespec._api.client import AsyncClient
from edgespec._api.stream import AsyncStream
from edgespec._network.request import Extras, Prompt, RawPrompt
from edgespec_protocols.wire.messages import Started, Welcome

REACH_S = 4.0
"""How long a new request waits for a lost verifier. It covers a TLS handshake on a poor link."""
_POLL_S = 0.05


class Backend:
    """Starts replies with the gateway's defaults, and gives up soon if the verifier is down."""

    def __init__(self, client: AsyncClient, defaults: Mapping[str, Any]) -> None:
        self._client, self.defaults = client, defaults

    async def connect(self) -> Welcome:
        """Return what the verifier serves, or did when last heard. Raises an `EdgespecError`."""
        await self._client.connect()
        return self._client._device.session.target

    def start(
        self, prompt: Prompt, options: Mapping[str, Any], *, wants_prompt: bool = False
    ) -> AsyncStream:
        """`connect` must come first."""
        given = cast(ReplyOptions, {**self.defaults, **options})
        return self._client._start(
            AsyncStream, prompt, given, Extras(wants_prompt=wants_prompt, reach_s=REACH_S)
        )

    async def tokenize(self, prompt: Prompt, options: Mapping[str, Any] | None = None) -> Started:
        """Return what the verifier makes of a prompt, however long. No model runs."""
        await self.connect()
        options = {**(options or {}), "max_tokens": None, "prediction": None}
        stream = self.start(prompt, options, wants_prompt=True)
        async for _ in stream:
            pass
        assert stream._request.started is not None
        return stream._request.started

    async def check(self) -> None:
        """Raise an `EdgespecError` unless there is a link to the verifier, or one can be made."""
        await self.connect()
        session = self._client._device.session
        if session.connection is None:  # it reconnects only for a request
            async with self.start(RawPrompt(ids=(0,)), {"max_tokens": 1}) as stream:
                while not (session.connection or stream._request.is_over):  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_S)
                stream.cancel()
                async for _ in stream:
                    pass
