"""Builds a dense routing by a counting sort with no atomics, so a routing is reproducible.

Every program counts all rows itself, which is cheaper than a second launch. But a histogram's time grows with
its bins, so with many slots and many rows a first launch counts each program's share.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fake_impls import layout
from lora_ops.core.arithmetic import cdiv
from lora_ops.core.configs import Config
from lora_ops.kernels.launcher import LauncherBuilder
from lora_ops.kernels.routing.counting_sort import (
    ENTRY_WORDS,
    HEIGHTS,
    LOWEST,
    bins_for,
    clear,
    load_slots,
    place_rows,
    tiles_in,
)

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
    found = _count(slots, stride, start, tl.minimum(start + share, rows), num_slots, BINS, CHUNK)
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), found)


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
    share_start = tl.program_id(0) * share
    share_stop = tl.minimum(share_start + share, rows)
    if counts is None:
        placed = _count(slots, stride, 0, share_start, num_slots, BINS, SCAN)
        totals = placed + _count(slots, stride, share_start, rows, num_slots, BINS, SCAN)
    else:
        placed = _sum_counts(counts, 0, tl.program_id(0), BINS)
        totals = placed + _sum_counts(counts, tl.program_id(0), tl.num_programs(0), BINS)
    tables: tl.tuple = ()
    table = rows
    for level in tl.static_range(HEIGHTS):
        tables += (routing + table,)
        unused = table + tl.sum(tiles_in(totals, level)) * ENTRY_WORDS
        table += ((rows // LOWEST >> level) + num_slots + 1) * ENTRY_WORDS
        clear(routing, unused, length - rows - 1 if level == HEIGHTS - 1 else table, CHUNK)
    adapters = tl.sum(((totals > 0) & (tl.arange(0, BINS) < num_slots)).to(tl.int32))
    tl.store(routing + (length - rows - 1), adapters, mask=tl.program_id(0) == 0)

    for first in range(share_start, share_stop, CHUNK):
        row = first + tl.arange(0, CHUNK)
        slot = load_slots(slots, stride, row, row < share_stop, num_slots)
        tl.store(routing + (length - rows) + row, slot, mask=row < share_stop)
        placed = place_rows(routing, tables, row, row < share_stop, slot, 0, num_slots, 0, placed, totals)


def prepare_route(builder: LauncherBuilder, slots: Tensor, num_slots: int) -> Tensor:
    rows, bins, config = len(slots), bins_for(num_slots), Config(num_warps=_WARPS)
    routing = builder.empty(slots, (layout.length(rows, num_slots),), torch.int32)
    chunks = max(1, cdiv(rows, _CHUNK))
    chunks_each = cdiv(chunks, builder.target.multiprocessors)
    programs, share, counts = cdiv(chunks, chunks_each), chunks_each * _CHUNK, None
    if bins > _FEW_BINS and rows > _FEW_ROWS:
        counts = builder.empty(routing, (programs, bins))
        arguments = slots, counts, slots.stride(0), rows, num_slots, share, bins, _CHUNK
        builder.launch(count_slots_kernel, programs, *arguments, config=config)
    builder.launch(
        route_kernel, programs,
        slots, routing, counts, slots.stride(0), rows, num_slots, len(routing), share,
        bins, _CHUNK, 2048 if bins <= _FEW_BINS else _CHUNK,  # a histogram unrolls to SCAN * BINS steps
        config=config,
    )  # fmt: skip
    return routing
