"""The steps that the routing kernels share in writing what fake_impls/layout.py describes.

All tile heights are handled at once, along the first dimension of a tensor.
"""

import triton
import triton.language as tl

from fake_impls import layout

ENTRY_WORDS = tl.constexpr(layout.ENTRY_WORDS)
HEIGHTS = tl.constexpr(len(layout.TILE_HEIGHTS))
_LOWEST = tl.constexpr(layout.TILE_HEIGHTS[0])
_SLOT_UNIT = tl.constexpr(1 << layout.COUNT_BITS)
_EXPERT_UNIT = tl.constexpr(1 << (layout.COUNT_BITS + layout.SLOT_BITS))

CHUNK = 128  # rows that `place_rows` takes at once


def bins_for(num_slots: int) -> int:
    """A histogram with a bin for each slot, and one for no adapter."""
    return max(64, 1 << num_slots.bit_length())


@triton.jit
def heights() -> tl.tensor:
    return _LOWEST << tl.arange(0, HEIGHTS)[:, None]


@triton.jit
def tiles_in(counts: tl.tensor) -> tl.tensor:
    """[heights, groups], from each group's number of rows. It shifts, since the heights double."""
    return (counts[None, :] + heights() - 1) // _LOWEST >> tl.arange(0, HEIGHTS)[:, None]


@triton.jit
def load_slots(
    slots: tl.tensor, stride: tl.tensor, row: tl.tensor, is_row: tl.tensor, num_slots: tl.tensor
) -> tl.tensor:
    """Each row's slot, or num_slots if it has no adapter."""
    slot = tl.load(slots + row.to(tl.int64) * stride, mask=is_row, other=-1)
    return tl.where((slot >= 0) & (slot < num_slots), slot, num_slots).to(tl.int32)


@triton.jit
def clear(words: tl.tensor, start: tl.tensor, stop: tl.tensor, STEP: tl.constexpr) -> None:
    """All programs together write zeros to words[start:stop]."""
    for first in range(start + tl.program_id(0) * STEP, stop, tl.num_programs(0) * STEP):
        word = first + tl.arange(0, STEP)
        tl.store(words + word, 0, mask=word < stop)


@triton.jit
def closes_tile(index: tl.tensor, is_last: tl.tensor, is_row: tl.tensor) -> tl.tensor:
    """[heights, rows], from each row's index in its group and whether it is the group's last."""
    return is_row[None, :] & (is_last[None, :] | ((index[None, :] + 1) & (heights() - 1) == 0))


@triton.jit
def write_entries(
    entries: tl.tensor,
    closes: tl.tensor,
    place: tl.tensor,
    index: tl.tensor,
    slot: tl.tensor,
    expert: tl.tensor,
) -> None:
    """The last row of a tile writes the tile's entry."""
    earlier = index[None, :] & (heights() - 1)
    owner = (slot + 1) * _SLOT_UNIT + expert * _EXPERT_UNIT
    tl.store(entries, place[None, :] - earlier, mask=closes)
    tl.store(entries + 1, earlier + 1 + owner[None, :], mask=closes)


@triton.jit
def place_rows(
    routing: tl.tensor,
    row: tl.tensor,
    is_row: tl.tensor,
    slot: tl.tensor,
    expert: tl.tensor,
    num_slots: tl.tensor,
    placed: tl.tensor,
    totals: tl.tensor,
    starts: tl.tensor,
    first_entries: tl.tensor,
) -> tl.tensor:
    """A step of a stable counting sort. Returns `placed` with these rows counted in.

    The last four arguments go by slot: its rows before these, all its rows, its first place in the
    order, and for each height the first word of its entries.
    """
    lane = tl.arange(0, row.shape[0])
    # Unsigned, this is under a row's own lane for the earlier rows of its slot, and for no others.
    distance = ((slot * row.shape[0] + lane)[:, None] - (slot * row.shape[0])[None, :]).to(tl.uint32)
    index = tl.gather(placed, slot, 0) + tl.sum((distance < lane[None, :].to(tl.uint32)).to(tl.int32), 0)
    place = tl.gather(starts, slot, 0) + index
    tl.store(routing + place, row, mask=is_row)
    closes = closes_tile(index, index + 1 == tl.gather(totals, slot, 0), is_row)
    # Flat, since Triton 3.6 crashes on some gathers in two dimensions.
    cells = tl.arange(0, HEIGHTS)[:, None] * placed.shape[0] + slot[None, :]
    entries = tl.reshape(tl.gather(tl.ravel(first_entries), tl.ravel(cells), 0), cells.shape)
    entries += (tiles_in(index + 1) - 1) * ENTRY_WORDS
    write_entries(routing + entries, closes, place, index, tl.where(slot < num_slots, slot, -1), expert)
    return placed + tl.histogram(slot, placed.shape[0], mask=is_row)
