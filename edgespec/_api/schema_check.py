"""jsonschema's validator, taught JavaScript's patterns and the spellings of older drafts."""

import json
from collections.abc import Iterator
from decimal import Decimal, localcontext
from typing import Any

import regex
from jsonschema import Draft202012Validator, FormatChecker, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

_PATTERN_TIMEOUT_S = 1
_FORMATS = FormatChecker(["date", "uuid", "ipv4", "ipv6"])
_STANDARD = Draft202012Validator.VALIDATORS

Errors = Iterator[ValidationError]


def find_misfit(instance_text: str, schema_text: str) -> str | None:
    """Return where and how some JSON breaks a schema, if it does. An odd one can raise anything."""
    # As floats, 0.3 would be no multiple of 0.1.
    value, schema = (json.loads(one, parse_float=Decimal) for one in (instance_text, schema_text))
    schema.pop("$schema", None)  # or a reference to the root would bring the plain validator back
    # With a registry of its own, it fetches no reference from the network.
    validator = _Validator(schema, registry=Registry(), format_checker=_FORMATS)
    with localcontext(prec=1000):  # for the multiples of any float
        error = best_match(validator.iter_errors(value))
    return f"{error.message[:200]}, at {error.json_path[:200]}" if error else None


def _matches(pattern: str, text: str) -> bool:
    """`re` knows no `\\p{L}`, and has no time limit."""
    pattern = regex.sub(r"\\u\{(\w+)\}", lambda code: f"\\U{code[1]:0>8}", pattern)
    return bool(regex.search(pattern.replace("[^]", r"[\s\S]"), text, timeout=_PATTERN_TIMEOUT_S))


def _pattern(_validator: Any, pattern: str, value: Any, _schema: Any) -> Errors:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, by_pattern: Any, value: Any, _schema: Any) -> Errors:
    for key in value if isinstance(value, dict) else ():
        for pattern in (one for one in by_pattern if _matches(one, key)):
            yield from validator.descend(value[key], by_pattern[pattern], path=key)


def _additional_properties(validator: Any, wanted: Any, value: Any, schema: Any) -> Errors:
    if isinstance(value, dict):
        patterns, listed = schema.get("patternProperties", ()), schema.get("properties", {})
        rest = {key: value[key] for key in value if not any(_matches(one, key) for one in patterns)}
        yield from _STANDARD["additionalProperties"](
            validator, wanted, rest, {"properties": listed}
        )


def _items(validator: Any, items: Any, value: Any, schema: Any) -> Errors:
    if isinstance(items, list):
        newer = {"prefixItems": items, "items": schema.get("additionalItems", True)}
        return validator.descend(value, newer)  # type: ignore[no-any-return]
    return _STANDARD["items"](validator, items, value, schema)  # type: ignore[no-any-return]


def _exclusive(keyword: str, inclusive: str) -> Any:
    def check(validator: Any, bound: Any, value: Any, schema: Any) -> Errors:
        bound = schema.get(inclusive) if bound is True else bound
        if bound is not None and bound is not False:
            yield from _STANDARD[keyword](validator, bound, value, schema)

    return check


def _required(validator: Any, keys: Any, value: Any, schema: Any) -> Errors:
    yield from _STANDARD["required"](
        validator, keys if isinstance(keys, list) else [], value, schema
    )


_Validator = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "items": _items,
        "exclusiveMinimum": _exclusive("exclusiveMinimum", "minimum"),
        "exclusiveMaximum": _exclusive("exclusiveMaximum", "maximum"),
        "required": _required,
        "dependencies": validators.Draft7Validator.VALIDATORS["dependencies"],
    },
)
