"""hidden = the columns of A that the tokens name, for tiles of rows that share an adapter.

Where A is a view of [L, V, R] storage, a token's ranks are adjacent and are read in vectors.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_ops.core.arithmetic import cdiv
from lora_ops.core.operands import Batch
from lora_ops.kernels import bundles
from lora_ops.kernels.bundles import KernelConfig, LoraA, Routing
from lora_ops.kernels.launcher import LauncherBuilder
from lora_ops.kernels.lora import heuristics
from lora_ops.kernels.routing.tiles import (
    UNSPECIALIZED,
    in_runs,
    load_adapter,
    load_rows,
    load_tile,
    open_table,
    tile_stride_of,
    weighted,
)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def embedding_kernel(
    hidden: tl.tensor,
    token_ids: tl.tensor,
    id_stride: tl.tensor,
    a: LoraA,
    routing: Routing,
    rows: tl.tensor,
    num_slots: tl.tensor,
    tile_stride: tl.tensor,
    config: KernelConfig,
) -> None:
    BLOCKS: tl.constexpr = (a.rank + config.block_size_n - 1) // config.block_size_n
    table, tile = open_table(routing, rows, num_slots, config.block_size_m), tl.program_id(0) // BLOCKS
    r = tl.program_id(0) % BLOCKS * config.block_size_n + tl.arange(0, config.block_size_n)
    group, start, count = load_tile(routing, table, tile, True)
    while count > 0:
        row, is_row = load_rows(table, start, count, config.block_size_m)
        adapter, scale, rank = load_adapter(routing, table, group, a.rank)
        tile += tile_stride
        group, start, count = load_tile(routing, table, tile, True)

        token = tl.load(token_ids + row // routing.blend * id_stride, mask=is_row, other=-1).to(tl.int64)
        is_token = ((token >= 0) & (token < a.in_features))[:, None]
        for s in tl.static_range(len(a.pointers)):
            columns = a.pointers[s] + adapter[0].to(tl.int64) * a.strides[s][0] + token * a.strides[s][3]
            pointers = columns[:, None] + r[None, :].to(tl.int64) * a.strides[s][2]
            values = tl.load(pointers, mask=is_token & in_runs(r, rank, a.rank)[None, :], other=0.0)
            values = weighted(values.to(tl.float32) * scale, routing, table, row, is_row)
            tl.store(
                hidden + (s * rows.to(tl.int64) + row)[:, None] * a.rank + r[None, :],
                tl.where(is_token & (r < rank)[None, :], values, 0.0),
                mask=is_row[:, None] & (r < a.rank)[None, :],
            )


def prepare_embedding(
    builder: LauncherBuilder, token_ids: Tensor, a: Sequence[Tensor], batch: Batch
) -> Tensor:
    rank = a[0].shape[1]
    hidden = builder.empty(token_ids, (len(a), batch.rows, rank), torch.float32)
    config = heuristics.embedding(rank)
    blocks = cdiv(rank, config.block_size_n)
    tile_stride = tile_stride_of(batch, config, blocks)
    builder.launch(
        embedding_kernel, tile_stride * blocks, hidden, token_ids, token_ids.stride(0), bundles.lora_a(a),
        bundles.routing(batch), batch.rows, batch.num_slots, tile_stride, bundles.kernel_config(config),
        config=config,
    )  # fmt: skip
    return hidden
