"""Gumbel noise that both ends compute alike, from nothing but a key, a position and a token id.

The generator is SplitMix64. It needs only wrapping 64-bit arithmetic, so a client in any language,
or a GPU kernel, can reproduce it. docs/sampling.md is the specification.
"""

import hashlib
from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

INCREMENT = 0x9E3779B97F4A7C15
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
"""Each shifts and multiplies."""
LAST_SHIFT = 31
NOISE_SPAN = 26.1
"""More than lies between the least and the greatest value of `gumbel`."""


def noise_key(seed: int, prompt_ids: Sequence[int]) -> int:
    """Hash the prompt in with the seed, so that no turn of a chat reuses another's noise."""
    ids = np.asarray(array("I", prompt_ids), "<u4")  # numpy alone is slower to read a long prompt
    data = seed.to_bytes(8, "little") + ids.tobytes()
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")


def noise_state(key: int, position: int) -> int:
    """Return where the generator starts for this position of the reply."""
    return int(_splitmix64(key, np.array([position]))[0])


def noise_bits(key: int, position: int, tokens: NDArray[np.integer]) -> NDArray[np.uint64]:
    """Return 32 random bits for each token id at this position of the reply."""
    return _splitmix64(noise_state(key, position), tokens) >> np.uint64(32)


def gumbel(bits: NDArray[np.uint64]) -> NDArray[np.float64]:
    """Turn 32 random bits into a standard Gumbel variate."""
    # The half keeps the uniform strictly inside (0, 1); log1p keeps the winning tail precise.
    uniform = (bits + 0.5) * 2.0**-32
    return np.asarray(-np.log(-np.log1p(-uniform)))


def _splitmix64(state: int, indices: NDArray[np.integer]) -> NDArray[np.uint64]:
    """Return the outputs at `indices` of the generator that starts from `state`."""
    z = indices.astype(np.uint64)
    z += np.uint64(1)
    z *= np.uint64(INCREMENT)
    z += np.uint64(state)
    for shift, multiplier in ROUNDS:
        z ^= z >> np.uint64(shift)
        z *= np.uint64(multiplier)
    z ^= z >> np.uint64(LAST_SHIFT)
    return z
