import pytest

from edgespec_protocols.reply.format import JSON_TYPES
from edgespec_protocols.reply.schemas import close_objects, properties_of, types_of

ROOT = {"$defs": {"a/b": {"anyOf": [{"const": 1}, {"$ref": "#/$defs/a~1b"}]}}}


@pytest.mark.parametrize(
    ("schema", "types"),
    [
        ({"$ref": "#/$defs/a~1b"}, {"number"}),
        ({"$ref": "#/$defs/a~1b/anyOf/0"}, {"number"}),
        ({"oneOf": [{"type": ["integer", "null"]}, {"enum": ["a"]}]}, {"number", "null", "string"}),
        ({"$ref": "#/$defs/missing/deeper"}, set(JSON_TYPES)),
        ({"$ref": "other.json"}, set(JSON_TYPES)),
        ({"type": {"odd": 1}, "anyOf": 3}, set(JSON_TYPES)),
        (True, set(JSON_TYPES)),
    ],
)
def test_types_are_found_through_references_and_choices(schema, types):
    assert types_of(schema, ROOT) == types


def test_a_key_may_have_the_schema_of_any_branch():
    schema = {"anyOf": [{"properties": {"a": 1, "b": 2}}, {"properties": {"a": 3}}]}
    assert properties_of(schema, schema) == {"a": {"anyOf": [1, 3]}, "b": 2}


def test_closing_objects_keeps_a_required_key_that_is_not_listed():
    silent, open_ended = {"properties": {}, "required": ["a"]}, {"properties": {}, "anyOf": []}
    closed = silent | {"properties": {"a": {}}, "additionalProperties": False}
    assert close_objects(silent) == closed
    assert close_objects({"$defs": {"A": silent, "B": open_ended}})["$defs"] == {
        "A": closed,
        "B": open_ended,
    }
