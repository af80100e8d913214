"""y = base + scale * hidden @ B.T for tiles of rows that share an adapter, all slices in one launch.

The base is y itself, the planes of a split base product, a bias, or nothing. As the second launch of
an op, a program starts early and fetches its first tile of B before it waits for the first launch.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from lora_ops.kernels import device
from lora_ops.kernels.operands import Factors
from lora_ops.kernels.schedule import (
    UNSPECIALIZED,
    in_runs,
    lane_and_column,
    load_rows,
    load_slot,
    load_tile,
    make_schedule,
)
from lora_ops.tuning.tiles import Tiles

TRIGGER = False


@triton.jit
def _find_slice(
    block: tl.tensor, b: tl.tuple, WIDTHS: tl.constexpr, B_STRIDES: tl.constexpr, BLOCK_SIZE_N: tl.constexpr
) -> tl.tuple:
    """The slice that a block of columns is in, since each starts a new block, and what goes with it."""
    part, factor, width, offset = 0, b[0], WIDTHS[0], 0
    slot_stride = tl.full((), B_STRIDES[0][0], tl.int64)
    column_stride = tl.full((), B_STRIDES[0][1], tl.int64)
    rank_stride = tl.full((), B_STRIDES[0][2], tl.int64)
    own_block, first_block, first_column = block, 0, 0
    for i in tl.static_range(1, len(b)):
        first_block += (WIDTHS[i - 1] + BLOCK_SIZE_N - 1) // BLOCK_SIZE_N
        first_column += WIDTHS[i - 1]
        is_reached = block >= first_block
        part = tl.where(is_reached, i, part)
        factor = tl.where(is_reached, b[i], factor)
        width = tl.where(is_reached, WIDTHS[i], width)
        offset = tl.where(is_reached, first_column, offset)
        own_block = tl.where(is_reached, block - first_block, own_block)
        slot_stride = tl.where(is_reached, B_STRIDES[i][0], slot_stride)
        column_stride = tl.where(is_reached, B_STRIDES[i][1], column_stride)
        rank_stride = tl.where(is_reached, B_STRIDES[i][2], rank_stride)
    columns = own_block * BLOCK_SIZE_N + tl.arange(0, BLOCK_SIZE_N)
    b_columns = factor + columns.to(tl.int64) * column_stride
    return part, offset + columns, columns < width, b_columns, slot_stride, rank_stride


@triton.jit
def _load_b(
    b_columns: tl.tensor,
    rank_stride: tl.tensor,
    is_column: tl.tensor,
    r: tl.tensor,
    rank: tl.tensor,
    RANK: tl.constexpr,
) -> tl.tensor:
    mask = in_runs(r, rank, RANK)[:, None] & is_column[None, :]
    tile = tl.load(b_columns[None, :] + r[:, None].to(tl.int64) * rank_stride, mask=mask, other=0.0)
    return tl.where(r[:, None] < rank, tile, tl.zeros_like(tile))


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
    bias: tl.tensor,
    routing: tl.tensor,
    scaling: tl.tensor,
    ranks: tl.tensor,
    rows: tl.tensor,
    num_slots: tl.tensor,
    WIDTHS: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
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
    slot, start, count = tile
    row, is_row = load_rows(routing, start, count, rows, BLOCK_SIZE_M)
    scale, rank = load_slot(scaling, ranks, slot, num_slots, RANK, SLOT_STRIDES)
    part, columns, is_column, b_columns, slot_stride, rank_stride = _find_slice(
        block, b, WIDTHS, B_STRIDES, BLOCK_SIZE_N
    )
    b_columns += slot * slot_stride
    r = tl.arange(0, BLOCK_SIZE_K)
    b_tile = _load_b(b_columns, rank_stride, is_column, r, rank, RANK)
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
    elif bias is not None:
        base = tl.load(bias + columns, mask=is_column)[None, :]
    else:
        base = tl.zeros((1, 1), tl.float32)

    delta = tl.dot(hidden_tile.to(b_tile.dtype), b_tile, input_precision="ieee")
    if RANK > BLOCK_SIZE_K:
        for first in range(BLOCK_SIZE_K, rank, BLOCK_SIZE_K):
            next_b = _load_b(b_columns, rank_stride, is_column, first + r, rank, RANK)
            next_hidden = _load_hidden(hidden_rows, is_row, hidden_size, first + r, rank, RANK, HIDDEN_PLANES)
            delta = tl.dot(next_hidden.to(next_b.dtype), next_b, delta, input_precision="ieee")
    # Spelled out, since this code is compiled twice and both copies must round alike.
    tl.store(y_pointers, tl.fma(delta, scale, base.to(tl.float32)), mask=mask)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def expand_kernel(
    y: tl.tensor,
    y_strides: tl.tuple,
    hidden: tl.tensor,
    b: tl.tuple,
    partials: tl.tensor,
    bias: tl.tensor,
    routing: tl.tensor,
    scaling: tl.tensor,
    ranks: tl.tensor,
    rows: tl.tensor,
    num_slots: tl.tensor,
    table: tl.tensor,
    capacity: tl.tensor,
    lanes: tl.tensor,
    WIDTHS: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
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
    TRIGGER: tl.constexpr,
) -> None:
    if TRIGGER:
        gdc_launch_dependents()
    index, block = lane_and_column(tl.program_id(0), lanes, BLOCKS, GROUP_SIZE_M)
    tile = load_tile(routing + table, index, capacity, not ADD)
    slot, start, count = load_tile(routing + table, index + lanes, capacity, not ADD)
    # The first tile is apart from the loop because a wait inside a loop does not compile everywhere.
    if tile[2] > 0:
        _expand_tile(
            tile, block, y, y_strides, hidden, b, partials, bias, routing, scaling, ranks, rows, num_slots,
            WIDTHS, WIDTH, RANK, B_STRIDES, SLOT_STRIDES, HIDDEN_PLANES, PARTIAL_PLANES, ADD,
            BLOCK_SIZE_M, BLOCK_SIZE_N, BLOCK_SIZE_K, PDL,
        )  # fmt: skip
        while count > 0:
            index += lanes
            following = load_tile(routing + table, index + lanes, capacity, not ADD)
            _expand_tile(
                (slot, start, count), block, y, y_strides, hidden, b, partials, bias, routing, scaling, ranks,
                rows, num_slots, WIDTHS, WIDTH, RANK, B_STRIDES, SLOT_STRIDES, HIDDEN_PLANES, PARTIAL_PLANES, ADD,
                BLOCK_SIZE_M, BLOCK_SIZE_N, BLOCK_SIZE_K, False,
            )  # fmt: skip
            slot, start, count = following
    elif PDL:
        # Later work waits only for this launch, so even with no tile it must outlast the one before.
        if tl.program_id(0) == 0:
            gdc_wait()


def launch_expand(
    y: Tensor,
    hidden: Tensor,
    b: Factors,
    tiles: Tiles,
    pdl: bool,
    add: bool,
    partials: Tensor | None = None,
    bias: Tensor | None = None,
) -> None:
    """y: [T, N]. hidden: contiguous [planes, S, T, R]. partials: contiguous [planes, T, N].

    `pdl` is only for an expand right behind the launch that writes hidden.
    """
    planes, _, rows, rank = hidden.shape
    widths = tuple(factor.shape[1] for factor in b.tensors)
    blocks = sum(-(-width // tiles.block_size_n) for width in widths)
    schedule = make_schedule(rows, b.tensors[0].shape[0], tiles, blocks)
    expand_kernel[(schedule.lanes * blocks,)](
        y, y.stride(), hidden, b.tensors, partials, bias, b.routing, b.scaling, b.ranks, *schedule,
        WIDTHS=widths, WIDTH=y.shape[1], RANK=rank, B_STRIDES=b.strides(), SLOT_STRIDES=b.slot_strides(),
        HIDDEN_PLANES=planes, PARTIAL_PLANES=0 if partials is None else partials.shape[0], ADD=add,
        BLOCK_SIZE_M=tiles.block_size_m, BLOCK_SIZE_N=tiles.block_size_n, BLOCK_SIZE_K=tiles.block_size_k,
        GROUP_SIZE_M=tiles.group_size_m, BLOCKS=blocks, **device.dependent_launch(pdl), TRIGGER=TRIGGER,
        num_warps=tiles.num_warps, num_stages=tiles.num_stages,
    )  # fmt: skip
