"""hidden.T @ x over the rows of each group: the gradient of A, and with other operands that of B.

A program owns a block of one group's result, and takes the group's rows in order. So there are no atomics,
no group's bits depend on another's rows, and an absent group gets its zeros like any other result.
The slices' ranks are interleaved as in shrink, so x is read once for all of them.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_ops.kernels import device
from lora_ops.kernels.backward import groups
from lora_ops.kernels.backward.groups import places_of
from lora_ops.kernels.calls import call_of
from lora_ops.kernels.launch import launch
from lora_ops.kernels.schedule import load_owner, load_rows, owner_of
from lora_ops.kernels.shrink import interleaved
from lora_ops.ops.batch import Batch, batch_of
from lora_ops.ops.views import as_rows
from lora_ops.tuning import backward_heuristics, heuristics
from lora_ops.tuning.arithmetic import cdiv
from lora_ops.tuning.configs import Config, Op


@triton.jit
def _add_product(total: tl.tensor, x_tile: tl.tensor, hidden_tile: tl.tensor) -> tl.tensor:
    """x takes the tall side of the matrix instruction. Steps in float32 are summed apart, as in shrink."""
    if total.dtype == tl.float64:
        return total + tl.dot(tl.trans(x_tile), hidden_tile, input_precision="ieee").to(tl.float64)
    else:
        return tl.dot(tl.trans(x_tile), hidden_tile, total)


@triton.jit(do_not_specialize=["rows", "num_slots", "table", "capacity"])
def factor_gradient_kernel(
    result: tl.tensor,
    x: tl.tensor,
    x_strides: tl.tuple,
    hidden: tl.tensor,
    routing: tl.tensor,
    scaling: tl.tensor,
    ranks: tl.tensor,
    rows: tl.tensor,
    num_slots: tl.tensor,
    table: tl.tensor,
    capacity: tl.tensor,
    INPUTS: tl.constexpr,
    RANK: tl.constexpr,
    SLICES: tl.constexpr,
    EXPERTS: tl.constexpr,
    FAN_OUT: tl.constexpr,
    SLOT_STRIDES: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BLOCK_SIZE_M: tl.constexpr,
    BLOCK_SIZE_N: tl.constexpr,
    BLOCK_SIZE_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    BLOCKS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """The block sizes are named as in shrink: M rows, N ranks over all slices, and K inputs."""
    INPUT_BLOCKS: tl.constexpr = (INPUTS + BLOCK_SIZE_K - 1) // BLOCK_SIZE_K
    program = tl.program_id(0)
    first_column, first_input = (
        program % BLOCKS * BLOCK_SIZE_N,
        program // BLOCKS % INPUT_BLOCKS * BLOCK_SIZE_K,
    )
    plane, group = program // (BLOCKS * INPUT_BLOCKS) % SPLIT, program // (BLOCKS * INPUT_BLOCKS * SPLIT)
    part, r, lowest_rank = interleaved(first_column, SLICES, BLOCK_SIZE_N)
    k = first_input + tl.arange(0, BLOCK_SIZE_K)

    owner = owner_of(group // EXPERTS, group % EXPERTS)
    _, scale, rank = load_owner(owner, scaling, ranks, num_slots, EXPERTS, RANK, SLOT_STRIDES)
    start, stop = places_of(routing + table, capacity, owner, rows)
    share = tl.cdiv(tl.where(lowest_rank < rank, stop - start, 0), SPLIT * BLOCK_SIZE_M) * BLOCK_SIZE_M
    start += plane * share
    stop = tl.minimum(stop, start + share)

    IS_FLOAT32: tl.constexpr = hidden.dtype.element_ty == tl.float32
    total = tl.zeros((BLOCK_SIZE_K, BLOCK_SIZE_N), tl.float64 if IS_FLOAT32 else tl.float32)
    hidden_columns = hidden + part * rows.to(tl.int64) * RANK + r
    for place in tl.range(start, stop, BLOCK_SIZE_M, num_stages=NUM_STAGES):
        row, is_row = load_rows(routing, place, stop - place, rows, BLOCK_SIZE_M)
        x_rows = x + (row.to(tl.int32) // FAN_OUT).to(tl.int64) * x_strides[0]
        hidden_pointers = hidden_columns[None, :] + row[:, None] * RANK
        if x.dtype.element_ty.is_int():
            token = tl.load(x_rows, mask=is_row, other=-1).to(tl.int64)
            is_here = (token >= first_input) & (token < tl.minimum(first_input + BLOCK_SIZE_K, INPUTS))
            # Most steps have no token in this block of the vocabulary.
            if tl.max(is_here.to(tl.int32)) > 0:
                hidden_tile = tl.load(hidden_pointers, mask=is_here[:, None] & (r < RANK)[None, :], other=0.0)
                one_hot = tl.where(token[:, None] == k[None, :], 1.0, 0.0).to(hidden_tile.dtype)
                total = _add_product(total, one_hot, hidden_tile)
        else:
            x_pointers = x_rows[:, None] + k[None, :].to(tl.int64) * x_strides[1]
            x_tile = tl.load(x_pointers, mask=is_row[:, None] & (k < INPUTS)[None, :], other=0.0)
            hidden_tile = tl.load(hidden_pointers, mask=is_row[:, None] & (r < RANK)[None, :], other=0.0)
            total = _add_product(total, x_tile, hidden_tile)

    # An absent slot's scale may be NaN. The multiplication also does what the one in `product` does.
    total = tl.where(r[None, :] < rank, total.to(tl.float32) * tl.where(start < stop, scale, 0.0), 0.0)
    matrices = ((plane * SLICES + part) * num_slots.to(tl.int64) * EXPERTS + group) * RANK * INPUTS
    if TRANSPOSED:
        pointers = result + (matrices + r)[None, :] + k[:, None].to(tl.int64) * RANK
    else:
        pointers = result + (matrices + r.to(tl.int64) * INPUTS)[None, :] + k[:, None]
    tl.store(pointers, total, mask=(k < INPUTS)[:, None] & (r < RANK)[None, :])


def launch_factor_gradient(
    x: Tensor, hidden: Tensor, shape: tuple[int, ...], batch: Batch, tiles: Config, transposed: bool
) -> Tensor:
    """x: a matrix, or a column of token ids. hidden: contiguous. Returns the result, of that shape."""
    if batch.rows * math.prod(shape) == 0:
        return hidden.new_zeros(shape)
    slices, rank, inputs = hidden.shape[0], hidden.shape[-1], shape[-2 if transposed else -1]
    is_whole = tiles.split == 1
    planes = (
        hidden.new_empty(shape) if is_whole else hidden.new_empty((tiles.split, *shape), dtype=torch.float32)
    )
    blocks = cdiv(heuristics.interleaved_columns(slices, rank), tiles.block_size_n)
    programs = batch.num_slots * batch.experts * tiles.split * cdiv(inputs, tiles.block_size_k) * blocks
    launch(
        factor_gradient_kernel, programs, planes, x, x.stride(), hidden, batch.routing,
        batch.scaling, batch.ranks, batch.rows, batch.num_slots, *batch.table(groups.HEIGHT),
        INPUTS=inputs, RANK=rank, SLICES=slices, EXPERTS=batch.experts, FAN_OUT=batch.rows // x.shape[0],
        SLOT_STRIDES=batch.slot_strides(), TRANSPOSED=transposed,
        BLOCK_SIZE_M=tiles.block_size_m, BLOCK_SIZE_N=tiles.block_size_n, BLOCK_SIZE_K=tiles.block_size_k,
        NUM_STAGES=tiles.num_stages, BLOCKS=blocks, SPLIT=tiles.split,
        num_warps=tiles.num_warps, num_stages=tiles.num_stages,
    )  # fmt: skip
    return planes if is_whole else planes.sum(0).to(hidden.dtype)


def _factor_gradient(
    x: Tensor,
    hidden: Tensor,
    a: list[Tensor],
    routing: Tensor,
    scaling: Tensor | None,
    ranks: Tensor | None,
    transposed: bool,
) -> Tensor:
    batch, shape = batch_of(routing, a, scaling, ranks), (len(a), *(a[0].mT if transposed else a[0]).shape)
    if batch.rows * a[0].numel() == 0:
        return hidden.new_zeros(shape)
    with torch.cuda.device_of(hidden):
        if x.is_floating_point():
            layer = call_of(Op.SHRINK, batch, x, a, []).shape.rounded()
            x, tiles = as_rows(x), backward_heuristics.factor(layer, device.target_of(x.device))
        else:
            x, tiles = x.reshape(-1, 1), backward_heuristics.embedding(hidden.itemsize)
        if batch.top_k and batch.experts == 1:
            batch = groups.by_slot(batch)
        return launch_factor_gradient(x, hidden.contiguous(), shape, batch, tiles, transposed)
