"""A pass with torch's own operations, a few calls per sequence. It runs on any device.

torch's attention reads no page table, so each layer first gathers a sequence's pages.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from edgespec_engines.backends.torch.hooks import Scoring
from edgespec_engines.backends.torch.network import Network
from edgespec_engines.backends.torch.survey import Layer
from edgespec_engines.kv.layout import HIDDEN, Layout, Segment
from edgespec_engines.kv.pages import PAGE_SLOTS
from edgespec_engines.kv.windows import seen_pages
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


class _View(NamedTuple):
    """What one segment's rows attend to, in the layers of one group."""

    pages: Tensor
    num_slots: int
    """Of those that the pages have."""
    bias: Tensor


class _PlainPass:
    """A `Pass`. Layers of one stage and group share their masks and their indices."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._views: dict[tuple[int, int], tuple[Tensor, list[_View]]] = {}
        self._scratch: dict[tuple[int, int], Tensor] = {}
        self._closed_forms: dict[torch.device, ClosedForm] = {}

    def attend(self, layer: Layer, heads: list[Tensor], scoring: Scoring) -> Tensor:
        (query, key, value), layout = heads, self._layout
        cache, group = layout.storage.layer(layer.stage, layer.index_in_stage)
        if (kind := (layer.stage, group)) not in self._views:
            self._views[kind] = (
                layout.storage.split(layer.stage, layout.locate_rows(group)),
                [self._view(one, group, query, len(key)) for one in layout.segments],
            )
        (pages, places), views = self._views[kind]
        if not layer.is_borrowing:
            cache[pages, 0, places] = torch.cat((key, value)).transpose(0, 1).flatten(1)
        if kind not in self._scratch:  # fresh memory for each layer would be slow to touch
            most = max(len(view.pages) for view in views)
            self._scratch[kind] = cache.new_empty(most, *cache.shape[1:])
        outputs, scratch = [], self._scratch[kind]
        for (_, rows, _), view in zip(layout.segments, views, strict=True):
            gathered = torch.index_select(cache, 0, view.pages, out=scratch[: len(view.pages)])
            slots = gathered.view(-1, 2, len(key), key.shape[2])
            keys, values = slots[: view.num_slots].movedim(0, 2).chunk(2)
            own = query[:, rows.start : rows.stop]
            outputs.append(_attend(scoring, own, keys, values, view.bias))
        return torch.cat(outputs)

    def recur(
        self, layer: Layer, kind: Recurrence, inputs: Tensor, weights: Tensor | None
    ) -> Tensor:
        if (device := inputs.device) not in self._closed_forms:
            to_tensor = partial(torch.as_tensor, device=device)
            self._closed_forms[device] = ClosedForm(torch, to_tensor, self._layout.walks)
        outputs: Tensor = self._closed_forms[device].run(kind, *layer[:2], inputs, weights)
        return outputs

    def _view(self, segment: Segment, group: int, query: Tensor, num_kv_heads: int) -> _View:
        (sequence, rows, _), layout = segment, self._layout
        window = layout.storage.groups.windows[group] or HIDDEN
        positions = np.array(layout.positions[rows.start : rows.stop])
        first_page = seen_pages(min(positions.min(), sequence.trunk_length), window).start
        trunk = np.arange(first_page * PAGE_SLOTS, sequence.trunk_length)
        nodes = layout.node_positions[rows.start : rows.stop, : len(sequence.nodes)]
        distances = positions[:, None] - np.hstack((np.tile(trunk, (len(rows), 1)), nodes))
        sees = (distances >= 0) & (distances < window)
        bias = np.where(sees, np.float32(0), np.float32(-np.inf))
        return _View(
            torch.tensor(sequence.tables[group].pages[first_page:], device=query.device),
            sees.shape[1],
            torch.from_numpy(np.tile(bias, (len(query) // num_kv_heads, 1))).to(query),
        )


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
