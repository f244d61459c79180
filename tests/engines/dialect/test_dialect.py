"""What is derived from templates of each style, and the prompts that they give."""

import json

import pytest
from msgspec.structs import replace

from edgespec_engines.dialect.control_tokens import AddedTokens
from edgespec_engines.tokenizer.chat_template import ChatTemplate
from edgespec_protocols.errors import RequestError
from edgespec_protocols.reply.format import NAMED_FORMATS, Span
from edgespec_protocols.reply.parser import ReplyParser
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.wire.messages import ChatMessage, ToolCall
from edgespec_server.request.lead import find_lead
from tests import styles, tiny
from tests.styles import OFFERS_ONLY, STYLES, THINK

USER = ChatMessage("user", "Go.")
TOOLS = Options(seed=0, tools=('{"name": "find", "parameters": {"type": "object"}}',))
CALLS = (ToolCall("call_a", "find", '{"word": "A"}'), ToolCall("call_b", "find", '{"n": true}'))
RESULTS = [ChatMessage("tool", f"FOUND {call.id}", tool_call_id=call.id) for call in CALLS]
CHAT = [USER, ChatMessage("assistant", "", CALLS), *RESULTS]


def load(source, special=()):
    tokens = AddedTokens({one: i for i, one in enumerate(special)}, (), ["<|im_end|>"])
    return ChatTemplate(source, tokens=tokens)


def cue(source, **options):
    return load(source).render([USER], Options(seed=0, **options)).partition("assistant\n")[2]


@pytest.fixture
def check():
    pytest.importorskip("transformers")
    from tests.long.templates import check

    return check


@pytest.mark.parametrize(
    ("style", "shown"),
    [
        ("json", "thinking, text, 2 calls"),
        ("bare json", "1 calls"),
        ("list with ids", "text, 2 calls"),
        ("numbered", "text, 2 calls"),
        ("tagged", "thinking, text, 2 calls"),
        ("typed tags", "text, 2 calls"),
        ("python", "thinking, text, 2 calls"),
        ("own quotes", "thinking, text, 2 calls"),
        ("channels", "thinking, 1 calls"),
    ],
)
def test_what_a_template_writes_parses_back_and_fits_the_grammar(check, style, shown):
    assert check(STYLES[style]) == f"reads back {shown}"


def test_the_check_fails_for_calls_that_cannot_be_described(check):
    source = styles.template("CALLS<use>JSON{{ f.name }}</use>END{{ m.content }}")
    with pytest.raises(AssertionError, match="could not be derived"):
        check(source)


@pytest.mark.parametrize(
    "turn",
    [
        "CALLS<use>{{ f.name }} {{ '' + f.arguments }}</use>END",
        "{% if m.content is none %}CALLS<use>{{ f.name }} JSON</use>END{% endif %}",
        "CALLS<use>{{ call.id }} JSON</use>END",
        "{{ m.reasoning_content + '' }}CALLS<use>{{ f.name }} JSON</use>END",
    ],
)
def test_a_template_gets_calls_in_the_shape_that_it_shows(turn):
    prompt = load(styles.template(turn + "{{ m.content or '' }}")).render(CHAT, TOOLS)
    assert prompt.count("<use>") == 2
    assert "find" in prompt.partition("<use>")[2].partition('{"word": "A"}')[0]


def test_reasoning_goes_back_under_any_key_or_as_a_block():
    blocks = (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for b in m.content %}"
        "{{ '[T]' + b.thinking + '[/T]' if b.thinking else b.text }}END{% endif %}"
    )
    chat = [USER, ChatMessage("assistant", "Yes", reasoning="Hm"), USER]
    keys = ("reasoning_content", "thinking", "reasoning")
    for turn in (blocks, *(f"[T]{{{{ m.{key} }}}}[/T]{{{{ m.content }}}}" for key in keys)):
        template = load(styles.template(turn))
        assert "[T]Hm[/T]Yes" in template.render(chat)
        assert template.dialect().reply_format.thinking == Span("[T]", "[/T]")


def test_calls_are_written_into_the_turn_of_a_template_that_only_offers_tools(caplog):
    prompt = load(OFFERS_ONLY).render(CHAT, TOOLS)
    assert f"assistant\n{NAMED_FORMATS['hermes'].spell(CALLS)}<|im_end|>" in prompt
    assert "tool\nFOUND call_a<|im_end|>" in prompt
    assert ("You can call functions" in prompt, caplog.text) == (False, "")
    python = load(styles.template("{{ m.content }}", offer="List of tools: ")).render(CHAT, TOOLS)
    assert '<|tool_call_start|>[find(word="A"), find(n=True)]<|tool_call_end|>' in python


def test_the_log_says_once_that_our_own_prompt_is_used(caplog):
    template = load(tiny.TEMPLATE)
    template.render([USER])
    assert caplog.text == ""
    assert all("You can call functions" in template.render(CHAT, TOOLS) for _ in range(2))
    assert caplog.text.count("our own tool prompt") == 1


def test_the_log_says_that_a_template_never_lists_the_tools(caplog):
    assert "find" not in load(STYLES["json"].replace("tools | tojson", "''")).render([USER], TOOLS)
    assert "never lists the tools" in caplog.text


def test_a_chat_that_a_template_refuses_is_mended():
    single = load(STYLES["bare json"]).render([*CHAT[:2], *reversed(RESULTS)], TOOLS)
    order = ['"A"', "FOUND call_a", '"n"', "FOUND call_b"]
    assert sorted(order, key=single.index) == order
    assert load(STYLES["list with ids"]).render(CHAT, TOOLS).count('"id": "') == 2
    cut_off = ChatMessage("assistant", "", (ToolCall("a", "find", '{"word": "ha'),))
    assert '"ha' in load(STYLES["tagged"]).render([USER, cut_off, USER], TOOLS)
    either = "{{ raise_exception('Not both') if m.content and m.thinking and m.tool_calls }}"
    both = replace(CHAT[1], content="Look.", reasoning="Hm.")
    source = STYLES["json"].replace(
        "{% if m.reasoning_content", either + "{% if m.reasoning_content"
    )
    assert "Hm.\n\nLook.\n</think>" in load(source).render([USER, both, *RESULTS], TOOLS)


def test_a_tool_that_the_template_cannot_list_is_outlined_and_named(caplog):
    listing = (
        "{% for t in tools %}{{ '#' + t.function.description }}"
        "{% for k, p in t.function.parameters.properties.items() %}{{ k + ':' + p.type }}"
        "{% endfor %}{% endfor %}"
    )
    union = {"properties": {"n": {"anyOf": [{"type": "boolean"}, {"type": "null"}]}}}
    tools = (json.dumps({"name": "odd", "parameters": union}), '{"name": "bare"}')
    source = STYLES["json"].replace(
        "{{ tools | tojson }}", listing.replace("'#'", "t.function.name")
    )
    assert "oddn:booleanbare" in load(source).render([USER], Options(seed=0, tools=tools))
    assert ("tool odd" in caplog.text, "bare" in caplog.text) == (True, False)


def test_tools_reach_the_template_as_they_were_given():
    tool = {"parameters": {"type": "object"}, "strict": True, "name": "f"}
    prompt = load(STYLES["json"]).render([USER], Options(seed=0, tools=(json.dumps(tool),)))
    assert json.dumps([{"type": "function", "function": tool}]) in prompt


@pytest.mark.parametrize(
    ("jinja", "on", "off"),
    [
        ("{{ enable_thinking }}", "True", "False"),
        ("{{ thinking }}", "True", "False"),
        ("{{ thinking_budget }}", "-1", "0"),
        ("{{ 'no' if thinking_mode == 'disabled' else 'yes' }}", "yes", "no"),
        ("{{ '<think>' }}", "<think>", "<think>\n</think>\n\n"),
        ("", "", "<think>\n\n</think>\n\n"),
    ],
)
def test_thinking_is_switched_by_the_template_or_else_closed_in_the_prompt(jinja, on, off):
    source = styles.template(THINK + "{{ m.content }}", jinja)
    assert (cue(source, think="on"), cue(source, think="off")) == (on, off)


def test_a_model_that_cannot_think_ignores_the_switch():
    assert {cue(tiny.TEMPLATE, think=level) for level in ("on", "off", "high")} == {""}


def test_a_level_is_the_template_s_effort_or_else_a_cap():
    with_effort, without = load(STYLES["channels"]), load(STYLES["json"])
    assert "Effort: high" in with_effort.render([USER], Options(seed=0, think="high"))
    caps = [one.dialect().controls.max_tokens("low") for one in (with_effort, without)]
    assert caps == [None, 1024]


def test_the_caller_s_variables_come_last():
    source = styles.template("", "{{ enable_thinking }} {{ mood }}")
    variables = '{"enable_thinking": false, "mood": "calm"}'
    assert cue(source, think="on", chat_template_kwargs=variables) == "False calm"


@pytest.mark.parametrize(("jinja", "end"), [("m.content", "One, "), ("m.content | trim", "One,")])
def test_a_continued_message_stays_open(jinja, end):
    options, begun = Options(seed=0, continue_final_message=True), ChatMessage("assistant", "One, ")
    prompt = load(styles.template(f"{{{{ {jinja} }}}}")).render([USER, begun], options)
    assert prompt.endswith(f"Go.<|im_end|>\n<|im_start|>assistant\n{end}")
    with pytest.raises(RequestError, match="drops the last message"):
        load(styles.template("")).render([USER, begun], options)


def test_gpt_oss_s_own_order_of_channel_and_recipient_is_known():
    turn = (
        styles.thought("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
        + "CALLS to=functions.{{ f.name }}<|channel|>commentary json<|message|>JSONEND"
        + "{% if not m.tool_calls %}<|channel|>final<|message|>{{ m.content }}{% endif %}"
    )
    parser = ReplyParser(load(styles.template(turn)).dialect().reply_format, TOOLS.offered_tools)
    parsed = parser.add(
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>"
        "Looking.<|end|><|start|>assistant<|channel|>commentary to=functions.find "
        '<|constrain|>json<|message|>{"word":"A"}'
    )
    assert (parsed[:2], parser.has_whole_calls) == (("Hm.", "Looking."), True)
    assert parser.calls[0].arguments == '{"word": "A"}'


def test_llama_s_token_may_announce_a_call():
    reply_format = load(STYLES["bare json"], ["<|python_tag|>"]).dialect().reply_format
    (stand_in,) = reply_format.tokens
    parser = ReplyParser(reply_format, TOOLS.offered_tools)
    assert parser.add(stand_in + '{"name": "find", "parameters": {}}').text == ""
    assert parser.has_whole_calls


@pytest.mark.parametrize(
    "turn",
    [
        "{{ m.reasoning_content }}{{ m.content }}",
        "{{ m.reasoning_content }}\n\n{{ m.content }}",
        "{{ m.content }} {{ m.reasoning_content }}",
        "{{ m.reasoning_content }}",
        "{{ m }}",
        "{{ m.content }}CALLS{{ f.name }}PAIRS{{ key }}{{ value }}ENDEND",
        "{{ m.content }}CALLS{{ f.name }} PAIRS{{ key }} {{ value }} ENDEND",
    ],
)
def test_markup_that_cannot_be_followed_leaves_a_reply_as_text(turn):
    reply_format = load(styles.template(turn)).dialect().reply_format
    parser = ReplyParser(reply_format, TOOLS.offered_tools)
    parser.skip(find_lead(reply_format, "<|im_start|>assistant\n").markers)
    assert parser.add("It is wet.")[:2] == ("", "It is wet.")


@pytest.mark.parametrize(
    ("guard", "turns"),
    [
        ("", "system A|system B|user C|user D|system E|"),
        ("{% if m.role == 'system' and not loop.first %}{% continue %}{% endif %}", None),
        ("{{ raise_exception('First') if m.role == 'system' and not loop.first }}", None),
        (
            "{{ raise_exception('Alternate') if not loop.first and loop.previtem.role == m.role }}",
            "system A\n\nB|user C\n\nD\n\nE|",
        ),
    ],
)
def test_an_agent_s_further_system_messages_are_never_lost(guard, turns):
    template = load("{% for m in messages %}" + guard + "{{ m.role }} {{ m.content }}|{% endfor %}")
    chat = [*map(ChatMessage, ["system", "system", "user", "user", "system"], "ABCDE")]
    assert template.render(chat) == (turns or "system A\n\nB|user C|user D|user E|")
