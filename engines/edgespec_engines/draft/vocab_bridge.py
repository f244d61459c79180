"""Between the target's tokens and the draft model's.

With another tokenizer, the two meet in the bytes that tokens stand for. The draft model reads each
of the target's tokens spelled in its own, and each of its guesses counts for the longest token of
the target that the guess begins with. The scores then belong to the target's ids, so they take the
target's noise, and trees and chances work as they do for a matching pair.

A token of the target may be longer than any of the draft model's: "25", where that has only digits.
It then guesses "2" first. The pass that looks for what follows finds "5", and that share of the
guess goes to "25" instead, as a sibling. So finding a longer token costs no pass of its own.
"""

import re
from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from itertools import chain
from typing import Protocol

import numpy as np

from edgespec_engines.draft.tuning import ModelTuning as Tuning
from edgespec_engines.interface import Tokenizer
from edgespec_protocols.draft.retrieval import Spelling
from edgespec_protocols.draft.source import DraftContext
from edgespec_protocols.sampling.sampler import Logits, best_tokens, log_softmax
from edgespec_protocols.vocabulary import first_difference

# Tokenizers split text into about these before they merge its bytes.
_WORD = re.compile(rb" ?[A-Za-z]{1,32}| ?[^\sA-Za-z]{1,32}|\s{1,32}(?!\S)|\s")


class VocabBridge(Hashable, Spelling, Protocol):
    """Lets a draft model read the target's tokens, and guess in them."""

    start: Sequence[int]
    """What the draft model must read before any of the target's tokens."""
    lengthens: bool
    """Whether `lengthen` ever finds a token."""

    def spell(self, token: int) -> Sequence[int]:
        """Return a token of the target as one or more of the draft model's."""

    def spell_all(self, tokens: Sequence[int]) -> Sequence[int]:
        """As `spell` for each, and quick on a whole prompt."""

    def lengthen(self, token: int, logits: Logits) -> tuple[dict[int, float], Logits]:
        """Take the draft model's logits after a token of the target, and split them in two.

        Returns the longer tokens that it would then be a part of, each with its probability, and
        the logits for the case that it stays as it is.
        """

    def project(self, logits: Logits) -> Logits:
        """Turn the draft model's logits into scores for the target's tokens."""


def make_bridge(tokenizer: Tokenizer, context: DraftContext) -> VocabBridge:
    if context.pieces is None or first_difference(tokenizer.pieces, context.pieces) is None:
        return _SameVocabulary(tokenizer, context.vocab_size)
    return _ThroughText(tokenizer, context, context.pieces)


class _SameVocabulary:
    """The bridge for two models with one tokenizer, which differ at most in padding."""

    start: Sequence[int] = ()
    lengthens = False

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size

    def spell(self, token: int) -> Sequence[int]:
        # Any stand-in will do for an id that only the target has: drafts are just guesses.
        return (token if token < len(self._tokenizer.pieces) else 0,)

    def spell_all(self, tokens: Sequence[int]) -> Sequence[int]:
        if max(tokens, default=0) < len(self._tokenizer.pieces):
            return tokens
        return [own for token in tokens for own in self.spell(token)]

    def lengthen(self, token: int, logits: Logits) -> tuple[dict[int, float], Logits]:
        return {}, logits

    def project(self, logits: Logits) -> Logits:
        return logits[: self._vocab_size]

    def text_of(self, token: int) -> bytes:
        return self._tokenizer.reply_bytes(token) if token < len(self._tokenizer.pieces) else b""

    def encode(self, text: str) -> Sequence[int]:
        return self._tokenizer.encode_within(text)


class _ThroughText:
    """The bridge for two tokenizers, whose tokens it matches by their text."""

    lengthens = True

    def __init__(
        self, tokenizer: Tokenizer, context: DraftContext, pieces: Sequence[bytes]
    ) -> None:
        self.start: Sequence[int] = tokenizer.encode("", with_start=True)
        self._pieces, self._end_tokens = pieces, context.end_tokens
        self._draft_ids, target_ids = _by_piece(tokenizer.pieces), _by_piece(pieces)
        self._own_pieces, self._target_ids = tokenizer.pieces, target_ids
        self._spell = cache(self._spell_anew)
        pairs = [
            (_first_token(piece, target_ids)[0], i) for i, piece in enumerate(tokenizer.pieces)
        ]
        pairs = [pair for pair in pairs if pair[0] >= 0 and pair[1] not in tokenizer.end_tokens]
        pairs += [(end, own) for end in context.end_tokens for own in tokenizer.end_tokens]
        targets, self._order = np.array(sorted(pairs), np.intp).reshape(-1, 2).T
        self._targets, self._starts = np.unique(targets, return_index=True)

    def spell(self, token: int) -> Sequence[int]:
        return self._spell(token)

    def spell_all(self, tokens: Sequence[int]) -> Sequence[int]:
        return list(chain.from_iterable(map(self._spell, tokens)))

    def lengthen(self, token: int, logits: Logits) -> tuple[dict[int, float], Logits]:
        piece, longer, rest = self._pieces[token], dict[int, float](), logits.copy()
        likeliest = best_tokens(logits, Tuning.NUM_LENGTHENING_GUESSES)
        for own, chance in zip(likeliest, np.exp(log_softmax(logits[likeliest])), strict=True):
            joined, length = _first_token(piece + self._own_pieces[own], self._target_ids)
            if length > len(piece) > 0:
                longer[joined], rest[own] = longer.get(joined, 0) + float(chance), -np.inf
        return longer, rest

    def project(self, logits: Logits) -> Logits:
        scores = np.full(len(self._pieces), -np.inf, np.float32)
        scores[self._targets] = np.maximum.reduceat(logits[self._order], self._starts)
        return scores

    def text_of(self, token: int) -> bytes:
        return b"" if token in self._end_tokens else self._pieces[token]

    def encode(self, text: str) -> Sequence[int]:
        """By longest match in each word, since only the target's pieces are at hand."""
        words = _WORD.findall(text.encode())
        tokens = {word: _longest_tokens(word, self._target_ids) for word in set(words)}
        return [token for word in words for token in tokens[word]]

    def _spell_anew(self, token: int) -> Sequence[int]:
        """By longest match, since a tokenizer takes no half characters."""
        return _longest_tokens(self._pieces[token], self._draft_ids) or [0]


def _by_piece(pieces: Sequence[bytes]) -> dict[bytes, int]:
    """Of two with the same bytes the later wins, as SentencePiece lists its byte tokens first."""
    return {piece: token for token, piece in enumerate(pieces) if piece}


def _longest_tokens(text: bytes, ids: Mapping[bytes, int]) -> list[int]:
    """Return the longest token that `text` begins with, then that of the rest, and so on."""
    tokens = []
    while text:
        token, length = _first_token(text, ids)
        text = text[length:]
        tokens += [token] if token >= 0 else []
    return tokens


def _first_token(text: bytes, ids: Mapping[bytes, int]) -> tuple[int, int]:
    """Return the longest token that `text` begins with and its length, or -1 and 1."""
    return next(((ids[text[:n]], n) for n in range(len(text), 0, -1) if text[:n] in ids), (-1, 1))
