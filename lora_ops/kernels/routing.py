"""Builds a routing in one launch: a counting sort in which every program counts all rows itself.

Counting again is cheaper than a second launch, and needs no atomics, so a routing is reproducible.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fake_impls import layout
from lora_ops.kernels import device

_ENTRY_WORDS = tl.constexpr(layout.ENTRY_WORDS)
_CHUNK = 128


@triton.jit
def _load_groups(
    slots: tl.tensor, stride: tl.tensor, row: tl.tensor, stop: tl.tensor, num_slots: tl.tensor
) -> tl.tensor:
    """A row's group is its slot, or num_slots if it has no adapter."""
    slot = tl.load(slots + row.to(tl.int64) * stride, mask=row < stop, other=-1)
    return tl.where((slot >= 0) & (slot < num_slots), slot, num_slots).to(tl.int32)


@triton.jit
def _count_groups(
    slots: tl.tensor,
    stride: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    num_slots: tl.tensor,
    GROUPS: tl.constexpr,
    SCAN: tl.constexpr,
) -> tl.tensor:
    counts = tl.zeros((GROUPS,), tl.int32)
    for first in range(start, stop, SCAN):
        row = first + tl.arange(0, SCAN)
        counts += tl.histogram(_load_groups(slots, stride, row, stop, num_slots), GROUPS, mask=row < stop)
    return counts


@triton.jit
def _clear(words: tl.tensor, start: tl.tensor, stop: tl.tensor, SCAN: tl.constexpr) -> None:
    """All programs together write zeros to words[start:stop]."""
    for first in range(start + tl.program_id(0) * SCAN, stop, tl.num_programs(0) * SCAN):
        word = first + tl.arange(0, SCAN)
        tl.store(words + word, 0, mask=word < stop)


@triton.jit(do_not_specialize=["rows", "num_slots", "length", "share"])
def route_kernel(
    slots: tl.tensor,
    routing: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    num_slots: tl.tensor,
    length: tl.tensor,
    share: tl.tensor,
    HEIGHTS: tl.constexpr,
    GROUPS: tl.constexpr,
    CHUNK: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    own_start = tl.program_id(0) * share
    own_stop = tl.minimum(own_start + share, rows)
    placed = _count_groups(slots, stride, 0, own_start, num_slots, GROUPS, SCAN)
    totals = placed + _count_groups(slots, stride, own_start, rows, num_slots, GROUPS, SCAN)
    starts = tl.cumsum(totals, 0) - totals

    lane = tl.arange(0, CHUNK)
    for first in range(own_start, own_stop, CHUNK):
        row = first + lane
        is_row = row < own_stop
        group = _load_groups(slots, stride, row, own_stop, num_slots)
        is_earlier_peer = (group[:, None] == group[None, :]) & (lane[None, :] < lane[:, None])
        index = tl.gather(placed, group, 0) + tl.sum(is_earlier_peer.to(tl.int32), 1)
        placed += tl.histogram(group, GROUPS, mask=is_row)
        group_start = tl.gather(starts, group, 0)
        group_stop = group_start + tl.gather(totals, group, 0)
        place = group_start + index
        tl.store(routing + place, row, mask=is_row)

        # The first row of a tile writes the tile's entry.
        table = rows
        for i in tl.static_range(len(HEIGHTS)):
            tiles = tl.cdiv(totals, HEIGHTS[i])
            tile = tl.gather(tl.cumsum(tiles, 0) - tiles, group, 0) + index // HEIGHTS[i]
            entry = routing + table + tile * _ENTRY_WORDS
            opens_tile = is_row & (index % HEIGHTS[i] == 0)
            tl.store(entry, tl.where(group < num_slots, group, -1), mask=opens_tile)
            tl.store(entry + 1, place, mask=opens_tile)
            tl.store(entry + 2, tl.minimum(place + HEIGHTS[i], group_stop), mask=opens_tile)
            table += (rows // HEIGHTS[i] + num_slots + 1) * _ENTRY_WORDS

    table_stop = rows
    for i in tl.static_range(len(HEIGHTS)):
        unused = table_stop + tl.sum(tl.cdiv(totals, HEIGHTS[i])) * _ENTRY_WORDS
        table_stop += (rows // HEIGHTS[i] + num_slots + 1) * _ENTRY_WORDS
        _clear(routing, unused, table_stop, SCAN)
    _clear(routing, table_stop, length, SCAN)


def route(slots: Tensor, num_slots: int) -> Tensor:
    rows = len(slots)
    routing = slots.new_empty(layout.length(rows, num_slots), dtype=torch.int32)
    groups = max(64, 1 << num_slots.bit_length())
    chunks = max(1, -(-rows // _CHUNK))
    chunks_each = -(-chunks // device.target_of(slots.device).multiprocessors)
    with torch.cuda.device_of(slots):
        route_kernel[(-(-chunks // chunks_each),)](
            slots, routing, slots.stride(0), rows, num_slots, len(routing), chunks_each * _CHUNK,
            HEIGHTS=layout.TILE_HEIGHTS, GROUPS=groups, CHUNK=_CHUNK,
            SCAN=2048 if groups <= 128 else 512,  # a histogram unrolls to SCAN * GROUPS steps
            num_warps=8,
        )  # fmt: skip
    return routing
