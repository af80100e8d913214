"""Lists the chunks of a tile's expand. A chunk is 16 ranks of one slice of one adapter."""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fake_impls import layout
from lora_ops.kernels.bundles import LoraB, Routing
from lora_ops.kernels.gemm.persistent.ring import (
    CHUNK_RANKS,
    CHUNKS,
    ONE_TO_A_THREAD,
    TILE_ROWS,
    Problem,
    Schedule,
    rows_at,
)
from lora_ops.kernels.lora.matrices import slice_of_b
from lora_ops.kernels.routing.tiles import load_slot, slots_by_row

_RANK_BITS, _SLOT_BITS = gl.constexpr(10), gl.constexpr(layout.SLOT_BITS)
NO_ADAPTER = gl.constexpr(1 << 30)


class Chunk(NamedTuple):
    """One chunk, or one for each column of a stage."""

    s: gl.tensor
    key: gl.tensor  # an index in the blend, a slot and its rank; NO_ADAPTER past the tile's last chunk
    first_rank: gl.tensor


class Tile(NamedTuple):
    """Where a tile is, and which adapters its rows have."""

    first_place: gl.tensor
    first_column: gl.tensor
    width: gl.tensor
    first_slice: gl.tensor
    last_slice: gl.tensor
    keys: gl.tensor  # of its rows, whole in every warp
    first_key: gl.tensor
    last_upper_key: gl.tensor  # of the upper half of the rows
    first_lower_key: gl.tensor
    highest_rank: gl.tensor
    chunks: gl.tensor  # how many there are if the rows are sorted, and otherwise more


@gluon.jit
def slots_of(row: gl.tensor, m: gl.tensor, routing: Routing, schedule: Schedule) -> gl.tensor:
    """Loads the slots of these rows at index `m` of their blends. They may be out of range."""
    slots = slots_by_row(routing, schedule.rows * routing.blend, schedule.num_slots)
    return gl.load(slots + (row * routing.blend + m))


@gluon.jit
def unpacked(key: gl.tensor, routing: Routing) -> gl.tuple:
    """Returns a key's index in the blend, its slot and its rank. NO_ADAPTER has rank 0."""
    m = 0 if routing.blend == 1 else key >> (_RANK_BITS + _SLOT_BITS) & 7
    return m, key >> _RANK_BITS & (1 << _SLOT_BITS) - 1, key & (1 << _RANK_BITS) - 1


@gluon.jit
def _slices_in(b: LoraB, first_column: gl.tensor, width: gl.tensor, problem: Problem) -> gl.tuple:
    """Returns the first and the last slice that these columns touch."""
    first, last, end = gl.to_tensor(0), gl.to_tensor(0), 0
    for s in gl.static_range(len(b.pointers) - 1):
        end += b.out_features[s]
        first += (end <= first_column).to(gl.int32)
        last += (end < first_column + width).to(gl.int32)
    if problem.sums_slices:
        return gl.to_tensor(0), gl.to_tensor(len(b.pointers) - 1)
    else:
        return first, last


@gluon.jit
def open_tile(origin: gl.tuple, b: LoraB, routing: Routing, schedule: Schedule, problem: Problem) -> Tile:
    """Finds a tile's adapters. `origin` is its first place, its first column and its width."""
    BLEND: gl.constexpr = triton.next_power_of_2(routing.blend)
    first_place, first_column, width = origin
    index = gl.arange(0, TILE_ROWS * BLEND, gl.BlockedLayout([4 * BLEND], [32], [4], [0]))
    i, m = index // BLEND, gl.minimum(index % BLEND, routing.blend - 1)
    slots = slots_of(rows_at(first_place + i, routing, schedule, problem), m, routing, schedule)
    above = rows_at(first_place + gl.maximum(i - 1, 0), routing, schedule, problem)
    starts_run = (i == 0) | (slots != slots_of(above, m, routing, schedule))
    ranks = load_slot(routing, slots, (slots >= 0) & (slots < schedule.num_slots), b.rank)[1]
    keys = gl.where(ranks > 0, ((m << _SLOT_BITS) + slots << _RANK_BITS) + ranks, NO_ADAPTER)
    first_slice, last_slice = _slices_in(b, first_column, width, problem)
    is_upper = i < TILE_ROWS // 2
    chunks = gl.sum(gl.where(starts_run, (ranks + CHUNK_RANKS - 1) // CHUNK_RANKS, 0), 0)
    last_upper = gl.max(gl.where(is_upper & (ranks > 0), keys, -1), 0)
    first_lower = gl.min(gl.where(is_upper, NO_ADAPTER, keys), 0)
    return Tile(
        first_place, first_column, width, first_slice, last_slice, keys, gl.min(keys, 0), last_upper,
        first_lower, gl.max(ranks, 0), chunks * (last_slice - first_slice + 1),
    )  # fmt: skip


@gluon.jit
def first_chunk(tile: Tile) -> Chunk:
    return Chunk(tile.first_slice, tile.first_key, gl.to_tensor(0))


@gluon.jit
def next_chunk(chunk: Chunk, tile: Tile) -> Chunk:
    """Returns the chunk after this one, in the order of slice, index in the blend, slot and rank.

    So a row's sum has the same order among any neighbours.
    """
    goes_on = chunk.first_rank + CHUNK_RANKS < chunk.key & (1 << _RANK_BITS) - 1
    following = gl.min(gl.where(tile.keys > chunk.key, tile.keys, NO_ADAPTER), 0)
    key = gl.where(goes_on, chunk.key, following)
    wraps = (key == NO_ADAPTER) & (chunk.s < tile.last_slice)
    first_rank = gl.where(goes_on, chunk.first_rank + CHUNK_RANKS, 0)
    return Chunk(chunk.s + wraps.to(gl.int32), gl.where(wraps, tile.first_key, key), first_rank)


@gluon.jit
def take_stage(chunk: Chunk, tile: Tile) -> gl.tuple:
    """Returns the chunks of the stage that begins with this one, and the chunk after them."""
    taken: gl.tuple = ()
    for _i in gl.static_range(CHUNKS):
        taken += (chunk,)
        chunk = next_chunk(chunk, tile)
    return taken, chunk


@gluon.jit
def by_column(chunks: gl.tuple, LAYOUT: gl.constexpr) -> gl.tuple:
    """Lays a stage's chunks side by side. Returns each column's slice, key and rank, as one row of LAYOUT."""
    column = gl.arange(0, CHUNKS * CHUNK_RANKS, gl.SliceLayout(0, LAYOUT))
    s, key, first_rank = chunks[0]
    for i in gl.static_range(1, CHUNKS):
        is_later = column >= i * CHUNK_RANKS
        later_s, later_key, later_rank = chunks[i]
        s, key = gl.where(is_later, later_s, s), gl.where(is_later, later_key, key)
        first_rank = gl.where(is_later, later_rank, first_rank)
    r = first_rank + column % CHUNK_RANKS
    return s[None, :], key[None, :], r[None, :]


@gluon.jit
def elements_of_b(
    b: LoraB, adapter: gl.tuple, first_column: gl.tensor, index: gl.tensor, r: gl.tensor, problem: Problem
) -> gl.tuple:
    """Finds the ranks `r` of the B of a (slot, slice), `index` columns of y after `first_column`.

    Returns pointers, offsets from them, and which of the columns the slice has.
    """
    slot, s = adapter
    matrix, column_stride, rank_stride, offset, size = slice_of_b(b, (slot, gl.to_tensor(0)), s)
    if not problem.sums_slices:
        first_column -= offset
    origin = matrix + (r * rank_stride + first_column * column_stride)
    return origin, index * column_stride, (first_column + index).to(gl.uint32) < size


@gluon.jit
def prefetch(
    chunk: Chunk, tile: Tile, b: LoraB, routing: Routing, problem: Problem, WIDTH: gl.constexpr
) -> None:
    """Brings a chunk's B into L2."""
    index, adapter = gl.arange(0, WIDTH, ONE_TO_A_THREAD), (unpacked(chunk.key, routing)[1], chunk.s)
    origin, offsets, is_column = elements_of_b(
        b, adapter, tile.first_column, index, chunk.first_rank, problem
    )
    gl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; } // $0", "=r,l,r",
        [origin + offsets, (is_column & (index < tile.width) & (chunk.key != NO_ADAPTER)).to(gl.int32)],
        gl.int32, False, 1,
    )  # fmt: skip
