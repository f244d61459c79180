"""Where a network gets its weights: from a checkpoint, or new ones to train."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from edgespec_engines.heads.arrays import Array, Arrays, Linear

Embedding = Callable[[Sequence[int]], Array]
"""From tokens to `[rows, width]`."""


class Parameters(Protocol):
    """Hands out weights by their names in the released checkpoints, less the ending `.weight`."""

    @property
    def arrays(self) -> Arrays:
        """Where they lie."""

    def has(self, tensor: str) -> bool:
        """Return whether there is such a tensor, for a part that not all checkpoints have."""

    def linear(
        self, name: str, num_outputs: int, num_inputs: int, *, has_bias: bool = False
    ) -> Linear: ...

    def scales(self, name: str, size: int) -> Array:
        """Return those of a norm."""

    def embedding(self, name: str, num_tokens: int, width: int) -> Embedding: ...

    def integers(self, tensor: str, count: int) -> NDArray[np.intp]: ...
