"""The chunks of a tile's expand: which they are, and their hidden and B.

A zero times a NaN would reach the neighbours. So every chunk of B is checked, and a bad one is replaced
with zeros, and its owners' hidden with NaN.
"""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fake_impls import layout
from lora_ops.kernels.bundles import LoraB, Routing
from lora_ops.kernels.gemm.persistent.ring import (
    CHUNK_RANKS,
    ONE_TO_A_THREAD,
    TILE_ROWS,
    Problem,
    is_column_major,
)
from lora_ops.kernels.lora.epilogue import scaled_b, split_scale
from lora_ops.kernels.lora.matrices import slice_of_b
from lora_ops.kernels.routing.tiles import in_runs, load_slot, slots_by_row

_RANK_BITS, _SLOT_BITS = gl.constexpr(10), gl.constexpr(layout.SLOT_BITS)
NO_ADAPTER = gl.constexpr(1 << 30)
_BY_ROW = gl.constexpr(gl.BlockedLayout([1, 8], [32, 1], [4, 1], [1, 0]))


class Chunk(NamedTuple):
    s: gl.tensor
    key: gl.tensor  # a place in the blend, a slot and its rank; NO_ADAPTER past the tile's last chunk
    first_rank: gl.tensor


class Tile(NamedTuple):
    first_row: gl.tensor
    first_column: gl.tensor
    width: gl.tensor
    last_slice: gl.tensor
    slots: gl.tuple  # for each place in the blend
    keys: gl.tensor  # of its rows
    first_key: gl.tensor


@gluon.constexpr_function
def _in_vectors(columns: int, b_strides: tuple[tuple[int, ...], ...]) -> gl.BlockedLayout:
    """For a chunk of B. Each thread has runs of 16 bytes."""
    if is_column_major(b_strides):
        return gl.BlockedLayout([8, 1], [columns // 8, 256 // columns], [1, 4], [0, 1])
    return gl.BlockedLayout([1, 8], [16, 2], [4, 1], [1, 0])


@gluon.jit
def load_slots(routing: Routing, rows: gl.tensor, num_slots: gl.tensor, first_row: gl.tensor) -> gl.tuple:
    """A tile's slots, twice: whole in every warp, to list its adapters, and a row to a thread, for hidden."""
    M: gl.constexpr = routing.blend
    PLACES: gl.constexpr = triton.next_power_of_2(M)
    slots = slots_by_row(routing, rows * M, num_slots)
    index = gl.arange(0, TILE_ROWS * PLACES, gl.BlockedLayout([4 * PLACES], [32], [4], [0]))
    row, m = first_row + index // PLACES, index % PLACES
    whole = gl.load(slots + (row * M + m), (row < rows) & (m < M), -1)
    row = first_row + gl.arange(0, TILE_ROWS, gl.SliceLayout(1, _BY_ROW))
    by_row: gl.tuple = ()
    for place in gl.static_range(M):
        by_row += (gl.load(slots + (row * M + place), row < rows, -1),)
    return whole, by_row


@gluon.jit
def _place_and_slot(key: gl.tensor, tile: Tile) -> gl.tuple:
    if len(tile.slots) == 1:
        return 0, key >> _RANK_BITS
    else:
        return key >> (_RANK_BITS + _SLOT_BITS), (key >> _RANK_BITS) % (1 << _SLOT_BITS)


@gluon.jit
def _is_own(key: gl.tensor, tile: Tile) -> gl.tensor:
    """Which rows have that adapter in that place."""
    is_own = tile.slots[0] == key >> _RANK_BITS
    for m in gl.static_range(1, len(tile.slots)):
        is_own |= tile.slots[m] + (m << _SLOT_BITS) == key >> _RANK_BITS
    return is_own[:, None]


@gluon.jit
def _following(keys: gl.tensor, key: gl.tensor) -> gl.tensor:
    return gl.min(gl.where(keys > key, keys, NO_ADAPTER), 0)


@gluon.jit
def _columns_of_b(b: LoraB, slot: gl.tensor, s: gl.tensor, column: gl.tensor, problem: Problem) -> gl.tuple:
    """Where y's columns start in one slice of B, the stride along the ranks, and which columns it has."""
    matrix, column_stride, rank_stride, offset, size = slice_of_b(b, (slot, gl.to_tensor(0)), s)
    if not problem.sums_slices:
        column -= offset
    return matrix + column.to(gl.int64) * column_stride, rank_stride, (column >= 0) & (column < size)


@gluon.jit
def next_chunk(chunk: Chunk, tile: Tile) -> Chunk:
    """By slice, place, slot and rank. So a row's sum has the same order among any neighbours."""
    goes_on = chunk.first_rank + CHUNK_RANKS < chunk.key % (1 << _RANK_BITS)
    key = gl.where(goes_on, chunk.key, _following(tile.keys, chunk.key))
    wraps = (key == NO_ADAPTER) & (chunk.s < tile.last_slice)
    first_rank = gl.where(goes_on, chunk.first_rank + CHUNK_RANKS, 0)
    return Chunk(chunk.s + wraps.to(gl.int32), gl.where(wraps, tile.first_key, key), first_rank)


@gluon.jit
def prefetch(chunk: Chunk, tile: Tile, b: LoraB, problem: Problem, WIDTH: gl.constexpr) -> None:
    """Its B, into L2."""
    index = gl.arange(0, WIDTH, ONE_TO_A_THREAD)
    slot, column = _place_and_slot(chunk.key, tile)[1], tile.first_column + index
    pointers, rank_stride, is_column = _columns_of_b(b, slot, chunk.s, column, problem)
    gl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; } // $0", "=r,l,r",
        [pointers + chunk.first_rank * rank_stride, (is_column & (index < tile.width)).to(gl.int32)],
        gl.int32, False, 1,
    )  # fmt: skip


@gluon.jit
def _slices_in(b: LoraB, first_column: gl.tensor, width: gl.tensor, problem: Problem) -> gl.tuple:
    """The first and the last slice that these columns touch."""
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
def first_chunk(place: gl.tuple, slots: gl.tuple, ranks: gl.tensor, b: LoraB, problem: Problem) -> gl.tuple:
    """With its tile. `slots` are from `load_slots`, and `ranks` are those of the first of them."""
    first_row, first_column, width = place
    first_slice, last_slice = _slices_in(b, first_column, width, problem)
    m = gl.arange(0, ranks.numel, ranks.type.layout) % (ranks.numel // TILE_ROWS)
    keys = gl.where(ranks > 0, ((m << _SLOT_BITS) + slots[0] << _RANK_BITS) + ranks, NO_ADAPTER)
    tile = Tile(first_row, first_column, width, last_slice, slots[1], keys, _following(keys, -1))
    return Chunk(first_slice, tile.first_key, gl.to_tensor(0)), tile


@gluon.jit
def _ranks_of(key: gl.tensor, first_rank: gl.tensor, LAYOUT: gl.constexpr) -> gl.tuple:
    """The chunk's ranks, and its adapter's."""
    r = gl.multiple_of(first_rank, 16) + gl.arange(0, CHUNK_RANKS, gl.SliceLayout(0, LAYOUT))
    return r[None, :], key % (1 << _RANK_BITS)


@gluon.jit
def load_chunk(
    chunk: Chunk,
    tile: Tile,
    hidden: gl.tensor,
    b: LoraB,
    routing: Routing,
    rows: gl.tensor,
    problem: Problem,
    WIDTH: gl.constexpr,
) -> gl.tuple:
    """Hidden, B, the scale and the chunk, for `finish`."""
    LAYOUT: gl.constexpr = _in_vectors(WIDTH, b.strides)
    m, slot = _place_and_slot(chunk.key, tile)
    index = gl.arange(0, WIDTH, gl.SliceLayout(1, LAYOUT))[:, None]
    r, rank = _ranks_of(chunk.key, chunk.first_rank, LAYOUT)
    pointers, rank_stride, is_column = _columns_of_b(b, slot, chunk.s, tile.first_column + index, problem)
    mask = is_column & (index < tile.width) & in_runs(r, rank, b.rank)
    b_chunk = gl.load(pointers + r * rank_stride, mask=mask, other=0.0, cache_modifier=".cg")

    r, rank = _ranks_of(chunk.key, chunk.first_rank, _BY_ROW)
    row = tile.first_row + gl.arange(0, TILE_ROWS, gl.SliceLayout(1, _BY_ROW))[:, None]
    pointers = hidden + ((chunk.s * rows.to(gl.int64) + row) * routing.blend + m) * b.rank + r
    h = gl.load(pointers, mask=_is_own(chunk.key, tile) & in_runs(r, rank, b.rank), other=0.0)
    return h, b_chunk, load_slot(routing, slot, rank > 0, b.rank)[0], chunk.key, chunk.first_rank


@gluon.jit
def finish(loaded: gl.tuple, tile: Tile, IS_SCALED: gl.constexpr) -> gl.tuple:
    """Hidden, scaled and zero in the others' rows, and B."""
    h, b_chunk, scale, key, first_rank = loaded
    if IS_SCALED:
        h_scale, b_scale = split_scale(scale, b_chunk.dtype)
        h, b_chunk = h.to(gl.float32) * h_scale, scaled_b(b_chunk, b_scale)
    r, rank = _ranks_of(key, first_rank, _BY_ROW)
    return gl.where(_is_own(key, tile) & (r < rank), h, 0.0).to(b_chunk.dtype), b_chunk


@gluon.jit
def is_finite(tiles: gl.tuple) -> gl.tensor:
    total = tiles[0] * 0
    for i in gl.static_range(1, len(tiles)):
        total = gl.fma(tiles[i], gl.zeros_like(total), total)
    return gl.sum(total.reshape(total.numel), 0) == 0


@gluon.jit
def contain(
    h_place: gl.shared_memory_descriptor,
    b_place: gl.shared_memory_descriptor,
    chunk: Chunk,
    tile: Tile,
    b: LoraB,
) -> None:
    """What lies past the rank is nobody's, and the load may have taken the rest of a run."""
    LAYOUT: gl.constexpr = _in_vectors(b_place.shape[0], b.strides)
    r, rank = _ranks_of(chunk.key, chunk.first_rank, LAYOUT)
    b_chunk = gl.where(r < rank, b_place.load(LAYOUT), 0.0)
    if not is_finite((b_chunk,)):
        b_chunk, zeros = gl.zeros_like(b_chunk), gl.zeros((TILE_ROWS, CHUNK_RANKS), h_place.dtype, _BY_ROW)
        h_place.store(gl.where(_is_own(chunk.key, tile), float("nan"), zeros))
    b_place.store(b_chunk)
