"""From what a client asks to the prompt's ids, and to the grammar that the reply must keep to."""

from dataclasses import dataclass
from typing import Self

from edgespec_engines.grammar.lark_writer import GrammarSpec
from edgespec_engines.interface import Tokenizer
from edgespec_protocols.errors import RequestError
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.tools import TOOL_FORMATS, parse_tools
from edgespec_protocols.wire.messages import MAX_MESSAGES, THINK_OPEN, ChatMessage, Generate

_MAX_CHARS_PER_TOKEN = 16  # generous; it only spares the tokenizer a hopeless prompt
_LLAMA_CALL_TOKEN = b"<|python_tag|>"


@dataclass(frozen=True, slots=True)
class Prompt:
    """A request's tokens, and what its template and tools ask of the reply."""

    ids: list[int]
    is_thinking: bool
    grammar_spec: GrammarSpec | None = None
    tool_format: str | None = None

    @property
    def call_marker(self) -> str | None:
        """The text with which calls begin."""
        spelling = TOOL_FORMATS.get(self.tool_format or "")
        return (spelling.trigger or '{"name": "') if spelling else None

    @classmethod
    def read(
        cls, message: Generate, options: Options, tokenizer: Tokenizer, context_length: int
    ) -> Self:
        """Raises `RequestError`."""
        ids, pieces = _encode(message, options, tokenizer, context_length), tokenizer.pieces
        tail = b"".join(pieces[token] for token in ids[-16:])
        is_thinking = tail.rstrip().endswith(THINK_OPEN.encode())
        if not options.is_constrained:
            return cls(ids, is_thinking)
        name, is_chat = tokenizer.template.tool_format, message.text is None
        has_token = name == "llama3" and _LLAMA_CALL_TOKEN in pieces
        grammar_spec = GrammarSpec(
            options.just_constraints(),
            TOOL_FORMATS[name],
            is_thinking=is_chat and is_thinking,
            may_think=is_chat and tokenizer.template.may_think,
            call_token=pieces.index(_LLAMA_CALL_TOKEN) if has_token else None,
        )
        return cls(ids, is_thinking, grammar_spec, name if options.offered_tools else None)


def _encode(
    message: Generate, options: Options, tokenizer: Tokenizer, context_length: int
) -> list[int]:
    if (count := len(message.messages)) > MAX_MESSAGES:
        raise RequestError(f"The chat has {count} messages. Send at most {MAX_MESSAGES}.")
    num_chars = len(message.text or "") + sum(map(_count_chars, message.messages))
    if num_chars > _MAX_CHARS_PER_TOKEN * context_length:
        raise _too_long(f"{num_chars} characters", context_length)
    if message.text is not None and options.tools:
        raise RequestError("Tools need a chat. Send messages instead of raw text.")
    prompt_ids = list(message.prompt_ids)
    if message.text is not None and not prompt_ids:
        prompt_ids = tokenizer.encode(message.text, with_start=True)
    elif message.messages and not prompt_ids:
        prompt_ids = tokenizer.encode_chat(message.messages, parse_tools(options.tools))
    # A tokenizer may know special tokens that its model does not, and a GPU would not survive one.
    if (highest := max((*prompt_ids, *message.reply_ids), default=0)) >= len(tokenizer.pieces):
        raise RequestError(f"The model has no token {highest}. Take it out of the prompt.")
    if not prompt_ids:
        raise RequestError("The prompt is empty. Send at least one message, or some text.")
    if len(prompt_ids) >= context_length:
        raise _too_long(f"{len(prompt_ids)} tokens", context_length)
    return prompt_ids


def _count_chars(message: ChatMessage) -> int:
    calls = (1 + len(one.id) + len(one.name) + len(one.arguments) for one in message.tool_calls)
    return len(message.role) + len(message.content) + len(message.tool_call_id) + sum(calls)


def _too_long(size: str, context_length: int) -> RequestError:
    return RequestError(
        f"The prompt has {size}, and the context holds {context_length} tokens, reply included. "
        "Shorten the prompt or the chat."
    )
