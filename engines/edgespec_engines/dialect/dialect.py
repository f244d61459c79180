"""All that one template tells of how its model thinks and calls tools."""

import json
import re
from dataclasses import dataclass
from typing import Self

import msgspec
from msgspec.structs import replace

from edgespec_engines.dialect import written_out
from edgespec_engines.dialect.control_tokens import AddedTokens
from edgespec_engines.dialect.derive_format import derive_format
from edgespec_engines.dialect.jinja import Jinja
from edgespec_engines.dialect.probes import IDS, NAMES, RESULT, TEXT, Prober, to_calls
from edgespec_engines.dialect.thinking_controls import ThinkingControls
from edgespec_engines.dialect.turns import Shape
from edgespec_protocols.errors import RequestError
from edgespec_protocols.reply.format import STAND_INS, ReplyFormat
from edgespec_protocols.wire.messages import ChatMessage


@dataclass(frozen=True, slots=True, kw_only=True)
class Dialect:
    """A model's own language for thinking and tools."""

    spelled: ReplyFormat
    """With special tokens spelled out, as a prompt has them."""
    reply_format: ReplyFormat
    """With their stand-ins, as a reply has them."""
    shape: Shape
    controls: ThinkingControls
    may_think: bool
    knows_tools: bool
    """If not, our own prompt teaches it our own format."""
    lists_tools: bool
    shows_calls: bool
    shows_results: bool
    shows_every_system: bool
    """If not, it drops or refuses all system messages but the first."""

    @classmethod
    def of(cls, jinja: Jinja, tokens: AddedTokens) -> Self:
        """Raises `RequestError`."""
        prober = Prober(jinja, tokens, ThinkingControls(jinja))
        derived, shape, may_think = derive_format(prober)
        offer = prober.render()
        lists_tools = NAMES[0] in offer
        calls = derived.calls or (written_out.offered_calls(offer) if lists_tools else None)
        spelled = replace(derived, calls=calls or written_out.OWN_CALLS)
        spelled = written_out.complete(spelled, jinja.source, tokens.special)
        call = ChatMessage("assistant", TEXT, to_calls({}))
        result = ChatMessage("tool", RESULT, tool_call_id=IDS[0])
        return cls(
            spelled=spelled,
            reply_format=_with_stand_ins(spelled, tokens),
            shape=shape,
            controls=prober.controls,
            may_think=may_think,
            knows_tools=calls is not None,
            lists_tools=lists_tools,
            shows_calls=derived.calls is not None,
            shows_results=bool(
                derived.calls or (calls and RESULT in prober.render([call, result]))
            ),
            shows_every_system=prober.shows_every_system,
        )

    def as_begun(self, message: ChatMessage) -> ChatMessage | None:
        """Return a message to continue, if it has words. Unclosed thinking becomes reasoning."""
        thinking, content = self.spelled.thinking, message.content.lstrip()
        if (
            content.startswith(opening := thinking.opening.strip())
            and thinking.closing.strip() not in content
        ):
            return replace(message, content="", reasoning=content.removeprefix(opening) or "\n")
        return message if message.content or message.reasoning else None

    @property
    def markup(self) -> str:
        """All markers, in no order."""
        return json.dumps(msgspec.to_builtins(self.spelled), ensure_ascii=False)


def _with_stand_ins(spelled: ReplyFormat, tokens: AddedTokens) -> ReplyFormat:
    stand_ins: dict[str, str] = {}

    def stand_in(special: re.Match[str]) -> str:
        return stand_ins.setdefault(special[0], chr(ord(STAND_INS[0]) + len(stand_ins)))

    def rewrite(value: object) -> object:
        if isinstance(value, dict):
            return {key: rewrite(one) for key, one in value.items()}
        if isinstance(value, list | tuple):
            return [*map(rewrite, value)]
        return re.sub(tokens.special_pattern, stand_in, value) if isinstance(value, str) else value

    fields = {key: rewrite(one) for key, one in msgspec.to_builtins(spelled).items()}
    fields["tokens"] = {char: tokens.special[spelling] for spelling, char in stand_ins.items()}
    try:
        return msgspec.convert(fields, ReplyFormat)
    except msgspec.ValidationError as error:
        raise RequestError(
            f"The chat template has more markup in a reply than edgespec can follow: {error}. "
            "Serve the model with another --chat-template."
        ) from None
