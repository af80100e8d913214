"""hidden = the columns of A that the tokens name, for tiles of rows that share an adapter.

Where A is a view of [L, V, R] storage, a token's ranks are adjacent and are read in vectors.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_ops.kernels.factors import strides_of
from lora_ops.kernels.launch import launch
from lora_ops.kernels.schedule import UNSPECIALIZED, in_runs, load_owner, load_rows, load_tile, make_schedule
from lora_ops.ops.batch import batch_of
from lora_ops.tuning import heuristics
from lora_ops.tuning.arithmetic import cdiv


@triton.jit(do_not_specialize=UNSPECIALIZED)
def embedding_kernel(
    hidden: tl.tensor,
    token_ids: tl.tensor,
    id_stride: tl.tensor,
    a: tl.tuple,
    routing: tl.tensor,
    scaling: tl.tensor,
    ranks: tl.tensor,
    rows: tl.tensor,
    num_slots: tl.tensor,
    table: tl.tensor,
    capacity: tl.tensor,
    lanes: tl.tensor,
    VOCABULARY: tl.constexpr,
    RANK: tl.constexpr,
    A_STRIDES: tl.constexpr,
    SLOT_STRIDES: tl.constexpr,
    BLOCK_SIZE_M: tl.constexpr,
    BLOCK_SIZE_N: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    tile = tl.program_id(0) // BLOCKS
    r = tl.program_id(0) % BLOCKS * BLOCK_SIZE_N + tl.arange(0, BLOCK_SIZE_N)
    owner, start, count = load_tile(routing + table, tile, capacity, True)
    while count > 0:
        row, is_row = load_rows(routing, start, count, rows, BLOCK_SIZE_M)
        group, scale, rank = load_owner(owner, scaling, ranks, num_slots, 1, RANK, SLOT_STRIDES)
        tile += lanes
        owner, start, count = load_tile(routing + table, tile, capacity, True)

        token = tl.load(token_ids + row * id_stride, mask=is_row, other=-1).to(tl.int64)
        is_token = ((token >= 0) & (token < VOCABULARY))[:, None]
        for part in tl.static_range(len(a)):
            columns = a[part] + group[0].to(tl.int64) * A_STRIDES[part][0] + token * A_STRIDES[part][3]
            pointers = columns[:, None] + r[None, :].to(tl.int64) * A_STRIDES[part][2]
            values = tl.load(pointers, mask=is_token & in_runs(r, rank, RANK)[None, :], other=0.0)
            tl.store(
                hidden + (part * rows.to(tl.int64) + row)[:, None] * RANK + r[None, :],
                tl.where(is_token & (r < rank)[None, :], values.to(tl.float32) * scale, 0.0),
                mask=is_row[:, None] & (r < RANK)[None, :],
            )


def shrink_embedding(
    token_ids: Tensor,
    a: list[Tensor],
    routing: Tensor,
    scaling: Tensor | None = None,
    ranks: Tensor | None = None,
) -> Tensor:
    batch, (rank, vocabulary) = batch_of(routing, a, scaling, ranks), a[0].shape[1:]
    hidden = token_ids.new_empty((len(a), batch.rows, rank), dtype=torch.float32)
    if batch.rows == 0:
        return hidden
    token_ids, tiles = token_ids.reshape(-1), heuristics.embedding(rank)
    blocks = cdiv(rank, tiles.block_size_n)
    schedule = make_schedule(batch, tiles, blocks)
    with torch.cuda.device_of(hidden):
        launch(
            embedding_kernel, schedule.lanes * blocks, hidden, token_ids, token_ids.stride(0), tuple(a),
            batch.routing, scaling, ranks, *schedule,
            VOCABULARY=vocabulary, RANK=rank, A_STRIDES=strides_of(a), SLOT_STRIDES=batch.slot_strides(),
            BLOCK_SIZE_M=tiles.block_size_m, BLOCK_SIZE_N=tiles.block_size_n, BLOCKS=blocks,
            num_warps=tiles.num_warps,
        )  # fmt: skip
    return hidden
