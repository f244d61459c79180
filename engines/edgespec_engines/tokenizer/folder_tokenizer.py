"""The tokenizer and chat template of a model folder.

This follows tokenizer.json as it is written. transformers rebuilds some tokenizers by their class
name instead, which changes how SmolLM2 splits digits.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from gguf.vocab import bytes_to_unicode

from edgespec_engines.dialect.control_tokens import AddedTokens
from edgespec_engines.interface import Tokenizer
from edgespec_engines.models.folder import (
    end_tokens,
    read_config,
    read_json,
    read_sampling,
    read_templates,
)
from edgespec_engines.tokenizer.chat_template import ChatTemplate
from edgespec_protocols.errors import ModelError
from edgespec_protocols.vocabulary import vocabulary_digest


class FolderTokenizer(Tokenizer):
    """A `Tokenizer` that is read from tokenizer.json and the files beside it."""

    def __init__(self, folder: Path) -> None:
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # tokenizers raises plain exceptions
            raise ModelError(
                f"Could not read the tokenizer in {folder}: {error}. It needs a tokenizer.json."
            ) from None
        settings = read_json(folder / "tokenizer_config.json")
        config = read_config(folder)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

        added = self._tokenizer.get_added_tokens_decoder()
        self._special_tokens = {token for token, entry in added.items() if entry.special}
        to_bytes = _piece_decoder(self._tokenizer)
        size = config.get("vocab_size") or self._tokenizer.get_vocab_size()
        texts = (self._tokenizer.id_to_token(token) or "" for token in range(size))
        self.pieces: Sequence[bytes] = [
            text.encode() if token in added else to_bytes(text) for token, text in enumerate(texts)
        ]
        self.digest = vocabulary_digest(self.pieces)

        bos, eos = (_spelling(settings.get(name)) for name in ("bos_token", "eos_token"))
        self.end_tokens = frozenset(end_tokens(folder, config, self._tokenizer.token_to_id(eos)))
        self.sampling = read_sampling(folder)
        sources = read_templates(folder)
        tokens = AddedTokens.of(self.pieces, added, self._special_tokens, self.end_tokens)
        self.template = ChatTemplate(
            *map(sources.get, ("default", "tool_use")), bos_token=bos, eos_token=eos, tokens=tokens
        )

    def encode(self, text: str, *, with_start: bool = False) -> list[int]:
        # Only the batch call releases the GIL.
        return list(self._tokenizer.encode_batch([text], add_special_tokens=with_start)[0].ids)

    def reply_bytes(self, token: int) -> bytes:
        return b"" if token in self._special_tokens else self.pieces[token]


def _piece_decoder(tokenizer: tokenizers.Tokenizer) -> Callable[[str], bytes]:
    """Return how the vocabulary spells bytes: as GPT-2 does, or as SentencePiece does."""
    if "ByteLevel" in repr(tokenizer.decoder):
        byte_of = {char: bytes([byte]) for byte, char in bytes_to_unicode().items()}
        return lambda text: b"".join(byte_of.get(char) or char.encode() for char in text)

    def from_sentencepiece(text: str) -> bytes:
        byte = re.fullmatch(r"<0x([0-9A-F]{2})>", text)
        return bytes.fromhex(byte[1]) if byte else text.replace("▁", " ").encode()

    return from_sentencepiece


def _spelling(token: str | dict[str, Any] | None) -> str:
    return str(token["content"]) if isinstance(token, dict) else token or ""
