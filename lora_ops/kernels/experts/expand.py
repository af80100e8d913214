"""The expand inside the experts' GEMM: it fetches the chunks of a tile's adapters for the epilogue.

A tile's rows have different adapters, so a row's hidden is zero under the chunks of the others.
"""

import triton
import triton.language as tl

from lora_ops.kernels.bundles import LoraA, Routing
from lora_ops.kernels.experts.chunks import (
    CHUNK,
    NO_CHUNK,
    count_chunks,
    next_chunk,
    slot_and_rank,
    spread,
    take,
)
from lora_ops.kernels.lora.epilogue import add_adapter, contain, is_not_finite, scaled_b, split_scale
from lora_ops.kernels.lora.matrices import rows_of_a, slice_stride
from lora_ops.kernels.routing.tiles import load_slot


@triton.jit
def load_b(
    b: LoraA, chunks: tl.tuple, expert: tl.tensor, columns: tl.tuple, COPIES: tl.constexpr
) -> tl.tensor:
    """Loads B as [the chunks' ranks, columns]. Of two copies, one is zero under up and the other under gate.

    B's slices are bundled as A's are, so `b.in_features` is their R.
    """
    n, is_column, is_up, unit = columns
    s = is_up if len(b.pointers) == 2 else tl.zeros_like(n)
    starts, rank_stride = rows_of_a(b, (0, expert), s, unit if len(b.pointers) == 2 else n)
    slot, r, is_chunk = spread(chunks, COPIES)
    pointers = (
        starts[None, :] + slot[:, None] * slice_stride(b, s, 0)[None, :] + r[:, None] * rank_stride[None, :]
    )
    mask = (is_chunk & (r < b.in_features))[:, None] & is_column[None, :]
    if COPIES == 2:
        mask &= (tl.arange(0, r.shape[0]) // CHUNK % 2)[:, None] == s[None, :]
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def load_hidden(hidden: tl.tensor, b: LoraA, chunks: tl.tuple, pair: tl.tensor, slots: tl.tensor) -> tl.tuple:
    """Loads each slice of hidden as [rows, the chunks' ranks]. `slots` are the rows'."""
    PADDED_RANK: tl.constexpr = (b.in_features + CHUNK - 1) // CHUNK * CHUNK
    slot, r, _is_chunk = spread(chunks, 1)
    pointers = hidden + pair[:, None].to(tl.int64) * (len(b.pointers) * PADDED_RANK) + r[None, :]
    slices: tl.tuple = ()
    for s in tl.static_range(len(b.pointers)):
        slices += (tl.load(pointers + s * PADDED_RANK, mask=slots[:, None] == slot[None, :], other=0.0),)
    return slices


@triton.jit
def _finished_b(
    b_tile: tl.tensor,
    routing: Routing,
    slot: tl.tensor,
    r: tl.tensor,
    is_chunk: tl.tensor,
    RANK: tl.constexpr,
) -> tl.tensor:
    """Clears a loaded B past its ranks, and applies the part of the scale that shrink has left out."""
    scale, rank = load_slot(routing, slot, is_chunk, RANK)
    if routing.ranks is not None:
        b_tile = tl.where((r < rank)[:, None], b_tile, tl.zeros_like(b_tile))
    if routing.scaling is not None:
        b_tile = scaled_b(b_tile, tl.broadcast_to(split_scale(scale, b_tile.dtype)[1], r.shape)[:, None])
    return b_tile


@triton.jit
def stream_chunks(
    total: tl.tensor,
    hidden: tl.tensor,
    b: LoraA,
    routing: Routing,
    place: tl.tuple,
    rows: tl.tuple,
    count: tl.tensor,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Adds `count` chunks one by one, in a pipelined loop. `place` is the expert, the pairs and the columns.

    Each product is taken apart and added to its owners' rows alone, so no NaN crosses over.
    """
    SLICES: tl.constexpr = len(b.pointers)
    PADDED_RANK: tl.constexpr = (b.in_features + CHUNK - 1) // CHUNK * CHUNK
    expert, pair, columns = place
    index, chunk = tl.arange(0, SLICES * CHUNK), tl.full((), -1, tl.int32)
    pointers = hidden + pair[:, None].to(tl.int64) * (SLICES * PADDED_RANK)
    pointers += (index // CHUNK * PADDED_RANK + index % CHUNK)[None, :]
    for _ in tl.range(count, num_stages=STAGES):
        chunk = next_chunk(rows, chunk)
        slot, first = slot_and_rank(chunk)
        is_owner, b_tile = (rows[0] == slot)[:, None], load_b(b, (chunk,), expert, columns, SLICES)
        hidden_tile = tl.load(pointers + first, mask=is_owner, other=0.0)
        b_tile = _finished_b(b_tile, routing, slot, first + index % CHUNK, slot >= 0, b.in_features)
        total = tl.where(is_owner, add_adapter(total, hidden_tile, b_tile, None, True), total)
    return total


@triton.jit
def add_chunks(
    total: tl.tensor,
    hidden: tl.tensor,
    b: LoraA,
    routing: Routing,
    place: tl.tuple,
    rows: tl.tuple,
    step: tl.tuple,
) -> tl.tensor:
    """Adds a tile's chunks, several side by side in one MMA that goes on from `total`.

    `step` is the first step, already loaded: its chunks, the chunk after them, its B and its hidden.
    """
    expert, pair, columns = place
    chunks, upcoming, b_tile, hidden_tiles = step
    while chunks[0] < NO_CHUNK:
        slot, r, is_chunk = spread(chunks, 1)
        first_slice, finished = (
            hidden_tiles[0],
            _finished_b(b_tile, routing, slot, r, is_chunk, b.in_features),
        )
        if tl.max(is_not_finite(finished).to(tl.int32)) > 0:
            is_spoiled = tl.max(is_not_finite(finished).to(tl.int32), 1) > 0
            first_slice, finished = contain(
                first_slice, finished, (rows[0][:, None] == slot[None, :]) & is_spoiled[None, :]
            )
        if len(hidden_tiles) == 2:
            is_up, zeros = columns[2][None, :] == 1, tl.zeros_like(finished)
            total = add_adapter(total, hidden_tiles[1], tl.where(is_up, finished, zeros), None, False)
            finished = tl.where(is_up, zeros, finished)
        total = add_adapter(total, first_slice, finished, None, False)
        chunks, upcoming = take(rows, upcoming, len(chunks))
        if chunks[0] < NO_CHUNK:
            b_tile = load_b(b, chunks, expert, columns, 1)
            hidden_tiles = load_hidden(hidden, b, chunks, pair, rows[0])
    return total


@triton.jit
def add_all_chunks(
    total: tl.tensor,
    hidden: tl.tensor,
    b: LoraA,
    routing: Routing,
    place: tl.tuple,
    rows: tl.tuple,
    STREAMS: tl.constexpr,
    SIDE_BY_SIDE: tl.constexpr,
) -> tl.tensor:
    """Adds a tile's chunks when nothing of them has been loaded yet."""
    if STREAMS:
        return stream_chunks(total, hidden, b, routing, place, rows, count_chunks(rows), SIDE_BY_SIDE + 1)
    else:
        chunks, upcoming = take(rows, next_chunk(rows, -1), SIDE_BY_SIDE)
        b_tile, hidden_tiles = (
            load_b(b, chunks, place[0], place[2], 1),
            load_hidden(hidden, b, chunks, place[1], rows[0]),
        )
        return add_chunks(total, hidden, b, routing, place, rows, (chunks, upcoming, b_tile, hidden_tiles))
