import json

import pytest

from edgespec_protocols.errors import RequestError
from edgespec_protocols.reply.format import NAMED_FORMATS
from edgespec_protocols.sampling.options import MAX_CONSTRAINT_CHARS, Options
from edgespec_protocols.wire.messages import ToolCall


def tools(*names):
    return [json.dumps({"name": name}) for name in names]


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"regex": "a", "grammar": "b"}, "only one"),
        ({"regex": "a" * (MAX_CONSTRAINT_CHARS + 1)}, "131073 characters"),
        ({"tools": tools(*map(str, range(1025)))}, "1025 entries"),
        ({"tools": ["a" * (2**20 + 1)]}, "tools have 1048577 characters"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos cannot go with"),
        ({"tools": ["[" * 10**5]}, "Tool 1 needs a name"),
        ({"tools": [*tools("a"), "{}"]}, "Tool 2 needs a name"),
        ({"tools": tools("a", "a")}, "cannot be called 'a'"),
        ({"tools": tools('a"')}, "cannot be called"),
        ({"tools": tools("auto")}, "cannot be called 'auto'"),
        ({"tools": tools("a"), "tool_choice": "b"}, "no such tool"),
        ({"tool_choice": "required"}, "no such tool"),
    ],
)
def test_bad_constraints_and_tools_are_refused(values, complaint):
    with pytest.raises(RequestError, match=complaint):
        Options.parse({"seed": 0, **values})


def test_tools_constrain_a_reply_even_if_none_may_be_called():
    options = Options(seed=0, tools=tools("a"), tool_choice="none")
    assert (options.is_constrained, options.offered_tools) == (True, [])
    assert Options(seed=0, regex="").is_constrained


def test_calls_are_spelled_as_each_family_does():
    call, head = ToolCall("", "f", '{"a": 1}'), '{"name": "f", "arguments": {"a": 1}}'
    assert NAMED_FORMATS["hermes"].spell([call] * 2) == "\n".join(
        [f"<tool_call>\n{head}\n</tool_call>"] * 2
    )
    assert NAMED_FORMATS["smollm2"].spell([call] * 2) == f"<tool_call>[{head}, {head}]</tool_call>"
    assert NAMED_FORMATS["llama3"].spell([call]) == '{"name": "f", "parameters": {"a": 1}}'


def test_sampling_options_are_no_part_of_a_grammar():
    assert Options(seed=3, top_k=2, regex="a").just_constraints() == Options(seed=0, regex="a")
