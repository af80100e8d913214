"""The sum over the slices of hidden @ A, for tiles of rows that share an adapter: the gradient of x.

Expand puts its slices side by side, so it would pass over x's gradient once for each. Here the slices' ranks
are interleaved as in shrink and summed as one, and the result is written once.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_ops.kernels import device
from lora_ops.kernels.calls import call_of
from lora_ops.kernels.factors import is_aligned, strides_of
from lora_ops.kernels.launch import launch
from lora_ops.kernels.schedule import UNSPECIALIZED, in_runs, load_owner, load_rows, load_tile, make_schedule
from lora_ops.kernels.shrink import columns_of_a, interleaved
from lora_ops.ops.batch import Batch, batch_of
from lora_ops.tuning import backward_heuristics
from lora_ops.tuning.arithmetic import cdiv
from lora_ops.tuning.configs import RANK_RUN, Config, Op

_RANK_RUN = tl.constexpr(RANK_RUN)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def input_gradient_kernel(
    result: tl.tensor,
    hidden: tl.tensor,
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
    A_STRIDES: tl.constexpr,
    A_ALIGNED: tl.constexpr,
    SLOT_STRIDES: tl.constexpr,
    BLOCK_SIZE_M: tl.constexpr,
    BLOCK_SIZE_N: tl.constexpr,
    BLOCK_SIZE_K: tl.constexpr,
) -> None:
    """The block sizes are named as in shrink: M rows, N ranks over all slices, and K inputs."""
    SLICES: tl.constexpr = len(a)
    BLOCKS: tl.constexpr = (INPUTS + BLOCK_SIZE_K - 1) // BLOCK_SIZE_K
    tile = tl.program_id(0) // BLOCKS
    k = tl.program_id(0) % BLOCKS * BLOCK_SIZE_K + tl.arange(0, BLOCK_SIZE_K)

    owner, start, count = load_tile(routing + table, tile, capacity, True)
    while count > 0:
        row, is_row = load_rows(routing, start, count, rows, BLOCK_SIZE_M)
        group, scale, rank = load_owner(owner, scaling, ranks, num_slots, EXPERTS, RANK, SLOT_STRIDES)
        tile += lanes
        owner, start, count = load_tile(routing + table, tile, capacity, True)

        total = tl.zeros((BLOCK_SIZE_M, BLOCK_SIZE_K), tl.float32)
        for step in range(tl.cdiv(tl.cdiv(rank, _RANK_RUN) * (_RANK_RUN * SLICES), BLOCK_SIZE_N)):
            part, r, _ = interleaved(step * BLOCK_SIZE_N, SLICES, BLOCK_SIZE_N)
            a_rows, a_strides = columns_of_a(a, group, part, r, A_STRIDES, A_ALIGNED)
            a_mask = (r < rank)[:, None] & (k < INPUTS)[None, :]
            a_tile = tl.load(a_rows[:, None] + k[None, :] * a_strides[:, None], mask=a_mask, other=0.0)
            hidden_columns = hidden + part * rows.to(tl.int64) * RANK + r
            hidden_mask = is_row[:, None] & in_runs(r, rank, RANK)[None, :]
            hidden_tile = tl.load(hidden_columns[None, :] + row[:, None] * RANK, mask=hidden_mask, other=0.0)
            if ranks is not None:
                hidden_tile = tl.where(r[None, :] < rank, hidden_tile, tl.zeros_like(hidden_tile))
            total = tl.dot(hidden_tile, a_tile, total, input_precision="ieee")
        # Even without scaling this multiplies, for the reason given in `product`.
        total *= tl.where(rank > 0, scale, 0.0)
        tl.store(
            result + row[:, None] * INPUTS + k[None, :], total, mask=is_row[:, None] & (k < INPUTS)[None, :]
        )


def launch_input_gradient(
    result: Tensor, hidden: Tensor, a: Sequence[Tensor], batch: Batch, tiles: Config
) -> None:
    """result and hidden are contiguous."""
    rank, inputs = a[0].shape[-2:]
    blocks = cdiv(inputs, tiles.block_size_k)
    schedule = make_schedule(batch, tiles, blocks)
    launch(
        input_gradient_kernel, schedule.lanes * blocks, result, hidden, tuple(a),
        batch.routing, batch.scaling, batch.ranks, *schedule,
        INPUTS=inputs, RANK=rank, EXPERTS=batch.experts,
        A_STRIDES=strides_of(a), A_ALIGNED=is_aligned(a), SLOT_STRIDES=batch.slot_strides(),
        BLOCK_SIZE_M=tiles.block_size_m, BLOCK_SIZE_N=tiles.block_size_n, BLOCK_SIZE_K=tiles.block_size_k,
        num_warps=tiles.num_warps, num_stages=tiles.num_stages, **device.register_limit(tiles.registers),
    )  # fmt: skip


def _input_gradient(
    hidden: Tensor, a: list[Tensor], routing: Tensor, scaling: Tensor | None, ranks: Tensor | None
) -> Tensor:
    result = hidden.new_empty((*hidden.shape[1:-1], a[0].shape[-1]))
    if result.numel() == 0:
        return result
    batch = batch_of(routing, a, scaling, ranks)
    shape = call_of(Op.SHRINK, batch, result, a, []).shape.rounded()
    with torch.cuda.device_of(result):
        tiles = backward_heuristics.inputs(shape, device.target_of(result.device))
        launch_input_gradient(result, hidden.contiguous(), a, batch, tiles)
    return result
