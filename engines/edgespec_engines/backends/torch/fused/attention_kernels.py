"""Triton kernels that attend for all sequences of a pass in one launch, straight from their pages.

A program handles one head of one tile: a few rows of one sequence. Everything that differs between
passes comes from tables in device memory, the page tables too, so a graph can replay it.
"""

import triton
import triton.language as tl

from edgespec_engines.kv import layout
from edgespec_engines.kv.pages import PAGE_SLOTS

TILE_ROWS = tl.constexpr(16)
FIRST_ROW, NUM_ROWS, FIRST_SLOT, TRUNK_LENGTH, FIRST_PAGE, NUM_PAGES, NUM_COLUMNS = map(
    tl.constexpr, range(7)
)
"""The columns of a tile's entry. Its sequence has a table of so many pages for each group."""
_HIDDEN = tl.constexpr(layout.HIDDEN)
_PAGE_SLOTS = tl.constexpr(PAGE_SLOTS)


@triton.jit
def _find_slots(
    tile: tl.tensor, pages: tl.tensor, group: tl.tensor, page_stride: tl.tensor,
    slots: tl.tensor, end: tl.tensor, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return `[slots, 1]`: where each of a sequence's slots before `end` begins in the cache."""
    table = pages + tl.load(tile + FIRST_PAGE) + group * tl.load(tile + NUM_PAGES)
    page = tl.load(table + slots // _PAGE_SLOTS, slots < end, other=0).to(tl.int64)
    return (page * page_stride + slots % _PAGE_SLOTS * WIDTH)[:, None]


@triton.jit(do_not_specialize=["group"])
def store(
    tiles: tl.tensor, pages: tl.tensor, group: tl.tensor, cache: tl.tensor, page_stride: tl.tensor,
    key: tl.tensor, value: tl.tensor,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Copy `key` and `value`, each `[rows, kv_heads, dim]`, into the cache."""
    tile, head = tiles + tl.program_id(0) * NUM_COLUMNS, tl.program_id(1)
    rows, dims = tl.arange(0, TILE_ROWS), tl.arange(0, PADDED_DIM)[None, :]
    num_rows, first = tl.load(tile + NUM_ROWS), tl.load(tile + FIRST_SLOT)
    is_used = (rows[:, None] < num_rows) & (dims < DIM)
    sources = ((tl.load(tile + FIRST_ROW) + rows[:, None]) * KV_HEADS + head) * DIM + dims
    slots = _find_slots(
        tile, pages, group, page_stride, first + rows, first + num_rows, 2 * KV_HEADS * DIM
    )
    keys = cache + slots + head * DIM + dims
    tl.store(keys, tl.load(key + sources, is_used), is_used)
    tl.store(keys + KV_HEADS * DIM, tl.load(value + sources, is_used), is_used)


@triton.jit(do_not_specialize=["group", "node_stride", "window"])
def attend(
    tiles: tl.tensor, pages: tl.tensor, group: tl.tensor, cache: tl.tensor, page_stride: tl.tensor,
    query: tl.tensor, output: tl.tensor, positions: tl.tensor, node_positions: tl.tensor,
    node_stride: tl.tensor, scaling: tl.tensor, window: tl.tensor, sinks: tl.tensor | None,
    SOFTCAP: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    DIM: tl.constexpr, PADDED_DIM: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Flash attention under the rule in `layout`. `query` and `output` are `[rows, heads, dim]`."""
    tile, head = tiles + tl.program_id(0) * NUM_COLUMNS, tl.program_id(1)
    num_rows, trunk_length = tl.load(tile + NUM_ROWS), tl.load(tile + TRUNK_LENGTH)
    if num_rows == 0:
        return
    own_head = cache + head // (HEADS // KV_HEADS) * DIM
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
        chunk = _find_slots(tile, pages, group, page_stride, slots, end, 2 * KV_HEADS * DIM)
        keys = own_head + chunk + dims
        scores = tl.dot(
            queries, tl.trans(tl.load(keys, is_cached, other=0.0)), input_precision="ieee"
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
        found = tl.load(keys + KV_HEADS * DIM, is_cached, other=0.0)
        mixed = mixed * decay[:, None] + tl.dot(
            weights.to(found.dtype), found, input_precision="ieee"
        )
        best, total = higher, total * decay + tl.sum(weights, 1)

    is_used = (tl.arange(0, TILE_ROWS)[:, None] < num_rows) & (dims < DIM)
    tl.store(output + offsets, (mixed / total[:, None]).to(queries.dtype), is_used)
