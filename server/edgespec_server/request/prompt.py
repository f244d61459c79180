"""From what a client asks to the prompt's ids, and to the form that the reply must keep to."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Self

from msgspec.structs import replace

from edgespec_engines.grammar.lark_writer import GrammarSpec
from edgespec_engines.interface import Encode, Tokenizer
from edgespec_engines.tokenizer.infill import InfillFormat
from edgespec_protocols.errors import Overflow, RequestError, too_long
from edgespec_protocols.reply.format import ReplyFormat
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.wire.messages import (
    MAX_CONTEXT_LENGTH,
    MAX_MESSAGES,
    ChatMessage,
    Generate,
    Infill,
    Started,
)
from edgespec_server.request.lead import continue_from, decode_marked, encode_marked, find_lead

_MAX_CHARS_PER_TOKEN = 16  # generous; it only spares the tokenizer a hopeless prompt
_MIN_COUNTED_TOKENS = 2**16  # a client may count a prompt to learn how much of it to cut
_NUM_LEAD_TOKENS = 256  # enough for the longest marker


@dataclass(frozen=True, slots=True)
class Prompt:
    """A request's tokens, and what its template and tools ask of the reply."""

    ids: list[int]
    end_tokens: frozenset[int]
    prediction_ids: tuple[int, ...]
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
        cls,
        message: Generate,
        options: Options,
        tokenizer: Tokenizer,
        context_length: int,
        encode: Encode | None = None,
    ) -> Self:
        """Raises `RequestError`."""
        _check_size(message, _MAX_CHARS_PER_TOKEN * context_length, context_length)
        ids = _encode(message, options, tokenizer, encode)
        if len(ids) >= context_length:
            raise _too_long(f"{len(ids)} tokens", Overflow(len(ids), context_length))
        _check_tokens(options.logit_bias or (), tokenizer, "logit_bias")
        ends = tokenizer.end_tokens | (InfillFormat.of(tokenizer).ends if message.infill else set())
        prediction = message.prediction[: _MAX_CHARS_PER_TOKEN * context_length]
        predicted = tokenizer.encode_plain(prediction, is_within=True) if prediction else ()
        basics = ids, frozenset() if options.ignore_eos else ends, tuple(predicted[:context_length])
        spec = GrammarSpec(
            options.just_constraints(), ReplyFormat(), "raw", is_checked=message.checks_schema
        )
        if message.text is not None:
            return cls(*basics, spec if options.is_constrained else None)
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
            *basics,
            spec if options.is_constrained else None,
            whole if options.offered_tools else replace(whole, calls=None),
            is_thinking=lead.start == "thinking",
            lead=lead.markers + lead.text,
            lead_ids=tuple(lead_ids),
            max_thinking_tokens=dialect.controls.max_tokens(options.think) if cap is None else cap,
            drops_space=drops_space,
        )


def describe_prompt(message: Generate, tokenizer: Tokenizer, context_length: int) -> Started:
    """Answer a request that wants just its prompt, or raise `RequestError`."""
    options = Options.parse(message.options)
    max_chars = _MAX_CHARS_PER_TOKEN * max(context_length, _MIN_COUNTED_TOKENS)
    _check_size(message, max_chars, context_length)
    ids = _encode(message, options, tokenizer)
    if len(ids) > MAX_CONTEXT_LENGTH:
        raise _too_long(f"{len(ids)} tokens", Overflow(len(ids), context_length))
    started = Started(message.request_id, tuple(ids), num_cached=0)
    if message.text is None:
        return replace(started, prompt_text=tokenizer.template.render(message.messages, options))
    return replace(started, prompt_pieces=tuple(tokenizer.pieces[token] for token in ids))


def _check_last_message(message: Generate, options: Options) -> None:
    if not options.continue_final_message:
        return
    last = message.messages[-1] if message.messages and message.text is None else None
    if last is None or last.role != "assistant" or last.tool_calls:
        raise RequestError(
            "continue_final_message needs a chat that ends with an assistant's message, without "
            "tool calls. End it so, or leave the option out."
        )


def _check_size(message: Generate, max_chars: int, context_length: int) -> None:
    if (count := len(message.messages)) > MAX_MESSAGES:
        raise RequestError(f"The chat has {count} messages. Send at most {MAX_MESSAGES}.")
    infill = message.infill or Infill()
    texts = message.text or "", infill.suffix, infill.begun, *chain.from_iterable(infill.files)
    num_chars = sum(map(len, texts)) + sum(map(_count_chars, message.messages))
    if num_chars > max_chars:
        raise _too_long(f"{num_chars} characters", Overflow(None, context_length))


def _encode(
    message: Generate, options: Options, tokenizer: Tokenizer, encode: Encode | None = None
) -> list[int]:
    _check_last_message(message, options)
    if message.text is not None and options.tools:
        raise RequestError("Tools need a chat. Send messages instead of raw text.")
    if message.prompt_ids:
        ids = list(message.prompt_ids)
    elif message.text is None:
        ids = tokenizer.encode_chat(message.messages, options, encode) if message.messages else []
    elif message.infill:
        ids = InfillFormat.of(tokenizer).encode(message.text, message.infill)
    else:
        ids = tokenizer.encode(message.text, with_start=message.adds_start)
    _check_tokens(chain(ids, message.reply_ids), tokenizer, "the prompt")
    if not ids:
        raise RequestError("The prompt is empty. Send at least one message, or some text.")
    return ids


def _check_tokens(tokens: Iterable[int], tokenizer: Tokenizer, place: str) -> None:
    # A tokenizer may know special tokens that its model does not, and a GPU would not survive one.
    if (highest := max(tokens, default=0)) >= len(tokenizer.pieces):
        raise RequestError(f"The model has no token {highest}. Take it out of {place}.")


def _count_chars(message: ChatMessage) -> int:
    calls = (1 + len(one.id) + len(one.name) + len(one.arguments) for one in message.tool_calls)
    texts = message.role, message.content, message.tool_call_id, message.name
    return sum(map(len, texts)) + sum(calls)  # but not its reasoning, which templates mostly drop


def _too_long(size: str, overflow: Overflow) -> RequestError:
    return too_long(
        f"The prompt has {size}, and the context holds {overflow.context_length} tokens, reply "
        "included. Shorten the prompt or the chat.",
        overflow,
    )
