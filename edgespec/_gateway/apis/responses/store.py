"""Recent responses, for requests that refer to them. They are kept only in memory."""

from typing import NamedTuple

import msgspec
from cachetools import LRUCache

from edgespec._gateway.errors import CodedError
from edgespec._gateway.request import Json

MAX_BYTES = 2**27
"""As JSON. Each response counts with all of its chat, so that it outlives those before it."""


class _Entry(NamedTuple):
    """As JSON, whose size is known."""

    response: bytes
    chat: bytes


class ResponseStore:
    """Forgets those that have gone unused for longest."""

    def __init__(self) -> None:
        self._entries = LRUCache[str, _Entry](MAX_BYTES, lambda entry: sum(map(len, entry)))

    def add(self, response: Json, items: list[Json]) -> None:
        """`items` are all that led up to it."""
        entry = _Entry(*map(msgspec.json.encode, (response, items + response["output"])))
        if sum(map(len, entry)) <= MAX_BYTES:
            self._entries[response["id"]] = entry

    def get(self, response_id: str) -> Json | None:
        entry = self._entries.get(response_id)
        return msgspec.json.decode(entry.response, type=Json) if entry else None

    def remove(self, response_id: str) -> bool:
        return self._entries.pop(response_id, None) is not None

    def chat_of(self, response_id: str) -> list[Json]:
        """Return the items up to a response's end, or raise `RequestError`."""
        if entry := self._entries.get(response_id):
            return msgspec.json.decode(entry.chat, type=list[Json])
        raise CodedError(
            describe_missing(response_id), "previous_response_not_found", "previous_response_id"
        )

    def resolve(self, item: Json) -> Json:
        """Return the output item that a reference stands for. Any other item stands for itself."""
        if item.get("type", "item_reference") != "item_reference" or "role" in item:
            return item
        item_id = str(item.get("id"))
        response = self.get(response_id_of(item_id)) or {"output": []}
        if found := [one for one in response["output"] if one["id"] == item_id]:
            return dict(found[0])
        raise CodedError(describe_missing(item_id), "item_not_found", "input")


def item_id_of(response_id: str, prefix: str, index: int) -> str:
    """An item's id leads to its response."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def response_id_of(item_id: str) -> str:
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


def describe_missing(identity: str) -> str:
    return (
        f"{identity[:100]!r} was not found. The gateway keeps only recent responses, and only "
        "while it runs. Send the whole chat as input."
    )
