"""A head's stored weights."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec_engines.heads.arrays import Array, Arrays, Linear
from edgespec_engines.heads.networks.parameters import Embedding
from edgespec_engines.models.weights import Weights, as_floats


class Checkpoint:
    """The `Parameters` in a folder. A missing or misshapen tensor raises `ModelError`."""

    def __init__(self, folder: Path, arrays: Arrays) -> None:
        self.arrays, self._weights = arrays, Weights(folder)
        self.unread = set(self._weights)
        """What is left once a network is built belongs to a part that it does not have."""

    def has(self, tensor: str) -> bool:
        return tensor in self._weights

    def read(self, tensor: str, *shape: int) -> NDArray[Any]:
        self.unread.discard(tensor)
        return self._weights.read(tensor, *shape)

    def linear(
        self, name: str, num_outputs: int, num_inputs: int, *, has_bias: bool = False
    ) -> Linear:
        weights = self.read(f"{name}.weight", num_outputs, num_inputs)
        bias = as_floats(self.read(f"{name}.bias", num_outputs)) if has_bias else None
        return self.arrays.linear(weights, bias)

    def scales(self, name: str, size: int) -> Array:
        return self.arrays.array(as_floats(self.read(f"{name}.weight", size)))

    def embedding(self, name: str, num_tokens: int, width: int) -> Embedding:
        """The table stays in its file, since it is large and a pass reads few of its rows."""
        table, arrays = self.read(f"{name}.weight", num_tokens, width), self.arrays
        return lambda tokens: arrays.array(as_floats(table[list(tokens)]))

    def integers(self, tensor: str, count: int) -> NDArray[np.intp]:
        self.unread.discard(tensor)
        return self._weights.read_integers(tensor, count)
