"""The description of a reply's markup. The parser and the grammar both follow from it.

It is made of markers: text as the model's template writes it, whitespace included. A marker may
have holes, `$name` for a tool's name, `$key` for an argument's, and `$id` for a call's id or
number. A special token has no text, so in markers and in replies a reserved character stands in
for it. A model that merely quotes the token's spelling thus begins no call.
"""

import json
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Literal, get_args

from msgspec import Meta, Struct

from edgespec_protocols.reply.literals import to_json

if TYPE_CHECKING:
    from edgespec_protocols.wire.messages import ToolCall

NAME, KEY, ID = "$name", "$key", "$id"
HOLE = re.compile(r"(\$name|\$key|\$id)")
ID_PATTERN = "[A-Za-z0-9_-]{1,40}"
STAND_INS = "".join(map(chr, range(0xFDD0, 0xFDF0)))
"""Unicode's noncharacters, which it sets aside for uses such as this."""

Marker = Annotated[str, Meta(max_length=256)]
JsonType = Literal["string", "number", "boolean", "null", "array", "object"]
JSON_TYPES: tuple[JsonType, ...] = get_args(JsonType)

_TAG = re.compile(rf"<[^<>]+>|\[[A-Z_]+\]|[{STAND_INS}]")


class Span(Struct, frozen=True, array_like=True):
    """The markers around one part of a reply."""

    opening: Marker = ""
    closing: Marker = ""


class CallFormat(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """How a reply's calls are spelled. Here is one with two arguments, and one with none:

    head first_key KEY assignment VALUE value_end next_key KEY assignment VALUE value_end closing
    next_head empty
    ending
    """

    heads: Annotated[tuple[Marker, ...], Meta(min_length=1, max_length=8)]
    """The ways to begin the first call. The template's own comes first."""
    next_head: Marker | None = None
    """None if there can be only one call."""
    first_key: Marker = ""
    next_key: Marker = ""
    assignments: Annotated[tuple[Marker, ...], Meta(min_length=6, max_length=6)]
    """One for each of `JSON_TYPES`. In most formats they are all the same."""
    value_end: Marker = ""
    """If there is one, a string stands before it as it is. If not, strings are quoted."""
    closing: Marker
    empty: Marker
    ending: Marker = ""
    is_json: bool = True
    """Whether values are JSON as Python lays it out. If not, they may be Python's literals too."""
    quote: Marker = ""
    """One of the model's own, within which nothing is escaped. Objects then have bare keys."""
    wrapper: Span = Span()
    """What may stand around a string before `value_end`, such as XML's CDATA."""
    may_omit_ending: bool = False
    has_text_after: bool = False
    """Whether the template puts a turn's text after its calls."""

    @property
    def has_json_keys(self) -> bool:
        return self.first_key == '"' and not self.value_end

    @property
    def trigger(self) -> str:
        """What begins a call in the midst of text. Without one, a call cannot follow bare text."""
        start = HOLE.split(self.heads[0])[0].strip()
        return first_tag(start) or (start if re.match(r"[^\w{\[]", start) else "")

    def types_after(self, assignment: str) -> frozenset[JsonType]:
        pairs = zip(JSON_TYPES, self.assignments, strict=True)
        return frozenset(kind for kind, one in pairs if one == assignment)

    def spell(self, calls: Iterable["ToolCall"]) -> str:
        """For the formats that are written out, all of which quote their strings."""
        text = ""
        for call in calls:
            head = (self.next_head or "") if text else self.heads[0]
            text += head.replace(NAME, call.name)
            if self.has_json_keys:  # as they came, whole or not
                text = text.removesuffix("{") + call.arguments + self.closing.removeprefix("}")
            else:
                text += self.next_key.join(_keywords(call.arguments)) + self.closing
        return text + self.ending


class ReplyFormat(Struct, frozen=True, omit_defaults=True):
    """A reply is its thinking, and then either its text, or some text and its calls."""

    thinking: Span = Span("<think>\n", "\n</think>\n\n")
    text: Span = Span()
    preamble: Span = Span()
    """Around text that comes before calls."""
    calls: CallFormat | None = None
    tokens: Annotated[
        dict[Annotated[str, Meta(pattern=f"^[{STAND_INS}]$")], Annotated[int, Meta(ge=0)]],
        Meta(max_length=len(STAND_INS)),
    ] = {}
    """The special token that each reserved character stands in for."""

    @property
    def stand_ins(self) -> dict[int, str]:
        """The other way round."""
        return {token: char for char, token in self.tokens.items()}

    @property
    def trigger(self) -> str:
        """Where text has a closing of its own, that ends it, and not the start of a call."""
        return self.calls.trigger if self.calls and not self.preamble.closing else ""


def first_tag(marker: str) -> str:
    """Return the tag or the special token with which a marker begins, if it does."""
    tag = _TAG.match(marker.lstrip())
    return tag[0] if tag else ""


def json_calls(head: str, next_head: str | None, tail: str, ending: str = "") -> CallFormat:
    """Return the format in which arguments are a JSON object between a head and a tail."""
    return CallFormat(
        heads=(head + "{",),
        next_head=next_head and next_head + "{",
        first_key='"',
        next_key=', "',
        assignments=('": ',) * len(JSON_TYPES),
        closing="}" + tail,
        empty="}" + tail,
        ending=ending,
    )


JSON_HEAD = '{"name": "$name", "arguments": '
NAMED_FORMATS = {
    "hermes": json_calls(
        f"<tool_call>\n{JSON_HEAD}", f"\n<tool_call>\n{JSON_HEAD}", "}\n</tool_call>"
    ),
    "llama3": json_calls('{"name": "$name", "parameters": ', None, "}"),
    "smollm2": json_calls(f"<tool_call>[{JSON_HEAD}", f", {JSON_HEAD}", "}", "]</tool_call>"),
}
"""Those that release 0.1 knows by name. They never change."""


def _keywords(arguments: str) -> list[str]:
    try:
        items = json.loads(arguments).items()
    except (ValueError, AttributeError, RecursionError):  # the token limit may have cut them short
        return [arguments]
    return [f"{key}={to_json(one) if isinstance(one, str) else repr(one)}" for key, one in items]
