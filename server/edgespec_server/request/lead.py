"""The start of a reply that lies in its prompt, put there by the template or by the caller."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from edgespec_engines.grammar.lark_writer import Start
from edgespec_engines.interface import Tokenizer
from edgespec_protocols.reply.format import ReplyFormat
from edgespec_protocols.wire.messages import ChatMessage


class Lead(NamedTuple):
    """Where a prompt leaves its reply."""

    start: Start
    markers: str = ""
    """What takes a parser there."""
    text: str = ""
    """That of a message which is continued. A grammar must read it too."""


def find_lead(reply_format: ReplyFormat, prompt_end: str) -> Lead:
    """Return what the template has forced."""
    thinking, end = reply_format.thinking, prompt_end.rstrip()
    if end.endswith(thinking.opening.strip()):
        return Lead("thinking", thinking.opening)
    if (opening := reply_format.text.opening) and end.endswith(opening.strip()):
        return Lead("text", opening)
    is_closed = end.endswith(thinking.closing.strip())
    return Lead("fresh", thinking.opening + thinking.closing if is_closed else "")


def continue_from(message: ChatMessage, reply_format: ReplyFormat, prompt_end: str) -> Lead:
    unmarked = dict.fromkeys(map(ord, reply_format.tokens), "\N{REPLACEMENT CHARACTER}")
    if not message.content:
        thought = message.reasoning.lstrip().translate(unmarked)
        return Lead("thinking", reply_format.thinking.opening + thought)
    text = message.content if prompt_end[-1:].isspace() else message.content.rstrip()  # if trimmed
    opening = reply_format.text.opening
    return Lead("text" if opening else "fresh", opening, text.translate(unmarked))


def decode_marked(ids: Sequence[int], reply_format: ReplyFormat, tokenizer: Tokenizer) -> str:
    """Return the text of some tokens, with stand-ins for those that are markers."""
    chars = reply_format.stand_ins
    pieces = (chars[one].encode() if one in chars else tokenizer.pieces[one] for one in ids)
    return b"".join(pieces).decode(errors="replace")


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
