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
from functools import cache, lru_cache
from itertools import chain
from typing import Protocol

import numpy as np

from edgespec_engines.draft.tuning import ModelTuning as Tuning
from edgespec_engines.interface import Tokenizer
from edgespec_protocols.draft.retrieval import Spelling
from edgespec_protocols.draft.source import DraftContext
from edgespec_protocols.sampling.mask import TokenMask
from edgespec_protocols.sampling.scores import Logits, best_tokens, log_softmax
from edgespec_protocols.vocabulary import first_difference

# Tokenizers split text into about these before they merge its bytes.
_WORD = re.compile(rb" ?[A-Za-z]{1,32}| ?[^\sA-Za-z]{1,32}|\s{1,32}(?!\S)|\s")
_NUM_KEPT_MASKS = 32  # free text and strings have the same few again and again


class VocabBridge(Hashable, Spelling, Protocol):
    """Lets a draft model read the target's tokens, and guess in them."""

    start: Sequence[int]
    """What the draft model must read before any of the target's tokens."""
    shares_ids: bool
    """Whether the draft model's tokens are the target's, and so can be ranked as they are."""

    def spell(self, token: int) -> Sequence[int]:
        """Return a token of the target as one or more of the draft model's."""

    def spell_all(self, tokens: Sequence[int]) -> Sequence[int]:
        """As `spell` for each, and quick on a whole prompt."""

    def own_mask(self, allowed: TokenMask | None) -> TokenMask | None:
        """Return the draft model's tokens that count for allowed ones. None allows all."""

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
    shares_ids = True

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        is_wider = len(tokenizer.pieces) > vocab_size
        self._known = TokenMask.pack(np.ones(vocab_size)) if is_wider else None

    def spell(self, token: int) -> Sequence[int]:
        # Any stand-in will do for an id that only the target has: drafts are just guesses.
        return (token if token < len(self._tokenizer.pieces) else 0,)

    def spell_all(self, tokens: Sequence[int]) -> Sequence[int]:
        if max(tokens, default=0) < len(self._tokenizer.pieces):
            return tokens
        return [own for token in tokens for own in self.spell(token)]

    def own_mask(self, allowed: TokenMask | None) -> TokenMask | None:
        return allowed or self._known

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

    shares_ids = False

    def __init__(
        self, tokenizer: Tokenizer, context: DraftContext, pieces: Sequence[bytes]
    ) -> None:
        self.start: Sequence[int] = tokenizer.encode("", with_start=True)
        self._pieces, self._end_tokens = pieces, context.end_tokens
        self._draft_ids, target_ids = _by_piece(tokenizer.pieces), _by_piece(pieces)
        self._own_pieces, self._target_ids = tokenizer.pieces, target_ids
        self._spell = cache(self._spell_anew)
        self._targets = np.array([_first_token(one, target_ids)[0] for one in tokenizer.pieces])
        """The token that each of the draft model's counts for, or -1. End tokens are apart."""
        self._own_ends, self._ends = sorted(tokenizer.end_tokens), sorted(context.end_tokens)
        self._targets[self._own_ends] = -1
        self._translate = lru_cache(_NUM_KEPT_MASKS)(self._translate_anew)

    def spell(self, token: int) -> Sequence[int]:
        return self._spell(token)

    def spell_all(self, tokens: Sequence[int]) -> Sequence[int]:
        return list(chain.from_iterable(map(self._spell, tokens)))

    def own_mask(self, allowed: TokenMask | None) -> TokenMask | None:
        return allowed and self._translate(allowed)

    def lengthen(self, token: int, logits: Logits) -> tuple[dict[int, float], Logits]:
        piece, longer, rest = self._pieces[token], dict[int, float](), logits.copy()
        if not len(likeliest := best_tokens(logits, Tuning.NUM_LENGTHENING_GUESSES)):
            return longer, rest
        for own, chance in zip(likeliest, np.exp(log_softmax(logits[likeliest])), strict=True):
            joined, length = _first_token(piece + self._own_pieces[own], self._target_ids)
            if length > len(piece) > 0:
                longer[joined], rest[own] = longer.get(joined, 0) + float(chance), -np.inf
        return longer, rest

    def project(self, logits: Logits) -> Logits:
        scores = np.full(len(self._pieces) + 1, -np.inf, np.float32)  # the last is for -1
        guesses = np.flatnonzero(logits > -np.inf)
        np.maximum.at(scores, self._targets[guesses], logits[guesses])
        scores[self._ends] = scores[self._ends].clip(logits[self._own_ends].max(initial=-np.inf))
        return scores[:-1]

    def text_of(self, token: int) -> bytes:
        return b"" if token in self._end_tokens else self._pieces[token]

    def encode(self, text: str) -> Sequence[int]:
        """By longest match in each word, since only the target's pieces are at hand."""
        words = _WORD.findall(text.encode())
        tokens = {word: _longest_tokens(word, self._target_ids) for word in set(words)}
        return [token for word in words for token in tokens[word]]

    def _translate_anew(self, allowed: TokenMask) -> TokenMask:
        flags = np.append(allowed.unpack(len(self._pieces)), False)[self._targets]
        flags[self._own_ends] = any(end in allowed for end in self._ends)
        return TokenMask.pack(flags)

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
