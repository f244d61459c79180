"""The tokenizer and chat template inside a GGUF file."""

import ctypes
import json
from collections.abc import Sequence
from contextlib import suppress

import llama_cpp

from edgespec_engines.backends.llama import END_TOKENS_KEY, SAMPLING_KEYS
from edgespec_engines.backends.llama.native import read_metadata
from edgespec_engines.dialect.control_tokens import AddedTokens
from edgespec_engines.interface import Tokenizer
from edgespec_engines.tokenizer.chat_template import ChatTemplate
from edgespec_protocols.sampling.options import usable_defaults
from edgespec_protocols.vocabulary import vocabulary_digest

_SPECIAL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_ADDED = _SPECIAL | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED


class LlamaTokenizer(Tokenizer):
    """A `Tokenizer` that asks a model which llama.cpp has loaded."""

    def __init__(self, model: llama_cpp.llama_model_p) -> None:
        vocab = llama_cpp.llama_model_get_vocab(model)
        assert vocab is not None
        self._vocab = vocab
        tokens = range(llama_cpp.llama_vocab_n_tokens(vocab))
        self.pieces: Sequence[bytes] = [self._read_piece(token) for token in tokens]
        self.digest = vocabulary_digest(self.pieces)

        listed = read_metadata(model, END_TOKENS_KEY)
        guessed = (token for token in tokens if llama_cpp.llama_vocab_is_eog(vocab, token))
        self.end_tokens = frozenset(map(int, listed.split()) if listed else guessed)

        stored = {name: read_metadata(model, key) for name, key in SAMPLING_KEYS.items()}
        self.sampling = usable_defaults({name: _number(one) for name, one in stored.items() if one})

        kinds = [llama_cpp.llama_vocab_get_attr(vocab, token) for token in tokens]
        self._special_tokens = {token for token in tokens if kinds[token] & _SPECIAL}
        added = [token for token in tokens if kinds[token] & _ADDED]
        sources = [llama_cpp.llama_model_chat_template(model, name) for name in (None, b"tool_use")]
        self.template = ChatTemplate(
            *(source.decode(errors="replace") if source else None for source in sources),
            bos_token=self._spell(llama_cpp.llama_vocab_bos(vocab)),
            eos_token=self._spell(llama_cpp.llama_vocab_eos(vocab)),
            tokens=AddedTokens.of(self.pieces, added, self._special_tokens, self.end_tokens),
        )

    def encode(self, text: str, *, with_start: bool = False) -> list[int]:
        data = text.encode()
        size = 3 * len(data) + 8  # a space may take three byte tokens
        ids = (llama_cpp.llama_token * size)()
        count = llama_cpp.llama_tokenize(self._vocab, data, len(data), ids, size, with_start, True)
        assert count >= 0
        return list(ids[:count])

    def reply_bytes(self, token: int) -> bytes:
        return b"" if token in self._special_tokens else self.pieces[token]

    def _spell(self, token: int) -> str:
        return self.pieces[token].decode(errors="replace") if 0 <= token < len(self.pieces) else ""

    def _read_piece(self, token: int, size: int = 64) -> bytes:
        buffer = ctypes.create_string_buffer(size)
        count = llama_cpp.llama_token_to_piece(self._vocab, token, buffer, size, 0, True)
        return buffer.raw[:count] if count >= 0 else self._read_piece(token, -count)


def _number(text: str) -> object:
    """llama.cpp spells all metadata out."""
    with suppress(ValueError):
        return json.loads(text)
    return None
