"""The two ways in which a layer carries a state from token to token.

Each takes a state and one token's inputs to the next state and an output. A state is large, often
megabytes a layer, and the inputs are small. All of it is float32.
"""

from typing import NamedTuple


class Convolution(NamedTuple):
    """Each channel is a weighted sum of its last `length` inputs. The state is the earlier ones."""

    num_channels: int
    length: int

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.length - 1, self.num_channels

    @property
    def num_inputs(self) -> int:
        return self.num_channels

    @property
    def num_outputs(self) -> int:
        return self.num_channels


class Scan(NamedTuple):
    """Each head has a matrix that maps keys to values. For each token:

        state = state * exp(log_decay)
        state = state + outer(key, rate * value)
        output = query @ state

    That is Mamba-2. Gated DeltaNet (`is_delta`) writes only what the state does not know yet:
    `value - key @ state`.

    A token's inputs are its queries, keys, values, log decays and rates, end to end.
    """

    num_key_heads: int
    key_size: int
    num_heads: int
    value_size: int
    is_delta: bool
    normalises: bool = False
    """Whether it first scales each key to length 1, and each query to `key_size ** -0.5`."""

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.num_heads, self.key_size, self.value_size

    @property
    def input_sizes(self) -> tuple[int, ...]:
        num_keys = self.num_key_heads * self.key_size
        return num_keys, num_keys, self.num_outputs, self.num_heads, self.num_heads

    @property
    def num_inputs(self) -> int:
        return sum(self.input_sizes)

    @property
    def num_outputs(self) -> int:
        return self.num_heads * self.value_size


Recurrence = Convolution | Scan

LENGTH_EPSILON = 1e-6
"""What Gated DeltaNet adds to the squared length of a key or a query."""
