"""From what a client asks to the prompt's ids, and to the form that the reply must keep to."""

from dataclasses import dataclass
from typing import Self

from msgspec.structs import replace

from edgespec_engines.grammar.lark_writer import GrammarSpec
from edgespec_engines.interface import Tokenizer
from edgespec_protocols.errors import RequestError
from edgespec_protocols.reply.format import ReplyFormat
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.wire.messages import MAX_MESSAGES, ChatMessage, Generate
from edgespec_server.request.lead import continue_from, decode_marked, encode_marked, find_lead

_MAX_CHARS_PER_TOKEN = 16  # generous; it only spares the tokenizer a hopeless prompt
_NUM_LEAD_TOKENS = 256  # enough for the longest marker


@dataclass(frozen=True, slots=True)
class Prompt:
    """A request's tokens, and what its template and tools ask of the reply."""

    ids: list[int]
    grammar_spec: GrammarSpec | None
    reply_format: ReplyFormat | None = None
    """Raw text has none. It has calls only if tools are on offer."""
    is_thinking: bool = False
    lead: str = ""
    lead_ids: tuple[int, ...] = ()
    max_thinking_tokens: int | None = None
    drops_space: bool = False

    @classmethod
    def read(
        cls, message: Generate, options: Options, tokenizer: Tokenizer, context_length: int
    ) -> Self:
        """Raises `RequestError`."""
        _check_last_message(message, options)
        ids = _encode(message, options, tokenizer, context_length)
        spec = GrammarSpec(
            options.just_constraints(), ReplyFormat(), "raw", is_checked=message.checks_schema
        )
        if message.text is not None:
            return cls(ids, spec if options.is_constrained else None)
        dialect = tokenizer.template.dialect(options)
        whole = dialect.reply_format
        end = decode_marked(ids[-_NUM_LEAD_TOKENS:], whole, tokenizer)
        begun = dialect.as_begun(message.messages[-1]) if options.continue_final_message else None
        lead = continue_from(begun, whole, end) if begun else find_lead(whole, end)
        lead_ids = encode_marked(lead.text, whole, tokenizer) if options.is_constrained else []
        drops_space = tokenizer.adds_space and not begun
        spec = replace(
            spec,
            reply_format=whole if options.tools else replace(whole, calls=None),
            start=lead.start,
            may_think=dialect.may_think,
            may_begin_with_space=drops_space,
            allows_slack=message.reads_format,
            is_continued=bool(lead.text),
        )
        cap = options.max_thinking_tokens
        return cls(
            ids,
            spec if options.is_constrained else None,
            whole if options.offered_tools else replace(whole, calls=None),
            is_thinking=lead.start == "thinking",
            lead=lead.markers + lead.text,
            lead_ids=tuple(lead_ids),
            max_thinking_tokens=dialect.controls.max_tokens(options.think) if cap is None else cap,
            drops_space=drops_space,
        )


def _check_last_message(message: Generate, options: Options) -> None:
    if not options.continue_final_message:
        return
    last = message.messages[-1] if message.messages and message.text is None else None
    if last is None or last.role != "assistant" or last.tool_calls:
        raise RequestError(
            "continue_final_message needs a chat that ends with an assistant's message, without "
            "tool calls. End it so, or leave the option out."
        )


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
        prompt_ids = tokenizer.encode_chat(message.messages, options)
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
    texts = message.role, message.content, message.tool_call_id, message.name
    return sum(map(len, texts)) + sum(calls)  # but not its reasoning, which templates mostly drop


def _too_long(size: str, context_length: int) -> RequestError:
    return RequestError(
        f"The prompt has {size}, and the context holds {context_length} tokens, reply included. "
        "Shorten the prompt or the chat."
    )
