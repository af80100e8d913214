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

from lora_ops.core.arithmetic import cdiv
from lora_ops.core.configs import Config
from lora_ops.core.operands import Batch
from lora_ops.kernels import bundles
from lora_ops.kernels.bundles import KernelConfig, LoraB, Matrix, Partials, Routing
from lora_ops.kernels.launcher import LauncherBuilder
from lora_ops.kernels.lora.epilogue import add_adapter, load_b, load_hidden, sum_partials
from lora_ops.kernels.lora.matrices import count_blocks, find_slice, slice_of_b
from lora_ops.kernels.routing.tiles import (
    UNSPECIALIZED,
    Table,
    blend_slots,
    group_of,
    load_adapter,
    load_rows,
    load_tile,
    open_table,
    row_scales,
    tile_and_column,
    tile_stride_of,
)


@triton.jit
def _is_first_adapter(routing: Routing, table: Table, row: tl.tensor, is_row: tl.tensor) -> tl.tensor:
    """Returns which rows hold the first adapter of their blend.

    In a blend with none, the first row counts.
    """
    start = row - row % routing.blend
    first = start
    for m in tl.static_range(routing.blend - 1, -1, -1):
        slot = tl.load(blend_slots(routing, table) + start + m, mask=is_row, other=-1)
        first = tl.where(slot >= 0, start + m, first)
    return is_row & (row == first)


@triton.jit
def _columns_of_b(b: LoraB, adapter: tl.tuple, block: tl.tensor, BLOCK_SIZE_N: tl.constexpr) -> tl.tuple:
    """Returns a block of B's columns as `load_b` takes it, then its slice and its columns of y."""
    s, columns = find_slice(b, block, BLOCK_SIZE_N)
    matrix, column_stride, rank_stride, offset, out_features = slice_of_b(b, adapter, s)
    return (
        (matrix + columns.to(tl.int64) * column_stride, rank_stride, columns < out_features),
        s,
        columns + offset,
    )


@triton.jit
def _rows_of_hidden(
    hidden: Partials, b: LoraB, table: Table, s: tl.tensor, row: tl.tensor, is_row: tl.tensor
) -> tl.tuple:
    """Returns rows of one slice of hidden as `load_hidden` takes them."""
    rows = table.rows.to(tl.int64)
    return hidden.pointer + (s * rows + row) * b.rank, is_row, rows * (len(b.pointers) * b.rank)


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
    APART: tl.constexpr,
) -> tl.tuple:
    """Adds the adapters that follow each row's first, in the blend's order.

    Also returns which rows had one.
    """
    row, is_row = rows
    y_row, r, gained = row // routing.blend, tl.arange(0, config.block_size_k), tl.zeros_like(is_row)
    for m in range(1, routing.blend):
        later = y_row * routing.blend + m
        slots = tl.load(blend_slots(routing, table) + later, mask=is_row & (later > row), other=-1)
        slot = tl.max(slots)
        while slot >= 0:
            adapter, scale, rank = load_adapter(routing, table, group_of(slot, expert), b.rank)
            is_owner = (slots == slot) & (rank > 0)
            b_columns, s, _columns = _columns_of_b(b, adapter, block, config.block_size_n)
            hidden_rows = _rows_of_hidden(hidden, b, table, s, later, is_owner)
            b_tile = load_b(b_columns, r, rank, b.rank, True)
            sums = add_adapter(
                total, load_hidden(hidden_rows, r, rank, b.rank, hidden.count), b_tile,
                row_scales(scale, routing, y_row, is_owner), APART,
                (rank, hidden_rows, b_columns), b.rank, hidden.count, True,
            )  # fmt: skip
            total, gained = tl.where(is_owner[:, None], sums, total), gained | is_owner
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
    APART: tl.constexpr = base.count != 1
    group, start, count = tile
    row, is_row = load_rows(table, start, count, config.block_size_m)
    if routing.blend > 1:
        is_row = _is_first_adapter(routing, table, row, is_row)
    y_row = row // routing.blend
    adapter, scale, rank = load_adapter(routing, table, group, b.rank)
    b_columns, s, columns = _columns_of_b(b, adapter, block, config.block_size_n)
    scales = row_scales(scale, routing, y_row, is_row & (rank > 0))
    r = tl.arange(0, config.block_size_k)
    b_tile = load_b(b_columns, r, rank, b.rank, IS_RAGGED)
    if WAIT:
        gdc_wait()

    hidden_rows = _rows_of_hidden(hidden, b, table, s, row, is_row)
    hidden_tile = load_hidden(hidden_rows, r, rank, b.rank, hidden.count)
    y_pointers = y.pointer + y_row[:, None] * y.row_stride + columns[None, :].to(tl.int64) * y.column_stride
    mask = is_row[:, None] & b_columns[2][None, :]
    if ADD:
        if routing.blend == 1:
            mask &= rank > 0
        base_tile = tl.load(y_pointers, mask=mask)
    elif base.count > 0:
        pointers = base.pointer + y_row[:, None] * OUT_FEATURES + columns[None, :]
        size = table.rows.to(tl.int64) // routing.blend * OUT_FEATURES
        base_tile = sum_partials(pointers, mask, size, base.count)
    else:
        base_tile = tl.zeros((1, 1), tl.float32)

    total = add_adapter(
        base_tile,
        hidden_tile,
        b_tile,
        scales,
        APART,
        (rank, hidden_rows, b_columns),
        b.rank,
        hidden.count,
        IS_RAGGED,
    )
    if routing.blend > 1:
        total, gained = _add_later_adapters(
            total, (row, is_row), block, adapter[1], hidden, b, routing, table, config, APART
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


def prepare_expand(
    builder: LauncherBuilder,
    y: Tensor,
    hidden: Tensor,
    b: Sequence[Tensor],
    batch: Batch,
    config: Config,
    add: bool,
    starts_early: bool = False,
    base: Tensor | None = None,
) -> None:
    """Adds a launch of expand. Only one right behind the launch that writes hidden may start early.

    y: [rows, N]. hidden: contiguous [partials, S, rows * M, R]. base: contiguous [partials, rows, N].
    """
    blocks = sum(cdiv(matrix.shape[-2], config.block_size_n) for matrix in b)
    tile_stride = tile_stride_of(batch, config, blocks)
    builder.launch(
        expand_kernel, tile_stride * blocks,
        bundles.matrix(y, batch.rows), bundles.partials(hidden), bundles.lora_b(b), bundles.partials(base),
        bundles.routing(batch), batch.rows, batch.num_slots, tile_stride, bundles.kernel_config(config),
        add, starts_early, config=config, starts_early=starts_early,
    )  # fmt: skip
