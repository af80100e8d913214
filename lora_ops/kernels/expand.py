"""y = base + scale * hidden @ B.T for tiles of rows that share an adapter, all slices in one launch.

The base is y itself, the split-K partials of the base GEMM, or nothing. As the second launch of
an op, a program starts early and fetches its first tile of B before it waits for the first launch.

In a blend, a row of y belongs to the tile of its first adapter, which then takes the row's others in turn.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait
from triton.language.target_info import is_hip

from lora_ops.kernels import bundles
from lora_ops.kernels.bundles import KernelConfig, LoraB, Matrix, Partials, Routing
from lora_ops.kernels.launch import launch, options_of
from lora_ops.kernels.schedule import (
    UNSPECIALIZED,
    Table,
    blend_slots,
    group_of,
    in_runs,
    load_adapter,
    load_rows,
    load_tile,
    open_table,
    tile_and_column,
    tile_stride_of,
)
from lora_ops.ops.operands import Batch
from lora_ops.tuning.arithmetic import cdiv
from lora_ops.tuning.configs import Config


@triton.constexpr_function
def count_blocks(out_features: Sequence[int], block_size_n: int) -> int:
    """Each slice starts a new block of columns."""
    return sum(-(-size // block_size_n) for size in out_features)


@triton.jit
def _find_slice(b: LoraB, block: tl.tensor, BLOCK_SIZE_N: tl.constexpr) -> tl.tuple:
    """The slice that a block of columns is in, and its columns there."""
    s, own_block, first_block = 0, block, 0
    for i in tl.static_range(1, len(b.pointers)):
        first_block += (b.out_features[i - 1] + BLOCK_SIZE_N - 1) // BLOCK_SIZE_N
        s = tl.where(block >= first_block, i, s)
        own_block = tl.where(block >= first_block, block - first_block, own_block)
    return s, own_block * BLOCK_SIZE_N + tl.arange(0, BLOCK_SIZE_N)


@triton.jit
def _matrix(b: LoraB, adapter: tl.tuple, S: tl.constexpr) -> tl.tensor:
    slot, expert = adapter
    return b.pointers[S] + slot.to(tl.int64) * b.strides[S][0] + expert.to(tl.int64) * b.strides[S][1]


@triton.jit
def _choose_pointer(condition: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """AMD's compiler cannot choose between pointers. Choosing integers instead hides their alignment."""
    if is_hip():
        return tl.where(condition, first.to(tl.int64), second.to(tl.int64)).to(first.dtype)
    else:
        return tl.where(condition, first, second)


@triton.jit
def slice_of_b(b: LoraB, adapter: tl.tuple, s: tl.tensor) -> tl.tuple:
    """An adapter's matrix in one slice and its two strides, then the slice's first column of y and its N."""
    matrix, out_features, offset, first_column = _matrix(b, adapter, 0), b.out_features[0], 0, 0
    column_stride, rank_stride = tl.cast(b.strides[0][2], tl.int64), tl.cast(b.strides[0][3], tl.int64)
    for i in tl.static_range(1, len(b.pointers)):
        first_column += b.out_features[i - 1]
        matrix = _choose_pointer(s == i, _matrix(b, adapter, i), matrix)
        out_features = tl.where(s == i, b.out_features[i], out_features)
        offset = tl.where(s == i, first_column, offset)
        column_stride = tl.where(s == i, b.strides[i][2], column_stride)
        rank_stride = tl.where(s == i, b.strides[i][3], rank_stride)
    return matrix, column_stride, rank_stride, offset, out_features


@triton.jit
def row_scales(scale: tl.tensor, routing: Routing, row: tl.tensor, has_adapter: tl.tensor) -> tl.tensor:
    if routing.row_weights is not None:
        scale *= tl.load(routing.row_weights + row, mask=has_adapter, other=0.0).to(tl.float32)[:, None]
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
def _sum_partials(pointers: tl.tensor, mask: tl.tensor, size: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """A tree of joins. Given plain additions, the compiler changes each partial's layout as it arrives,
    and the barrier in that makes every load wait for the one before."""
    if COUNT == 1:
        return tl.load(pointers, mask=mask, other=0.0)
    else:
        HALF: tl.constexpr = COUNT // 2
        low = _sum_partials(pointers, mask, size, HALF)
        high = _sum_partials(pointers + HALF * size, mask, size, COUNT - HALF)
        return tl.sum(tl.join(low, high), 2)


@triton.jit
def _load_hidden(
    hidden_rows: tl.tensor,
    is_row: tl.tensor,
    size: tl.tensor,
    r: tl.tensor,
    rank: tl.tensor,
    RANK: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    mask = is_row[:, None] & in_runs(r, rank, RANK)[None, :]
    tile = _sum_partials(hidden_rows[:, None] + r[None, :], mask, size, COUNT)
    return tl.where(r[None, :] < rank, tile, tl.zeros_like(tile))


@triton.jit
def scaled(hidden: tl.tensor, b: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """Tiles whose product has the scale in it, for an MMA that adds onto the base GEMM's sums."""
    if b.dtype == tl.float16:  # hidden may be too large to scale up, and B too small to scale down
        scale_of_b = tl.maximum(tl.abs(scale), 1.0)
        b, scale = (b * scale_of_b).to(tl.float16), scale / scale_of_b
    return hidden.to(tl.float32) * scale, b


@triton.jit
def _product(hidden: tl.tensor, b: tl.tensor, total: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """`total` and `scale` may be None."""
    if scale is not None:
        hidden, b = scaled(hidden, b, scale)
    return tl.dot(hidden.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def _is_first_adapter(routing: Routing, table: Table, row: tl.tensor, is_row: tl.tensor) -> tl.tensor:
    """Of its blend. In a blend with none, the first row counts."""
    start = row - row % routing.blend
    first = start
    for m in tl.static_range(routing.blend - 1, -1, -1):
        slot = tl.load(blend_slots(routing, table) + start + m, mask=is_row, other=-1)
        first = tl.where(slot >= 0, start + m, first)
    return is_row & (row == first)


@triton.jit
def _add_later_adapters(
    total: tl.tensor,
    rows: tl.tuple,
    block: tl.tensor,
    expert: tl.tensor,
    hidden: Partials,
    b: LoraB,
    routing: Routing,
    table: Table,
    config: KernelConfig,
    ACCUMULATES: tl.constexpr,
) -> tl.tuple:
    """In the order of the blend. Also returns which rows gained one."""
    row, is_row = rows
    y_row, r = row // routing.blend, tl.arange(0, config.block_size_k)
    s, columns = _find_slice(b, block, config.block_size_n)
    size, gained = table.rows.to(tl.int64) * b.rank, tl.zeros_like(is_row)
    for m in range(1, routing.blend):
        later = y_row * routing.blend + m
        slots = tl.load(blend_slots(routing, table) + later, mask=is_row & (later > row), other=-1)
        hidden_rows, slot = hidden.pointer + s * size + later * b.rank, tl.max(slots)
        while slot >= 0:
            adapter, scale, rank = load_adapter(routing, table, group_of(slot, expert), b.rank)
            matrix, column_stride, rank_stride, _, out_features = slice_of_b(b, adapter, s)
            b_columns, is_own = matrix + columns.to(tl.int64) * column_stride, (slots == slot) & (rank > 0)
            sums = total if ACCUMULATES else tl.zeros_like(total)
            for first in range(0, rank, config.block_size_k):
                b_tile = load_b(b_columns, rank_stride, columns < out_features, first + r, rank, b.rank, True)
                hidden_tile = _load_hidden(
                    hidden_rows, is_own, size * len(b.pointers), first + r, rank, b.rank, hidden.count
                )
                sums = _product(hidden_tile, b_tile, sums, scale if ACCUMULATES else None)
            if not ACCUMULATES:
                sums = tl.fma(sums, row_scales(scale, routing, y_row, is_own), total)
            total, gained = tl.where(is_own[:, None], sums, total), gained | is_own
            slot = tl.max(tl.where(slots < slot, slots, -1))
    return total, gained


@triton.jit
def _expand_tile(
    tile: tl.tuple,
    block: tl.tensor,
    y: Matrix,
    hidden: Partials,
    b: LoraB,
    base: Partials,
    routing: Routing,
    table: Table,
    config: KernelConfig,
    ADD: tl.constexpr,
    WAIT: tl.constexpr,
) -> None:
    IS_RAGGED: tl.constexpr = routing.ranks is not None
    OUT_FEATURES: tl.constexpr = count_blocks(b.out_features, 1)
    # A single partial is the base GEMM's sum itself. Going on with it rounds as the persistent GEMM does.
    ACCUMULATES: tl.constexpr = base.count == 1
    group, start, count = tile
    row, is_row = load_rows(table, start, count, config.block_size_m)
    if routing.blend > 1:
        is_row = _is_first_adapter(routing, table, row, is_row)
    y_row = row // routing.blend
    adapter, scale, rank = load_adapter(routing, table, group, b.rank)
    s, columns = _find_slice(b, block, config.block_size_n)
    matrix, column_stride, rank_stride, offset, out_features = slice_of_b(b, adapter, s)
    b_columns, is_column = matrix + columns.to(tl.int64) * column_stride, columns < out_features
    columns += offset
    scales = row_scales(scale, routing, y_row, is_row & (rank > 0))
    r = tl.arange(0, config.block_size_k)
    b_tile = load_b(b_columns, rank_stride, is_column, r, rank, b.rank, IS_RAGGED)
    if WAIT:
        gdc_wait()

    rows = table.rows.to(tl.int64)
    hidden_rows, hidden_size = hidden.pointer + (s * rows + row) * b.rank, rows * (len(b.pointers) * b.rank)
    hidden_tile = _load_hidden(hidden_rows, is_row, hidden_size, r, rank, b.rank, hidden.count)
    y_pointers = y.pointer + y_row[:, None] * y.row_stride + columns[None, :].to(tl.int64) * y.column_stride
    mask = is_row[:, None] & is_column[None, :]
    if ADD:
        if routing.blend == 1:
            mask &= rank > 0
        base_tile = tl.load(y_pointers, mask=mask)
    elif base.count > 0:
        pointers = base.pointer + y_row[:, None] * OUT_FEATURES + columns[None, :]
        base_tile = _sum_partials(pointers, mask, rows // routing.blend * OUT_FEATURES, base.count)
    else:
        base_tile = tl.zeros((1, 1), tl.float32)

    own_scale = scale if ACCUMULATES else None
    total = _product(hidden_tile, b_tile, base_tile if ACCUMULATES else None, own_scale)
    if b.rank > config.block_size_k:
        for first in range(config.block_size_k, rank, config.block_size_k):
            next_b = load_b(b_columns, rank_stride, is_column, first + r, rank, b.rank, IS_RAGGED)
            next_hidden = _load_hidden(
                hidden_rows, is_row, hidden_size, first + r, rank, b.rank, hidden.count
            )
            total = _product(next_hidden, next_b, total, own_scale)
    if not ACCUMULATES:
        # Spelled out, since this code is compiled twice and both copies must round alike.
        total = tl.fma(total, scales, base_tile.to(tl.float32))
    if routing.blend > 1:
        total, gained = _add_later_adapters(
            total, (row, is_row), block, adapter[1], hidden, b, routing, table, config, ACCUMULATES
        )
        if ADD:
            mask &= (gained | (rank > 0))[:, None]
    tl.store(y_pointers, total, mask=mask)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def expand_kernel(
    y: Matrix,
    hidden: Partials,
    b: LoraB,
    base: Partials,
    routing: Routing,
    rows: tl.tensor,
    num_slots: tl.tensor,
    tile_stride: tl.tensor,
    config: KernelConfig,
    ADD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = count_blocks(b.out_features, config.block_size_n)
    table = open_table(routing, rows, num_slots, config.block_size_m)
    index, block = tile_and_column(tl.program_id(0), tile_stride, BLOCKS, config.group_size_m)
    tile = load_tile(routing, table, index, not ADD)
    following = load_tile(routing, table, index + tile_stride, not ADD)
    # The first tile is apart from the loop because a wait inside a loop does not compile everywhere.
    if tile[2] > 0:
        _expand_tile(tile, block, y, hidden, b, base, routing, table, config, ADD, PDL)
        while following[2] > 0:
            tile, index = following, index + tile_stride
            following = load_tile(routing, table, index + tile_stride, not ADD)
            _expand_tile(tile, block, y, hidden, b, base, routing, table, config, ADD, False)
    elif PDL:
        # Later work waits only for this launch, so even with no tile it must outlast the one before.
        if tl.program_id(0) == 0:
            gdc_wait()


def launch_expand(
    y: Tensor,
    hidden: Tensor,
    b: Sequence[Tensor],
    batch: Batch,
    config: Config,
    add: bool,
    pdl: bool = False,
    base: Tensor | None = None,
) -> None:
    """y: [rows, N]. hidden: contiguous [partials, S, rows * M, R]. base: contiguous [partials, rows, N].

    `pdl` is only for an expand right behind the launch that writes hidden.
    """
    blocks = sum(cdiv(matrix.shape[-2], config.block_size_n) for matrix in b)
    tile_stride = tile_stride_of(batch, config, blocks)
    launch(
        expand_kernel, tile_stride * blocks,
        bundles.matrix(y, batch.rows), bundles.partials(hidden), bundles.lora_b(b), bundles.partials(base),
        bundles.routing(batch), batch.rows, batch.num_slots, tile_stride, bundles.kernel_config(config),
        add, pdl, **options_of(config, starts_early=pdl),
    )  # fmt: skip
