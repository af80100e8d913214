"""How programs find their rows in a routing.

The host cannot know how many tiles a batch fills. It launches some number of lanes, and lane i
takes tiles i, i + lanes, ... up to the first empty one. So empty slots cost no programs.

Whatever is read from a routing is checked against T and L: a foreign tensor cannot reach memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fake_impls import layout
from lora_ops.tuning.tiles import RANK_RUN, Tiles

_ENTRY_WORDS = tl.constexpr(layout.ENTRY_WORDS)
_RANK_RUN = tl.constexpr(RANK_RUN)
# Lanes beyond the full tiles, so that a few adapters' partial tiles do not take a second round.
_SPARE_LANES = 8

# The kernels' names for the fields of a Schedule. They vary with T, which must not cause a compile.
UNSPECIALIZED = ["rows", "num_slots", "table", "capacity", "lanes"]


class Schedule(NamedTuple):
    rows: int
    num_slots: int
    table: int  # where the table for this tile height starts in the routing
    capacity: int  # how many of its entries can be in use
    lanes: int


def make_schedule(rows: int, num_slots: int, tiles: Tiles, columns: int) -> Schedule:
    """For a kernel that runs `columns` programs in each lane."""
    height = tiles.block_size_m
    capacity = layout.most_tiles(rows, num_slots, height)
    lanes = min(capacity, max(rows // height + _SPARE_LANES, tiles.programs // columns))
    return Schedule(rows, num_slots, layout.table_start(rows, num_slots, height), capacity, lanes)


@triton.jit
def lane_and_column(
    program: tl.tensor, lanes: tl.tensor, COLUMNS: tl.constexpr, GROUP_SIZE_M: tl.constexpr
) -> tl.tuple:
    """Programs run through GROUP_SIZE_M lanes, column by column, then through the next lanes."""
    first = program // (GROUP_SIZE_M * COLUMNS) * GROUP_SIZE_M
    within = program % (GROUP_SIZE_M * COLUMNS)
    if GROUP_SIZE_M == 1:
        return first, within
    else:
        height = tl.minimum(lanes - first, GROUP_SIZE_M)
        return first + within % height, within // height


@triton.jit
def load_tile(entries: tl.tensor, tile: tl.tensor, capacity: tl.tensor, WITH_BARE: tl.constexpr) -> tl.tuple:
    """A tile's slot, first place and number of rows. Tiles with no adapter read as empty unless WITH_BARE."""
    entry = entries + tile * _ENTRY_WORDS
    slot = tl.load(entry, mask=tile < capacity, other=0)
    start = tl.load(entry + 1, mask=tile < capacity, other=0)
    count = tl.load(entry + 2, mask=tile < capacity, other=0) - start
    if not WITH_BARE:
        count = tl.where(slot >= 0, count, 0)
    return slot, start, count


@triton.jit
def load_rows(
    routing: tl.tensor, start: tl.tensor, count: tl.tensor, rows: tl.tensor, HEIGHT: tl.constexpr
) -> tl.tuple:
    """A tile's row numbers, as int64 since they are about to become offsets, and which are real."""
    index = tl.arange(0, HEIGHT)
    place = start + index
    row = tl.load(routing + place, mask=(index < count) & (place >= 0) & (place < rows), other=-1)
    return row.to(tl.int64), (row >= 0) & (row < rows)


@triton.jit
def load_slot(
    scaling: tl.tensor,
    ranks: tl.tensor,
    slot: tl.tensor,
    num_slots: tl.tensor,
    RANK: tl.constexpr,
    STRIDES: tl.constexpr,
) -> tl.tuple:
    """A slot's scale and rank. No adapter is rank 0. STRIDES are those of scaling and of ranks."""
    is_slot = (slot >= 0) & (slot < num_slots)
    if ranks is None:
        rank = tl.where(is_slot, RANK, 0)
    else:
        rank = tl.load(ranks + slot.to(tl.int64) * STRIDES[1], mask=is_slot, other=0)
        rank = tl.minimum(tl.maximum(rank, 0), RANK)
    if scaling is None:
        scale = 1.0
    else:
        scale = tl.load(scaling + slot.to(tl.int64) * STRIDES[0], mask=is_slot, other=0.0)
        scale = tl.where(rank > 0, scale, 0.0)
    return scale, rank


@triton.jit
def in_runs(r: tl.tensor, rank: tl.tensor, RANK: tl.constexpr) -> tl.tensor:
    """`r < rank`, widened to whole runs: a mask that the compiler knows to keep vector accesses whole."""
    return (r < (rank + (_RANK_RUN - 1)) // _RANK_RUN * _RANK_RUN) & (r < RANK)
