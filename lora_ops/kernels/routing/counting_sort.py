"""The steps that the routing kernels share in writing what fake_impls/layout.py describes.

Each tile height is handled on its own. Given a dimension of heights, the compiler picks layouts that hold
every bin in every thread.
"""

import triton
import triton.language as tl

from fake_impls import layout

ENTRY_WORDS = tl.constexpr(layout.ENTRY_WORDS)
HEIGHTS = tl.constexpr(len(layout.TILE_HEIGHTS))
LOWEST = tl.constexpr(layout.TILE_HEIGHTS[0])  # the heights double from here
_SLOT_UNIT = tl.constexpr(1 << layout.COUNT_BITS)
_EXPERT_UNIT = tl.constexpr(1 << (layout.COUNT_BITS + layout.SLOT_BITS))


def bins_for(num_slots: int) -> int:
    """Sizes a histogram that has a bin for each slot, and one for no adapter."""
    return max(32, 1 << num_slots.bit_length())


@triton.jit
def tiles_in(counts: tl.tensor, LEVEL: tl.constexpr) -> tl.tensor:
    """Counts the tiles that so many rows fill, at the height `TILE_HEIGHTS[LEVEL]`."""
    return (counts + LOWEST * 2**LEVEL - 1) // LOWEST >> LEVEL


@triton.jit
def load_slots(
    slots: tl.tensor, stride: tl.tensor, row: tl.tensor, is_row: tl.tensor, num_slots: tl.tensor
) -> tl.tensor:
    """Loads each row's slot, or num_slots if it has no adapter."""
    slot = tl.load(slots + row.to(tl.int64) * stride, mask=is_row, other=-1)
    return tl.where((slot >= 0) & (slot < num_slots), slot, num_slots).to(tl.int32)


@triton.jit
def clear(words: tl.tensor, start: tl.tensor, stop: tl.tensor, STEP: tl.constexpr) -> None:
    """All programs together write zeros to words[start:stop]."""
    for first in range(start + tl.program_id(0) * STEP, stop, tl.num_programs(0) * STEP):
        word = first + tl.arange(0, STEP)
        tl.store(words + word, 0, mask=word < stop)


@triton.jit
def closes_tile(index: tl.tensor, is_last: tl.tensor, LEVEL: tl.constexpr) -> tl.tensor:
    """Tells which rows end a tile, from each one's index in its group and whether it is the group's last."""
    return is_last | ((index + 1) & (LOWEST * 2**LEVEL - 1) == 0)


@triton.jit
def write_entries(
    entries: tl.tensor,
    closes: tl.tensor,
    place: tl.tensor,
    index: tl.tensor,
    slot: tl.tensor,
    expert: tl.tensor,
    LEVEL: tl.constexpr,
) -> None:
    """Has the last row of each tile write the tile's entry in a table."""
    earlier = index & (LOWEST * 2**LEVEL - 1)
    tl.store(entries, place - earlier, mask=closes)
    tl.store(entries + 1, earlier + 1 + (slot + 1) * _SLOT_UNIT + expert * _EXPERT_UNIT, mask=closes)


@triton.jit
def index_in_slot(slot: tl.tensor, placed: tl.tensor) -> tl.tensor:
    """Numbers each thread's row: its slot's entry of `placed`, plus that slot's earlier rows here."""
    thread = tl.arange(0, slot.shape[0])
    # Unsigned, this is under a row's own thread number for the earlier rows of its slot, and for no others.
    distance = ((slot * slot.shape[0] + thread)[:, None] - (slot * slot.shape[0])[None, :]).to(tl.uint32)
    return tl.gather(placed, slot, 0) + tl.sum((distance < thread[None, :].to(tl.uint32)).to(tl.int32), 0)


@triton.jit
def place_rows(
    routing: tl.tensor,
    tables: tl.tuple,
    row: tl.tensor,
    is_row: tl.tensor,
    slot: tl.tensor,
    expert: tl.tensor,
    num_slots: tl.tensor,
    start: tl.tensor,
    placed: tl.tensor,
    totals: tl.tensor,
) -> tl.tensor:
    """Takes a step of a stable counting sort, whose order begins at `start`, with a row for each thread.

    `placed` and `totals` go by slot: its rows before these, and all its rows. Returns `placed` with these
    rows counted in.
    """
    index = index_in_slot(slot, placed)
    place = start + tl.gather(tl.cumsum(totals, 0) - totals, slot, 0) + index
    tl.store(routing + place, row, mask=is_row)
    is_last, named = index + 1 == tl.gather(totals, slot, 0), tl.where(slot < num_slots, slot, -1)
    for level in tl.static_range(HEIGHTS):
        tiles = tiles_in(totals, level)
        entry = tl.gather(tl.cumsum(tiles, 0) - tiles, slot, 0) + tiles_in(index + 1, level) - 1
        closes = is_row & closes_tile(index, is_last, level)
        write_entries(tables[level] + entry * ENTRY_WORDS, closes, place, index, named, expert, level)
    return placed + tl.histogram(slot, placed.shape[0], mask=is_row)
