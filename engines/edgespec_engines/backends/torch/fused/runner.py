"""A pass on CUDA: fused kernels, and for small passes the replay of a recorded graph.

Launching a model's kernels from Python takes longer than a fast card takes to run them. So passes
are padded to a few sizes, and each size is recorded once, with tables that a later pass refills.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.integrations.moe import ExpertsInterface

from edgespec_engines.backends.torch.fused import attention_kernels as kernels
from edgespec_engines.backends.torch.fused import recurrence_kernels
from edgespec_engines.backends.torch.fused.expert_kernels import run_fused_experts
from edgespec_engines.backends.torch.fused.graphs import record, waits_for_host
from edgespec_engines.backends.torch.hooks import Scoring
from edgespec_engines.backends.torch.network import Network
from edgespec_engines.backends.torch.parallel.group import least_of_ranks
from edgespec_engines.backends.torch.survey import Layer
from edgespec_engines.interface import Capacity
from edgespec_engines.kv.layout import HIDDEN, Layout
from edgespec_engines.kv.pages import pages_for
from edgespec_engines.kv.storage import Storage
from edgespec_engines.states import walk
from edgespec_engines.states.recurrence import Recurrence

logger = logging.getLogger(__name__)

_EXPERTS = "edgespec"
_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192)
_TILE_ROWS: int = kernels.TILE_ROWS.value
_CHUNK_BYTES = 2**14  # of keys at a time, which keeps within any card's shared memory


class _Tables(NamedTuple):
    """A `Layout` as tensors. Rows, tiles and walks past its end are padding, and touch no cache."""

    tokens: Tensor
    positions: Tensor
    node_positions: Tensor
    tiles: Tensor
    pages: Tensor
    walks: Tensor
    """`[walks, state stages, columns]`, and likewise the steps."""
    steps: Tensor

    def to(self, device: torch.device) -> "_Tables":
        return _Tables(*(table.to(device) for table in self))


class FusedRunner:
    """Runs a laid-out pass with one kernel a layer for all its sequences."""

    def __init__(self, network: Network, storage: Storage, capacity: Capacity) -> None:
        ExpertsInterface.register(_EXPERTS, run_fused_experts)
        self._network = network
        self._storage = storage
        self._capacity = capacity
        self._graphs: dict[int, tuple[_Tables, Callable[[], Tensor]]] = {}
        if network.is_on_one_device:
            self._record_graphs()

    def __call__(self, layout: Layout) -> Tensor:
        """Return the logits of the layout's output rows."""
        output_rows = torch.tensor(layout.output_rows, dtype=torch.long)
        size = min((size for size in self._graphs if size >= len(layout.tokens)), default=None)
        if size is None:
            tables = self._tabulate(layout, len(layout.tokens))
            return self._run(tables.to(self._network.device), output_rows)
        tables, replay = self._graphs[size]
        for table, fresh in zip(tables, self._tabulate(layout, size), strict=True):
            table[: len(fresh)].copy_(fresh)
        return replay()[output_rows]  # a copy, which the next replay leaves alone

    def _record_graphs(self) -> None:
        device, capacity = self._network.device, self._capacity
        pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        # Each sequence may replay all its nodes, and each leaf may be reached through all others.
        max_steps = capacity.max_batch + capacity.max_nodes * (
            capacity.max_sequences + capacity.max_nodes
        )
        empty = self._tabulate(None, 1).steps
        steps = empty.new_zeros(max_steps, *empty.shape[1:], device=device)
        max_pages = capacity.max_sequences * pages_for(capacity.context_length + capacity.max_nodes)
        pages = torch.zeros(len(self._storage.groups) * max_pages, dtype=torch.int32, device=device)
        # The largest goes first, so that the others fit into the memory that it has used.
        for size in (size for size in reversed(_BUCKETS) if size <= capacity.max_batch):
            tables = self._tabulate(None, size).to(device)._replace(pages=pages, steps=steps)
            run = partial(self._run, tables, None)
            if pool and not least_of_ranks(not waits_for_host(run)):  # all ranks record, or none
                logger.warning(
                    "Passes of this model wait for the host, so no graph can replay them."
                )
                return
            self._graphs[size] = tables, record(run, pool) if pool else run

    def _tabulate(self, layout: Layout | None, size: int) -> _Tables:
        max_sequences = self._capacity.max_sequences
        num_tiles = min(size, max_sequences + size // _TILE_ROWS)
        tiles = np.zeros((num_tiles, kernels.NUM_COLUMNS.value), np.int64)
        pages = np.asarray(layout.pages if layout else [], np.int32)
        tokens, positions = np.zeros(size, np.int64), np.zeros(size, np.int64)
        node_positions = np.full((size, self._capacity.max_nodes), HIDDEN, np.int32)
        if layout:
            num_rows, num_nodes = layout.node_positions.shape
            tokens[:num_rows], positions[:num_rows] = layout.tokens, layout.positions
            node_positions[:num_rows, :num_nodes] = layout.node_positions
            entries = _tile(layout)
            tiles[: len(entries)] = entries
        num_state_stages = len(self._network.state_stages)
        walks, steps = walk.tabulate(
            layout.walks if layout else [], num_state_stages, Tensor.data_ptr
        )
        walks = np.pad(walks, [(0, min(size, max_sequences) - len(walks)), (0, 0), (0, 0)])
        arrays = tokens, positions, node_positions, tiles, pages, walks, steps
        return _Tables(*map(torch.from_numpy, arrays))

    def _run(self, tables: _Tables, output_rows: Tensor | None) -> Tensor:
        network = self._network
        devices = {one.device for one in network.stages} | {
            one.device for one in network.state_stages
        }
        one_pass = _FusedPass({device: tables.to(device) for device in devices}, self._storage)
        with network.using_experts(_EXPERTS):
            return network.run(tables.tokens, tables.positions, one_pass, output_rows)


class _FusedPass(NamedTuple):
    """A `Pass`, with its tables on each device that has layers."""

    tables: dict[torch.device, _Tables]
    storage: Storage

    def attend(self, layer: Layer, heads: list[Tensor], scoring: Scoring) -> Tensor:
        query, key, value = (tensor.transpose(0, 1).contiguous() for tensor in heads)
        tables, (_, num_heads, dim) = self.tables[query.device], query.shape
        tiles, padded_dim = tables.tiles, max(1 << (dim - 1).bit_length(), 16)
        cache, group = self.storage.layer(layer.stage, layer.index_in_stage)
        place = (tiles, tables.pages, group, cache, cache.stride(0))
        shape = {"KV_HEADS": key.shape[1], "DIM": dim, "PADDED_DIM": padded_dim}
        output = torch.zeros_like(query)
        with torch.cuda.device(query.get_device()):
            if not layer.is_borrowing:
                kernels.store[len(tiles), key.shape[1]](*place, key, value, **shape)
            kernels.attend[len(tiles), num_heads](
                *(*place, query, output, tables.positions),
                *(tables.node_positions, tables.node_positions.stride(0)),
                *(scoring.scaling, layer.window or HIDDEN, scoring.sinks),
                SOFTCAP=scoring.softcap or 0.0,
                HEADS=num_heads,
                CHUNK=min(max(_CHUNK_BYTES // (padded_dim * query.itemsize), 16), 64),
                **shape,
            )
        return output

    def recur(
        self, layer: Layer, kind: Recurrence, inputs: Tensor, weights: Tensor | None
    ) -> Tensor:
        tables = self.tables[inputs.device]
        walks, steps = tables.walks[:, layer.stage], tables.steps[:, layer.stage]
        return recurrence_kernels.recur(kind, layer.index_in_stage, walks, steps, inputs, weights)


def _tile(layout: Layout) -> list[list[int]]:
    entries = []
    for sequence, rows, first_page in layout.segments:
        shared = sequence.trunk_length, first_page, pages_for(sequence.num_slots)
        for first in rows[::_TILE_ROWS]:
            num_left = rows.stop - first
            entries.append(
                [first, min(num_left, _TILE_ROWS), sequence.num_slots - num_left, *shared]
            )
    return entries
