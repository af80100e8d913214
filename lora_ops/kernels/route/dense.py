"""Builds a dense routing in one launch: a counting sort in which every program counts all rows itself.

Counting again is cheaper than a second launch, and needs no atomics, so a routing is reproducible.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fake_impls import layout
from lora_ops.kernels import device
from lora_ops.kernels.launch import launch
from lora_ops.kernels.route.counting_sort import (
    ENTRY_WORDS,
    HEIGHTS,
    LOWEST,
    bins_for,
    clear,
    load_slots,
    place_rows,
    tiles_in,
)
from lora_ops.tuning.arithmetic import cdiv

_WARPS = 8
_CHUNK = 32 * _WARPS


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
    tables: tl.tuple = ()
    table = rows
    for level in tl.static_range(HEIGHTS):
        tables += (routing + table,)
        unused = table + tl.sum(tiles_in(totals, level)) * ENTRY_WORDS
        table += ((rows // LOWEST >> level) + num_slots + 1) * ENTRY_WORDS
        clear(routing, unused, length - rows if level == HEIGHTS - 1 else table, CHUNK)

    for first in range(own_start, own_stop, CHUNK):
        row = first + tl.arange(0, CHUNK)
        slot = load_slots(slots, stride, row, row < own_stop, num_slots)
        tl.store(routing + (length - rows) + row, slot, mask=row < own_stop)
        placed = place_rows(routing, tables, row, row < own_stop, slot, 0, num_slots, 0, placed, totals)


def route(slots: Tensor, num_slots: int) -> Tensor:
    rows, bins = len(slots), bins_for(num_slots)
    routing = slots.new_empty(layout.length(rows, num_slots), dtype=torch.int32)
    chunks = max(1, cdiv(rows, _CHUNK))
    chunks_each = cdiv(chunks, device.target_of(slots.device).multiprocessors)
    with torch.cuda.device_of(slots):
        launch(
            route_kernel, cdiv(chunks, chunks_each),
            slots, routing, slots.stride(0), rows, num_slots, len(routing), chunks_each * _CHUNK,
            bins, _CHUNK, 2048 if bins <= 128 else _CHUNK,  # a histogram unrolls to SCAN * BINS steps
            num_warps=_WARPS,
        )  # fmt: skip
    return routing
