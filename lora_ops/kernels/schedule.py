"""How programs find their rows in a routing.

The host cannot know how many tiles a batch fills. It launches some number of lanes, and lane i
takes tiles i, i + lanes, ... up to the first empty one. So empty slots cost no programs.

Whatever is read from a routing is checked against T, L and E: a foreign tensor cannot reach memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fake_impls import layout
from lora_ops.ops.batch import Batch
from lora_ops.tuning.configs import RANK_RUN, Config

_ENTRY_WORDS = tl.constexpr(layout.ENTRY_WORDS)
_COUNT_BITS = tl.constexpr(layout.COUNT_BITS)
_SLOT_BITS = tl.constexpr(layout.SLOT_BITS)
_COUNT_MASK = tl.constexpr((1 << layout.COUNT_BITS) - 1)
_SLOT_MASK = tl.constexpr((1 << layout.SLOT_BITS) - 1)
_EXPERT_MASK = tl.constexpr((1 << layout.EXPERT_BITS) - 1)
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


def make_schedule(batch: Batch, tiles: Config, columns: int) -> Schedule:
    """For a kernel that runs `columns` programs in each lane."""
    table, capacity = batch.table(tiles.block_size_m)
    lanes = min(capacity, max(batch.rows // tiles.block_size_m + _SPARE_LANES, tiles.programs // columns))
    return Schedule(batch.rows, batch.num_slots, table, capacity, lanes)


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
    """A tile's owner, first place and number of rows. With no adapter it reads as empty, unless WITH_BARE."""
    entry = entries + tile * _ENTRY_WORDS
    start = tl.load(entry, mask=tile < capacity, other=0)
    tag = tl.load(entry + 1, mask=tile < capacity, other=0)
    owner, count = tag >> _COUNT_BITS, tag & _COUNT_MASK
    if not WITH_BARE:
        count = tl.where((owner & _SLOT_MASK) > 0, count, 0)
    return owner, start, count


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
def owner_of(slot: tl.tensor, expert: tl.tensor) -> tl.tensor:
    """As `load_tile` gives it. The adapters' tiles are listed in its order."""
    return slot + 1 + (expert << _SLOT_BITS)


@triton.jit
def load_owner(
    owner: tl.tensor,
    scaling: tl.tensor,
    ranks: tl.tensor,
    num_slots: tl.tensor,
    EXPERTS: tl.constexpr,
    RANK: tl.constexpr,
    STRIDES: tl.constexpr,
) -> tl.tuple:
    """A tile's (slot, expert), scale and rank. No adapter is rank 0. STRIDES are of scaling and ranks."""
    slot, expert = (owner & _SLOT_MASK) - 1, (owner >> _SLOT_BITS) & _EXPERT_MASK
    is_slot = (slot >= 0) & (slot < num_slots)
    if EXPERTS > 1:
        is_slot &= expert < EXPERTS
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
    return (slot, expert), scale, rank


@triton.jit
def in_runs(r: tl.tensor, rank: tl.tensor, RANK: tl.constexpr) -> tl.tensor:
    """`r < rank`, widened to whole runs: a mask that the compiler knows to keep vector accesses whole."""
    return (r < (rank + (_RANK_RUN - 1)) // _RANK_RUN * _RANK_RUN) & (r < RANK)
