"""Shrink and expand in one launch: a program takes a tile through one slice, with hidden in registers.

It streams A and then B without a pause for the rest of the GPU, which pays once there are enough
tiles to keep every multiprocessor busy.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from lora_ops.kernels import device
from lora_ops.kernels.expand import load_b, row_scales, slice_of_b
from lora_ops.kernels.factors import is_aligned, strides_of
from lora_ops.kernels.launch import launch
from lora_ops.kernels.schedule import UNSPECIALIZED, load_owner, load_rows, load_tile, make_schedule
from lora_ops.kernels.shrink import columns_of_a, product
from lora_ops.ops.batch import Batch
from lora_ops.tuning.arithmetic import power_of_two
from lora_ops.tuning.configs import MOST_CHAINED_RANK, Config


@triton.jit(do_not_specialize=UNSPECIALIZED)
def chain_kernel(
    y: tl.tensor,
    y_strides: tl.tuple,
    x: tl.tensor,
    x_strides: tl.tuple,
    a: tl.tuple,
    b: tl.tuple,
    kept: tl.tensor,
    routing: tl.tensor,
    scaling: tl.tensor,
    ranks: tl.tensor,
    row_weights: tl.tensor,
    rows: tl.tensor,
    num_slots: tl.tensor,
    table: tl.tensor,
    capacity: tl.tensor,
    lanes: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTHS: tl.constexpr,
    RANK: tl.constexpr,
    EXPERTS: tl.constexpr,
    FAN_OUT: tl.constexpr,
    A_STRIDES: tl.constexpr,
    A_ALIGNED: tl.constexpr,
    B_STRIDES: tl.constexpr,
    SLOT_STRIDES: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_SIZE_M: tl.constexpr,
    BLOCK_SIZE_N: tl.constexpr,
    BLOCK_SIZE_K: tl.constexpr,
    BLOCK_SIZE_R: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    SLICES: tl.constexpr = len(a)
    STEPS: tl.constexpr = (INPUTS + BLOCK_SIZE_K - 1) // BLOCK_SIZE_K
    program, r = tl.program_id(0), tl.arange(0, BLOCK_SIZE_R)
    tile, part, share = program // (SLICES * SPLIT), program // SPLIT % SLICES, program % SPLIT

    owner, start, count = load_tile(routing + table, tile, capacity, not ADD)
    while count > 0:
        row, is_row = load_rows(routing, start, count, rows, BLOCK_SIZE_M)
        group, scale, rank = load_owner(owner, scaling, ranks, num_slots, EXPERTS, RANK, SLOT_STRIDES)
        scales = row_scales(scale, row_weights, row, is_row & (rank > 0))
        tile += lanes
        owner, start, count = load_tile(routing + table, tile, capacity, not ADD)

        a_rows, a_strides = columns_of_a(a, group, tl.broadcast_to(part, r.shape), r, A_STRIDES, A_ALIGNED)
        x_rows = x + (row.to(tl.int32) // FAN_OUT).to(tl.int64) * x_strides[0]
        hidden = product(
            x_rows, x_strides[1], is_row, a_rows, a_strides, r < rank,
            0, tl.where(rank > 0, STEPS, 0), INPUTS, BLOCK_SIZE_K, NUM_STAGES,
        )  # fmt: skip
        hidden = tl.where(r[None, :] < rank, hidden, 0.0).to(x.dtype.element_ty)
        if kept is not None:
            pointers = kept + (part * rows.to(tl.int64) + row)[:, None] * RANK + r[None, :]
            tl.store(pointers, hidden, mask=is_row[:, None] & (r < RANK)[None, :] & (share == 0))

        matrix, column_stride, rank_stride, offset, width = slice_of_b(b, group, part, WIDTHS, B_STRIDES)
        blocks = tl.cdiv(width, BLOCK_SIZE_N)
        if ADD:
            blocks = tl.where(rank > 0, blocks, 0)
        n = tl.arange(0, BLOCK_SIZE_N)
        b_columns = matrix + n * column_stride
        y_tile = y + row[:, None] * y_strides[0] + (offset + n)[None, :].to(tl.int64) * y_strides[1]
        for block in tl.range(share * blocks // SPLIT, (share + 1) * blocks // SPLIT, num_stages=NUM_STAGES):
            first = tl.cast(block * BLOCK_SIZE_N, tl.int64)
            is_column = block * BLOCK_SIZE_N + n < width
            b_tile = load_b(
                b_columns + first * column_stride, rank_stride, is_column, r, rank, RANK, ranks is not None
            )
            y_pointers, mask = y_tile + first * y_strides[1], is_row[:, None] & is_column[None, :]
            base = tl.load(y_pointers, mask=mask).to(tl.float32) if ADD else 0.0
            delta = tl.dot(hidden, b_tile, input_precision="ieee")
            tl.store(y_pointers, tl.fma(delta, scales, base), mask=mask)


def launch_chain(
    y: Tensor,
    x: Tensor,
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    batch: Batch,
    tiles: Config,
    add: bool,
    kept: bool = False,
) -> Tensor | None:
    """`tiles.split` programs share a slice's columns, and each shrinks for itself. y must not overlap x.

    Hidden leaves the registers only if it is `kept`, and is then returned as one plane, [1, S, rows, R].
    """
    (rank, inputs), columns = a[0].shape[-2:], len(a) * tiles.split
    hidden = x.new_zeros((1, len(a), batch.rows, rank)) if kept else None
    schedule = make_schedule(batch, tiles, columns)
    launch(
        chain_kernel, schedule.lanes * columns, y, y.stride(), x, x.stride(), tuple(a), tuple(b), hidden,
        batch.routing, batch.scaling, batch.ranks, batch.row_weights, *schedule,
        INPUTS=inputs, WIDTHS=tuple(factor.shape[-2] for factor in b), RANK=rank,
        EXPERTS=batch.experts, FAN_OUT=batch.rows // x.shape[0],
        A_STRIDES=strides_of(a), A_ALIGNED=is_aligned(a), B_STRIDES=strides_of(b),
        SLOT_STRIDES=batch.slot_strides(), ADD=add,
        BLOCK_SIZE_M=tiles.block_size_m, BLOCK_SIZE_N=tiles.block_size_n, BLOCK_SIZE_K=tiles.block_size_k,
        BLOCK_SIZE_R=power_of_two(rank, 16, MOST_CHAINED_RANK),
        NUM_STAGES=tiles.num_stages, SPLIT=tiles.split,
        num_warps=tiles.num_warps, num_stages=tiles.num_stages, **device.register_limit(tiles.registers),
    )  # fmt: skip
    return hidden
