"""Schemas as people write them: what the grammar lets through, and what is checked afterwards."""

import datetime
import decimal
import ipaddress
import json
import pathlib
import uuid
from typing import Annotated, Any, Literal

import pydantic
import pytest
from pydantic import Field, TypeAdapter

from edgespec import Reply
from edgespec._api.validation import find_fault
from edgespec_engines.grammar.constraint import Constraint, GrammarCompiler
from edgespec_engines.grammar.lark_writer import GrammarSpec, write_grammar
from edgespec_engines.tokenizer.chat_template import ChatTemplate
from edgespec_protocols.reply.format import NAMED_FORMATS, ReplyFormat
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.wire.messages import ChatMessage, ToolCall
from tests.server.request.schemas import SMALL, WORD, Cat, Colour, Dog, record
from tests.styles import STYLES

END = 256
COMPILER = GrammarCompiler([*(bytes([byte]) for byte in range(END)), b""], [END])
AN_ID = "8d7f2c1e-5b3a-4c9d-8e6f-1a2b3c4d5e6f"


class Tree(pydantic.BaseModel):
    name: str = ""
    below: list["Tree"] = []


def of(kind):
    return TypeAdapter(kind).json_schema()


# Each has a value that fits, one that does not, and whether the grammar itself stops that one.
CASES = {
    "path": (of(pathlib.Path), "a/b", 1, True),
    "uuid": (of(uuid.UUID), AN_ID, "x", True),
    "uuid4": (of(pydantic.UUID4), AN_ID, 1, True),
    "secret": (of(pydantic.SecretStr), "a", 1, True),
    "bytes": (of(bytes), "a", 1, True),
    "url": (of(pydantic.HttpUrl), "https://example.org/a", "", True),
    "network": (of(ipaddress.IPv4Network), "10.0.0.0/8", 1, True),
    "duration": (of(datetime.timedelta), "P1D", 1, True),
    "decimal": (of(decimal.Decimal), "1.5", [], True),
    "set": (of(set[int]), [1, 2], [1, 1], False),
    "tuple": (of(tuple[int, str]), [1, "a"], ["a", 1], True),
    "enum keys": (of(dict[Colour, int]), {"red": 1}, {"blue": 1}, True),
    "uuid keys": (of(dict[uuid.UUID, int]), {AN_ID: 1}, {"nope": 1}, True),
    "letter keys": (
        of(dict[Annotated[str, Field(pattern=r"^\p{L}+$")], int]),
        {"é": 1},
        {"é": "a"},
        True,
    ),
    "none required": ({"type": "object", "required": None}, {}, 1, True),
    "older tuple": ({"type": "array", "items": [SMALL, WORD]}, [1, "a"], ["a"], True),
    "older bound": ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 0.5, 0, True),
    "javascript": ({"type": "string", "pattern": "^\\u{61}[^]$"}, "ab", "b", False),
    "zod time": (
        {"type": "string", "format": "time", "pattern": "^\\d\\d:\\d\\d$"},
        "10:30",
        "a",
        True,
    ),
    "either end": ({"type": "string", "pattern": "^a|b$"}, "ax", "x", True),
    "leap day": (of(datetime.date), "2024-02-29", "2023-02-29", False),
    "short keys": (of(dict[Annotated[str, Field(max_length=2)], int]), {"a": 1}, {"abc": 1}, False),
    "one of": (
        of(Annotated[Cat | Dog, Field(discriminator="kind")]),
        {"kind": "cat", "colour": "red"},
        {"kind": "dog", "colour": "red"},
        True,
    ),
    "recursive": (of(Tree), {"below": [{"name": "a"}]}, {"below": [1]}, True),
    "optional": (of(Literal["a", 1] | None), None, "b", True),
    "anything": (of(dict[str, Any]), {"a": [{"b": None}, 1.5]}, [], True),
    "64 bits": (of(Annotated[int, Field(ge=-(2**63), le=2**63 - 1)]), -5, -(2**64), False),
    "largest float": ({"type": "number", "maximum": 1.7976931348623157e308}, 1.5, "a", True),
    "tenths": ({"type": "number", "multipleOf": 0.1}, 0.3, 0.35, True),
    "look-ahead": ({"type": "string", "pattern": "^(?!\\.)[a-z.]+$"}, "a.b", ".a", False),
    "letters": ({"type": "string", "pattern": "^\\p{L}+$"}, "é", "1", True),
    "zod map": (
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": SMALL},
        {"a": 1},
        {"a": "b"},
        True,
    ),
    "zod keys": ({"type": "object", "propertyNames": {"pattern": "^a"}}, {"ab": 1}, {"b": 1}, True),
    "overlap": ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5, 1, False),
    "not": ({"type": "string", "not": {"const": "a"}}, "b", "a", False),
    "both": ({"allOf": [{"properties": {"a": SMALL}}, {"required": ["a"]}]}, {"a": 1}, {}, True),
    "some keys": (
        record(["a", "b"], a=SMALL, b=SMALL) | {"minProperties": 2},
        {"a": 1, "b": 2},
        {},
        False,
    ),
    "unlisted": (
        {"type": "object", "properties": {"a": SMALL}, "required": ["b"]},
        {"b": 1},
        {},
        True,
    ),
}


def accepts(spec, text):
    constraint = COMPILER.start(write_grammar(spec).text)
    constraint.check()
    return END in constraint.allowed_after(text.encode())


def calling(parameters, arguments, style=None):
    """Return whether the grammar accepts a call as a template of that style writes it."""
    tools = (json.dumps({"name": "f", "parameters": parameters}),)
    options, call = (
        Options(seed=0, tools=tools, tool_choice="required"),
        ToolCall("", "f", json.dumps(arguments, ensure_ascii=False)),
    )
    if style is None:
        return accepts(
            GrammarSpec(options, ReplyFormat(calls=NAMED_FORMATS["hermes"])),
            NAMED_FORMATS["hermes"].spell([call]),
        )
    template = ChatTemplate(STYLES[style], eos_token="<|im_end|>")
    text = template.render([ChatMessage("assistant", "", (call,))], options)
    reply = text.partition("assistant\n")[2].partition("<|im_end|>")[0].lstrip()
    return accepts(GrammarSpec(options, template.dialect().reply_format), reply)


@pytest.mark.parametrize("name", CASES)
def test_an_answer_is_enforced_where_it_can_be_and_checked_in_any_case(name):
    schema, good, bad, is_enforced = CASES[name]
    options = Options(seed=0, json_schema=json.dumps(schema))
    spec = GrammarSpec(options, ReplyFormat(), is_checked=True)
    texts = [json.dumps(one, ensure_ascii=False) for one in (good, bad)]
    assert [accepts(spec, text) for text in texts] == [True, not is_enforced]
    assert find_fault(Reply(0, texts[0]), options, "") is None
    assert is_enforced or "does not fit" in find_fault(Reply(0, texts[1]), options, "")


@pytest.mark.parametrize("style", [None, "tagged", "typed tags", "python", "own quotes"])
def test_a_tool_takes_them_all_as_arguments_in_any_order(style):
    properties, definitions = {}, {}
    for name, (schema, *_) in CASES.items():
        definitions |= schema.get("$defs", {})
        properties[name] = {key: one for key, one in schema.items() if key != "$defs"}
    parameters = {"properties": properties, "required": ["set"], "$defs": definitions}
    arguments = {name: good for name, (_, good, *_) in reversed(CASES.items())}
    assert calling(parameters, arguments, style)
    assert not calling(parameters, arguments | {"tenths": 0.35}, style)
    assert not calling(parameters, {"path": "a"}, style)


@pytest.mark.parametrize("style", [None, "tagged", "python", "own quotes"])
@pytest.mark.parametrize(
    ("arguments", "fits"),
    [
        ({"topic": "owls", "limit": 3}, True),
        ({"topic": "owls", "edits": [{"new": "b", "old": "a"}]}, True),
        ({"topic": "owls", "edits": [{"new": "b"}]}, False),
        ({"topic": "owls", "edits": [{"old": "a"}] * 3}, False),
        ({"topic": "far too long"}, False),
        ({"topic": "owls", "unit": "F"}, True),
        ({"topic": "owls", "unit": "K"}, False),
        ({"topic": "owls", "limit": 999}, False),
        ({"topic": "owls", "other": 1}, False),
    ],
)
def test_arguments_keep_to_their_schemas_in_any_notation(style, arguments, fits):
    edits = {"type": "array", "items": record(["new"], old=WORD, new=WORD), "maxItems": 2}
    optional = {"limit": SMALL, "edits": edits, "unit": {"enum": ["C", "F"]}}
    assert calling(record(optional, **optional, topic=WORD), arguments, style) == fits


@pytest.mark.parametrize("style", [None, "tagged", "typed tags", "python", "own quotes"])
@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (Literal[tuple(f"v{n}" for n in range(2500))], ["v7", "v2499"], "v2500"),
        (Annotated[str, Field(min_length=8, pattern="@")] | None, [None, "kim@example"], "a@b"),
        (Annotated[str, Field(max_length=3)] | list[str], ["a", ["aaaa", "bbbb"]], None),
        (dict[Literal["a", "b"], int], [{"b": 1, "a": 2}], {"c": 1}),
        (dict[str, int], [{"a b": 1, "é/c": 2}], {"a": "b"}),
        (tuple[Cat, int], [[{"colour": "red", "kind": "cat"}, 1]], [1]),
        (datetime.date, ["2024-01-31"], "nope"),
    ],
)
def test_an_argument_takes_each_of_its_alternatives(style, kind, good, bad):
    parameters = pydantic.create_model("Arguments", a=(kind, ...)).model_json_schema()
    assert all(calling(parameters, {"a": one}, style) for one in good)
    assert bad is None or not calling(parameters, {"a": bad}, style)


def test_no_key_comes_twice():
    options = Options(seed=0, tools=(json.dumps({"name": "f", "parameters": record(a=SMALL)}),))
    spec = GrammarSpec(options, ReplyFormat(calls=NAMED_FORMATS["hermes"]))
    assert not accepts(spec, NAMED_FORMATS["hermes"].spell([ToolCall("", "f", '{"a": 1, "a": 1}')]))


@pytest.mark.parametrize("style", [None, "tagged"])
@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        ({"properties": {}, "required": None}, {}),
        ({"properties": {"a": SMALL}, "required": ["b"]}, {"b": "x"}),
        ({"properties": {"a": {"$ref": "#/$defs/Missing"}}, "required": ["a"]}, {"a": [1]}),
        ({"properties": {"a": {"$ref": "#/properties/a"}}}, {"a": 1}),
        ({"properties": {"a": {"$ref": "#"}}}, {"a": {"a": {}}}),
        ({"properties": {"a": {"type": "str"}, "b": "string", "c": None}}, {"a": "x", "b": "y"}),
        ({"properties": {"a": {"type": "integer", "minimum": 2, "maximum": 1}}}, {"a": 1}),
        (
            {"properties": {"a": {"type": "string", "enum": []}, "b": {"anyOf": [False]}}},
            {"a": "x"},
        ),
        (
            {"properties": {"a": {"type": "array", "items": {"type": "string", "pattern": "("}}}},
            {"a": ["x"]},
        ),
        ({"properties": [], "required": True, "anyOf": 1}, {}),
        ({"type": "object"}, {"a": 1, "b": "x"}),
        ([], {}),
        ({"oneOf": [record(a=SMALL), record(b=SMALL)]}, {"b": 1}),
        ({"$ref": "#/$defs/Tree", "$defs": of(Tree)["$defs"]}, {"name": "a"}),
        ({"properties": {f"k{n}": SMALL for n in range(70)}}, {"k69": 1, "k0": 2}),
    ],
)
def test_an_odd_schema_leaves_its_tool_usable(parameters, arguments, style):
    assert calling(parameters, arguments, style)


def test_a_long_chain_of_references_is_left_free_at_its_end():
    chain = {str(n): record(a={"$ref": f"#/$defs/{n + 1}"}) for n in range(200)}
    tool = {"name": "f", "parameters": {"$ref": "#/$defs/0", "$defs": chain | {"200": SMALL}}}
    options = Options(seed=0, tools=(json.dumps(tool),))
    spec = GrammarSpec(options, ReplyFormat(calls=NAMED_FORMATS["hermes"]))
    assert COMPILER.write(spec).loose_tools == ("f",)


def test_a_reference_is_never_fetched():
    options = Options(seed=0, json_schema='{"$ref": "file:///no/such/schema.json"}')
    assert "could not be checked (Unresolvable" in find_fault(Reply(0, "1"), options, "")


def following(grammar):
    spec = GrammarSpec(Options(seed=0, grammar=grammar), ReplyFormat())
    return COMPILER.start(write_grammar(spec).text)


class CountingMatcher:
    """Passes everything on to a matcher, and counts its copies."""

    def __init__(self, matcher):
        self.matcher, self.num_copies = matcher, 0

    def __getattr__(self, name):
        self.num_copies += name == "deep_copy"
        return getattr(self.matcher, name)


def test_a_long_reply_and_its_branches_do_not_copy_the_matcher():
    matcher = CountingMatcher(following('start: ("a" | "bc")*')._matcher)
    constraint = Constraint(matcher, [END])
    for _ in range(50):
        assert constraint.forced_after(b"ab") == b"c"
        assert constraint.allowed_after(b"ax").is_empty
        assert constraint.allowed_after([END]).is_empty
        constraint.advance(ord("a"))
        assert constraint.allowed.tokens() == [ord("a"), ord("b"), END]
    assert matcher.num_copies == 1


def test_a_drafter_that_only_follows_the_reply_never_copies_the_matcher():
    matcher = CountingMatcher(following('start: "abc"*')._matcher)
    constraint = Constraint(matcher, [END])
    for token in b"abc" * 20:
        allowed, _ = constraint.allowed_after(()), constraint.forced_after(())
        assert set(allowed.tokens()) - {END} == {token}
        constraint.advance(token)
    assert matcher.num_copies == 0


def test_a_grammar_that_cannot_roll_back_is_still_followed():
    constraint = following('start: word "!"\nword[max_tokens=9]: /a+/')
    assert constraint.allowed_after(()).tokens() == [ord("a")]
    assert all(ord("!") in constraint.allowed_after(b"aa") for _ in range(2))
    constraint.check()
