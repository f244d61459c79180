"""Gumbel noise that both ends compute alike, from nothing but a key, a position and a token id.

The generator is SplitMix64. It needs only wrapping 64-bit arithmetic, so a client in any language,
or a GPU kernel, can reproduce it. docs/sampling.md is the specification.
"""

import hashlib
import math
from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

INCREMENT = 0x9E3779B97F4A7C15
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
"""Each shifts and multiplies."""
LAST_SHIFT = 31
LEAST_NOISE, MOST_NOISE = -3.2, 22.9
"""Every value of `gumbel` lies between these."""
NOISE_SPAN = MOST_NOISE - LEAST_NOISE

_INCREMENT, _LAST_SHIFT, _HALF = map(np.uint64, (INCREMENT, LAST_SHIFT, 32))
_ROUNDS = [(np.uint64(shift), np.uint64(multiplier)) for shift, multiplier in ROUNDS]


def noise_key(seed: int, prompt_ids: Sequence[int]) -> int:
    """Hash the prompt in with the seed, so that no turn of a chat reuses another's noise."""
    ids = np.asarray(array("I", prompt_ids), "<u4")  # numpy alone is slower to read a long prompt
    data = seed.to_bytes(8, "little") + ids.tobytes()
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")


def noise_state(key: int, position: int) -> int:
    """Return where the generator starts for this position of the reply."""
    z = (key + (position + 1) * INCREMENT) % 2**64  # for one number, numpy is ten times slower
    for shift, multiplier in ROUNDS:
        z = (z ^ z >> shift) * multiplier % 2**64
    return z ^ z >> LAST_SHIFT


def noise_bits(key: int, position: int, tokens: NDArray[np.integer]) -> NDArray[np.uint64]:
    """Return 32 random bits for each token id at this position of the reply."""
    z = tokens.astype(np.uint64)
    z *= _INCREMENT
    z += np.uint64((noise_state(key, position) + INCREMENT) % 2**64)
    for shift, multiplier in _ROUNDS:
        z ^= z >> shift
        z *= multiplier
    z ^= z >> _LAST_SHIFT
    z >>= _HALF
    return z


def gumbel(bits: NDArray[np.uint64]) -> NDArray[np.float64]:
    """Turn 32 random bits into a standard Gumbel variate."""
    # The half keeps the uniform strictly inside (0, 1); log1p keeps the winning tail precise.
    uniform = (bits + 0.5) * 2.0**-32
    return np.asarray(-np.log(-np.log1p(-uniform)))


def may_exceed(bits: NDArray[np.uint64], level: float) -> NDArray[np.bool_]:
    """Return which bits could give a `gumbel` above a level, without its slow logarithms."""
    return bits <= int(2**32 * math.exp(-level))  # as gumbel < -log(uniform)
