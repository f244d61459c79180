"""From a Python type to a schema, and from the reply back to an instance."""

from typing import Any, Generic, TypeVar

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from edgespec._api.reply import ParseError, Reply
from edgespec_protocols.errors import RequestError
from edgespec_protocols.reply.schemas import close_objects

T = TypeVar("T")


class _Terse(GenerateJsonSchema):
    """Writes schemas that suit a prompt and a grammar."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False  # it would only repeat the name, in a prompt

    def set_schema(self, schema: Any) -> Any:
        """No grammar can keep items unique, and a set does so anyway."""
        return self.list_schema(schema)

    frozenset_schema = set_schema


class TypedOutput(Generic[T]):
    """A type's JSON Schema, and the way from a reply's text to an instance."""

    def __init__(self, kind: Any) -> None:
        """`kind` is a type, or a function for its arguments. Raises `RequestError`."""
        try:
            self.adapter: TypeAdapter[T] = TypeAdapter(kind)
            self.schema = close_objects(self.adapter.json_schema(schema_generator=_Terse))
        except (PydanticUserError, NameError, TypeError) as error:
            raise RequestError(
                f"Pydantic has no JSON Schema for {kind!r}: {str(error).splitlines()[0]} "
                "Use plain types, dataclasses or Pydantic models."
            ) from None

    def read(self, reply: Reply) -> T:
        if reply.finish_reason == "length":
            raise ParseError("The reply was cut off at its token limit. Allow it more.", reply)
        try:
            return self.adapter.validate_json(reply.text)
        except ValidationError as error:
            raise ParseError(f"The reply does not validate: {describe(error)}.", reply) from error


def describe(error: ValidationError) -> str:
    return "; ".join(
        ": ".join(filter(None, [".".join(map(str, one["loc"])), one["msg"]]))
        for one in error.errors()
    )
