"""Triton kernels that attend for all sequences of a pass in one launch, straight from their caches.

A program handles one head of one tile: a few rows of one sequence. Everything that differs between
passes comes from tables in device memory, the caches' addresses too, so a graph can replay it.
"""

import triton
import triton.language as tl

from edgespec_engines.kv import layout

TILE_ROWS = tl.constexpr(16)
# The columns of a tile's entry. The address of its cache in each stage follows.
FIRST_ROW, NUM_ROWS, FIRST_SLOT, TRUNK_LENGTH, ROOM, ADDRESSES = map(tl.constexpr, range(6))
_HIDDEN = tl.constexpr(layout.HIDDEN)


@triton.jit
def _find_cache(
    tile: tl.tensor, stage: tl.tensor, layer: tl.tensor, head: tl.tensor, like: tl.tensor,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return where one head's keys and values start."""
    array = tl.multiple_of(tl.load(tile + ADDRESSES + stage).to(like.dtype), 16)
    head_size = tl.load(tile + ROOM) * DIM
    keys = array + (2 * layer * KV_HEADS + head) * head_size
    return keys, keys + KV_HEADS * head_size


@triton.jit(do_not_specialize=["tile_stride", "stage", "layer"])
def store(
    tiles: tl.tensor, tile_stride: tl.tensor, stage: tl.tensor, layer: tl.tensor,
    key: tl.tensor, value: tl.tensor,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Copy `key` and `value`, each `[rows, kv_heads, dim]`, into the caches."""
    tile, head = tiles + tl.program_id(0) * tile_stride, tl.program_id(1)
    rows, dims = tl.arange(0, TILE_ROWS)[:, None], tl.arange(0, PADDED_DIM)[None, :]
    is_used = (rows < tl.load(tile + NUM_ROWS)) & (dims < DIM)
    keys, values = _find_cache(tile, stage, layer, head, key, KV_HEADS, DIM)
    sources = ((tl.load(tile + FIRST_ROW) + rows) * KV_HEADS + head) * DIM + dims
    targets = (tl.load(tile + FIRST_SLOT) + rows) * DIM + dims
    tl.store(keys + targets, tl.load(key + sources, is_used), is_used)
    tl.store(values + targets, tl.load(value + sources, is_used), is_used)


@triton.jit(do_not_specialize=["tile_stride", "stage", "layer", "node_stride", "window"])
def attend(
    tiles: tl.tensor, tile_stride: tl.tensor, stage: tl.tensor, layer: tl.tensor,
    query: tl.tensor, output: tl.tensor, positions: tl.tensor, node_positions: tl.tensor,
    node_stride: tl.tensor, scaling: tl.tensor, window: tl.tensor, sinks: tl.tensor | None,
    SOFTCAP: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    DIM: tl.constexpr, PADDED_DIM: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Flash attention under the rule in `layout`. `query` and `output` are `[rows, heads, dim]`."""
    tile, head = tiles + tl.program_id(0) * tile_stride, tl.program_id(1)
    num_rows, trunk_length = tl.load(tile + NUM_ROWS), tl.load(tile + TRUNK_LENGTH)
    if num_rows == 0:
        return
    keys, values = _find_cache(
        tile, stage, layer, head // (HEADS // KV_HEADS), query, KV_HEADS, DIM
    )
    # Spare rows repeat the last, so only the final store has to leave them out.
    rows = tl.load(tile + FIRST_ROW) + tl.minimum(tl.arange(0, TILE_ROWS), num_rows - 1)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    offsets = (rows[:, None] * HEADS + head) * DIM + dims
    queries = tl.load(query + offsets, dims < DIM, other=0.0)
    own = tl.load(positions + rows)

    best = tl.full([TILE_ROWS], -1e30, tl.float32)  # finite, as a chunk may hide all from a row
    total = tl.zeros([TILE_ROWS], tl.float32)
    if sinks is not None:
        best, total = total + tl.load(sinks + head).to(tl.float32), total + 1
    mixed = tl.zeros([TILE_ROWS, PADDED_DIM], tl.float32)
    first = tl.minimum(tl.maximum(tl.min(own) - window + 1, 0), trunk_length)
    end = tl.load(tile + FIRST_SLOT) + num_rows  # no row sees a later slot: parents come first
    for start in range(first.to(tl.int32), end.to(tl.int32), CHUNK):
        slots = start + tl.arange(0, CHUNK)
        is_cached = (slots[:, None] < end) & (dims < DIM)
        chunk = slots[:, None] * DIM + dims
        scores = tl.dot(
            queries, tl.trans(tl.load(keys + chunk, is_cached, other=0.0)), input_precision="ieee"
        )
        scores *= scaling
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)  # tanh

        nodes = slots[None, :] - trunk_length
        is_node = (nodes >= 0) & (slots[None, :] < end)
        seen = tl.load(node_positions + rows[:, None] * node_stride + nodes, is_node, other=_HIDDEN)
        distances = own[:, None] - tl.where(nodes < 0, slots[None, :], seen)
        scores = tl.where((distances >= 0) & (distances < window), scores, -float("inf"))

        higher = tl.maximum(best, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(best - higher)
        found = tl.load(values + chunk, is_cached, other=0.0)
        mixed = mixed * decay[:, None] + tl.dot(
            weights.to(found.dtype), found, input_precision="ieee"
        )
        best, total = higher, total * decay + tl.sum(weights, 1)

    is_used = (tl.arange(0, TILE_ROWS)[:, None] < num_rows) & (dims < DIM)
    tl.store(output + offsets, (mixed / total[:, None]).to(queries.dtype), is_used)
