"""Builds a dense routing by a counting sort with no atomics, so a routing is reproducible.

Every program counts all rows itself, which is cheaper than a second launch. But a histogram's time grows with
its bins, so with many slots and many rows a first launch counts each program's share.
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
_FEW_BINS = 128
_FEW_ROWS = 512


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


@triton.jit(do_not_specialize=["rows", "num_slots", "share"])
def count_slots_kernel(
    slots: tl.tensor,
    counts: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    num_slots: tl.tensor,
    share: tl.tensor,
    BINS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    start = tl.program_id(0) * share
    own = _count(slots, stride, start, tl.minimum(start + share, rows), num_slots, BINS, CHUNK)
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), own)


@triton.jit
def _sum_counts(counts: tl.tensor, start: tl.tensor, stop: tl.tensor, BINS: tl.constexpr) -> tl.tensor:
    total = tl.zeros((BINS,), tl.int32)
    for first in range(start, stop, 8):
        for i in tl.static_range(8):  # their loads overlap
            total += tl.load(counts + (first + i) * BINS + tl.arange(0, BINS), mask=first + i < stop, other=0)
    return total


@triton.jit(do_not_specialize=["rows", "num_slots", "length", "share"])
def route_kernel(
    slots: tl.tensor,
    routing: tl.tensor,
    counts: tl.tensor,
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
    if counts is None:
        placed = _count(slots, stride, 0, own_start, num_slots, BINS, SCAN)
        totals = placed + _count(slots, stride, own_start, rows, num_slots, BINS, SCAN)
    else:
        placed = _sum_counts(counts, 0, tl.program_id(0), BINS)
        totals = placed + _sum_counts(counts, tl.program_id(0), tl.num_programs(0), BINS)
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
    programs, share, counts = cdiv(chunks, chunks_each), chunks_each * _CHUNK, None
    with torch.cuda.device_of(slots):
        if bins > _FEW_BINS and rows > _FEW_ROWS:
            counts = routing.new_empty((programs, bins))
            arguments = slots, counts, slots.stride(0), rows, num_slots, share, bins, _CHUNK
            launch(count_slots_kernel, programs, *arguments, num_warps=_WARPS)
        launch(
            route_kernel, programs,
            slots, routing, counts, slots.stride(0), rows, num_slots, len(routing), share,
            bins, _CHUNK, 2048 if bins <= _FEW_BINS else _CHUNK,  # a histogram unrolls to SCAN * BINS steps
            num_warps=_WARPS,
        )  # fmt: skip
    return routing
