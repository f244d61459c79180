"""From a chat and its tools to the text of a prompt, as transformers would render it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from edgespec_engines.dialect.control_tokens import SEAM, AddedTokens, Shield
from edgespec_engines.dialect.dialect import Dialect
from edgespec_engines.dialect.jinja import Jinja, Json
from edgespec_engines.dialect.turns import REPAIRS, to_turns, with_joined_questions, with_one_system
from edgespec_engines.tokenizer import tool_prompt
from edgespec_protocols.errors import RequestError
from edgespec_protocols.reply.schemas import properties_of, types_of
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.wire.messages import ChatMessage, ToolCall

logger = logging.getLogger(__name__)

_NO_OPTIONS = Options(seed=0)
_OPEN_END = f"{SEAM[::-1]} "  # the space tells whether the template trims a message


class ChatTemplate:
    """A model's template, or its two if it has another for chats with tools."""

    def __init__(
        self,
        source: str | None,
        tool_source: str | None = None,
        *,
        bos_token: str = "",
        eos_token: str = "",
        tokens: AddedTokens | None = None,
    ) -> None:
        """Raises `ModelError`."""
        self._ends, self.tokens = (bos_token, eos_token), tokens or AddedTokens(ends=[eos_token])
        self._plain, self._with_tools = (
            _Renderer(Jinja(one, *self._ends), self.tokens) if one else None
            for one in (source, tool_source)
        )

    def with_source(self, source: str) -> Self:
        """Return another template for the same tokenizer, or raise `ModelError`."""
        bos, eos = self._ends
        return type(self)(source, bos_token=bos, eos_token=eos, tokens=self.tokens)

    def dialect(self, options: Options = _NO_OPTIONS) -> Dialect:
        """Raises `RequestError`."""
        return self._renderer(options).dialect

    def render(self, messages: Sequence[ChatMessage], options: Options = _NO_OPTIONS) -> str:
        """Return the text that prompts the reply, with any start token, or raise `RequestError`."""
        return "".join(self.render_parts(messages, options))

    def render_parts(
        self, messages: Sequence[ChatMessage], options: Options = _NO_OPTIONS
    ) -> list[str]:
        """Return that text, cut within each control token that the chat merely spells."""
        try:
            return self._renderer(options).render(messages, options).split(SEAM)
        except RecursionError:
            raise RequestError("A tool or a variable is nested too deeply. Flatten it.") from None

    def _renderer(self, options: Options) -> "_Renderer":
        if renderer := (self._with_tools if options.tools else None) or self._plain:
            return renderer
        raise RequestError(
            "The model has no chat template. Serve an instruction-tuned model, "
            "or give it one with --chat-template."
        )


class _Renderer:
    """Renders chats with one template. Only what that refuses, or cannot show, is rewritten."""

    def __init__(self, jinja: Jinja, tokens: AddedTokens) -> None:
        self._jinja, self._tokens = jinja, tokens
        self._warned: set[str] = set()

    @cached_property
    def dialect(self) -> Dialect:
        return Dialect.of(self._jinja, self._tokens)

    @cached_property
    def _shields(self) -> tuple[Shield, Shield]:
        """The second is for an assistant's text, which may hold its thinking or its calls."""
        tokens, own = self._tokens, self._tokens.markup_in(self.dialect.markup)
        others = {*tokens.special, *tokens.markup_in(self._jinja.source)} - own
        return Shield(others | own, self._jinja.source), Shield(others, self._jinja.source)

    def render(self, messages: Sequence[ChatMessage], options: Options) -> str:
        dialect, begun = self.dialect, None
        if options.continue_final_message:
            messages, begun = messages[:-1], dialect.as_begun(messages[-1])
        chat, thinking = [*map(self._shielded, messages)], dialect.spelled.thinking
        if begun and begun.content:
            return self._continued(chat, self._shielded(begun), options)
        if begun and options.think in (None, "off"):
            options = replace(options, think="on")
        text = self._fill(chat, options)
        is_open = text.rstrip().endswith(thinking.opening.strip())
        opened = text if is_open else text + thinking.opening
        if begun:
            return opened + self._shielded(begun).reasoning.lstrip()
        # With no switch to say so, a model takes an empty block for having thought enough.
        must_close = is_open or (dialect.may_think and not dialect.controls.has_switch)
        return opened + thinking.closing if options.think == "off" and must_close else text

    def _continued(self, chat: Sequence[ChatMessage], begun: ChatMessage, options: Options) -> str:
        last = replace(begun, content=begun.content + _OPEN_END)
        text = self._fill([*chat, last], options, add_generation_prompt=False)
        before, found, after = text.rpartition(_OPEN_END.strip())
        if not found:
            raise RequestError("The chat template drops the last message. Do not continue it.")
        return before if after.startswith(" ") else before.rstrip()

    def _shielded(self, message: ChatMessage) -> ChatMessage:
        shield, of_assistant = (one.text for one in self._shields)
        return ChatMessage(
            shield(message.role),
            (of_assistant if message.role == "assistant" else shield)(message.content),
            tuple(
                ToolCall(*map(shield, msgspec.structs.astuple(one))) for one in message.tool_calls
            ),
            *map(shield, (message.tool_call_id, message.reasoning, message.name)),
        )

    def _fill(self, chat: Sequence[ChatMessage], options: Options, **variables: object) -> str:
        dialect, shield = self.dialect, self._shields[0].value
        for_thinking = dialect.controls.variables(options.think)
        variables = {**for_thinking, **shield(options.template_variables), **variables}
        tools = [shield(msgspec.json.decode(one)) for one in options.tools]
        refusals = []
        for attempt, listed in self._attempts(chat, tools):
            try:
                return self._jinja.render(
                    to_turns(attempt, dialect.shape, shield), listed, variables
                )
            except RequestError as error:
                refusals.append(error)
        raise RequestError(str(refusals[-1]).replace(SEAM, ""))

    def _attempts(
        self, chat: Sequence[ChatMessage], tools: Sequence[Json]
    ) -> Iterator[tuple[Sequence[ChatMessage], Sequence[Json]]]:
        """Yield the chat and the tools as the template might take them, the least changed first."""
        dialect = self.dialect
        assert dialect.spelled.calls is not None
        if not dialect.shows_every_system:
            chat = with_one_system(chat)
        has_calls = any(one.tool_calls or one.role == "tool" for one in chat)
        if has_calls and not dialect.shows_calls:
            chat = tool_prompt.with_written_calls(chat, dialect.spelled.calls, self._shields[0])
        if has_calls and not dialect.shows_results:
            chat = tool_prompt.with_results_from_user(chat)
        if tools and not dialect.knows_tools:
            self._warn(
                "The chat template shows no way to call tools, so our own tool prompt is used."
            )
            for role in ("system", "user"):  # some have no system role
                yield (briefed := tool_prompt.with_brief(chat, tools, role)), ()
                yield with_joined_questions(briefed), ()
            return
        if tools and not dialect.lists_tools:
            self._warn(
                "The chat template shows calls, but never lists the tools. Describe them in the "
                "system prompt, or serve the model with a --chat-template that does."
            )
        yield chat, tools
        if tools:
            yield chat, (tools := [*map(self._listable, tools)])
        for repair in (*(REPAIRS if has_calls else ()), with_joined_questions):
            yield (chat := repair(chat)), tools

    def _listable(self, tool: Json) -> Json:
        """Return a tool, with as much of its schema as the template can list."""
        schema = tool["parameters"] if isinstance(tool.get("parameters"), dict) else {}
        whole = {"type": "object", "properties": {}} | schema
        whole["required"] = whole.get("required") or []
        filled = tool | {"description": tool.get("description") or "", "parameters": whole}
        for one in (tool, filled):
            with suppress(RequestError):
                self._jinja.render([{"role": "user", "content": "Go."}], [one], {})
                return one
        self._warn(f"The chat template cannot list all of the schema of the tool {tool['name']}.")
        properties = {
            key: _outline(one, schema) for key, one in properties_of(schema, schema).items()
        }
        required = whole["required"] if isinstance(whole["required"], list) else []
        outline = {"type": "object", "properties": properties, "required": required}
        return filled | {"parameters": outline}

    def _warn(self, message: str) -> None:
        if message not in self._warned and len(self._warned) < 1024:
            self._warned.add(message)
            logger.warning("%s", message)


def _outline(schema: Any, root: Json) -> Json:
    types = types_of(schema, root) - {"null"}
    description = schema.get("description", "") if isinstance(schema, dict) else ""
    return {"type": "string" if len(types) != 1 else min(types), "description": str(description)}
