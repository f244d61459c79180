"""Text that only grows, with an index of where each short run of tokens, or *gram*, occurs.

As in zlib, the places whose grams hash alike form a chain, latest first. So neither adding a token
nor looking a gram up takes longer as the text grows.
"""

from array import array
from collections.abc import Iterator, Sequence

import numpy as np

from edgespec_protocols.draft.tuning import MatchTuning as Tuning

GAP = 2**32 - 1
"""Stands between texts that do not go on from one another. It is no token."""
MAX_GRAM_LENGTH = Tuning.GRAM_LENGTHS[-1]

_MULTIPLIER = 0x9E3779B1  # 2**32 over the golden ratio, which mixes all bits into the highest
_MIN_BULK_TOKENS = 32  # fewer are indexed sooner without numpy


Gram = tuple["array[int]", int]
"""The last few tokens of some text, and their hash."""


def grams_ending(text: Sequence[int]) -> list[Gram]:
    """Return the gram of each indexed length that `text` is long enough for, shortest first."""
    tail, code, length, grams = array("I", text[-MAX_GRAM_LENGTH:]), 0, 0, []
    for token in reversed(tail):
        code = (code + token + 1) * _MULTIPLIER & 0xFFFFFFFF
        if (length := length + 1) in Tuning.GRAM_LENGTHS:
            grams.append((tail[-length:], code))
    return grams


class Corpus:
    """A gram's *place* is that of the token after it, so it is listed once one follows.

    Other threads may search while one extends, since a place joins its chain last of all.
    """

    def __init__(self, num_tokens: int) -> None:
        """It takes any number of tokens, but finds less once it has many times `num_tokens`."""
        num_bits = num_tokens.bit_length() - 1
        self.tokens = array("I", [GAP] * MAX_GRAM_LENGTH)
        self._shift = 32 - num_bits
        self._heads = [array("I", [0]) * 2**num_bits for _ in Tuning.GRAM_LENGTHS]
        """For each length of gram: the latest place in each chain, or 0."""
        self._links = [array("I", [0]) * MAX_GRAM_LENGTH for _ in Tuning.GRAM_LENGTHS]
        """For each length of gram: the place before each in its chain, or 0."""

    def __len__(self) -> int:
        return len(self.tokens)

    def extend(self, tokens: Sequence[int]) -> None:
        if len(tokens) >= _MIN_BULK_TOKENS:
            self._extend_in_bulk(tokens)
        else:
            for token in tokens:
                self.append(token)

    def append(self, token: int) -> None:
        grams = grams_ending(self.tokens)
        for (_, code), heads, links in zip(grams, self._heads, self._links, strict=True):
            chain = code >> self._shift
            links.append(heads[chain])
            heads[chain] = len(self.tokens)
        self.tokens.append(token)

    def find(self, grams: Sequence[Gram]) -> Iterator[tuple[int, int]]:
        """Yield the latest places of each of `grams_ending` a text, with the gram's length."""
        tokens = self.tokens
        for (gram, code), heads, links in zip(grams, self._heads, self._links, strict=False):
            place, length, num_found = heads[code >> self._shift], len(gram), 0
            for _ in range(Tuning.MAX_PROBES):
                if not place or num_found == Tuning.PLACES_PER_GRAM:
                    break
                if tokens[place - length : place] == gram:
                    num_found += 1
                    yield place, length
                place = links[place]

    def _extend_in_bulk(self, tokens: Sequence[int]) -> None:
        start, count = len(self.tokens), len(tokens)
        self.tokens.extend(array("I", tokens))
        text = np.array(self.tokens[start - MAX_GRAM_LENGTH :], np.uint32) + np.uint32(1)
        codes, level = np.zeros(count, np.uint32), 0
        for length in range(1, MAX_GRAM_LENGTH + 1):
            codes = (codes + text[MAX_GRAM_LENGTH - length : -length]) * np.uint32(_MULTIPLIER)
            if length in Tuning.GRAM_LENGTHS:
                # Sorted by chain and then by place, each place comes right after its link.
                keys = np.sort((codes >> self._shift).astype(np.int64) << 32 | np.arange(count))
                chains, offsets = keys >> 32, keys & 0xFFFFFFFF
                is_first = np.diff(chains, prepend=-1) != 0
                heads = np.frombuffer(self._heads[level], np.uint32)
                links = np.empty(count, np.uint32)
                links[offsets] = np.where(is_first, heads[chains], start + np.roll(offsets, 1))
                self._links[level].frombytes(links.tobytes())
                is_last = np.roll(is_first, -1)
                heads[chains[is_last]] = start + offsets[is_last]
                level += 1
