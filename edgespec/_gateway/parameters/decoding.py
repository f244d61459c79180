"""From the bytes of a request's body to typed values, as leniently as its clients need."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

import msgspec
from msgspec import inspect
from starlette.exceptions import HTTPException
from starlette.requests import Request

from edgespec._gateway.request import Json
from edgespec_protocols.errors import RequestError
from edgespec_protocols.wire.codec import MAX_PAYLOAD_BYTES

T = TypeVar("T")

_MAX_DEPTH = 200  # far from where Python's recursion ends, for all that later walks a body


async def read_json(request: Request) -> Json:
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > MAX_PAYLOAD_BYTES:
            raise HTTPException(413, f"The request is over {MAX_PAYLOAD_BYTES} bytes. Shorten it.")
    try:
        fields = msgspec.json.decode(data, type=Json)
    except (ValueError, RecursionError) as error:
        raise _unreadable(error) from None
    _check_depth(fields)
    return fields


def convert(value: object, kind: type[T]) -> T:
    """Check a part of a body against its type, or raise `RequestError`.

    A field that is null counts as absent, and 40.0 as a whole number.
    """
    try:
        return msgspec.convert(_without_nulls(value, _describe(kind)), kind, strict=False)
    except ValueError as error:
        raise _unreadable(error) from None


_describe: Callable[[object], inspect.Type] = cache(inspect.type_info)


def _without_nulls(value: object, kind: inspect.Type) -> object:
    """Within a schema or a call's arguments a null means something, so only our own fields go."""
    for one in kind.types if isinstance(kind, inspect.UnionType) else [kind]:
        if isinstance(one, inspect.StructType) and isinstance(value, dict):
            types = {field.name: field.type for field in one.fields}
            return {
                key: _without_nulls(inner, types[key]) if key in types else inner
                for key, inner in value.items()
                if inner is not None
            }
        if isinstance(one, inspect.ListType) and isinstance(value, list):
            return [_without_nulls(inner, one.item_type) for inner in value]
    return value


def _check_depth(fields: Json) -> None:
    level: list[Json | list[object]] = [fields]
    for _ in range(_MAX_DEPTH):
        values = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        level = [one for inner in values for one in inner if isinstance(one, dict | list)]
    if level:
        raise RequestError(f"The request is nested over {_MAX_DEPTH} levels deep. Flatten it.")


def _unreadable(error: Exception) -> RequestError:
    return RequestError(f"Bad request: {str(error).replace('$.', '')[:200]}.")
