"""A pass with torch's own operations, a few calls per sequence. It runs on any device."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from edgespec_engines.backends.torch.hooks import Scoring
from edgespec_engines.backends.torch.network import Network
from edgespec_engines.backends.torch.survey import Layer
from edgespec_engines.kv.layout import Layout, Segment
from edgespec_engines.states.closed_form import ClosedForm
from edgespec_engines.states.recurrence import Recurrence


class PlainRunner:
    """Runs a laid-out pass, where the fused kernel cannot."""

    def __init__(self, network: Network) -> None:
        self._network = network

    def __call__(self, layout: Layout) -> Tensor:
        """Return the logits of the layout's output rows."""
        device = self._network.device
        return self._network.run(
            torch.tensor(layout.tokens, device=device),
            torch.tensor(layout.positions, device=device),
            _PlainPass(layout),
            torch.tensor(layout.output_rows, dtype=torch.long),
        )


class _PlainPass:
    """A `Pass`. Layers of one kind share their masks."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._biases: dict[tuple[int, int | None], list[Tensor]] = {}
        """Each segment's additive mask, by stage and window."""
        self._closed_forms: dict[torch.device, ClosedForm] = {}

    def attend(self, layer: Layer, heads: list[Tensor], scoring: Scoring) -> Tensor:
        query, key, value = heads
        segments, kind = self._layout.segments, (layer.stage, layer.window)
        if kind not in self._biases:
            masks = (
                self._mask(segment, layer.window, len(query) // len(key)) for segment in segments
            )
            self._biases[kind] = [torch.from_numpy(mask).to(query) for mask in masks]
        new, outputs = torch.stack((key, value)), []
        for (sequence, rows), bias in zip(segments, self._biases[kind], strict=True):
            cache = sequence.arrays[layer.stage][layer.index_in_stage, :, :, : sequence.num_slots]
            if not layer.is_borrowing:
                cache[:, :, -len(rows) :] = new[:, :, rows.start : rows.stop]
            outputs.append(
                _attend(scoring, query[:, rows.start : rows.stop], cache[:1], cache[1:], bias)
            )
        return torch.cat(outputs)

    def recur(
        self, layer: Layer, kind: Recurrence, inputs: Tensor, weights: Tensor | None
    ) -> Tensor:
        if (device := inputs.device) not in self._closed_forms:
            to_tensor = partial(torch.as_tensor, device=device)
            self._closed_forms[device] = ClosedForm(torch, to_tensor, self._layout.walks)
        outputs: Tensor = self._closed_forms[device].run(kind, *layer[:2], inputs, weights)
        return outputs

    def _mask(self, segment: Segment, window: int | None, num_groups: int) -> np.ndarray:
        (sequence, rows), layout = segment, self._layout
        trunk = np.broadcast_to(
            np.arange(sequence.trunk_length), (len(rows), sequence.trunk_length)
        )
        slots = np.hstack(
            (trunk, layout.node_positions[rows.start : rows.stop, : len(sequence.nodes)])
        )
        distances = np.array(layout.positions[rows.start : rows.stop])[:, None] - slots
        sees = (distances >= 0) & (distances < (window or np.inf))
        return np.tile(np.where(sees, np.float32(0), np.float32(-np.inf)), (num_groups, 1))


def _attend(scoring: Scoring, query: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    """From `[heads, rows, dim]` and a cache `[1, kv_heads, slots, dim]` to `[rows, heads, dim]`."""
    # Query heads that share a KV head become extra rows of it, so the cache is not repeated.
    grouped = query.reshape(1, keys.shape[1], -1, query.shape[2])
    scaling, softcap, sinks = scoring
    if softcap is None and sinks is None:
        output = scaled_dot_product_attention(grouped, keys, values, bias, scale=scaling)
    else:
        scores = grouped @ keys.mT * scaling
        scores = (softcap * torch.tanh(scores / softcap) if softcap else scores) + bias
        if sinks is not None:
            by_row = sinks[:, None].expand(query.shape[:2]).reshape(*grouped.shape[:3], 1)
            scores = torch.cat((scores, by_row), dim=3)
        weights = scores.softmax(-1, dtype=torch.float32)[..., : keys.shape[2]]
        output = weights.to(values.dtype) @ values
    return output.reshape(query.shape).transpose(0, 1)
