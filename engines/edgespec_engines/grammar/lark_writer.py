"""One Lark grammar for all that a request asks of its reply's form.

For a model that may think, and may call one tool after some text, it comes to this:

    start: ("<think>" thought_and_closing GAP)? (TEXT | text_and_trigger rest_of_calls | calls)

It tries parts of the request in llguidance, so the daemon runs it only in the sandbox.
"""

from typing import Any, Literal

import msgspec
from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from edgespec_engines.grammar import enforceable
from edgespec_engines.grammar.call_rules import CallRules, text_without
from edgespec_engines.grammar.rules import ANY_TEXT, GAP, Rules
from edgespec_protocols.errors import RequestError
from edgespec_protocols.reply.format import ReplyFormat, first_tag
from edgespec_protocols.sampling.options import Options

Start = Literal["raw", "fresh", "thinking", "text"]
"""Where the prompt leaves a reply: with no markup at all, before any, or within one part."""

# Forcing would tie the mask to one way of tokenizing, and can take seconds within a pass.
_SETTINGS = '%llguidance {"no_forcing": true}'


class GrammarSpec(msgspec.Struct, frozen=True):
    """All that a reply's grammar depends on: what is asked, and how the model writes."""

    options: Options
    """Just the constraints."""
    reply_format: ReplyFormat
    start: Start = "fresh"
    may_think: bool = False
    may_begin_with_space: bool = False
    is_continued: bool = False
    """Whether the caller has begun the reply, in a layout of their own."""
    allows_slack: bool = False
    """Whether whitespace may come before calls, and text after them. Release 0.1 takes neither."""
    is_checked: bool = False
    """Whether the finished reply is checked, so that a part of its schema may be left out."""


class Grammar(msgspec.Struct, frozen=True):
    """A grammar, and the tools of whose schema it leaves a part free."""

    text: str
    loose_tools: tuple[str, ...] = ()


def write_grammar(spec: GrammarSpec) -> Grammar:
    """Raises `RequestError`."""
    options, reply_format = spec.options, spec.reply_format
    rules, loose_tools = Rules(reply_format.tokens), []
    # The user's own text comes first, so that errors name its lines.
    if answer := _answer(spec):
        rules.lines.append(f"answer: {answer}")
    ways = []
    if not options.offered_tools or options.tool_choice == "auto":
        ways += _text_ways(spec, rules, has_answer=bool(answer))
    if (tools := options.offered_tools) and reply_format.calls:
        chosen = [tool for tool in tools if tool.name == options.tool_choice]
        is_single = bool(chosen) or not options.parallel_tool_calls
        calls = CallRules(
            rules,
            reply_format.calls,
            chosen or tools,
            is_single=is_single,
            allows_text_after=spec.allows_slack and not (answer or chosen),
        )
        ways += _call_ways(spec, rules, calls, has_answer=bool(answer))
        loose_tools = calls.loose_tools
    start = f"start: {_before_body(spec, rules)} {rules.rule(*ways)}"
    return Grammar("\n".join([*rules.lines, start, _SETTINGS]), tuple(loose_tools))


def _answer(spec: GrammarSpec) -> str | None:
    options = spec.options
    if options.regex is not None:
        return f"/{regex_to_lark(options.regex, 'dw')}/"
    if options.grammar is not None:
        try:
            return f"%lark {{ {any_to_lark(options.grammar)}\n}}"
        except Exception as error:  # the GBNF parser raises plain exceptions
            raise RequestError(f"it is neither Lark nor GBNF: {error}") from None
    if options.json_schema is None:
        return None
    try:
        schema = msgspec.json.decode(options.json_schema, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise RequestError(f"json_schema must be a JSON object: {error}.") from None
    layout: dict[str, Any] = enforceable.ANY_LAYOUT if spec.is_continued else enforceable.ONE_LINE
    if spec.is_checked:
        return enforceable.to_rule(
            enforceable.relax(schema, schema), layout | enforceable.FORGIVING
        )
    return enforceable.to_rule(schema, layout)


def _before_body(spec: GrammarSpec, rules: Rules) -> str:
    """A model thinks freely, whatever is asked of its answer."""
    thinking, space = spec.reply_format.thinking, '" "?' if spec.may_begin_with_space else ""
    if not (spec.start == "thinking" or (spec.may_think and spec.start == "fresh")):
        return space
    thought = f"{rules.until(thinking.closing)} {GAP}"
    if spec.start == "thinking":
        return thought
    # The lexer can tell the opening either from free text or from other markers, but not both.
    options = spec.options
    is_free = options.tool_choice in ("auto", "none") and not (
        options.constraints and options.offered_tools
    )
    opening = rules.opening if is_free and not spec.reply_format.preamble.opening else rules.padded
    return f"{space} ({opening(thinking.opening)} {thought})?"


def _opening(spec: GrammarSpec, rules: Rules, marker: str) -> str:
    if spec.start == "text" or not marker:
        return ""
    # Some models mark their text only at times.
    return (
        rules.padded(marker) if spec.reply_format.preamble.opening else f"({rules.padded(marker)})?"
    )


def _text_ways(spec: GrammarSpec, rules: Rules, *, has_answer: bool) -> list[str]:
    """Return the ways to reply with no call."""
    reply_format, closing = spec.reply_format, spec.reply_format.text.closing
    opening = _opening(spec, rules, reply_format.text.opening)
    if has_answer:
        return [f"{opening} answer ({rules.padded(closing)})?" if closing else f"{opening} answer"]
    is_bare = not reply_format.preamble.opening
    has_trigger = spec.options.offered_tools and reply_format.trigger
    if is_bare and not has_trigger and reply_format.calls:
        # A model that could begin a call, but not go on with it, would write nonsense.
        text = text_without(reply_format.calls.heads[0])
    else:
        text = ANY_TEXT
    ways = [rules.terminal(text), *([_text_until(rules, closing, text)] if closing else [])]
    return [f"{opening} {way}" for way in ways]


def _call_ways(spec: GrammarSpec, rules: Rules, calls: CallRules, *, has_answer: bool) -> list[str]:
    """Return the ways to reply with calls: at once, or after some text."""
    reply_format, preamble = spec.reply_format, spec.reply_format.preamble
    assert reply_format.calls is not None
    heads, trigger = [head.lstrip() for head in reply_format.calls.heads], reply_format.trigger
    # The template may pad a call, and the prompt may have closed a block of thinking just before.
    is_padded = spec.may_think or heads[0] != reply_format.calls.heads[0]
    padding = GAP if spec.allows_slack and is_padded else ""
    at_once = f"{padding} {calls.calls(heads, is_like_json=has_answer and heads[0][0] in '{[')}"
    opening = _opening(spec, rules, preamble.opening)
    no_text = f"{opening} {rules.marker(preamble.closing)}".strip()
    ways = [f"({no_text})? {at_once}" if no_text else at_once]
    if spec.options.tool_choice != "auto" or has_answer:
        return ways
    if trigger:
        rest = calls.calls([heads[0].removeprefix(trigger)])
        return [*ways, f"{opening} {rules.until(trigger)} {rest}"]
    if preamble.closing:
        return [*ways, f"{opening} {_text_until(rules, preamble.closing)} {at_once}"]
    return ways


def _text_until(rules: Rules, closing: str, text: str = ANY_TEXT) -> str:
    """Two closings may begin with the same tag, and the lexer must not choose between them."""
    tag = first_tag(closing) or closing.strip()
    rest = closing.lstrip().removeprefix(tag)
    core = rest.rstrip()
    return (
        f"{rules.until(tag, text)} {rules.marker(core)} {rules.optional(rest.removeprefix(core))}"
    )
