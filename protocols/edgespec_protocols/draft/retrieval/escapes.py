r"""The same text inside and outside a JSON string.

An agent reads a file as it is, and writes it into a tool call with `\n` and `\"`. That changes the
tokens around each escape too, so the text is tokenized afresh, and both spellings are searched.
"""

import json
import re
from collections.abc import Sequence
from typing import Protocol

from edgespec_protocols.draft.tuning import HistoryTuning as Tuning

_ESCAPE = re.compile(r'\\["\\nrt]')
_UNESCAPED = {r"\"": '"', "\\\\": "\\", r"\n": "\n", r"\r": "\r", r"\t": "\t"}


class Spelling(Protocol):
    """Between the target's tokens and their text."""

    def text_of(self, token: int) -> bytes:
        """Return what a token would add to a reply."""

    def encode(self, text: str) -> Sequence[int]:
        """Return the tokens in which the target is likely to write some text within a reply."""


def respell(tokens: Sequence[int], spelling: Spelling | None) -> Sequence[int]:
    """Return their text escaped, or unescaped if most of its line breaks are escapes already.

    Returns nothing if that changes nothing, or if the text of tokens is not known.
    """
    if spelling is None:
        return ()
    text = b"".join(map(spelling.text_of, tokens)).decode(errors="ignore")
    if text.count(r"\n") > text.count("\n"):
        other = _ESCAPE.sub(lambda escape: _UNESCAPED[escape[0]], text)
    else:
        other = json.dumps(text, ensure_ascii=False)[1:-1]
    return spelling.encode(other)[: Tuning.MAX_GROWTH * len(tokens)] if other != text else ()
