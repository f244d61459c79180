"""Tokenizing only what is new in a chat.

A tokenizer first cuts a text at its added tokens, and nothing on one side of such a token bears on
the other. So the ids between two special tokens can be kept, and a template puts one at each turn.
"""

import re
import threading
from itertools import pairwise

from cachetools import LRUCache

from edgespec_engines.dialect.control_tokens import any_of
from edgespec_engines.interface import Tokenizer

_MAX_CHARS = 2**23
"""With the ids, about 100 MB: some sixty chats of 30,000 tokens."""
_ENTRY_CHARS = 32  # for what an entry takes besides its text


class TurnCache:
    """The ids of recent turns. They are kept by owner, since a hit shows in a reply's timing."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, tokens = tokenizer, tokenizer.template.tokens
        self._special = tokens.special
        self._added = re.compile(any_of([*tokens.special, *tokens.ordinary]))
        self._ids = LRUCache[tuple[object, str], tuple[int, list[int]]](
            _MAX_CHARS, getsizeof=lambda entry: entry[0]
        )
        self._lock = threading.Lock()

    def encode(self, owner: object, text: str) -> list[int]:
        """Return what `Tokenizer.encode` would. Any thread may call this."""
        cuts = [one.span() for one in self._added.finditer(text) if one[0] in self._special]
        ids: list[int] = []
        # Each turn has the tokens at both of its ends, which may swallow the space beside them.
        for (start, shared_end), (_, end) in pairwise([(0, 0), *cuts, (len(text), len(text))]):
            turn = self._encode_turn(owner, text[start:end])
            if shared_end:
                if not ids[-1:] == turn[:1] == [self._special[text[start:shared_end]]]:
                    return self._tokenizer.encode(text)  # it is a token only in some places
                ids.pop()
            ids += turn
        return ids

    def _encode_turn(self, owner: object, text: str) -> list[int]:
        with self._lock:
            entry = self._ids.get((owner, text))
        if entry is None:
            entry = min(len(text) + _ENTRY_CHARS, _MAX_CHARS), self._tokenizer.encode(text)
            with self._lock:
                self._ids[owner, text] = entry
        return entry[1]
