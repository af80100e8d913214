"""The sum over the slices of hidden @ A, for tiles of rows that share an adapter: the gradient of x.

Expand puts its slices side by side, so it would pass over x's gradient once for each. Here the slices' ranks
are interleaved as in shrink and summed as one, and the result is written once.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from lora_ops.core.arithmetic import cdiv
from lora_ops.core.configs import RANK_RUN
from lora_ops.core.operands import Batch, Dropout
from lora_ops.kernels import bundles
from lora_ops.kernels.backward import heuristics
from lora_ops.kernels.bundles import KernelConfig, LoraA, Routing
from lora_ops.kernels.launcher import LauncherBuilder
from lora_ops.kernels.lora.dropout import dropped, open_mask
from lora_ops.kernels.lora.matrices import interleaved, interleaved_columns, rows_of_a
from lora_ops.kernels.routing.tiles import (
    UNSPECIALIZED,
    in_runs,
    load_adapter,
    load_rows,
    load_tile,
    open_table,
    tile_stride_of,
)

_RANK_RUN = tl.constexpr(RANK_RUN)


@triton.jit
def _hidden_tile(
    hidden_rows: tl.tuple,
    a: LoraA,
    rank: tl.tensor,
    step: tl.tensor,
    WIDTH: tl.constexpr,
    HAS_RANKS: tl.constexpr,
) -> tl.tensor:
    pointers, is_row, rows = hidden_rows
    s, r, _ = interleaved(step * WIDTH, len(a.pointers), WIDTH)
    columns = s * rows.to(tl.int64) * a.rank + r
    mask = is_row[:, None] & in_runs(r, rank, a.rank)[None, :]
    tile = tl.load(pointers[:, None] + columns[None, :], mask=mask, other=0.0)
    if HAS_RANKS:
        tile = tl.where(r[None, :] < rank, tile, tl.zeros_like(tile))
    return tile


@triton.jit
def _a_tile(
    a: LoraA, adapter: tl.tuple, rank: tl.tensor, step: tl.tensor, k: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    s, r, _ = interleaved(step * WIDTH, len(a.pointers), WIDTH)
    a_rows, a_strides = rows_of_a(a, adapter, s, r)
    mask = (r < rank)[:, None] & (k < a.in_features)[None, :]
    return tl.load(a_rows[:, None] + k[None, :] * a_strides[:, None], mask=mask, other=0.0)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def input_gradient_kernel(
    d_x: tl.tensor,
    hidden: tl.tensor,
    a: LoraA,
    routing: Routing,
    rows: tl.tensor,
    num_slots: tl.tensor,
    tile_stride: tl.tensor,
    config: KernelConfig,
    dropout: Dropout,
) -> None:
    """The block sizes are named as in shrink: M rows, N ranks over all slices, and K input features.

    A program takes `split` blocks of features in turn, since finding a tile's rows takes longer than one.
    """
    SLICES: tl.constexpr = len(a.pointers)
    WIDTH: tl.constexpr = config.block_size_n
    SPAN: tl.constexpr = config.split * config.block_size_k
    SPANS: tl.constexpr = (a.in_features + SPAN - 1) // SPAN
    HAS_RANKS: tl.constexpr = routing.ranks is not None
    table, tile = open_table(routing, rows, num_slots, config.block_size_m), tl.program_id(0) // SPANS
    first_k = tl.program_id(0) % SPANS * SPAN

    group, start, count = load_tile(routing, table, tile, True)
    while count > 0:
        row, is_row = load_rows(table, start, count, config.block_size_m)
        adapter, scale, rank = load_adapter(routing, table, group, a.rank)
        tile += tile_stride
        group, start, count = load_tile(routing, table, tile, True)

        hidden_rows = hidden + row * a.rank, is_row, rows
        first_tile = _hidden_tile(hidden_rows, a, rank, 0, WIDTH, HAS_RANKS)
        scale = tl.where(rank > 0, scale, 0.0)
        if dropout is not None:
            slot_mask, factor = open_mask(dropout.probabilities, dropout.seed, adapter[0], rank > 0)
            scale *= factor
        for block in tl.range(config.split, num_stages=config.num_stages):
            k = first_k + block * config.block_size_k + tl.arange(0, config.block_size_k)
            total = tl.dot(first_tile, _a_tile(a, adapter, rank, 0, k, WIDTH), input_precision="ieee")
            if interleaved_columns(SLICES, a.rank) > WIDTH:
                for step in range(1, tl.cdiv(tl.cdiv(rank, _RANK_RUN) * (_RANK_RUN * SLICES), WIDTH)):
                    hidden_tile = _hidden_tile(hidden_rows, a, rank, step, WIDTH, HAS_RANKS)
                    a_tile = _a_tile(a, adapter, rank, step, k, WIDTH)
                    total = tl.dot(hidden_tile, a_tile, total, input_precision="ieee")
            # Even without scaling this multiplies, for the reason given in `shrink_mainloop`.
            total *= scale
            if dropout is not None:
                total = dropped(total, row, k, slot_mask)
            mask = is_row[:, None] & (k < a.in_features)[None, :]
            tl.store(d_x + row[:, None] * a.in_features + k[None, :], total, mask=mask)


def prepare_input_gradient(
    builder: LauncherBuilder, hidden: Tensor, a: Sequence[Tensor], batch: Batch
) -> Tensor:
    d_x = builder.empty(hidden, (batch.rows, a[0].shape[-1]))
    config = heuristics.input_gradient(batch.shape(a).rounded(), builder.target)
    blocks = cdiv(d_x.shape[1], config.split * config.block_size_k)
    tile_stride = tile_stride_of(batch, config, blocks)
    builder.launch(
        input_gradient_kernel, tile_stride * blocks, d_x, builder.contiguous(hidden), bundles.lora_a(a),
        bundles.routing(batch), batch.rows, batch.num_slots, tile_stride, bundles.kernel_config(config),
        batch.dropout, config=config,
    )  # fmt: skip
    return d_x
