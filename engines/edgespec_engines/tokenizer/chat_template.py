"""Chat templates, rendered as transformers renders them."""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import msgspec
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from edgespec_engines.tokenizer.tool_prompt import as_plain_turns
from edgespec_protocols.errors import ModelError, RequestError
from edgespec_protocols.tools import TOOL_FORMATS, ToolSpec
from edgespec_protocols.wire.messages import THINK_CLOSE, ChatMessage, ToolCall

_PROBE_CALL = ToolCall("call00000", "probe", '{"a": 1}')
_PROBE_CHAT = (
    ChatMessage("user", "Go."),
    ChatMessage("assistant", "", (_PROBE_CALL,)),
    ChatMessage("tool", "Done.", tool_call_id=_PROBE_CALL.id),
)
_PROBE_TOOL = ToolSpec(
    "probe",
    "Probes.",
    {"type": "object", "properties": {"a": {"type": "integer", "description": "A."}}},
)


class ChatTemplate:
    """Turns a chat and its tools into the text of a prompt."""

    def __init__(
        self,
        source: str | None,
        tool_source: str | None = None,
        *,
        bos_token: str = "",
        eos_token: str = "",
    ) -> None:
        """Some models have a second template, `tool_source`, for chats with tools."""
        # A template is code that came with a download, so it runs in a sandbox.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        names = {
            "bos_token": bos_token,
            "eos_token": eos_token,
            "documents": None,
            "raise_exception": _raise_exception,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        }
        try:
            self._template, self._tool_template = (
                environment.from_string(one, globals=names) if one else None
                for one in (source, tool_source)
            )
        except jinja2.TemplateError as error:
            raise ModelError(f"The model's chat template is not valid Jinja: {error}") from None
        self.may_think = THINK_CLOSE in (source or "")

    @cached_property
    def tool_format(self) -> str:
        """That in which the template spells a call, or else the one that needs no template."""
        with suppress(RequestError):
            text = self._fill(_PROBE_CHAT, [_PROBE_TOOL])
            for name, tool_format in TOOL_FORMATS.items():
                if tool_format.spell([_PROBE_CALL]) in text:
                    return name
        return "smollm2"

    def render(self, messages: Sequence[ChatMessage], tools: Sequence[ToolSpec] = ()) -> str:
        """Return the text that prompts the assistant's next turn, with any start token."""
        has_calls = any(one.tool_calls or one.role == "tool" for one in messages)
        # A second template cannot do without tools, and the first knows no calls.
        is_unfit = self._tool_template and not tools
        if (tools or has_calls) and (is_unfit or self.tool_format == "smollm2"):
            tool_format = TOOL_FORMATS[self.tool_format]
            with suppress(RequestError):  # some have no system role
                return self._fill(as_plain_turns(messages, tools, tool_format, "system"), ())
            return self._fill(as_plain_turns(messages, tools, tool_format, "user"), ())
        return self._fill(messages, tools)

    def _fill(self, messages: Sequence[ChatMessage], tools: Sequence[ToolSpec]) -> str:
        if (template := (self._tool_template if tools else None) or self._template) is None:
            raise RequestError("The model has no chat template. Serve an instruction-tuned model.")
        turns = [_to_turn(message) for message in messages]
        listed = [{"type": "function", "function": msgspec.structs.asdict(one)} for one in tools]
        try:
            return template.render(messages=turns, tools=listed or None, add_generation_prompt=True)
        except Exception as error:  # a template can raise anything
            raise RequestError(f"The model's chat template refuses this chat: {error}") from None


def _to_turn(message: ChatMessage) -> dict[str, Any]:
    """Templates go by which keys there are."""
    turn: dict[str, Any] = msgspec.to_builtins(message)
    if message.tool_calls:
        turn["tool_calls"] = [
            {"id": one.id, "type": "function", "function": _to_function(one)}
            for one in message.tool_calls
        ]
    return turn


def _to_function(call: ToolCall) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):  # the token limit may have cut them short
        return {"name": call.name, "arguments": msgspec.json.decode(call.arguments or "{}")}
    return {"name": call.name, "arguments": call.arguments}


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter would escape HTML characters."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
