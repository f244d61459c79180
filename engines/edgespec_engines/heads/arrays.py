"""What a head needs of an array library, so that one implementation serves numpy and torch.

Activations are float32 everywhere. Only matrices and caches may be held in fewer bits.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from edgespec_engines.models.weights import as_floats
from edgespec_protocols.sampling.mask import TokenMask
from edgespec_protocols.sampling.sampler import Logits

Array = Any
"""Of numpy's or of torch's."""
Linear = Callable[[Array], Array]
"""From `[rows, inputs]` to `[rows, outputs]`."""


class Arrays(Protocol):
    """An array library and a device."""

    @property
    def xp(self) -> ModuleType:
        """The library itself, for the functions that both spell alike."""

    def array(self, values: NDArray[Any]) -> Array:
        """Bring values onto the device."""

    def cast(self, array: Array, like: Array) -> Array:
        """Return an array in the number format of another."""

    def new_cache(self, shape: tuple[int, ...]) -> Array:
        """Return an array in the number format of keys and values. See `Memory`."""

    def linear(self, weights: NDArray[Any], bias: NDArray[np.float32] | None) -> Linear:
        """Take `[outputs, inputs]` as `Weights` reads them."""

    def fetch(self, array: Array) -> NDArray[np.float32]:
        """Bring an array into main memory."""

    def fetch_best(self, logits: Array, count: int, masks: Sequence[TokenMask | None]) -> Logits:
        """As `fetch`, but all except the best `count` allowed in each row may come as -inf."""


class NumpyArrays:
    """`Arrays` in numpy alone. It reads no matrix until it is used, so loading is only a check."""

    xp = np

    def array(self, values: NDArray[Any]) -> Array:
        return values

    def cast(self, array: Array, like: Array) -> Array:
        return array.astype(like.dtype, copy=False)

    def new_cache(self, shape: tuple[int, ...]) -> Array:
        return np.zeros(shape, np.float32)

    def linear(self, weights: NDArray[Any], bias: NDArray[np.float32] | None) -> Linear:
        return lambda inputs: inputs @ as_floats(weights).T + (0 if bias is None else bias)

    def fetch(self, array: Array) -> NDArray[np.float32]:
        return np.asarray(array)

    def fetch_best(self, logits: Array, count: int, masks: Sequence[TokenMask | None]) -> Logits:
        return self.fetch(logits)
