"""Numbers the chunks of a tile's expand. A chunk is 16 ranks of one slice of one adapter.

They go by slice, index in the blend, slot and rank. So a row's sum has the same order among any neighbours.
"""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fake_impls import checks, layout
from lora_ops.kernels.bundles import LoraB, Routing
from lora_ops.kernels.gemm.persistent.ring import (
    CHUNK_RANKS,
    CHUNKS,
    STAGE_RANKS,
    TILE_ROWS,
    Origin,
    Problem,
    Schedule,
    rows_at,
)
from lora_ops.kernels.lora.matrices import slice_of_b
from lora_ops.kernels.routing.tiles import load_slot, slots_by_row

# A chunk is one word, or 0 for none. From its lowest bit, these are its number within its adapter, that
# adapter's rank, slot and index in the blend, and a bit for each half of the rows that has the adapter.
_RANK_SHIFT = gl.constexpr((checks.MAX_RANK // CHUNK_RANKS.value - 1).bit_length())
_SLOT_SHIFT = gl.constexpr(_RANK_SHIFT.value + checks.MAX_RANK.bit_length())
_BLEND_SHIFT = gl.constexpr(_SLOT_SHIFT.value + layout.SLOT_BITS)
_HALVES_SHIFT = gl.constexpr(_BLEND_SHIFT.value + (checks.MAX_BLEND - 1).bit_length())
_NO_KEY = gl.constexpr(1 << 30)


class Tile(NamedTuple):
    """Where a tile is, and which adapters its rows have.

    The vectors have an element for each row at each index in the blend, and are whole in every warp.
    """

    first_column: gl.tensor
    width: gl.tensor
    first_slice: gl.tensor
    slice_count: gl.tensor
    words: gl.tensor  # of the adapter's first chunk
    starts: gl.tensor  # that chunk's number within a slice
    counts: gl.tensor  # the adapter's chunks
    chunks_per_slice: gl.tensor
    highest_rank: gl.tensor


class Chunks(NamedTuple):
    """A stage's chunks. Each warp finds one of them."""

    first: gl.tensor  # its number in the tile
    words: gl.tensor


class Columns(NamedTuple):
    """What each column of a stage holds, as one row of a layout. An unused column has rank 0."""

    s: gl.tensor
    m: gl.tensor  # the index in the blend
    slot: gl.tensor
    rank: gl.tensor  # the adapter's
    r: gl.tensor


@gluon.jit
def slots_of(row: gl.tensor, m: gl.tensor, routing: Routing, schedule: Schedule) -> gl.tensor:
    """Loads the slots of these rows at index `m` of their blends. They may be out of range."""
    slots = slots_by_row(routing, schedule.rows * routing.blend, schedule.num_slots)
    return gl.load(slots + (row * routing.blend + m))


@gluon.jit
def _slices_in(b: LoraB, first_column: gl.tensor, width: gl.tensor, problem: Problem) -> gl.tuple:
    """Returns the first slice that these columns touch, and how many they touch."""
    first, last, end = gl.to_tensor(0), gl.to_tensor(0), 0
    for s in gl.static_range(len(b.pointers) - 1):
        end += b.out_features[s]
        first += (end <= first_column).to(gl.int32)
        last += (end < first_column + width).to(gl.int32)
    if problem.sums_slices:
        return gl.to_tensor(0), gl.to_tensor(len(b.pointers))
    else:
        return first, last - first + 1


@gluon.jit
def _bits(word: gl.tensor, START: gl.constexpr, STOP: gl.constexpr) -> gl.tensor:
    return (word >> START) & ((1 << (STOP - START)) - 1)


@gluon.jit
def _add(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    return first + second


@gluon.jit
def _number_in_turn(keys: gl.tensor) -> gl.tensor:
    """Gives each adapter the number of its first chunk, one adapter after the other."""
    starts, key = gl.zeros_like(keys), gl.min(keys, 0)
    while key != _NO_KEY:
        rank = _bits(key, _RANK_SHIFT, _SLOT_SHIFT)
        starts += gl.where(keys > key, gl.cdiv(rank, CHUNK_RANKS), 0)
        key = gl.min(gl.where(keys > key, keys, _NO_KEY), 0)
    return starts


@gluon.jit
def open_tile(
    origin: Origin, width: gl.tensor, b: LoraB, routing: Routing, schedule: Schedule, problem: Problem
) -> Tile:
    """Finds a tile's adapters."""
    BLEND: gl.constexpr = triton.next_power_of_2(routing.blend)
    first_place, first_column = origin.place, origin.column
    index = gl.arange(0, TILE_ROWS * BLEND, gl.BlockedLayout([4 * BLEND], [32], [4], [0]))
    i, m = index % TILE_ROWS, gl.minimum(index // TILE_ROWS, routing.blend - 1)
    slots = slots_of(rows_at(first_place + i, routing, schedule, problem), m, routing, schedule)
    above = rows_at(first_place + gl.maximum(i - 1, 0), routing, schedule, problem)
    slots_above = slots_of(above, m, routing, schedule)
    is_slot = (slots >= 0) & (slots < schedule.num_slots) & (index < TILE_ROWS * routing.blend)
    ranks = load_slot(routing, slots, is_slot, b.rank)[1]
    counts = gl.cdiv(ranks, CHUNK_RANKS)
    keys = gl.where(ranks > 0, (m << _BLEND_SHIFT) + (slots << _SLOT_SHIFT) + (ranks << _RANK_SHIFT), _NO_KEY)
    if gl.max((slots < slots_above).to(gl.int32), 0) == 0:  # each adapter has one run of rows
        starts = gl.associative_scan(gl.where((i == 0) | (slots != slots_above), counts, 0), 0, _add) - counts
    else:
        starts = _number_in_turn(keys)
    first_slice, slices = _slices_in(b, first_column, width, problem)
    words = keys | (1 << _HALVES_SHIFT + i // (TILE_ROWS // 2))
    chunks, highest_rank = gl.max(starts + counts, 0), gl.max(ranks, 0)
    return Tile(first_column, width, first_slice, slices, words, starts, counts, chunks, highest_rank)


@gluon.jit
def count_stages(tile: Tile) -> gl.tensor:
    return gl.cdiv(tile.slice_count * tile.chunks_per_slice, CHUNKS)


@gluon.jit
def _earlier_slices(number: gl.tensor, tile: Tile, b: LoraB) -> gl.tensor:
    """Counts the tile's slices before that of each chunk."""
    slices = gl.zeros_like(number)
    for s in gl.static_range(1, len(b.pointers)):
        slices += ((number >= s * tile.chunks_per_slice) & (s < tile.slice_count)).to(gl.int32)
    return slices


@gluon.jit
def chunks_of(stage: gl.tensor, tile: Tile, b: LoraB) -> Chunks:
    """Finds the chunks of one of a tile's stages."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, tile.words.numel // 32], [1, 32], [4, 1], [1, 0])
    words, starts, counts = [
        gl.convert_layout(vector, gl.SliceLayout(0, LAYOUT), assert_trivial=True)[None, :]
        for vector in (tile.words, tile.starts, tile.counts)
    ]
    number = stage * CHUNKS + gl.arange(0, CHUNKS, gl.SliceLayout(1, LAYOUT))
    within = (number - _earlier_slices(number, tile, b) * tile.chunks_per_slice)[:, None] - starts
    is_owner = within.to(gl.uint32) < counts.to(gl.uint32)
    return Chunks(stage * CHUNKS, gl.reduce_or(gl.where(is_owner, words + within, 0), 1))


@gluon.jit
def halves_with(chunks: Chunks) -> gl.tensor:
    """Returns bit 0 for each chunk that the upper half of the rows needs, and bit 1 for the lower half."""
    return chunks.words >> _HALVES_SHIFT


@gluon.jit
def by_column(chunks: Chunks, tile: Tile, b: LoraB, LAYOUT: gl.constexpr) -> Columns:
    """Lays a stage's chunks side by side."""
    column = gl.arange(0, STAGE_RANKS, gl.SliceLayout(0, LAYOUT))
    grid = column.reshape(CHUNKS, CHUNK_RANKS)
    words = gl.convert_layout(chunks.words, gl.SliceLayout(1, grid.type.layout))
    words = gl.broadcast(words[:, None], grid)[0].reshape(STAGE_RANKS)
    word = gl.convert_layout(words, column.type.layout, assert_trivial=True)[None, :]
    return Columns(
        tile.first_slice + _earlier_slices(chunks.first + column[None, :] // CHUNK_RANKS, tile, b),
        _bits(word, _BLEND_SHIFT, _HALVES_SHIFT),
        _bits(word, _SLOT_SHIFT, _BLEND_SHIFT),
        _bits(word, _RANK_SHIFT, _SLOT_SHIFT),
        _bits(word, 0, _RANK_SHIFT) * CHUNK_RANKS + column[None, :] % CHUNK_RANKS,
    )


@gluon.jit
def elements_of_b(
    b: LoraB, columns: Columns, first_column: gl.tensor, index: gl.tensor, problem: Problem
) -> gl.tuple:
    """Finds a stage's B, `index` columns of y after `first_column`.

    Returns pointers, offsets from them, and which of y's columns each chunk's slice has.
    """
    matrix, column_stride, rank_stride, offset, size = slice_of_b(
        b, (columns.slot, gl.to_tensor(0)), columns.s
    )
    if not problem.sums_slices:
        first_column -= offset
    start = matrix + (columns.r * rank_stride + first_column * column_stride)
    return start, index * column_stride, (first_column + index).to(gl.uint32) < size
