"""hidden = x @ A.T for tiles of rows that share an adapter, all slices in one read of x.

The product's columns are the slices' ranks, interleaved in runs: ranks 0-7 of each slice, then 8-15,
and so on. A slot's own ranks are then a prefix of the columns, and blocks past it do nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents

from lora_ops.kernels.factors import is_aligned, strides_of
from lora_ops.kernels.launch import launch
from lora_ops.kernels.schedule import (
    UNSPECIALIZED,
    in_runs,
    lane_and_column,
    load_owner,
    load_rows,
    load_tile,
    make_schedule,
)
from lora_ops.ops.batch import Batch
from lora_ops.tuning.arithmetic import cdiv
from lora_ops.tuning.configs import RANK_RUN, Config
from lora_ops.tuning.heuristics import interleaved_columns

_RANK_RUN = tl.constexpr(RANK_RUN)


@triton.jit
def _stride(part: tl.tensor, STRIDES: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    strides = tl.full(part.shape, STRIDES[0][AXIS], tl.int64)
    for i in tl.static_range(1, len(STRIDES)):
        if STRIDES[i][AXIS] != STRIDES[0][AXIS]:
            strides = tl.where(part == i, STRIDES[i][AXIS], strides)
    return strides


@triton.jit
def interleaved(first_column: tl.tensor, SLICES: tl.constexpr, BLOCK_SIZE_N: tl.constexpr) -> tl.tuple:
    """The slice and the rank of each column in a block, and the lowest of those ranks."""
    columns = first_column + tl.arange(0, BLOCK_SIZE_N)
    part = columns // _RANK_RUN % SLICES
    r = columns // (_RANK_RUN * SLICES) * _RANK_RUN + columns % _RANK_RUN
    return part, r, first_column // (_RANK_RUN * SLICES) * _RANK_RUN


@triton.jit
def columns_of_a(
    a: tl.tuple,
    group: tl.tuple,
    part: tl.tensor,
    r: tl.tensor,
    A_STRIDES: tl.constexpr,
    A_ALIGNED: tl.constexpr,
) -> tl.tuple:
    """For each column, its row of A and the stride along it."""
    # As integers, since AMD's compiler cannot choose between pointers. That hides their alignment.
    address = tl.broadcast_to(a[0].to(tl.int64), r.shape)
    for i in tl.static_range(1, len(a)):
        address = tl.where(part == i, a[i].to(tl.int64), address)
    factor = address.to(a[0].dtype)
    if A_ALIGNED:
        factor = tl.multiple_of(factor, 16)
    matrix = group[0] * _stride(part, A_STRIDES, 0) + group[1] * _stride(part, A_STRIDES, 1)
    return factor + matrix + r * _stride(part, A_STRIDES, 2), _stride(part, A_STRIDES, 3)


@triton.jit
def product(
    x_rows: tl.tensor,
    x_stride: tl.tensor,
    is_row: tl.tensor,
    a_rows: tl.tensor,
    a_strides: tl.tensor,
    is_column: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK_SIZE_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> tl.tensor:
    """Steps start to stop of the sum over K."""
    # A float32 dot is one long chain of additions, whose error grows with K. Summing the steps
    # apart keeps it as small as a BLAS library's.
    IS_FLOAT32: tl.constexpr = x_rows.dtype.element_ty == tl.float32
    total = tl.zeros((x_rows.shape[0], a_rows.shape[0]), tl.float64 if IS_FLOAT32 else tl.float32)
    k = start * BLOCK_SIZE_K + tl.arange(0, BLOCK_SIZE_K)
    x_pointers = x_rows[:, None] + k[None, :].to(tl.int64) * x_stride
    a_pointers = a_rows[None, :] + k[:, None] * a_strides[None, :]
    for step in tl.range(start, stop, num_stages=NUM_STAGES):
        x_mask, a_mask = is_row[:, None], is_column[None, :]
        if INPUTS % BLOCK_SIZE_K != 0:
            is_input = step * BLOCK_SIZE_K + tl.arange(0, BLOCK_SIZE_K) < INPUTS
            x_mask, a_mask = x_mask & is_input[None, :], a_mask & is_input[:, None]
        x_tile = tl.load(x_pointers, mask=x_mask, other=0.0)
        a_tile = tl.load(a_pointers, mask=a_mask, other=0.0)
        if IS_FLOAT32:
            total += tl.dot(x_tile, a_tile, input_precision="ieee").to(tl.float64)
        else:
            total = tl.dot(x_tile, a_tile, total)
        x_pointers += tl.full((), BLOCK_SIZE_K, tl.int64) * x_stride
        a_pointers += BLOCK_SIZE_K * a_strides[None, :]
    # The factor changes no value. If a rounding to 16 bits is the first to read the sums, ptxas 12.8 can move
    # it before the wait for Hopper's last asynchronous product. It keeps a multiplication in its place.
    return total.to(tl.float32) * (start < stop).to(tl.float32)


@triton.jit
def shrink_lane(
    program: tl.tensor,
    hidden: tl.tensor,
    x: tl.tensor,
    x_strides: tl.tuple,
    a: tl.tuple,
    routing: tl.tensor,
    scaling: tl.tensor,
    ranks: tl.tensor,
    rows: tl.tensor,
    num_slots: tl.tensor,
    table: tl.tensor,
    capacity: tl.tensor,
    lanes: tl.tensor,
    INPUTS: tl.constexpr,
    RANK: tl.constexpr,
    EXPERTS: tl.constexpr,
    FAN_OUT: tl.constexpr,
    A_STRIDES: tl.constexpr,
    A_ALIGNED: tl.constexpr,
    SLOT_STRIDES: tl.constexpr,
    ZERO_FILL: tl.constexpr,
    BLOCK_SIZE_M: tl.constexpr,
    BLOCK_SIZE_N: tl.constexpr,
    BLOCK_SIZE_K: tl.constexpr,
    GROUP_SIZE_M: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    BLOCKS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """One program's work: a block of columns and a part of K, for every tile of its lane."""
    SLICES: tl.constexpr = len(a)
    STEPS: tl.constexpr = (INPUTS + BLOCK_SIZE_K - 1) // BLOCK_SIZE_K
    tile, column = lane_and_column(program, lanes, BLOCKS * SPLIT, GROUP_SIZE_M)
    plane, first_column = column % SPLIT, column // SPLIT * BLOCK_SIZE_N
    part, r, lowest_rank = interleaved(first_column, SLICES, BLOCK_SIZE_N)

    owner, start, count = load_tile(routing + table, tile, capacity, ZERO_FILL)
    while count > 0:
        row, is_row = load_rows(routing, start, count, rows, BLOCK_SIZE_M)
        group, scale, rank = load_owner(owner, scaling, ranks, num_slots, EXPERTS, RANK, SLOT_STRIDES)
        a_rows, a_strides = columns_of_a(a, group, part, r, A_STRIDES, A_ALIGNED)
        tile += lanes
        owner, start, count = load_tile(routing + table, tile, capacity, ZERO_FILL)

        steps = tl.where(lowest_rank < rank, STEPS, 0)
        x_rows = x + (row.to(tl.int32) // FAN_OUT).to(tl.int64) * x_strides[0]
        # Where the ranks are adjacent, as in the transpose of B, only whole runs are read as vectors.
        is_read = in_runs(r, rank, RANK) if A_STRIDES[0][2] == 1 else r < rank
        total = product(
            x_rows, x_strides[1], is_row, a_rows, a_strides, is_read,
            plane * steps // SPLIT, (plane + 1) * steps // SPLIT, INPUTS, BLOCK_SIZE_K, NUM_STAGES,
        )  # fmt: skip
        total = tl.where(r[None, :] < rank, total * scale, 0.0)
        is_written = in_runs(r, RANK if ZERO_FILL else rank, RANK)
        planes = (plane * SLICES + part).to(tl.int64) * rows * RANK + r
        tl.store(
            hidden + row[:, None] * RANK + planes[None, :],
            total,
            mask=is_row[:, None] & is_written[None, :],
        )


@triton.jit(do_not_specialize=UNSPECIALIZED)
def shrink_kernel(
    hidden: tl.tensor,
    x: tl.tensor,
    x_strides: tl.tuple,
    a: tl.tuple,
    routing: tl.tensor,
    scaling: tl.tensor,
    ranks: tl.tensor,
    rows: tl.tensor,
    num_slots: tl.tensor,
    table: tl.tensor,
    capacity: tl.tensor,
    lanes: tl.tensor,
    INPUTS: tl.constexpr,
    RANK: tl.constexpr,
    EXPERTS: tl.constexpr,
    FAN_OUT: tl.constexpr,
    A_STRIDES: tl.constexpr,
    A_ALIGNED: tl.constexpr,
    SLOT_STRIDES: tl.constexpr,
    ZERO_FILL: tl.constexpr,
    BLOCK_SIZE_M: tl.constexpr,
    BLOCK_SIZE_N: tl.constexpr,
    BLOCK_SIZE_K: tl.constexpr,
    GROUP_SIZE_M: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    BLOCKS: tl.constexpr,
    SPLIT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        gdc_launch_dependents()
    shrink_lane(
        tl.program_id(0), hidden, x, x_strides, a, routing, scaling, ranks,
        rows, num_slots, table, capacity, lanes,
        INPUTS, RANK, EXPERTS, FAN_OUT, A_STRIDES, A_ALIGNED, SLOT_STRIDES, ZERO_FILL,
        BLOCK_SIZE_M, BLOCK_SIZE_N, BLOCK_SIZE_K, GROUP_SIZE_M, NUM_STAGES, BLOCKS, SPLIT,
    )  # fmt: skip


def prepare_shrink(
    x: Tensor,
    a: Sequence[Tensor],
    batch: Batch,
    tiles: Config,
    standalone: bool,
    kept: bool = False,
    out: Tensor | None = None,
) -> tuple[int, tuple[Any, ...], dict[str, Any]]:
    """The program count, arguments and constants. The first argument is hidden, [split, S, rows, R].

    Standalone, its planes are float32, scaled and written whole. As scratch for expand, only what it will
    read is written, and a single plane is rounded at once to the dtype that expand multiplies in.
    Expand then applies the scale, so hidden is rounded, and overflows, exactly where PyTorch's would.
    Scratch that is `kept` for the backward pass starts as zeros. `out` is memory for a single plane.
    """
    (rank, inputs), slices = a[0].shape[-2:], len(a)
    dtype = torch.float32 if standalone or tiles.split > 1 else x.dtype
    shape = tiles.split, slices, batch.rows, rank
    hidden = (x.new_zeros if kept else x.new_empty)(shape, dtype=dtype) if out is None else out
    blocks = cdiv(interleaved_columns(slices, rank), tiles.block_size_n)
    schedule = make_schedule(batch, tiles, blocks * tiles.split)
    scaling = batch.scaling if standalone else None
    arguments = (hidden, x, x.stride(), tuple(a), batch.routing, scaling, batch.ranks, *schedule)
    constants = dict(
        INPUTS=inputs, RANK=rank, EXPERTS=batch.experts, FAN_OUT=batch.rows // x.shape[0],
        A_STRIDES=strides_of(a), A_ALIGNED=is_aligned(a),
        SLOT_STRIDES=batch.slot_strides(), ZERO_FILL=standalone,
        BLOCK_SIZE_M=tiles.block_size_m, BLOCK_SIZE_N=tiles.block_size_n, BLOCK_SIZE_K=tiles.block_size_k,
        GROUP_SIZE_M=tiles.group_size_m, NUM_STAGES=tiles.num_stages, BLOCKS=blocks, SPLIT=tiles.split,
    )  # fmt: skip
    return schedule.lanes * blocks * tiles.split, arguments, constants


def launch_shrink(
    x: Tensor,
    a: Sequence[Tensor],
    batch: Batch,
    tiles: Config,
    pdl: bool,
    standalone: bool = False,
    kept: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`pdl` lets an expand right behind this launch start early."""
    programs, arguments, constants = prepare_shrink(x, a, batch, tiles, standalone, kept, out)
    launch(
        shrink_kernel, programs, *arguments, **constants,
        PDL=pdl, num_warps=tiles.num_warps, num_stages=tiles.num_stages,
    )  # fmt: skip
    return arguments[0]
