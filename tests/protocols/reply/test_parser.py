import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from edgespec_protocols.reply.format import NAMED_FORMATS, CallFormat, ReplyFormat, Span
from edgespec_protocols.reply.parser import ReplyParser
from edgespec_protocols.tools import ToolSpec
from edgespec_protocols.wire.messages import ToolCall

HERMES = ReplyFormat(calls=NAMED_FORMATS["hermes"])
TAGGED = CallFormat(
    heads=("<use $name>",),
    next_head="\n<use $name>",
    first_key="<",
    next_key="<",
    assignments=(">\n",) * 6,
    value_end="\n<.>",
    closing="</use>",
    empty="</use>",
)
PYTHON = CallFormat(
    heads=("[$name(",),
    next_head=", $name(",
    next_key=", ",
    assignments=("=",) * 6,
    closing=")",
    empty=")",
    ending="]",
    is_json=False,
)
CUTS = st.sets(st.integers(0, 80))


def parse(reply_format, text, cuts=(), *, lead="", schema=None, is_cut=False):
    parser = ReplyParser(reply_format, [ToolSpec("f", "", schema or {}), ToolSpec("f2")], "id")
    parser.skip(lead)
    ends = sorted(cuts)
    parts = [parser.add(text[a:b]) for a, b in zip([0, *ends], [*ends, None], strict=True)]
    parts.append(parser.flush(is_cut=is_cut))
    arguments = {}
    for call in (call for part in parts for call in part.calls):
        arguments[call.id] = arguments.get(call.id, "") + call.arguments
    assert lead or list(arguments.values()) == [call.arguments for call in parser.calls]
    return "".join(one.reasoning for one in parts), "".join(one.text for one in parts), parser


def value_of(spelling, text, cuts, schema=None):
    schema = schema and {"properties": {"a": schema}, "$defs": {"Zip": {"type": "string"}}}
    _, _, parser = parse(ReplyFormat(calls=spelling), text, cuts, schema=schema)
    assert parser.has_whole_calls
    return json.loads(parser.calls[0].arguments)["a"]


@pytest.mark.parametrize(
    ("lead", "text", "reasoning", "answer"),
    [
        ("", "<think>\nA < b.\n\nSo.\n</think>\n\nYes <think>", "A < b.\n\nSo.", "Yes <think>"),
        ("", "\n <think></think> Hi", "", "Hi"),
        ("", " <thin ice </think>", "", " <thin ice </think>"),
        ("", "<thi", "", "<thi"),
        ("", "<think>cut off </thi", "cut off </thi", ""),
        ("<think>", "\nHm </think>\nNo.", "Hm", "No."),
        ("<think>Hm </th", "ink>No.", "", "No."),
        ("One, ", "two <think>raw</think>", "", "two <think>raw</think>"),
    ],
)
@given(cuts=CUTS, reply_format=st.sampled_from([ReplyFormat(), HERMES]))
def test_thinking_does_not_depend_on_where_tokens_end(
    lead, text, reasoning, answer, cuts, reply_format
):
    assert parse(reply_format, text, cuts, lead=lead)[:2] == (reasoning, answer)


@given(
    st.sampled_from(["hermes", "smollm2"]),
    st.text("a <\n{", max_size=6),
    st.lists(st.dictionaries(st.text('{}"\\'), st.sampled_from(["</tool_call>", {}])), max_size=3),
    st.integers(1, 30),
)
def test_calls_come_apart_from_text_however_it_is_cut(name, lead, objects, size):
    form, calls = NAMED_FORMATS[name], [ToolCall("", "f", json.dumps(one)) for one in objects]
    whole = lead + (form.spell(calls) if calls else "")
    _, text, parser = parse(ReplyFormat(calls=form), whole, range(0, len(whole), size))
    assert text == (lead.rstrip() if calls else lead)
    assert [(one.name, one.arguments) for one in parser.calls] == [
        ("f", one.arguments) for one in calls
    ]
    assert parser.has_whole_calls == bool(calls)


JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(JSON_VALUES, CUTS)
def test_python_s_literals_become_json(value, cuts):
    assert value_of(PYTHON, f"[f(a={value!r}, b=1), f2()]", cuts) == value
    spelled = PYTHON.spell([ToolCall("", "f", json.dumps({"a": value}))])
    assert value_of(PYTHON, spelled, cuts) == value


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("[f(a='C:\\dir\\u12 \\Uffffffff \\'')]", "C:\\dir\\u12 \\Uffffffff '"),
        (r"[f(a='\x01\U0001f642')]", "\x01🙂"),
        (r'[f(a="\"\n\\\u00e9")]', '"\n\\é'),
        ("[f(a= celsius)]", "celsius"),
        ("[f(a={1: x y})]", {"1": "x y"}),
    ],
)
@given(cuts=CUTS)
def test_sloppy_literals_still_give_json(text, value, cuts):
    assert value_of(PYTHON, text, cuts) == value


@given(CUTS)
def test_nothing_is_escaped_within_a_model_s_own_quotes(cuts):
    text = '[f(a={b c:[<q>\\n"<<q>,None]})]'
    assert value_of(replace(PYTHON, quote="<q>"), text, cuts) == {"b c": ['\\n"<', None]}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"$ref": "#/$defs/Zip"}, "12", "12"),
        ({"enum": ["1", "true"]}, "true", "true"),
        ({"type": "string"}, "\n  indented <b>\n", "\n  indented <b>\n"),
        ({"type": "string"}, "", ""),
        ({"type": "integer"}, "7", 7),
        ({"type": "boolean"}, "True", True),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": "object"}, "{'b': [False]}", {"b": [False]}),
        ({"type": "array"}, "[1", "[1"),
        (None, "[1]", [1]),
        (None, "1 2", "1 2"),
    ],
)
@given(cuts=CUTS)
def test_a_value_between_tags_gets_its_type_from_the_schema(schema, text, value, cuts):
    assert value_of(TAGGED, f"<use f><a>\n{text}\n<.></use>", cuts, schema) == value


@given(CUTS)
def test_a_format_s_own_word_on_a_type_comes_first(cuts):
    typed = replace(TAGGED, assignments=(" raw>", *[">"] * 5), wrapper=Span("<<", ">>"))
    assert value_of(typed, "<use f><a raw>7<.></use>", cuts) == "7"
    assert value_of(typed, "<use f><a>7<.></use>", cuts, {"type": "string"}) == 7
    assert value_of(typed, "<use f><a raw><<x>><.></use>", cuts) == "x"


def test_a_string_between_tags_streams():
    schema = {"properties": {"a": {"type": "string"}}}
    _, _, parser = parse(ReplyFormat(calls=TAGGED), '<use f><a>Say "hi" n', schema=schema)
    assert (parser.calls[0].arguments, parser.whole_calls) == ('{"a": "Say \\"hi\\" ', ())


@pytest.mark.parametrize("name", NAMED_FORMATS)
@pytest.mark.parametrize("before", ["", "<think>Hm.</think>", "Look.\n"])
def test_no_part_of_a_marker_reaches_the_text_of_a_reply_that_is_cut_off(name, before):
    form = NAMED_FORMATS[name]
    before, spelled = before * bool(form.trigger), form.spell([ToolCall("", "f", "{}")])
    for length in range(len(spelled)):
        _, text, parser = parse(ReplyFormat(calls=form), before + spelled[:length], is_cut=True)
        assert (text.strip(), parser.has_whole_calls) == ("Look." * ("Look" in before), False)


@given(CUTS)
def test_channels_open_and_close_by_special_tokens(cuts):
    channels = ReplyFormat(
        thinking=Span("\ufdd0plan\ufdd1", "\ufdd2"),
        text=Span("\ufdd0say\ufdd1"),
        preamble=Span("\ufdd0aside\ufdd1", "\ufdd2"),
        calls=replace(PYTHON, heads=("\ufdd0$name:$id(",), next_head=None, ending=""),
        tokens={"\ufdd0": 1, "\ufdd1": 2, "\ufdd2": 3},
    )
    text = "\ufdd0plan\ufdd1Hm\ufdd2\ufdd0aside\ufdd1So\ufdd1.\ufdd2\ufdd0f2:0() Done."
    assert channels.stand_ins[3] == "\ufdd2"
    reasoning, answer, parser = parse(channels, text, cuts)
    assert (reasoning, answer, parser.calls[0].name) == ("Hm", "So.Done.", "f2")
    assert parse(channels, "\ufdd0pla", cuts)[:2] == ("", "")


def test_a_closing_that_begins_a_longer_one_ends_the_last_text():
    reply_format = ReplyFormat(text=Span("", "<end>"), preamble=Span("", "<end><next>"))
    assert parse(reply_format, "Yes<end>")[1] == "Yes"


def test_a_copy_reads_on_by_itself():
    _, _, parser = parse(HERMES, '<tool_call>\n{"name": "f", "arguments": {"a": "x')
    (ahead := parser.copy()).add('"}}\n</tool_call>')
    parser.add("}")
    assert [one.arguments for one in ahead.whole_calls] == ['{"a": "x"}']
    assert (parser.calls[0].arguments, parser.whole_calls) == ('{"a": "x}', ())
    assert ReplyParser(ReplyFormat()).copy().whole_calls == ()


@pytest.mark.parametrize("text", ["A <tool_call>?", '<tool_call>\n{"name": "f", "arguments": {?'])
def test_text_that_breaks_the_format_is_no_whole_call(text):
    assert not parse(HERMES, text)[2].has_whole_calls


@pytest.mark.parametrize(
    ("name", "text", "is_calling"),
    [
        ("hermes", "<tool", False),
        ("hermes", "<tool_call>\n", True),
        ("hermes", "A <tool_call>", True),
        ("hermes", "A {", False),
        ("llama3", '{"na', True),
        ("llama3", " ", False),
    ],
)
def test_a_call_counts_as_begun_from_its_trigger_on(name, text, is_calling):
    parser = ReplyParser(ReplyFormat(calls=NAMED_FORMATS[name]), [ToolSpec("f")])
    parser.add(text)
    assert parser.may_be_calling == is_calling


def test_a_trigger_is_what_sets_a_call_apart_from_text():
    heads = ["\n<a>\n<b $name>", "<use=$name>", "[GO]$name", '{"$name"', " to=$name"]
    triggers = [replace(TAGGED, heads=(head,)).trigger for head in heads]
    assert triggers == ["<a>", "<use=", "[GO]", "", ""]


def test_arguments_that_were_cut_short_are_spelled_as_they_are():
    assert PYTHON.spell([ToolCall("", "f", '{"a": ')]) == '[f({"a": )]'
