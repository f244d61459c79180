"""Which tokens a grammar allows at one place of a reply."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

_BITS_OF_BYTE = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_CEILINGS_OF_BYTE = np.where(_BITS_OF_BYTE, np.nan, -np.inf).astype(np.float32)


@dataclass(frozen=True, slots=True)
class TokenMask:
    """A set of token ids. It stays packed, since most uses ask for a few tokens or compare two."""

    bits: bytes = b""
    """Token `v` has bit `v % 8` of byte `v // 8`. Tokens beyond the last byte are not allowed."""

    @classmethod
    def pack(cls, is_allowed: ArrayLike) -> Self:
        """Take a flag for each token."""
        return cls(np.packbits(np.asarray(is_allowed, bool), bitorder="little").tobytes())

    def __contains__(self, token: int) -> bool:
        return token >> 3 < len(self.bits) and bool(self.bits[token >> 3] >> (token & 7) & 1)

    @property
    def is_empty(self) -> bool:
        return self.bits == bytes(len(self.bits))

    def tokens(self) -> list[int]:
        """Return the allowed ids, lowest first."""
        return np.flatnonzero(self.unpack(8 * len(self.bits))).tolist()

    def bytes_for(self, vocab_size: int) -> NDArray[np.uint8]:
        """Return the bits, cut or padded to the bytes that so many tokens take."""
        size = (vocab_size + 7) // 8
        return np.frombuffer(self.bits.ljust(size, b"\0"), np.uint8, size)

    def unpack(self, vocab_size: int) -> NDArray[np.bool_]:
        """Return a flag for each token."""
        flags = np.unpackbits(self.bytes_for(vocab_size), count=vocab_size, bitorder="little")
        return flags.view(np.bool_)

    def apply(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the logits with -inf for each token that is not allowed."""
        # `fmin` passes over NaN. Unlike `where`, it has no branch for a CPU to mispredict.
        ceilings = _CEILINGS_OF_BYTE.take(self.bytes_for(len(logits)), 0).ravel()[: len(logits)]
        return np.fmin(logits, ceilings, out=ceilings)
