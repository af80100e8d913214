"""hidden = x @ A.T for tiles of rows that share an adapter, all slices in one read of x.

The GEMM's columns are the slices' ranks, interleaved in runs: ranks 0-7 of each slice, then 8-15,
and so on. A slot's own ranks are then a prefix of the columns, and blocks past it do nothing.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents

from fake_impls import layout
from lora_ops.core.configs import Config
from lora_ops.core.operands import Batch
from lora_ops.kernels import bundles
from lora_ops.kernels.bundles import KernelConfig, LoraA, Matrix, Routing
from lora_ops.kernels.launcher import LauncherBuilder
from lora_ops.kernels.lora import dropout, heuristics
from lora_ops.kernels.lora.dropout import dropped, has_dropout, open_mask
from lora_ops.kernels.lora.epilogue import split_scale
from lora_ops.kernels.lora.matrices import interleaved, interleaved_columns, rows_of_a
from lora_ops.kernels.routing.tiles import (
    UNSPECIALIZED,
    Table,
    in_runs,
    load_adapter,
    load_rows,
    load_tile,
    open_table,
    tile_and_column,
    tile_stride_of,
    weighted,
)


@triton.jit
def rows_of_x(x: Matrix, row: tl.tensor) -> tl.tensor:
    """Points to the row of x that each row of the routing reads."""
    return x.pointer + (row.to(tl.int32) // x.fan_out).to(tl.int64) * x.row_stride


@triton.jit
def shrink_mainloop(
    x: Matrix,
    row: tl.tensor,
    is_row: tl.tensor,
    a_rows: tl.tuple,
    is_column: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    IN_FEATURES: tl.constexpr,
    config: KernelConfig,
    dropout_mask: tl.tuple = None,
    STAGES: tl.constexpr = 0,
) -> tl.tensor:
    """Sums the steps `start` to `stop` of x @ A.T along K. `a_rows` is from `rows_of_a`."""
    BLOCK_SIZE_K: tl.constexpr = config.block_size_k
    a_starts, a_strides = a_rows
    # A float32 dot is one long chain of additions, whose error grows with K. Summing the steps
    # apart keeps it as small as a BLAS library's.
    IS_FLOAT32: tl.constexpr = x.pointer.dtype.element_ty == tl.float32
    total = tl.zeros((row.shape[0], a_starts.shape[0]), tl.float64 if IS_FLOAT32 else tl.float32)
    k = start * BLOCK_SIZE_K + tl.arange(0, BLOCK_SIZE_K)
    x_pointers = rows_of_x(x, row)[:, None] + k[None, :].to(tl.int64) * x.column_stride
    a_pointers = a_starts[None, :] + k[:, None] * a_strides[None, :]
    for step in tl.range(start, stop, num_stages=STAGES if STAGES > 0 else config.num_stages):
        x_mask, a_mask = is_row[:, None], is_column[None, :]
        if IN_FEATURES % BLOCK_SIZE_K != 0:
            is_input = step * BLOCK_SIZE_K + tl.arange(0, BLOCK_SIZE_K) < IN_FEATURES
            x_mask, a_mask = x_mask & is_input[None, :], a_mask & is_input[:, None]
        x_tile = tl.load(x_pointers, mask=x_mask, other=0.0)
        a_tile = tl.load(a_pointers, mask=a_mask, other=0.0)
        if dropout_mask is not None:
            x_tile = dropped(x_tile, row, tl.arange(0, BLOCK_SIZE_K) + step * BLOCK_SIZE_K, dropout_mask)
        if IS_FLOAT32:
            total += tl.dot(x_tile, a_tile, input_precision="ieee").to(tl.float64)
        else:
            total = tl.dot(x_tile, a_tile, total)
        x_pointers += tl.full((), BLOCK_SIZE_K, tl.int64) * x.column_stride
        a_pointers += BLOCK_SIZE_K * a_strides[None, :]
    # The multiplication changes no value. If a rounding to 16 bits is the first to read the sums, ptxas 12.8
    # can move it before the wait for Hopper's last asynchronous MMA. It keeps a multiplication in its place.
    return total.to(tl.float32) * (start < stop).to(tl.float32)


@triton.jit
def _shrink_tile(
    tile: tl.tuple,
    column: tl.tensor,
    hidden: tl.tensor,
    scaled: tl.tensor,
    x: tl.tuple,
    a: LoraA,
    routing: Routing,
    table: Table,
    config: KernelConfig,
    HEIGHT: tl.constexpr,
    ZERO_FILL: tl.constexpr,
) -> None:
    """Computes one block of columns over one part of K. A tile below the config's height gets more stages."""
    SLICES: tl.constexpr = len(a.pointers)
    STEPS: tl.constexpr = (a.in_features + config.block_size_k - 1) // config.block_size_k
    N: tl.constexpr = config.block_size_n
    STAGES: tl.constexpr = config.num_stages * (config.block_size_m + N) // (HEIGHT + N)
    group, start, count = tile
    partial = column % config.split
    s, r, lowest_rank = interleaved(column // config.split * N, SLICES, N)
    row, is_row = load_rows(table, start, count, HEIGHT)
    adapter, scale, rank = load_adapter(routing, table, group, a.rank)
    a_rows, steps = rows_of_a(a, adapter, s, r), tl.where(lowest_rank < rank, STEPS, 0)
    # Where the ranks are adjacent, as in the transpose of B, only whole runs are read as vectors.
    is_read = in_runs(r, rank, a.rank) if a.strides[0][2] == 1 else r < rank
    first, last = partial * steps // config.split, (partial + 1) * steps // config.split
    if has_dropout(len(x)):
        slot_mask, factor = open_mask(x.probabilities, x.seed, adapter[0], rank > 0)
        total = factor * shrink_mainloop(
            x, row, is_row, a_rows, is_read, first, last, a.in_features, config, slot_mask, STAGES
        )
    else:
        total = shrink_mainloop(
            x, row, is_row, a_rows, is_read, first, last, a.in_features, config, None, STAGES
        )
    total = weighted(total * scale if ZERO_FILL else total, routing, table, row, is_row)
    is_rank, is_written = r[None, :] < rank, in_runs(r, a.rank if ZERO_FILL else rank, a.rank)
    columns = (partial * SLICES + s).to(tl.int64) * table.rows * a.rank + r
    offsets, mask = row[:, None] * a.rank + columns[None, :], is_row[:, None] & is_written[None, :]
    if hidden is not None:
        tl.store(hidden + offsets, tl.where(is_rank, total, 0.0), mask=mask)
    if scaled is not None:
        # It is rounded before the scale too, so that its bits are those of an expand that scales it.
        DTYPE: tl.constexpr = scaled.dtype.element_ty
        if routing.scaling is not None:
            total = total.to(DTYPE).to(tl.float32) * split_scale(scale, DTYPE)[0]
        tl.store(scaled + offsets, tl.where(is_rank, total, 0.0), mask=mask)


@triton.jit
def shrink_program(
    program: tl.tensor,
    hidden: tl.tensor,
    x: tl.tuple,
    a: LoraA,
    routing: Routing,
    rows: tl.tensor,
    num_slots: tl.tensor,
    tile_stride: tl.tensor,
    config: KernelConfig,
    ZERO_FILL: tl.constexpr,
    FITS_TILES: tl.constexpr = False,
    scaled: tl.tensor = None,
) -> None:
    """Computes one block of columns over one part of K, for each of a program's tiles. x may have dropout.

    With FITS_TILES, a tile of few rows takes a lower loop. Only on Hopper do both give the same bits.
    """
    COLUMNS: tl.constexpr = interleaved_columns(len(a.pointers), a.rank)
    BLOCKS: tl.constexpr = (COLUMNS + config.block_size_n - 1) // config.block_size_n
    HEIGHT: tl.constexpr = config.block_size_m
    table = open_table(routing, rows, num_slots, HEIGHT)
    index, column = tile_and_column(program, tile_stride, BLOCKS * config.split, config.group_size_m)
    tile = load_tile(routing, table, index, ZERO_FILL)
    while tile[2] > 0:
        index += tile_stride
        following = load_tile(routing, table, index, ZERO_FILL)
        if FITS_TILES and tile[2] <= 16:
            _shrink_tile(tile, column, hidden, scaled, x, a, routing, table, config, 16, ZERO_FILL)
        elif FITS_TILES and tile[2] <= 32:
            _shrink_tile(tile, column, hidden, scaled, x, a, routing, table, config, 32, ZERO_FILL)
        else:
            _shrink_tile(tile, column, hidden, scaled, x, a, routing, table, config, HEIGHT, ZERO_FILL)
        tile = following


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "narrow_stride", "most_tiles"])
def shrink_kernel(
    hidden: tl.tensor,
    x: Matrix,
    a: LoraA,
    routing: Routing,
    rows: tl.tensor,
    num_slots: tl.tensor,
    tile_stride: tl.tensor,
    config: KernelConfig,
    narrow_stride: tl.tensor,
    most_tiles: tl.tensor,
    scaled: tl.tensor,
    counter: tl.tensor,
    ZERO_FILL: tl.constexpr,
    PDL: tl.constexpr,
    HOLDS_BACK: tl.constexpr,
) -> None:
    """Computes hidden = x @ A.T for every tile of the routing.

    In a batch of at most `most_tiles` tiles, only the programs of `narrow_stride` tiles stay, and the others
    exit. That leaves their multiprocessors to the GEMM behind. With HOLDS_BACK, the GEMM starts early only in
    such a batch.
    """
    if PDL and not HOLDS_BACK:
        gdc_launch_dependents()
    if counter is not None:
        tl.store(counter, 0, mask=tl.program_id(0) == 0)
    if most_tiles is not None:
        table = open_table(routing, rows, num_slots, config.block_size_m)
        if load_tile(routing, table, most_tiles, False)[2] == 0:
            if HOLDS_BACK:
                gdc_launch_dependents()
            if tl.program_id(0) >= tl.num_programs(0) // tile_stride * narrow_stride:
                return
            tile_stride = narrow_stride
    # A program that has a multiprocessor to itself must fill it with rows that are there.
    FITS_TILES: tl.constexpr = most_tiles is not None and config.block_size_m > 32
    shrink_program(
        tl.program_id(0), hidden, x, a, routing, rows, num_slots, tile_stride, config, ZERO_FILL, FITS_TILES,
        scaled,
    )  # fmt: skip


class Room(NamedTuple):
    """What the next kernel can spare for a shrink: `programs` multiprocessors, for `turns` tiles each.

    With `must_start_together`, all of that kernel's programs wait for a shrink that needs more.
    """

    programs: int
    turns: int
    must_start_together: bool


def new_hidden(
    builder: LauncherBuilder,
    x: Tensor,
    a: Sequence[Tensor],
    batch: Batch,
    config: Config,
    is_zeroed: bool = False,
) -> Tensor:
    """Allocates the scratch between shrink and expand, [split, S, rows, R].

    A single partial is rounded at once to the dtype that expand multiplies in. Expand then applies the
    scale, so hidden is rounded, and overflows, exactly where PyTorch's would.
    """
    shape, dtype = (
        (config.split, len(a), batch.rows, a[0].shape[-2]),
        x.dtype if config.split == 1 else torch.float32,
    )
    return (builder.zeros if is_zeroed else builder.empty)(x, shape, dtype)


def shrink_arguments(
    hidden: Tensor | None,
    x: Tensor,
    a: Sequence[Tensor],
    batch: Batch,
    config: Config,
    is_scaled: bool = False,
) -> tuple[int, tuple[Any, ...]]:
    """Returns the number of programs, and the arguments of `shrink_program` from hidden to config."""
    per_tile = heuristics.programs_per_tile(len(a), a[0].shape[-2], config)
    tile_stride = tile_stride_of(batch, config, per_tile)
    return tile_stride * per_tile, (
        hidden, dropout.matrix(x, batch), bundles.lora_a(a), bundles.routing(batch, is_scaled),
        batch.rows, batch.num_slots, tile_stride, bundles.kernel_config(config),
    )  # fmt: skip


def prepare_shrink(
    builder: LauncherBuilder,
    hidden: Tensor | None,
    x: Tensor,
    a: Sequence[Tensor],
    batch: Batch,
    config: Config,
    pdl: bool = False,
    is_result: bool = False,
    room: Room | None = None,
    scaled: Tensor | None = None,
    counter: Tensor | None = None,
) -> None:
    """Adds a launch of shrink.

    An op's result is scaled and written whole, and scratch only where expand reads.

    hidden: contiguous [split, S, rows, R]. `pdl` lets a launch right behind this one start early.
    With `room`, the kernel keeps to it if the batch's tiles allow, which only the device can tell.
    With no split, `scaled` can take a copy that is ready for an MMA: it has hidden's part of each slot's
    scale, by `split_scale`. hidden may then be None. A `counter` is zeroed for the next kernel.
    """
    if batch.dropout is not None:
        # The mask's arithmetic needs all the multiprocessors.
        config, room = heuristics.shrink_with_dropout(config, x.itemsize), None
    programs, arguments = shrink_arguments(hidden, x, a, batch, config, is_result or scaled is not None)
    limits: tuple[int | None, ...] = (None, None)
    holds_back = pdl and room is not None and room.must_start_together
    if room:
        *operands, tile_stride, kernel_config = arguments
        per_tile = programs // tile_stride
        narrow_stride = min(room.programs // per_tile, tile_stride)
        limits = narrow_stride, narrow_stride * room.turns
        if layout.most_tiles(batch.rows, batch.num_slots, config.block_size_m) <= narrow_stride * room.turns:
            programs, arguments = narrow_stride * per_tile, (*operands, narrow_stride, kernel_config)
    builder.launch(
        shrink_kernel,
        programs,
        *arguments,
        *limits,
        scaled,
        counter,
        is_result,
        pdl,
        holds_back,
        config=config._replace(registers=0),
    )
