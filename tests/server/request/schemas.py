"""Varied schemas, all bounded, so that even a random model comes to an end."""

import datetime
import enum
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

WORD = {"type": "string", "maxLength": 6}
SMALL = {"type": "integer", "minimum": -40, "maximum": 300}


def record(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"properties": properties, "required": required}


def some(items, low=0, high=3):
    return {"type": "array", "items": items, "minItems": low, "maxItems": high}


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    model_config = ConfigDict(extra="forbid")
    kind: Literal["cat"]
    colour: Colour


class Dog(BaseModel):
    model_config = ConfigDict(extra="forbid")
    kind: Literal["dog"]
    born: datetime.date


class Owner(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str = Field(max_length=5)
    age: int | None = Field(ge=0, le=120)
    pet: Cat | Dog = Field(discriminator="kind")


SCHEMAS = {
    "boolean": {"type": "boolean"},
    "null": {"type": "null"},
    "integer": SMALL,
    "exclusive": {"type": "integer", "exclusiveMinimum": 7, "exclusiveMaximum": 10},
    "multiple": SMALL | {"multipleOf": 7},
    "number": {"type": "number", "minimum": 0.5, "maximum": 2.5, "multipleOf": 0.25},
    "string": {"type": "string", "minLength": 12, "maxLength": 20},
    "pattern": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3,5}$"},
    "date": {"type": "string", "format": "date"},
    "uuid": {"type": "string", "format": "uuid"},
    "ipv4": {"type": "string", "format": "ipv4"},
    "enum": {"enum": ["in", "inner", 1, 12, None, [1, "the"], {"a": True}]},
    "const": {"const": {'say "he"\n': ["猫", "🙂", "\\"]}},
    "types": {"type": ["boolean", "null", "string"], "maxLength": 4},
    "empty object": record(),
    "flat": record(name=WORD, age=SMALL, is_member={"type": "boolean"}),
    "optional": record(["b", "c"], a=SMALL, b=WORD, c=SMALL),
    "alike keys": record(["the", "there", "therein"], the=SMALL, there=SMALL, therein=SMALL),
    "wide keys": record(**{"größe": SMALL, "名前": WORD}),
    "nested": record(a=record(b=record(c=record(d=WORD)))),
    "array": some(SMALL, 2, 6),
    "matrix": some(some({"enum": [0, 1]}, 3, 3), 3, 3),
    "tuple": {"type": "array", "prefixItems": [WORD, SMALL], "items": False, "minItems": 2},
    "records": some(record(id=SMALL, tags=some(WORD, 0, 2)), 1, 2),
    "any of": {"anyOf": [record(a=WORD), record(a=SMALL, b=SMALL), some(WORD, 1)]},
    "one of": {"oneOf": [record(kind={"const": kind}, size=SMALL) for kind in "xyz"]},
    "all of": {"allOf": [SMALL, {"minimum": 250}, {"multipleOf": 5}]},
    "reference": {"$defs": {"p": record(x=SMALL)}, **some({"$ref": "#/$defs/p"}, 2, 2)},
    "recursive": record(["next"], value={"enum": [1, 2]}, next={"$ref": "#"}),
    "pattern keys": {
        "type": "object",
        "patternProperties": {"^k[0-9]{3}$": SMALL},
        "additionalProperties": False,
        "maxProperties": 2,
    },
    "loose whitespace": record(a=SMALL) | {"x-guidance": {"whitespace_pattern": " {300,}"}},
    "pydantic": Owner.model_json_schema(),
}
