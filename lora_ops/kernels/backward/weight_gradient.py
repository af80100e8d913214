"""hidden.T @ x over the rows of each group: the gradient of A, and with other operands that of B.

A program owns a block of one group's result, and takes the group's rows in order. So there are no atomics,
no group's bits depend on another's rows, and an absent group gets its zeros like any other result.
The slices' ranks are interleaved as in shrink, so x is read once for all of them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_ops.core.arithmetic import cdiv
from lora_ops.core.operands import Batch
from lora_ops.kernels import bundles
from lora_ops.kernels.backward import heuristics
from lora_ops.kernels.backward.groups import HEIGHT, by_slot, places_of
from lora_ops.kernels.backward.partials import prepare_sum
from lora_ops.kernels.bundles import KernelConfig, Routing
from lora_ops.kernels.launcher import LauncherBuilder
from lora_ops.kernels.lora import dropout
from lora_ops.kernels.lora.dropout import dropped, has_dropout, open_mask
from lora_ops.kernels.lora.epilogue import rounded_like_float16
from lora_ops.kernels.lora.heuristics import interleaved_columns
from lora_ops.kernels.lora.matrices import interleaved
from lora_ops.kernels.lora.shrink import rows_of_x
from lora_ops.kernels.routing.tiles import group_of, load_adapter, load_rows, open_table


class Gradient(NamedTuple):
    """The result: contiguous [split, S, L * E, R, K], or with the last two swapped."""

    pointer: Any
    slices: tl.constexpr
    rank: tl.constexpr
    in_features: tl.constexpr
    is_transposed: tl.constexpr


@triton.jit
def _add_product(total: tl.tensor, x_tile: tl.tensor, hidden_tile: tl.tensor) -> tl.tensor:
    """Adds x.T @ hidden, with x on the tall side of the MMA.

    Steps in float32 are summed apart, as in shrink.
    """
    if total.dtype == tl.float64:
        return total + tl.dot(tl.trans(x_tile), hidden_tile, input_precision="ieee").to(tl.float64)
    elif hidden_tile.dtype != x_tile.dtype:  # a scaled hidden, which float16 might not hold
        wide_x = tl.trans(x_tile.to(tl.float32))
        return tl.dot(wide_x, rounded_like_float16(hidden_tile), total, input_precision="tf32")
    else:
        return tl.dot(tl.trans(x_tile), hidden_tile, total)


@triton.jit(do_not_specialize=["rows", "num_slots"])
def weight_gradient_kernel(
    result: Gradient,
    x: tl.tuple,
    hidden: tl.tensor,
    routing: Routing,
    rows: tl.tensor,
    num_slots: tl.tensor,
    config: KernelConfig,
    RANK_BLOCKS: tl.constexpr,
) -> None:
    """The block sizes are named as in shrink: M rows, N ranks over all slices, and K input features."""
    BLOCK_SIZE_M: tl.constexpr = config.block_size_m
    BLOCK_SIZE_K: tl.constexpr = config.block_size_k
    K: tl.constexpr = result.in_features
    RANK: tl.constexpr = result.rank
    BLOCKS: tl.constexpr = RANK_BLOCKS * ((K + BLOCK_SIZE_K - 1) // BLOCK_SIZE_K)
    table, program = open_table(routing, rows, num_slots, HEIGHT), tl.program_id(0)
    partial, matrix = program // BLOCKS % config.split, program // (BLOCKS * config.split)
    first_column = program % RANK_BLOCKS * config.block_size_n
    s, r, lowest_rank = interleaved(first_column, result.slices, config.block_size_n)
    first_k = program % BLOCKS // RANK_BLOCKS * BLOCK_SIZE_K
    k = first_k + tl.arange(0, BLOCK_SIZE_K)

    group = group_of(matrix // routing.experts, matrix % routing.experts)
    adapter, scale, rank = load_adapter(routing, table, group, RANK)
    if has_dropout(len(x)):
        slot_mask, factor = open_mask(x.probabilities, x.seed, adapter[0], rank > 0)
        scale *= factor
    start, stop = places_of(routing, table, group)
    share = tl.cdiv(tl.where(lowest_rank < rank, stop - start, 0), config.split * BLOCK_SIZE_M) * BLOCK_SIZE_M
    start += partial * share
    stop = tl.minimum(stop, start + share)

    IS_FLOAT32: tl.constexpr = (
        hidden.dtype.element_ty == tl.float32 and x.pointer.dtype.element_ty != tl.float16
    )
    total = tl.zeros((BLOCK_SIZE_K, config.block_size_n), tl.float64 if IS_FLOAT32 else tl.float32)
    hidden_columns = hidden + s * rows.to(tl.int64) * RANK + r
    for place in tl.range(start, stop, BLOCK_SIZE_M, num_stages=config.num_stages):
        row, is_row = load_rows(table, place, stop - place, BLOCK_SIZE_M)
        x_rows = rows_of_x(x, row)
        hidden_pointers = hidden_columns[None, :] + row[:, None] * RANK
        if x.pointer.dtype.element_ty.is_int():
            token = tl.load(x_rows, mask=is_row, other=-1).to(tl.int64)
            is_here = (token >= first_k) & (token < tl.minimum(first_k + BLOCK_SIZE_K, K))
            # Most steps have no token in this block of the vocabulary.
            if tl.max(is_here.to(tl.int32)) > 0:
                hidden_tile = tl.load(hidden_pointers, mask=is_here[:, None] & (r < RANK)[None, :], other=0.0)
                one_hot = tl.where(token[:, None] == k[None, :], 1.0, 0.0).to(hidden_tile.dtype)
                total = _add_product(total, one_hot, hidden_tile)
        else:
            x_pointers = x_rows[:, None] + k[None, :].to(tl.int64) * x.column_stride
            x_tile = tl.load(x_pointers, mask=is_row[:, None] & (k < K)[None, :], other=0.0)
            hidden_tile = tl.load(hidden_pointers, mask=is_row[:, None] & (r < RANK)[None, :], other=0.0)
            if has_dropout(len(x)):
                x_tile = dropped(x_tile, row, k, slot_mask)
            total = _add_product(total, x_tile, hidden_tile)

    # An absent slot's scale may be NaN. The multiplication also does what `shrink_mainloop`'s does.
    total = tl.where(r[None, :] < rank, total.to(tl.float32) * tl.where(start < stop, scale, 0.0), 0.0)
    matrices = ((partial * result.slices + s) * num_slots.to(tl.int64) * routing.experts + matrix) * RANK * K
    if result.is_transposed:
        pointers = result.pointer + (matrices + r)[None, :] + k[:, None].to(tl.int64) * RANK
    else:
        pointers = result.pointer + (matrices + r.to(tl.int64) * K)[None, :] + k[:, None]
    tl.store(pointers, total, mask=(k < K)[:, None] & (r < RANK)[None, :])


def prepare_weight_gradient(
    builder: LauncherBuilder, x: Tensor, hidden: Tensor, a: Sequence[Tensor], batch: Batch, transposed: bool
) -> Tensor:
    *groups, rank, in_features = a[0].shape
    if not x.is_floating_point():
        config = heuristics.embedding(hidden.itemsize)
    elif batch.dropout is not None or hidden.dtype != x.dtype:
        config = heuristics.weight_through_registers(batch.shape(a).rounded(), builder.target)
    else:
        config = heuristics.weight(batch.shape(a).rounded(), builder.target)
    result = builder.empty(
        a[0], (len(a), *groups, *((in_features, rank) if transposed else (rank, in_features)))
    )
    partials = (
        result if config.split == 1 else builder.empty(result, (config.split, *result.shape), torch.float32)
    )
    rank_blocks = cdiv(interleaved_columns(len(a), rank), config.block_size_n)
    blocks = rank_blocks * cdiv(in_features, config.block_size_k)
    if batch.top_k and batch.experts == 1:
        batch = by_slot(builder, batch)
    builder.launch(
        weight_gradient_kernel, batch.num_slots * batch.experts * config.split * blocks,
        Gradient(partials, *map(bundles.constant, (len(a), rank, in_features, transposed))),
        dropout.matrix(x, batch), builder.contiguous(hidden), bundles.routing(batch),
        batch.rows, batch.num_slots, bundles.kernel_config(config), rank_blocks, config=config,
    )  # fmt: skip
    return result if partials is result else prepare_sum(builder, partials, result)
