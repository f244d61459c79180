"""What the networks of all heads have in common, and what those of MTP and EAGLE-3 have."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgespec_engines.heads.arrays import Array, Arrays, Linear
from edgespec_engines.heads.networks.attention import Context, DecoderLayer, Rope
from edgespec_engines.heads.networks.layers import RmsNorm
from edgespec_engines.heads.networks.parameters import Embedding
from edgespec_engines.heads.networks.shape import LayerShape


class HeadNetwork:
    """It reads *features*: the outputs of some of the target's layers, side by side."""

    arrays: Arrays
    shape: LayerShape
    num_layers = 1
    layer_ids: Sequence[int]
    """Whose outputs it reads. -1 is the embedding, and the last layer's is normalised."""
    embed_tokens: Embedding | None = None
    """Unless it uses the target's."""
    lm_head: Linear | None = None
    """Unless it uses the target's."""
    draft_tokens: NDArray[np.intp] | None = None
    """If it guesses only some tokens: the id of each of `lm_head`'s outputs."""


class Step(NamedTuple):
    """What a `StepwiseNetwork` makes of some rows."""

    normed: Array
    """For the output layer."""
    hidden: Array
    """For the next step, in place of the target's."""
    keys_values: Array
    """`[1, 2, kv_heads, rows, head_size]`"""


class StepwiseNetwork(HeadNetwork, ABC):
    """One layer, from a token and the hidden state before it to the hidden state after it.

    A row has the position of the hidden state, which is one less than its token's.
    """

    layer: DecoderLayer
    norm: RmsNorm
    passes_on_normed: bool
    """Whether the next step reads the output after `norm`."""

    @abstractmethod
    def read_target(self, features: Array) -> Array:
        """Return the hidden states that the target's features stand for."""

    @abstractmethod
    def combine(self, hidden: Array, embedded: Array) -> tuple[Array, Array]:
        """Return what the layer adds its outputs to, and what its attention reads."""

    def keys_values(self, hidden: Array, embedded: Array, positions: ArrayLike) -> Array:
        """As in `step`. With one layer they depend on no other row, so they cost little."""
        rope = Rope.at(self.arrays, self.shape, positions)
        return self.layer.attention.keys_values(self.combine(hidden, embedded)[1], rope)[None]

    def step(
        self, hidden: Array, embedded: Array, positions: ArrayLike, contexts: Sequence[Context]
    ) -> Step:
        rope = Rope.at(self.arrays, self.shape, positions)
        output, own = self.layer(*self.combine(hidden, embedded), rope, contexts)
        normed = self.norm(output)
        return Step(normed, normed if self.passes_on_normed else output, own[None])
