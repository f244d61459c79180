"""The parts of a decoder layer that take each row by itself."""

from edgespec_engines.heads.arrays import Array, Arrays, Linear
from edgespec_engines.heads.networks.parameters import Parameters
from edgespec_engines.heads.networks.shape import LayerShape


class RmsNorm:
    """Normalises the last axis, which is as wide as the layer unless `size` is given."""

    def __init__(self, parameters: Parameters, name: str, shape: LayerShape, size: int = 0) -> None:
        scales = parameters.scales(name, size or shape.width)
        self._scales, self._epsilon = scales + 1 if shape.is_qwen3_5 else scales, shape.epsilon

    def __call__(self, rows: Array) -> Array:
        mean_squares = (rows * rows).mean(axis=-1, keepdims=True)
        return rows * (mean_squares + self._epsilon) ** -0.5 * self._scales


class Mlp:
    """A SwiGLU feed-forward network."""

    def __init__(self, arrays: Arrays, gate: Linear, up: Linear, down: Linear) -> None:
        self._arrays, self._gate, self._up, self._down = arrays, gate, up, down

    @classmethod
    def named(cls, parameters: Parameters, name: str, width: int, inner_width: int) -> "Mlp":
        return cls(
            parameters.arrays,
            parameters.linear(f"{name}.gate_proj", inner_width, width),
            parameters.linear(f"{name}.up_proj", inner_width, width),
            parameters.linear(f"{name}.down_proj", width, inner_width),
        )

    def __call__(self, rows: Array) -> Array:
        gates = self._gate(rows)
        return self._down(gates * sigmoid(self._arrays, gates) * self._up(rows))


def sigmoid(arrays: Arrays, values: Array) -> Array:
    """By way of tanh, which both libraries have, and which cannot overflow."""
    return 0.5 + 0.5 * arrays.xp.tanh(0.5 * values)


def softmax(arrays: Arrays, scores: Array) -> Array:
    weights = arrays.xp.exp(scores - arrays.xp.amax(scores, axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)
