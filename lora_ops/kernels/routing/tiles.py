"""How programs find their rows in a routing.

The host cannot know how many tiles a batch fills, so programs are persistent: one that starts at tile i goes
on to i + tile_stride, and so on up to the first empty tile. Empty slots therefore cost no programs.

Whatever is read from a routing is checked against T, L and E: a foreign tensor cannot reach memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fake_impls import layout
from lora_ops.core.configs import RANK_RUN, Config
from lora_ops.core.operands import Batch
from lora_ops.kernels.bundles import Routing

_ENTRY_WORDS = tl.constexpr(layout.ENTRY_WORDS)
_ROW_WORDS, _SLOT_WORDS = tl.constexpr(layout.ROW_WORDS), tl.constexpr(layout.SLOT_WORDS)
_PAIR_WORDS = tl.constexpr(layout.PAIR_WORDS)
_HEIGHTS = tl.constexpr(len(layout.TILE_HEIGHTS))
_LOWEST = tl.constexpr(layout.TILE_HEIGHTS[0])
_COUNT_BITS = tl.constexpr(layout.COUNT_BITS)
_SLOT_BITS = tl.constexpr(layout.SLOT_BITS)
_COUNT_MASK = tl.constexpr((1 << layout.COUNT_BITS) - 1)
_SLOT_MASK = tl.constexpr((1 << layout.SLOT_BITS) - 1)
_EXPERT_MASK = tl.constexpr((1 << layout.EXPERT_BITS) - 1)
_RANK_RUN = tl.constexpr(RANK_RUN)
# Programs beyond the full tiles, so that a few adapters' partial tiles do not take a second round.
_SPARE_TILES = 8

# Kernels' parameters that vary with T or L, which must not cause a compile.
UNSPECIALIZED = ["rows", "num_slots", "tile_stride"]


def tile_stride_of(batch: Batch, config: Config, programs_per_tile: int) -> int:
    """Chooses how many tiles are worked on at once, which is the stride at which a program takes tiles."""
    rows, height = batch.rows, config.block_size_m
    most = rows if batch.top_k else layout.most_tiles(rows, batch.num_slots + 1, height)
    return min(most, max(rows // height + _SPARE_TILES, config.programs // programs_per_tile))


class Table(NamedTuple):
    """A routing's tiles of one height, inside a kernel.

    It has no constants, which a function cannot return.
    """

    order: tl.tensor
    entries: tl.tensor
    length: tl.tensor  # in entries
    rows: tl.tensor  # T
    places: tl.tensor  # the rows that were routed
    num_slots: tl.tensor


@triton.jit
def open_table(routing: Routing, rows: tl.tensor, num_slots: tl.tensor, HEIGHT: tl.constexpr) -> Table:
    """Finds the table of one tile height, as `layout.table` does on the host."""
    if routing.capacity is None:
        places = rows
    else:
        places = tl.cast(routing.capacity, tl.int32)
    start = places
    for level in tl.static_range(_HEIGHTS):
        if _LOWEST * 2**level < HEIGHT:
            start += _ENTRY_WORDS * _length(routing, places, num_slots, _LOWEST * 2**level)
    return Table(
        routing.words,
        routing.words + start,
        _length(routing, places, num_slots, HEIGHT),
        rows,
        places,
        num_slots,
    )


@triton.jit
def _length(routing: Routing, places: tl.tensor, num_slots: tl.tensor, HEIGHT: tl.constexpr) -> tl.tensor:
    if routing.has_experts:
        return places
    else:
        return (places.to(tl.uint32) // HEIGHT).to(tl.int32) + num_slots + 1


@triton.jit
def slots_by_row(routing: Routing, rows: tl.tensor, num_slots: tl.tensor) -> tl.tensor:
    """Points to each row's slot, in the last words of a dense routing. The caller checks them against L."""
    if routing.capacity is None:
        places = rows
    else:
        places = routing.capacity
    return routing.words + (_ROW_WORDS - 1) * places + _SLOT_WORDS * (num_slots + 1)


@triton.jit
def rows_in_order(
    routing: Routing, rows: tl.tensor, num_slots: tl.tensor, place: tl.tensor, MOST_UNSORTED: tl.constexpr
) -> tl.tensor:
    """Loads the rows of y at these places, below T, of an order in which each adapter's rows are together.

    In a batch of at most MOST_UNSORTED adapters, the rows stay as they are.
    """
    order, slots = routing.words, slots_by_row(routing, rows * routing.blend, num_slots)
    if routing.blend > 1:
        order += (_PAIR_WORDS + 2) * rows * routing.blend + _SLOT_WORDS * (num_slots + 1)
    row, is_sorted = tl.load(order + place), count_adapters(routing, rows, num_slots) > MOST_UNSORTED
    if routing.capacity is not None:
        # Rows with no adapter come last and in order. So the first T places hold the first T rows if row T
        # has none and follows them.
        has_more = rows < routing.capacity
        is_sorted &= tl.load(order + rows, mask=has_more, other=rows) == rows
        is_sorted &= tl.load(slots + rows, mask=has_more, other=num_slots) == num_slots
    return tl.where(is_sorted, tl.minimum(tl.maximum(row, 0), rows - 1), place)


@triton.jit
def blend_slots(routing: Routing, table: Table) -> tl.tensor:
    """Points to each row's slot, or -1, in a weighted routing. The weights follow the slots."""
    return routing.words + _PAIR_WORDS * table.rows + _SLOT_WORDS * (table.num_slots + 1)


@triton.jit
def weighted(
    hidden: tl.tensor, routing: Routing, table: Table, row: tl.tensor, is_row: tl.tensor
) -> tl.tensor:
    """Multiplies rows of hidden by their adapters' strengths, if the routing has any."""
    if routing.is_weighted:
        bits = tl.load(blend_slots(routing, table) + table.rows + row, mask=is_row, other=0)
        hidden *= bits.to(tl.float32, bitcast=True)[:, None]
    return hidden


@triton.jit
def tile_and_column(
    program: tl.tensor, tile_stride: tl.tensor, COLUMNS: tl.constexpr, GROUP_SIZE_M: tl.constexpr
) -> tl.tuple:
    """Maps a program to its tile and block of columns.

    GROUP_SIZE_M tiles go column by column, then the next.
    """
    first = program // (GROUP_SIZE_M * COLUMNS) * GROUP_SIZE_M
    within = program % (GROUP_SIZE_M * COLUMNS)
    if GROUP_SIZE_M == 1:
        return first, within
    else:
        height = tl.minimum(tile_stride - first, GROUP_SIZE_M)
        return first + within % height, within // height


@triton.jit
def load_tile(routing: Routing, table: Table, tile: tl.tensor, ALL_ROWS: tl.constexpr) -> tl.tuple:
    """Loads a tile's group, first place and count of rows. One with no adapter is empty, unless ALL_ROWS."""
    entry = table.entries + tile * _ENTRY_WORDS
    start = tl.load(entry, mask=tile < table.length, other=0)
    tag = tl.load(entry + 1, mask=tile < table.length, other=0)
    group, count = tag >> _COUNT_BITS, tag & _COUNT_MASK
    has_slot = (group & _SLOT_MASK) > 0
    if not ALL_ROWS:
        count = tl.where(has_slot, count, 0)
    elif routing.capacity is not None:
        # Rows with no adapter come last and in order, so from the first one past T there is nothing to do.
        first = tl.load(table.order + start, mask=(start >= 0) & (start < table.places), other=0)
        count = tl.where(has_slot | (first < table.rows), count, 0)
    return group, start, count


@triton.jit
def load_rows(table: Table, start: tl.tensor, count: tl.tensor, HEIGHT: tl.constexpr) -> tl.tuple:
    """Loads a tile's row numbers, as int64 since they become offsets, and tells which of them are real."""
    index = tl.arange(0, HEIGHT)
    place = start + index
    is_place = (index < count) & (place >= 0) & (place < table.places)
    row = tl.load(table.order + place, mask=is_place, other=-1)
    return row.to(tl.int64), (row >= 0) & (row < table.rows)


@triton.jit
def group_of(slot: tl.tensor, expert: tl.tensor) -> tl.tensor:
    """Numbers a (slot, expert) as `load_tile` does. A table lists the adapters' tiles in this order."""
    return slot + 1 + (expert << _SLOT_BITS)


@triton.jit
def load_adapter(routing: Routing, table: Table, group: tl.tensor, RANK: tl.constexpr) -> tl.tuple:
    """Loads a group's (slot, expert), scale and rank. A group with no adapter has rank 0."""
    slot, expert = (group & _SLOT_MASK) - 1, (group >> _SLOT_BITS) & _EXPERT_MASK
    is_slot = (slot >= 0) & (slot < table.num_slots)
    if routing.experts > 1:
        is_slot &= expert < routing.experts
    scale, rank = load_slot(routing, slot, is_slot, RANK)
    return (slot, expert), scale, rank


@triton.jit
def load_slot(routing: Routing, slot: tl.tensor, is_slot: tl.tensor, RANK: tl.constexpr) -> tl.tuple:
    """Loads a slot's scale and rank."""
    if routing.ranks is None:
        rank = tl.where(is_slot, RANK, 0)
    else:
        rank = tl.load(routing.ranks + slot.to(tl.int64) * routing.ranks_stride, mask=is_slot, other=0)
        rank = tl.minimum(tl.maximum(rank, 0), RANK)
    if routing.scaling is None:
        scale = 1.0
    else:
        scale = tl.load(routing.scaling + slot.to(tl.int64) * routing.scaling_stride, mask=is_slot, other=0.0)
        scale = tl.where(rank > 0, scale, 0.0)
    return scale, rank


@triton.jit
def row_scales(scale: tl.tensor, routing: Routing, row: tl.tensor, has_adapter: tl.tensor) -> tl.tensor:
    """Multiplies a slot's scale by the weight of each row of y, as a column, if the call has such weights."""
    if routing.row_weights is not None:
        scale *= tl.load(routing.row_weights + row, mask=has_adapter, other=0.0).to(tl.float32)[:, None]
    return scale


@triton.jit
def in_runs(r: tl.tensor, rank: tl.tensor, RANK: tl.constexpr) -> tl.tensor:
    """Widens the mask `r < rank` to whole runs, which the compiler knows to keep vector accesses whole."""
    return (r < (rank + (_RANK_RUN - 1)) // _RANK_RUN * _RANK_RUN) & (r < RANK)


@triton.jit
def count_adapters(routing: Routing, rows: tl.tensor, num_slots: tl.tensor) -> tl.tensor:
    """Loads the number of slots that have rows in a dense routing, whose y has so many rows."""
    return tl.load(slots_by_row(routing, rows * routing.blend, num_slots) - 1)
