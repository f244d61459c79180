"""A pass on CUDA: fused attention, and for small passes the replay of a recorded graph.

Launching a model's kernels from Python takes longer than a fast card takes to run them. So passes
are padded to a few sizes, and each size is recorded once, with tables that a later pass refills.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgespec_engines.backends.torch import fused_kernels as kernels
from edgespec_engines.backends.torch.network import Layer, Network
from edgespec_engines.interface import Capacity
from edgespec_engines.kv.layout import HIDDEN, Layout

_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192)
_TILE_ROWS: int = kernels.TILE_ROWS.value
_CHUNK_BYTES = 2**14  # of keys at a time, which keeps within any card's shared memory


class _Tables(NamedTuple):
    """A `Layout` as tensors. Rows and tiles past its end are padding, which touches no cache."""

    tokens: Tensor
    positions: Tensor
    node_positions: Tensor
    tiles: Tensor


class FusedRunner:
    """Runs a laid-out pass with one attention kernel for all its sequences."""

    def __init__(self, network: Network, capacity: Capacity) -> None:
        self._network = network
        self._capacity = capacity
        self._graphs: dict[int, tuple[_Tables, Callable[[], Tensor]]] = {}
        if network.is_replayable:
            pool = torch.cuda.graph_pool_handle() if network.device.type == "cuda" else None
            # The largest goes first, so that the others fit into the memory that it has used.
            for size in (size for size in reversed(_BUCKETS) if size <= capacity.max_batch):
                tables = _to(self._tabulate(None, size), network.device)
                self._graphs[size] = tables, _record(partial(self._run, tables, None), pool)

    def __call__(self, layout: Layout) -> Tensor:
        """Return the logits of the layout's output rows."""
        output_rows = torch.tensor(layout.output_rows, dtype=torch.long)
        size = min((size for size in self._graphs if size >= len(layout.tokens)), default=None)
        if size is None:
            tables = self._tabulate(layout, len(layout.tokens))
            return self._run(_to(tables, self._network.device), output_rows)
        tables, replay = self._graphs[size]
        for table, fresh in zip(tables, self._tabulate(layout, size), strict=True):
            table.copy_(fresh)
        return replay()[output_rows]  # a copy, which the next replay leaves alone

    def _tabulate(self, layout: Layout | None, size: int) -> _Tables:
        num_tiles = min(size, self._capacity.max_sequences + size // _TILE_ROWS)
        tiles = np.zeros((num_tiles, kernels.ADDRESSES.value + len(self._network.stages)), np.int64)
        tokens, positions = np.zeros(size, np.int64), np.zeros(size, np.int64)
        node_positions = np.full((size, self._capacity.max_nodes), HIDDEN, np.int32)
        if layout:
            num_rows, num_nodes = layout.node_positions.shape
            tokens[:num_rows], positions[:num_rows] = layout.tokens, layout.positions
            node_positions[:num_rows, :num_nodes] = layout.node_positions
            entries = _tile(layout, len(self._network.stages))
            tiles[: len(entries)] = entries
        return _Tables(*map(torch.from_numpy, (tokens, positions, node_positions, tiles)))

    def _run(self, tables: _Tables, output_rows: Tensor | None) -> Tensor:
        by_stage = [_to(tables, stage.device) for stage in self._network.stages]
        return self._network.run(
            tables.tokens, tables.positions, partial(_attend, by_stage), output_rows
        )


def _to(tables: _Tables, device: torch.device) -> _Tables:
    return _Tables(*(table.to(device) for table in tables))


def _tile(layout: Layout, num_stages: int) -> list[list[int]]:
    entries = []
    for sequence, rows in layout.segments:
        shared = [
            sequence.trunk_length,
            sequence.room,
            *(array.data_ptr() for array in sequence.arrays[:num_stages]),
        ]
        for first in rows[::_TILE_ROWS]:
            num_left = rows.stop - first
            entries.append(
                [first, min(num_left, _TILE_ROWS), sequence.num_slots - num_left, *shared]
            )
    return entries


def _attend(by_stage: list[_Tables], layer: Layer, *heads: Tensor) -> Tensor:
    _, positions, node_positions, tiles = by_stage[layer.stage]
    query, key, value = (tensor.transpose(0, 1).contiguous() for tensor in heads)
    _, num_heads, dim = query.shape
    padded_dim = max(1 << (dim - 1).bit_length(), 16)
    place = (tiles, tiles.stride(0), layer.stage, layer.index_in_stage)
    shape = {"KV_HEADS": key.shape[1], "DIM": dim, "PADDED_DIM": padded_dim}
    output = torch.zeros_like(query)
    with torch.cuda.device(query.device) if query.is_cuda else nullcontext():
        kernels.store[len(tiles), key.shape[1]](*place, key, value, **shape)
        kernels.attend[len(tiles), num_heads](
            *place,
            query,
            output,
            positions,
            node_positions,
            node_positions.stride(0),
            layer.scaling,
            layer.window or HIDDEN,
            SOFTCAP=layer.softcap or 0.0,
            HEADS=num_heads,
            CHUNK=min(max(_CHUNK_BYTES // (padded_dim * query.itemsize), 16), 64),
            **shape,
        )
    return output


def _record(
    run: Callable[[], Tensor], pool: "torch.cuda._POOL_HANDLE | None"
) -> Callable[[], Tensor]:
    """Return a function that does again what `run` does, on the same memory."""
    if pool is None:  # no card: the same tables and padding, only without the speed
        return run
    run()  # compiles kernels and sets up libraries, neither of which can be recorded
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
        logits = run()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay
