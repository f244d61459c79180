"""A head's attention, and the decoder layer around it.

The rows of all requests lie in one line, so they share every matrix product. Each request's rows
then attend to its own cache.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgespec_engines.heads.arrays import Array, Arrays
from edgespec_engines.heads.networks.layers import Mlp, RmsNorm, sigmoid, softmax
from edgespec_engines.heads.networks.parameters import Parameters
from edgespec_engines.heads.networks.shape import LayerShape


class Context(NamedTuple):
    """What the next rows of a pass attend to: some earlier slots, and then those rows."""

    num_rows: int
    earlier: Sequence[Array]
    """Keys and values, each `[layers, 2, kv_heads, slots, head_size]`."""
    sees: NDArray[np.bool_] | None = None
    """`[rows, slots]`, for as many of the last slots as it has. Every row sees those before."""


class Rope(NamedTuple):
    """RoPE for the rows of one pass."""

    arrays: Arrays
    cos: Array
    sin: Array

    @classmethod
    def at(cls, arrays: Arrays, shape: LayerShape, positions: ArrayLike) -> Self:
        frequencies, factor = shape.frequencies
        angles = np.outer(np.asarray(positions), frequencies)[:, None]
        turns = factor * np.stack((np.cos(angles), np.sin(angles)))
        return cls(arrays, *arrays.array(turns.astype(np.float32)))

    def __call__(self, heads: Array) -> Array:
        """Turn `[rows, heads, head_size]`, of which the end may stay as it is."""
        half = self.cos.shape[-1]
        x, y, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
        turned = x * self.cos - y * self.sin, y * self.cos + x * self.sin
        return self.arrays.xp.concatenate((*turned, rest), -1)


class Attention:
    """Grouped-query attention. `number` is its layer's place in a `Context`."""

    def __init__(
        self, parameters: Parameters, name: str, shape: LayerShape, num_inputs: int, number: int
    ) -> None:
        self._arrays, self._shape, self._number = parameters.arrays, shape, number
        size, has_bias = shape.head_size, shape.has_bias
        num_queries, num_keys = shape.num_heads * size, shape.num_kv_heads * size
        self._query, self._key, self._value, self._output = (
            parameters.linear(f"{name}.{letter}_proj", *sizes, has_bias=has_bias)
            for letter, sizes in (
                ("q", (num_queries * (1 + shape.is_qwen3_5), num_inputs)),
                ("k", (num_keys, num_inputs)),
                ("v", (num_keys, num_inputs)),
                ("o", (shape.width, num_queries)),
            )
        )
        self._norms = [
            RmsNorm(parameters, f"{name}.{letter}_norm", shape, size)
            for letter in ("qk" if shape.has_head_norms else "")
        ]

    def keys_values(self, inputs: Array, rope: Rope) -> Array:
        """From `[rows, inputs]` to `[2, kv_heads, rows, head_size]`."""
        sizes = len(inputs), self._shape.num_kv_heads, -1
        keys, values = self._key(inputs).reshape(sizes), self._value(inputs).reshape(sizes)
        keys = rope(self._norms[1](keys) if self._norms else keys)
        return self._arrays.xp.stack((keys, values)).swapaxes(1, 2)

    def __call__(self, inputs: Array, own: Array, rope: Rope, contexts: Sequence[Context]) -> Array:
        """`own` is the rows' `keys_values`."""
        shape, num_rows, size = self._shape, len(inputs), self._shape.head_size
        projected = self._query(inputs).reshape(num_rows, shape.num_heads, -1)
        queries, gates = projected[..., :size], projected[..., size:]
        queries = rope(self._norms[0](queries) if self._norms else queries) * size**-0.5
        # Query heads that share a KV head become extra rows of it, so the cache is not repeated.
        queries = queries.reshape(num_rows, shape.num_kv_heads, -1, size).swapaxes(0, 1)
        outputs, end = [], 0
        for count, earlier, sees in contexts:
            rows = slice(end, end := end + count)
            parts = [*(one[self._number] for one in earlier), own[:, :, rows]]
            outputs.append(self._attend(queries[:, rows], parts, sees))
        mixed = self._arrays.xp.concatenate(outputs, 1).swapaxes(0, 1).reshape(num_rows, -1)
        if shape.is_qwen3_5:
            mixed = mixed * sigmoid(self._arrays, gates.reshape(num_rows, -1))
        return self._output(mixed)

    def _attend(self, queries: Array, parts: list[Array], sees: NDArray[np.bool_] | None) -> Array:
        """Takes and returns `[kv_heads, rows, group, head_size]`. Joining parts would copy them."""
        arrays, (num_kv_heads, _, group, size) = self._arrays, queries.shape
        flat = queries.reshape(num_kv_heads, -1, size)
        products = [arrays.cast(flat, keys) @ keys.swapaxes(1, 2) for keys, _ in parts]
        scores = arrays.cast(arrays.xp.concatenate(products, -1), flat)
        if sees is not None and not sees.all():
            bias = np.where(sees, np.float32(0), np.float32(-np.inf)).repeat(group, 0)
            scores[..., -sees.shape[1] :] += arrays.array(bias)
        weights, mixed, end = softmax(arrays, scores), arrays.xp.zeros_like(flat), 0
        for _, values in parts:
            slots = slice(end, end := end + values.shape[1])
            mixed = mixed + arrays.cast(weights[..., slots], values) @ values
        return mixed.reshape(queries.shape)


class DecoderLayer:
    """Attention and an MLP, each added to the hidden state."""

    def __init__(
        self,
        parameters: Parameters,
        name: str,
        shape: LayerShape,
        *,
        number: int = 0,
        num_inputs: int = 0,
        mlp: Callable[[Array], Array] | None = None,
    ) -> None:
        """Attention reads `num_inputs` numbers, if that is not the layer's width."""
        width = shape.width
        self.attention = Attention(
            parameters, f"{name}.self_attn", shape, num_inputs or width, number
        )
        self._mlp = mlp or Mlp.named(parameters, f"{name}.mlp", width, shape.inner_width)
        self.input_norm = RmsNorm(parameters, f"{name}.input_layernorm", shape)
        self._mlp_norm = RmsNorm(parameters, f"{name}.post_attention_layernorm", shape)

    def __call__(
        self, hidden: Array, inputs: Array, rope: Rope, contexts: Sequence[Context]
    ) -> tuple[Array, Array]:
        """Given attention's normalised inputs, return the output and the rows' keys and values."""
        own = self.attention.keys_values(inputs, rope)
        hidden = hidden + self.attention(inputs, own, rope, contexts)
        return hidden + self._mlp(self._mlp_norm(hidden)), own
