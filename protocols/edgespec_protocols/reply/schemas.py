"""What a JSON Schema says of a value, however oddly it is written."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from edgespec_protocols.reply.format import JSON_TYPES, JsonType

Schema = dict[str, Any]

_OPEN_ENDED = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}
_TYPE_OF: dict[type, JsonType] = {
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}


def type_of(value: object) -> JsonType:
    return _TYPE_OF[type(value)]


def resolve(reference: object, root: Schema) -> Any:
    """Return what a `$ref` points to, or None if that is not within `root`."""
    start, *path = unquote(str(reference)).split("/")
    found: Any = root if start == "#" else None
    for step in path:
        steps = {str(i): one for i, one in enumerate(found)} if isinstance(found, list) else found
        key = step.replace("~1", "/").replace("~0", "~")
        found = steps.get(key) if isinstance(steps, dict) else None
    return found


def branches(schema: object, root: Schema) -> Iterator[Schema]:
    """Yield a schema, and all that it refers to or combines, each once."""
    waiting, seen = [schema], set()
    while waiting:
        if isinstance(one := waiting.pop(), dict) and id(one) not in seen:
            seen.add(id(one))
            yield one
            waiting.append(resolve(one.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += reversed(as_list(one.get(keyword)))


def types_of(schema: object, root: Schema) -> frozenset[JsonType]:
    """Return the types that a schema names or shows, or all if it is silent."""
    named: list[object] = []
    for one in branches(schema, root):
        named += [*map(type_of, choices(one))] or as_list(one.get("type"))
    types = {
        kind for kind in JSON_TYPES if kind in named or (kind == "number" and "integer" in named)
    }
    return frozenset(types or JSON_TYPES)


def properties_of(schema: Schema, root: Schema) -> dict[str, Any]:
    """Return the schema of each key that an object may have, in any of its branches."""
    found: dict[str, list[Any]] = {}
    for one in branches(schema, root):
        for key, value in one["properties"].items() if has_properties(one) else ():
            found.setdefault(key, []).append(value)
    return {key: {"anyOf": some} if some[1:] else some[0] for key, some in found.items()}


def close_objects(schema: Schema) -> Schema:
    """Forbid the keys that a schema and its definitions do not name, if they are silent on that."""

    def close(one: Any) -> Any:
        if not isinstance(one, dict) or not has_properties(one) or _OPEN_ENDED & one.keys():
            return one
        required = (key for key in as_list(one.get("required")) if isinstance(key, str))
        unlisted: Schema = {key: {} for key in required if key not in one["properties"]}
        return one | {"properties": one["properties"] | unlisted, "additionalProperties": False}

    if isinstance(definitions := schema.get("$defs"), dict) and "allOf" not in json.dumps(schema):
        schema = schema | {"$defs": {name: close(one) for name, one in definitions.items()}}
    return dict(close(schema))


def choices(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else as_list(schema.get("enum"))


def has_properties(schema: Schema) -> bool:
    return isinstance(schema.get("properties"), dict)


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
