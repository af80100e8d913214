"""Builds a dense routing in one launch: a counting sort in which every program counts all rows itself.

Counting again is cheaper than a second launch, and needs no atomics, so a routing is reproducible.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fake_impls import layout
from lora_ops.kernels import device, tables
from lora_ops.kernels.tables import ENTRY_WORDS, HEIGHTS, clear, heights, load_slots, place_rows, tiles_in


@triton.jit
def _count(
    slots: tl.tensor,
    stride: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    num_slots: tl.tensor,
    BINS: tl.constexpr,
    SCAN: tl.constexpr,
) -> tl.tensor:
    counts = tl.zeros((BINS,), tl.int32)
    for first in range(start, stop, SCAN):
        row = first + tl.arange(0, SCAN)
        counts += tl.histogram(load_slots(slots, stride, row, row < stop, num_slots), BINS, mask=row < stop)
    return counts


@triton.jit(do_not_specialize=["rows", "num_slots", "length", "share"])
def route_kernel(
    slots: tl.tensor,
    routing: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    num_slots: tl.tensor,
    length: tl.tensor,
    share: tl.tensor,
    BINS: tl.constexpr,
    CHUNK: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    own_start = tl.program_id(0) * share
    own_stop = tl.minimum(own_start + share, rows)
    placed = _count(slots, stride, 0, own_start, num_slots, BINS, SCAN)
    totals = placed + _count(slots, stride, own_start, rows, num_slots, BINS, SCAN)
    starts, tiles = tl.cumsum(totals, 0) - totals, tiles_in(totals)
    table_words = (rows // heights() + num_slots + 1) * ENTRY_WORDS
    table_stops = rows + tl.cumsum(table_words, 0)
    first_entries = table_stops - table_words + (tl.cumsum(tiles, 1) - tiles) * ENTRY_WORDS

    for first in range(own_start, own_stop, CHUNK):
        row = first + tl.arange(0, CHUNK)
        slot = load_slots(slots, stride, row, row < own_stop, num_slots)
        placed = place_rows(
            routing, row, row < own_stop, slot, 0, num_slots, placed, totals, starts, first_entries
        )

    unused = table_stops - table_words + tl.sum(tiles, 1, keep_dims=True) * ENTRY_WORDS
    for i in tl.static_range(HEIGHTS):
        is_own = tl.arange(0, HEIGHTS)[:, None] == i
        stop = length if i == HEIGHTS - 1 else tl.sum(tl.where(is_own, table_stops, 0))
        clear(routing, tl.sum(tl.where(is_own, unused, 0)), stop, SCAN)


def route(slots: Tensor, num_slots: int) -> Tensor:
    rows, bins = len(slots), tables.bins_for(num_slots)
    routing = slots.new_empty(layout.length(rows, num_slots), dtype=torch.int32)
    chunks = max(1, -(-rows // tables.CHUNK))
    chunks_each = -(-chunks // device.target_of(slots.device).multiprocessors)
    with torch.cuda.device_of(slots):
        route_kernel[(-(-chunks // chunks_each),)](
            slots, routing, slots.stride(0), rows, num_slots, len(routing), chunks_each * tables.CHUNK,
            BINS=bins, CHUNK=tables.CHUNK,
            SCAN=2048 if bins <= 128 else 512,  # a histogram unrolls to SCAN * BINS steps
            num_warps=8,
        )  # fmt: skip
    return routing
