"""Try every chat template in a folder: python -m tests.long.templates FOLDER

For each, prompts must equal transformers'. If it can show a call, then what it writes for a turn
with thinking, text and two calls must parse back to that turn, however it is cut, and the grammar
must accept it. A template comes with no tokenizer, so all this runs twice: with its tags as plain
text, and with them as special tokens.
"""

import json
import logging
import random
import re
import sys
from itertools import takewhile
from pathlib import Path

from msgspec.structs import replace
from transformers.utils.chat_template_utils import render_jinja_template

from edgespec_engines.dialect.control_tokens import AddedTokens
from edgespec_engines.dialect.turns import to_turns
from edgespec_engines.grammar.constraint import GrammarCompiler
from edgespec_engines.grammar.lark_writer import GrammarSpec, write_grammar
from edgespec_engines.tokenizer.chat_template import ChatTemplate
from edgespec_protocols.errors import EdgespecError
from edgespec_protocols.reply.parser import ReplyParser
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.wire.messages import ChatMessage, ToolCall
from edgespec_server.request.lead import find_lead

BOS, EOS, END_TOKEN = "<s>", "</s>", 256
CALL_ENDS = ("<|call|>", "<|calls|>", "<|tool_response>", "<|eom_id|>")
QUESTION, THOUGHT, TEXT = "Is it wet?", "If a < b,\n\nthen look it up.", "Let me [see] <that>."
VALUES = {
    "zip": "007",
    "note": " two\nlines, é 猫 {x: 1} ",
    "days": 3,
    "exact": True,
    "scale": -1.5,
    "where": {"tags": ["a b", "7"], "at": [1, False]},
}
TYPES = {str: "string", int: "integer", bool: "boolean", float: "number", dict: "object"}
PROPERTIES = {key: {"type": TYPES[type(one)], "description": "It."} for key, one in VALUES.items()}
PROPERTIES["where"]["additionalProperties"] = {"type": "array", "items": {}}
TOOLS = [
    {
        "name": name,
        "description": "Looks it up.",
        "parameters": {"type": "object", "properties": properties, "required": required},
    }
    for name, properties, required in [
        ("weather", dict(reversed(PROPERTIES.items())), ["days"]),
        ("weather_now", {"zip": PROPERTIES["zip"]}, []),
    ]
]
CALLS = (
    ToolCall("call00001", "weather", json.dumps(VALUES, ensure_ascii=False)),
    ToolCall("call00002", "weather_now", "{}"),
)
OPTIONS = Options(seed=0, tools=tuple(map(json.dumps, TOOLS)), think="on")
USER = ChatMessage("user", QUESTION)

# Those that a tokenizer might have as one token. Tags with a name or a key in them cannot be.
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
TAG = re.compile(
    rf"{_BAR}DSML{_BAR}|\]<\]minimax\[>\[|\[e~\[|\]~b\]|\[/?[A-Z_]+\]"
    rf"|</?[^<>\s={_BAR}]+>|<{_BAR}[^<>]+{_BAR}>"
)


def common_start(one, other):
    return [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


class Trial:
    """One template, with a byte for each token but for its tags, if those are special."""

    def __init__(self, source, *, has_special_tags):
        self.source = source
        blind = ChatTemplate(source, bos_token=BOS, eos_token=EOS).dialect(OPTIONS)
        self.shape, self.variables = blind.shape, dict(blind.controls.variables("on"))
        turns = [
            ChatMessage("assistant", TEXT, reasoning=THOUGHT),
            ChatMessage("assistant", "", CALLS[1:]),
        ]
        tails = [(self.theirs([USER, one]) or "").rpartition(QUESTION)[2] for one in turns]
        self.ends = self._guess_ends(*tails)
        tags = set(TAG.findall(source + "".join(tails))) - {"<that>"} if has_special_tags else ()
        self.special = {tag: END_TOKEN + 1 + i for i, tag in enumerate(sorted(tags))}
        self.tokens = AddedTokens(self.special, (), self.ends)
        self.template = ChatTemplate(source, bos_token=BOS, eos_token=EOS, tokens=self.tokens)
        self.dialect = self.template.dialect(OPTIONS)

    def _guess_ends(self, turn, calling):
        """The tag that also ends the question, or else the last. None can end a thought."""
        cue = (self.theirs([USER]) or "").rpartition(QUESTION)[2]
        before, _, after = turn.rpartition(TEXT)
        within = before.partition(THOUGHT)[2] + "".join(
            TAG.findall(calling.partition("weather")[0])[1:]
        )
        tags = [one for one in TAG.findall(after) if one not in within]
        shared = [one for one in tags if one in TAG.findall(cue)[:2] and "END_TEXT" not in one]
        return [EOS, *(shared[:1] or [one for one in tags if one != EOS][-1:]), *CALL_ENDS]

    def theirs(self, chat, tools=TOOLS, **variables):
        """Return transformers' rendering, or None if the template refuses the chat."""
        settings = {"add_generation_prompt": chat[-1].role != "assistant", **self.variables}
        try:
            (text,), _ = render_jinja_template(
                [to_turns(chat, self.shape)],
                tools=[{"type": "function", "function": one} for one in tools] or None,
                chat_template=self.source,
                **{"bos_token": BOS, "eos_token": EOS} | settings | variables,
            )
        except Exception:
            return None
        return text

    def check_prompts(self):
        system, answer = ChatMessage("system", "Be brief."), ChatMessage("assistant", "Yes.")
        chats = [([USER], ()), ([system, USER, replace(answer, reasoning=THOUGHT), USER], ())]
        if self.dialect.knows_tools:
            chats.append(([system, USER], TOOLS))
        for turn in self.turns() if self.dialect.shows_calls else ():
            results = [ChatMessage("tool", "Rain", tool_call_id=one.id) for one in turn.tool_calls]
            chats += [
                ([USER, turn, *results], TOOLS),
                ([USER, turn, *results, answer, USER], TOOLS),
            ]
        for chat, tools in chats:
            if chat[-1].role != "assistant" and (theirs := self.theirs(chat, tools)) is not None:
                ours = self.template.render(
                    chat, replace(OPTIONS, tools=OPTIONS.tools * bool(tools))
                )
                assert ours == theirs, (
                    f"a prompt differs from {ours[len(common_start(ours, theirs)) :]!r:.80}"
                )

    def turns(self):
        for calls in (CALLS, CALLS[:1], CALLS[1:], ()):
            for text, thought in ((TEXT, THOUGHT), ("", THOUGHT), (TEXT, ""), ("", "")):
                if text or calls:
                    yield ChatMessage("assistant", text, calls, reasoning=thought)

    def check_replies(self):
        """Returns the fullest turn that the template could show."""
        shown = [one for one in map(self._check_reply, self.turns()) if one]
        assert any(one.tool_calls for one in shown), "no call could be tried"
        return max(
            shown, key=lambda one: (len(one.tool_calls), bool(one.reasoning), bool(one.content))
        )

    def _check_reply(self, turn):
        think = "on" if turn.reasoning else "off"
        variables = dict.fromkeys(self.variables) | dict(self.dialect.controls.variables(think))
        whole, prompt = (self.theirs(chat, **variables) for chat in ([USER, turn], [USER]))
        if whole is None or (reply := self._reply_in(whole, prompt)) is None:
            return None
        lead_text, reply = reply
        calls = tuple(one for one in turn.tool_calls if re.search(rf"{one.name}(?!_)", reply))
        shown = ChatMessage(
            "assistant", TEXT * (TEXT in reply), calls, reasoning=THOUGHT * (THOUGHT in reply)
        )
        if self.dialect.spelled.thinking.opening + TEXT in lead_text + reply:
            shown = replace(shown, content="", reasoning=TEXT)  # gpt-oss, before a call
        reply_format = self.dialect.reply_format
        for char, token in reply_format.tokens.items():
            (tag,) = (tag for tag, one in self.special.items() if one == token)
            reply, lead_text = reply.replace(tag, char), lead_text.replace(tag, char)
        start, lead, _ = find_lead(reply_format, lead_text)
        rng = random.Random(0)
        at_random = (sorted(rng.choices(range(len(reply)), k=count)) for count in range(1, 90, 6))
        for cuts in [[], range(len(reply)), *at_random]:
            parsed = parse(reply_format, lead, reply, cuts)
            wanted = (
                shown.reasoning,
                shown.content,
                [(one.name, json.loads(one.arguments)) for one in calls],
            )
            assert parsed == wanted, f"{reply!r} parses as {parsed}"
        for choice in ("auto", "required")[: 1 + bool(calls and not shown.content)]:
            options = replace(OPTIONS.just_constraints(), tool_choice=choice)
            self._check_grammar(
                GrammarSpec(
                    options, reply_format, start, self.dialect.may_think, allows_slack=True
                ),
                reply,
            )
        return shown

    def _reply_in(self, whole, prompt):
        """Return the prompt as far as the turn agrees with it, and what the model would write."""
        whole, prompt = (one.rpartition(QUESTION)[2] for one in (whole, prompt))
        units = re.compile(rf"{TAG.pattern}|\w+|\s+|.")
        shared = "".join(common_start(units.findall(whole), units.findall(prompt)))
        reply = whole.removeprefix(shared)
        reply = reply[: min((reply.index(end) for end in self.ends if end in reply), default=None)]
        # A past turn may spell the absence of thinking, or its opening, unlike the prompt.
        closing = self.dialect.spelled.thinking.closing.strip()
        if THOUGHT in reply:
            return prompt if reply.startswith(THOUGHT) else shared, reply
        start = find_lead(self.dialect.spelled, shared).start
        if (start == "thinking") != reply.lstrip().startswith(closing):
            shared, reply = "", reply.removeprefix(closing)
        return (shared, reply) if reply else None

    def _check_grammar(self, spec, reply):
        texts = [bytes([byte]) for byte in range(256)] + [b""] * (1 + len(self.special))
        constraint = GrammarCompiler(texts, [END_TOKEN]).start(write_grammar(spec).text)
        for at, char in enumerate([*reply, ""]):
            special = spec.reply_format.tokens.get(char, None if char else END_TOKEN)
            for token in [special] if special else char.encode():
                constraint.check()
                assert token in constraint.allowed, (
                    f"the grammar stops at {reply[at:]!r:.30} of {reply!r}"
                )
                constraint.advance(token)


def parse(reply_format, lead, reply, cuts):
    parser = ReplyParser(reply_format, OPTIONS.offered_tools)
    parser.skip(lead)
    parts = [parser.add(reply[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    parts.append(parser.flush())
    calls = {}
    for part in (call for one in parts for call in one.calls):
        calls[part.id, part.name] = calls.get((part.id, part.name), "") + part.arguments
    assert parser.has_whole_calls == bool(calls), f"{reply!r} has calls that do not end"
    return (
        "".join(one.reasoning for one in parts),
        "".join(one.text for one in parts).strip(),
        [(name, json.loads(arguments)) for (_, name), arguments in calls.items()],
    )


def check(source):
    """Return what the template can do, or raise `AssertionError`."""
    for has_special_tags in (False, True):
        trial = Trial(source, has_special_tags=has_special_tags)
        trial.check_prompts()
        if trial.dialect.shows_calls:
            shown = trial.check_replies()
            parts = ["thinking"] * bool(shown.reasoning) + ["text"] * bool(shown.content)
            verdict = f"reads back {', '.join([*parts, f'{len(shown.tool_calls)} calls'])}"
            continue
        shown = trial.theirs([USER, ChatMessage("assistant", "", CALLS[:1])]) or ""
        assert "007" not in shown, "it shows calls in a way that could not be derived"
        verdict = "shows no calls, so they are written into the turn"
        if not trial.dialect.knows_tools:
            verdict = "knows no tools" if trial.theirs([USER], ()) else "takes no plain chat"
    return verdict


def main(folder):
    logging.disable(logging.WARNING)
    paths, num_failed = sorted(Path(folder).glob("*.jinja")), 0
    for path in paths:
        try:
            print(f"ok      {path.stem}: {check(path.read_text(encoding='utf-8-sig'))}")
        except (AssertionError, EdgespecError, ValueError) as error:
            num_failed += 1
            print(f"FAILED  {path.stem}: {str(error)[:600]}")
    print(f"{len(paths) - num_failed} of {len(paths)} templates pass")
    return num_failed or not paths


if __name__ == "__main__":
    sys.exit(bool(main(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
