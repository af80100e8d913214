"""y = base + scale * hidden @ B.T for tiles of rows that share an adapter, all slices in one launch.

The base is y itself, the planes of a split base product, or nothing. As the second launch of
an op, a program starts early and fetches its first tile of B before it waits for the first launch.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait
from triton.language.target_info import is_hip

from lora_ops.kernels import device
from lora_ops.kernels.factors import strides_of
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
from lora_ops.tuning.configs import Config


@triton.jit
def _find_slice(block: tl.tensor, WIDTHS: tl.constexpr, BLOCK_SIZE_N: tl.constexpr) -> tl.tuple:
    """The slice that a block of columns is in, since each starts a new block, and its columns there."""
    part, own_block, first_block = 0, block, 0
    for i in tl.static_range(1, len(WIDTHS)):
        first_block += (WIDTHS[i - 1] + BLOCK_SIZE_N - 1) // BLOCK_SIZE_N
        part = tl.where(block >= first_block, i, part)
        own_block = tl.where(block >= first_block, block - first_block, own_block)
    return part, own_block * BLOCK_SIZE_N + tl.arange(0, BLOCK_SIZE_N)


@triton.jit
def _matrix(b: tl.tuple, group: tl.tuple, PART: tl.constexpr, STRIDES: tl.constexpr) -> tl.tensor:
    return b[PART] + group[0].to(tl.int64) * STRIDES[PART][0] + group[1].to(tl.int64) * STRIDES[PART][1]


@triton.jit
def _choose_pointer(condition: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """AMD's compiler cannot choose between pointers. Choosing integers instead hides their alignment."""
    if is_hip():
        return tl.where(condition, first.to(tl.int64), second.to(tl.int64)).to(first.dtype)
    else:
        return tl.where(condition, first, second)


@triton.jit
def slice_of_b(
    b: tl.tuple, group: tl.tuple, part: tl.tensor, WIDTHS: tl.constexpr, B_STRIDES: tl.constexpr
) -> tl.tuple:
    """A group's matrix in one slice and its two strides, then the slice's first column of y and its width."""
    matrix, width, offset, first_column = _matrix(b, group, 0, B_STRIDES), WIDTHS[0], 0, 0
    column_stride = tl.full((), B_STRIDES[0][2], tl.int64)
    rank_stride = tl.full((), B_STRIDES[0][3], tl.int64)
    for i in tl.static_range(1, len(b)):
        first_column += WIDTHS[i - 1]
        matrix = _choose_pointer(part == i, _matrix(b, group, i, B_STRIDES), matrix)
        width = tl.where(part == i, WIDTHS[i], width)
        offset = tl.where(part == i, first_column, offset)
        column_stride = tl.where(part == i, B_STRIDES[i][2], column_stride)
        rank_stride = tl.where(part == i, B_STRIDES[i][3], rank_stride)
    return matrix, column_stride, rank_stride, offset, width


@triton.jit
def row_scales(scale: tl.tensor, row_weights: tl.tensor, row: tl.tensor, has_adapter: tl.tensor) -> tl.tensor:
    if row_weights is not None:
        scale = scale * tl.load(row_weights + row, mask=has_adapter, other=0.0).to(tl.float32)[:, None]
    return scale


@triton.jit
def load_b(
    b_columns: tl.tensor,
    rank_stride: tl.tensor,
    is_column: tl.tensor,
    r: tl.tensor,
    rank: tl.tensor,
    RANK: tl.constexpr,
    IS_RAGGED: tl.constexpr,
) -> tl.tensor:
    """IS_RAGGED says that a rank may end inside a run, whose rest must then be cleared."""
    mask = in_runs(r, rank, RANK)[:, None] & is_column[None, :]
    tile = tl.load(b_columns[None, :] + r[:, None].to(tl.int64) * rank_stride, mask=mask, other=0.0)
    return tl.where(r[:, None] < rank, tile, tl.zeros_like(tile)) if IS_RAGGED else tile


@triton.jit
def _sum_planes(
    pointers: tl.tensor, mask: tl.tensor, plane_size: tl.tensor, PLANES: tl.constexpr
) -> tl.tensor:
    """A tree of joins. Given plain additions, the compiler changes each plane's layout as it arrives,
    and the barrier in that makes every load wait for the one before."""
    if PLANES == 1:
        return tl.load(pointers, mask=mask, other=0.0)
    else:
        HALF: tl.constexpr = PLANES // 2
        low = _sum_planes(pointers, mask, plane_size, HALF)
        high = _sum_planes(pointers + HALF * plane_size, mask, plane_size, PLANES - HALF)
        return tl.sum(tl.join(low, high), 2)


@triton.jit
def _load_hidden(
    hidden_rows: tl.tensor,
    is_row: tl.tensor,
    plane_size: tl.tensor,
    r: tl.tensor,
    rank: tl.tensor,
    RANK: tl.constexpr,
    PLANES: tl.constexpr,
) -> tl.tensor:
    mask = is_row[:, None] & in_runs(r, rank, RANK)[None, :]
    tile = _sum_planes(hidden_rows[:, None] + r[None, :], mask, plane_size, PLANES)
    return tl.where(r[None, :] < rank, tile, tl.zeros_like(tile))


@triton.jit
def _expand_tile(
    tile: tl.tuple,
    block: tl.tensor,
    y: tl.tensor,
    y_strides: tl.tuple,
    hidden: tl.tensor,
    b: tl.tuple,
    partials: tl.tensor,
    routing: tl.tensor,
    scaling: tl.tensor,
    ranks: tl.tensor,
    row_weights: tl.tensor,
    rows: tl.tensor,
    num_slots: tl.tensor,
    WIDTHS: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    EXPERTS: tl.constexpr,
    B_STRIDES: tl.constexpr,
    SLOT_STRIDES: tl.constexpr,
    HIDDEN_PLANES: tl.constexpr,
    PARTIAL_PLANES: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_SIZE_M: tl.constexpr,
    BLOCK_SIZE_N: tl.constexpr,
    BLOCK_SIZE_K: tl.constexpr,
    WAIT: tl.constexpr,
) -> None:
    owner, start, count = tile
    row, is_row = load_rows(routing, start, count, rows, BLOCK_SIZE_M)
    group, scale, rank = load_owner(owner, scaling, ranks, num_slots, EXPERTS, RANK, SLOT_STRIDES)
    part, columns = _find_slice(block, WIDTHS, BLOCK_SIZE_N)
    matrix, column_stride, rank_stride, offset, width = slice_of_b(b, group, part, WIDTHS, B_STRIDES)
    b_columns, is_column = matrix + columns.to(tl.int64) * column_stride, columns < width
    columns += offset
    scales = row_scales(scale, row_weights, row, is_row & (rank > 0))
    r = tl.arange(0, BLOCK_SIZE_K)
    b_tile = load_b(b_columns, rank_stride, is_column, r, rank, RANK, ranks is not None)
    if WAIT:
        gdc_wait()

    hidden_rows = hidden + (part * rows.to(tl.int64) + row) * RANK
    hidden_size = rows.to(tl.int64) * (len(b) * RANK)
    hidden_tile = _load_hidden(hidden_rows, is_row, hidden_size, r, rank, RANK, HIDDEN_PLANES)
    y_pointers = y + row[:, None] * y_strides[0] + columns[None, :].to(tl.int64) * y_strides[1]
    mask = is_row[:, None] & is_column[None, :]
    if ADD:
        mask &= rank > 0
        base = tl.load(y_pointers, mask=mask)
    elif partials is not None:
        pointers = partials + row[:, None] * WIDTH + columns[None, :]
        base = _sum_planes(pointers, mask, rows.to(tl.int64) * WIDTH, PARTIAL_PLANES)
    else:
        base = tl.zeros((1, 1), tl.float32)

    delta = tl.dot(hidden_tile.to(b_tile.dtype), b_tile, input_precision="ieee")
    if RANK > BLOCK_SIZE_K:
        for first in range(BLOCK_SIZE_K, rank, BLOCK_SIZE_K):
            next_b = load_b(b_columns, rank_stride, is_column, first + r, rank, RANK, ranks is not None)
            next_hidden = _load_hidden(hidden_rows, is_row, hidden_size, first + r, rank, RANK, HIDDEN_PLANES)
            delta = tl.dot(next_hidden.to(next_b.dtype), next_b, delta, input_precision="ieee")
    # Spelled out, since this code is compiled twice and both copies must round alike.
    tl.store(y_pointers, tl.fma(delta, scales, base.to(tl.float32)), mask=mask)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def expand_kernel(
    y: tl.tensor,
    y_strides: tl.tuple,
    hidden: tl.tensor,
    b: tl.tuple,
    partials: tl.tensor,
    routing: tl.tensor,
    scaling: tl.tensor,
    ranks: tl.tensor,
    row_weights: tl.tensor,
    rows: tl.tensor,
    num_slots: tl.tensor,
    table: tl.tensor,
    capacity: tl.tensor,
    lanes: tl.tensor,
    WIDTHS: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    EXPERTS: tl.constexpr,
    B_STRIDES: tl.constexpr,
    SLOT_STRIDES: tl.constexpr,
    HIDDEN_PLANES: tl.constexpr,
    PARTIAL_PLANES: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_SIZE_M: tl.constexpr,
    BLOCK_SIZE_N: tl.constexpr,
    BLOCK_SIZE_K: tl.constexpr,
    GROUP_SIZE_M: tl.constexpr,
    BLOCKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    index, block = lane_and_column(tl.program_id(0), lanes, BLOCKS, GROUP_SIZE_M)
    tile = load_tile(routing + table, index, capacity, not ADD)
    following = load_tile(routing + table, index + lanes, capacity, not ADD)
    # The first tile is apart from the loop because a wait inside a loop does not compile everywhere.
    if tile[2] > 0:
        _expand_tile(
            tile, block, y, y_strides, hidden, b, partials, routing, scaling, ranks, row_weights,
            rows, num_slots, WIDTHS, WIDTH, RANK, EXPERTS, B_STRIDES, SLOT_STRIDES,
            HIDDEN_PLANES, PARTIAL_PLANES, ADD, BLOCK_SIZE_M, BLOCK_SIZE_N, BLOCK_SIZE_K, PDL,
        )  # fmt: skip
        while following[2] > 0:
            tile, index = following, index + lanes
            following = load_tile(routing + table, index + lanes, capacity, not ADD)
            _expand_tile(
                tile, block, y, y_strides, hidden, b, partials, routing, scaling, ranks, row_weights,
                rows, num_slots, WIDTHS, WIDTH, RANK, EXPERTS, B_STRIDES, SLOT_STRIDES,
                HIDDEN_PLANES, PARTIAL_PLANES, ADD, BLOCK_SIZE_M, BLOCK_SIZE_N, BLOCK_SIZE_K, False,
            )  # fmt: skip
    elif PDL:
        # Later work waits only for this launch, so even with no tile it must outlast the one before.
        if tl.program_id(0) == 0:
            gdc_wait()


def launch_expand(
    y: Tensor,
    hidden: Tensor,
    b: Sequence[Tensor],
    batch: Batch,
    tiles: Config,
    pdl: bool,
    add: bool,
    partials: Tensor | None = None,
) -> None:
    """y: [rows, N]. hidden: contiguous [planes, S, rows, R]. partials: contiguous [planes, rows, N].

    `pdl` is only for an expand right behind the launch that writes hidden.
    """
    planes, _, _, rank = hidden.shape
    widths = tuple(factor.shape[-2] for factor in b)
    blocks = sum(cdiv(width, tiles.block_size_n) for width in widths)
    schedule = make_schedule(batch, tiles, blocks)
    launch(
        expand_kernel, schedule.lanes * blocks, y, y.stride(), hidden, tuple(b), partials,
        batch.routing, batch.scaling, batch.ranks, batch.row_weights, *schedule,
        WIDTHS=widths, WIDTH=y.shape[1], RANK=rank, EXPERTS=batch.experts,
        B_STRIDES=strides_of(b), SLOT_STRIDES=batch.slot_strides(),
        HIDDEN_PLANES=planes, PARTIAL_PLANES=0 if partials is None else partials.shape[0], ADD=add,
        BLOCK_SIZE_M=tiles.block_size_m, BLOCK_SIZE_N=tiles.block_size_n, BLOCK_SIZE_K=tiles.block_size_k,
        GROUP_SIZE_M=tiles.group_size_m, BLOCKS=blocks, **device.dependent_launch(pdl),
        num_warps=tiles.num_warps, num_stages=tiles.num_stages, **device.register_limit(tiles.registers),
    )  # fmt: skip
