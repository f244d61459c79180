"""The start of a reply that lies in its prompt, put there by the template or by the caller."""

from collections.abc import Sequence
from itertools import groupby

from edgespec_engines.grammar.lark_writer import Start
from edgespec_engines.interface import Tokenizer
from edgespec_protocols.reply.format import ReplyFormat
from edgespec_protocols.wire.messages import ChatMessage


def find_lead(reply_format: ReplyFormat, prompt_end: str) -> tuple[Start, str]:
    """Return where the template leaves a reply, and the marker that takes a parser there."""
    openings: dict[Start, str] = {
        "thinking": reply_format.thinking.opening,
        "text": reply_format.text.opening,
    }
    for start, opening in openings.items():
        if opening and prompt_end.rstrip().endswith(opening.strip()):
            return start, opening
    return "fresh", ""


def continue_from(
    message: ChatMessage, reply_format: ReplyFormat, prompt_end: str
) -> tuple[Start, str, str]:
    """Return the same for a message that is continued, and its text, which a grammar must read."""
    unmarked = dict.fromkeys(map(ord, reply_format.tokens), "\N{REPLACEMENT CHARACTER}")
    if not message.content:
        return "thinking", reply_format.thinking.opening + message.reasoning.translate(unmarked), ""
    # Many templates trim a message.
    text = (message.content if prompt_end[-1:].isspace() else message.content.rstrip()).translate(
        unmarked
    )
    return "text" if reply_format.text.opening else "fresh", reply_format.text.opening + text, text


def decode_marked(ids: Sequence[int], reply_format: ReplyFormat, tokenizer: Tokenizer) -> str:
    """Return the text of some tokens, with stand-ins for those that are markers."""
    marked = {token: char.encode() for char, token in reply_format.tokens.items()}
    return b"".join(marked.get(one, tokenizer.pieces[one]) for one in ids).decode(errors="replace")


def encode_marked(text: str, reply_format: ReplyFormat, tokenizer: Tokenizer) -> list[int]:
    """Return tokens for text within a reply, where only a stand-in is a special token."""
    ids = []
    for is_marker, chars in groupby(text, reply_format.tokens.__contains__):
        if is_marker:
            ids += [reply_format.tokens[char] for char in chars]
            continue
        for token in tokenizer.encode_within("".join(chars)):
            is_text = tokenizer.reply_bytes(token) and token not in tokenizer.end_tokens
            ids += [token] if is_text else tokenizer.encode_bytes(tokenizer.pieces[token])
    return ids
