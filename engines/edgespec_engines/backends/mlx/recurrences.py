"""The recurrences of an mlx-lm model, with our walks in place of its own.

A convolution is a module, which we replace. A scan is a function, which the layer calls with one of
its own arrays, `A_log`. We put a `_Diverted` array there, by which the function knows its caller.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.nn.layers.activations import softplus
from mlx.nn.layers.convolution import Conv1d

from edgespec_engines.states.closed_form import ClosedForm
from edgespec_engines.states.recurrence import Convolution, Recurrence, Scan
from edgespec_engines.states.walk import Walk


class _Stage(NamedTuple):
    """A `StateStage` of one layer. Its array is replaced, not written, so a list holds it."""

    kind: Recurrence

    def new_state(self) -> list[mx.array]:
        return [mx.zeros(self.kind.state_shape)]

    def new_records(self, _num_nodes: int) -> list[mx.array | None]:
        return [None]


class Recurrences:
    """Takes over all recurrences of a model. The first pass has no walks, and finds the stages."""

    def __init__(self, model: Any) -> None:
        self.stages: list[_Stage] = []
        for _, layer in model.named_modules():
            for name, child in list(layer.items()):
                if isinstance(child, Conv1d):
                    setattr(layer, name, _Convolution(self, child))
            if "A_log" in layer:
                _divert(sys.modules[type(layer).__module__])
                layer.A_log = _Diverted(self, layer.A_log.astype(mx.float32))
                mx.eval(layer.A_log.values)

    def prepare(self, walks: Sequence[Walk]) -> None:
        self._closed_form = ClosedForm(mx, mx.array, walks) if walks else None
        self._turn = 0

    def run(self, kind: Recurrence, inputs: mx.array, weights: mx.array | None = None) -> mx.array:
        if self._closed_form is None:
            self.stages.append(_Stage(kind))
            return mx.zeros((len(inputs), kind.num_outputs))
        self._turn += 1
        floats = inputs.astype(mx.float32)
        outputs: mx.array = self._closed_form.run(kind, self._turn - 1, 0, floats, weights)
        return outputs


def written_by(walks: Sequence[Walk]) -> list[Any]:
    """Return the states and records that a pass leaves behind."""
    saves = [step.save for walk in walks for step in walk.steps if step.save]
    return [saves, [walk.steps[-1].record.arrays for walk in walks if walk.steps[-1].record]]


class _Convolution:
    """Stands in for a convolution, whose layer puts zeros before the rows for lack of a cache."""

    def __init__(self, owner: Recurrences, inner: Any) -> None:
        self._owner, self._weights, self._bias = owner, inner.weight[:, :, 0], inner.get("bias")
        self._kind = Convolution(*self._weights.shape)
        mx.eval(self._weights)

    def __call__(self, padded: mx.array) -> mx.array:
        output = self._owner.run(self._kind, padded[0, self._kind.length - 1 :], self._weights)
        return (output if self._bias is None else output + self._bias).astype(padded.dtype)[None]


class _Diverted:
    """A layer's `A_log`, and whose layer that is."""

    def __init__(self, owner: Recurrences, values: mx.array) -> None:
        self.owner, self.values = owner, values

    def scan(self, *parts: mx.array, is_delta: bool) -> mx.array:
        """Takes what `Scan` does, by row and head, with a step in place of the log decay."""
        query, key, value, step, rate = parts
        kind = Scan(key.shape[2], key.shape[3], value.shape[2], value.shape[3], is_delta)
        flat = [one[0].flatten(1) for one in (query, key, value, -mx.exp(self.values) * step, rate)]
        return self.owner.run(kind, mx.concatenate(flat, axis=1)).reshape(value.shape)


def _scan_deltas(*args: Any, allow_neg_eigval: bool = False, **_: object) -> tuple[mx.array, None]:
    query, key, value, step, rate, diverted, step_bias, *_rest = args
    step, rate = softplus(step.astype(mx.float32) + step_bias), mx.sigmoid(rate)
    output = diverted.scan(query, key, value, step, rate * (1 + allow_neg_eigval), is_delta=True)
    return output.astype(value.dtype), None


def _scan_mamba(*args: Any, **_: object) -> tuple[mx.array, None]:
    value, diverted, key, query, skip, step, step_bias, _state, limits, *_rest = args
    step = mx.clip(softplus(step.astype(mx.float32) + step_bias), *limits)
    output = diverted.scan(query, key, value, step, step, is_delta=False)
    return (output + value * skip[:, None]).astype(value.dtype), None


def _divert(family: Any) -> None:
    for name, ours in (("gated_delta_update", _scan_deltas), ("ssm_update", _scan_mamba)):
        if (own := getattr(family, name, None)) and own.__module__ != __name__:
            setattr(family, name, _either(own, ours))


def _either(own: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    def diverted(*args: object, **kwargs: object) -> Any:
        return (ours if any(isinstance(one, _Diverted) for one in args) else own)(*args, **kwargs)

    return diverted
