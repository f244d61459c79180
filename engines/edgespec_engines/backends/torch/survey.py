"""What a model caches, found by watching a token go through it.

The config would not do: families spell it in their own ways, and accelerate decides where each
layer runs.
"""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from edgespec_engines.backends.torch.hooks import Mask, Scoring
from edgespec_engines.backends.torch.memory import TensorMemory
from edgespec_engines.kv.groups import Stage
from edgespec_engines.states.recurrence import Recurrence


class TensorStage(NamedTuple):
    """Attention layers of one shape and window, on one device."""

    device: torch.device
    dtype: torch.dtype
    num_kv_heads: int
    head_dim: int
    window: int | None
    num_layers: int

    @property
    def paged(self) -> Stage:
        """A slot of each layer is `[2, kv_heads, head_dim]`: the keys, and then the values."""
        memory, width = TensorMemory(self.device, self.dtype), 2 * self.num_kv_heads * self.head_dim
        return Stage(memory, self.num_layers, width, self.window)


class TensorStateStage(NamedTuple):
    """A `StateStage` on one device."""

    device: torch.device
    kind: Recurrence
    num_layers: int

    def new_state(self) -> Tensor:
        return torch.zeros(self.num_layers, *self.kind.state_shape, device=self.device)

    def new_records(self, num_nodes: int) -> Tensor:
        by_node = torch.empty(num_nodes, self.num_layers, self.kind.num_inputs, device=self.device)
        return by_node.transpose(0, 1)


class Layer(NamedTuple):
    """Where one layer's cache or state lies, and for attention, what it sees."""

    stage: int
    index_in_stage: int
    window: int | None = None
    is_borrowing: bool = False
    """Whether it reads an earlier layer's keys and values, as the last layers of Gemma 4 do."""


class Survey:
    """A `Mixer` that notes each layer. Raises `NotImplementedError` for what we cannot follow."""

    def __init__(self) -> None:
        self.attention_layers: list[Layer] = []
        self.recurrent_layers: list[Layer] = []
        self._attention_kinds = Counter[tuple[torch.device, torch.dtype, int, int, int | None]]()
        self._recurrent_kinds = Counter[tuple[torch.device, Recurrence]]()
        self._keys: list[tuple[Tensor, Layer]] = []

    @property
    def stages(self) -> list[TensorStage]:
        return [TensorStage(*kind, count) for kind, count in self._attention_kinds.items()]

    @property
    def state_stages(self) -> list[TensorStateStage]:
        return [TensorStateStage(*kind, count) for kind, count in self._recurrent_kinds.items()]

    def attend(self, heads: list[Tensor], _scoring: Scoring, given: dict[str, object]) -> Tensor:
        (query, key, value), mask = heads, given.pop("mask")
        unknown = [name for name, one in given.items() if isinstance(one, Tensor)]
        if (
            not isinstance(mask, Mask)
            or set(unknown) - {"position_ids"}
            or key.shape != value.shape
        ):
            raise NotImplementedError("its attention is of a kind of its own")
        lender = next((layer for seen, layer in self._keys if seen.is_set_to(key)), None)
        kind = key.device, key.dtype, key.shape[0], key.shape[2], mask.window
        if lender and lender.window != mask.window:
            raise NotImplementedError("layers with different windows share their keys")
        place = lender[:2] if lender else _count_in(self._attention_kinds, kind)
        self.attention_layers.append(Layer(*place, mask.window, is_borrowing=bool(lender)))
        self._keys.append((key, self.attention_layers[-1]))
        return query.transpose(0, 1)

    def recur(self, kind: Recurrence, inputs: Tensor, _weights: Tensor | None) -> Tensor:
        self.recurrent_layers.append(
            Layer(*_count_in(self._recurrent_kinds, (inputs.device, kind)))
        )
        return inputs.new_zeros(len(inputs), kind.num_outputs)


K = TypeVar("K", bound=Hashable)


def _count_in(kinds: Counter[K], kind: K) -> tuple[int, int]:
    """Return the stage of a further layer of some kind, and its index there."""
    kinds[kind] += 1
    return list(kinds).index(kind), kinds[kind] - 1
