"""Finds all the rows of one group in a routing, for sums over rows."""

import triton
import triton.language as tl
from torch import Tensor

from fake_impls import layout
from lora_ops.core.configs import Config
from lora_ops.core.operands import Batch
from lora_ops.kernels import bundles
from lora_ops.kernels.bundles import Routing
from lora_ops.kernels.launcher import LauncherBuilder
from lora_ops.kernels.routing.dense import prepare_route
from lora_ops.kernels.routing.tiles import (
    UNSPECIALIZED,
    Table,
    load_adapter,
    load_rows,
    load_tile,
    open_table,
    tile_stride_of,
)

# The tallest tiles have the shortest table.
HEIGHT = tl.constexpr(layout.TILE_HEIGHTS[-1])
_PROBES = tl.constexpr(128)


@triton.jit
def _tiles_before(routing: Routing, table: Table, group: tl.tensor) -> tl.tensor:
    """Counts the tiles of lower groups.

    Each round of the search cuts the table in _PROBES, so few are needed.
    """
    low, size = 0, table.length
    while size > 0:
        step, high = tl.cdiv(size, _PROBES), low + size
        probes = low + (tl.arange(0, _PROBES) + 1) * step - 1
        other, _, count = load_tile(routing, table, tl.where(probes < high, probes, table.length), False)
        low += step * tl.sum(((count > 0) & (other < group)).to(tl.int32))
        size = tl.minimum(step - 1, high - low)
    return low


@triton.jit
def places_of(routing: Routing, table: Table, group: tl.tensor) -> tl.tuple:
    """Finds where a group's rows start and stop in the routing's order."""
    first, after = _tiles_before(routing, table, group), _tiles_before(routing, table, group + 1)
    _, start, _ = load_tile(routing, table, tl.where(first < after, first, table.length), False)
    _, last, count = load_tile(routing, table, tl.where(first < after, after - 1, table.length), False)
    start = tl.minimum(tl.maximum(start, 0), table.places)
    return start, tl.minimum(tl.maximum(last + count, start), table.places)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def slots_kernel(
    slots: tl.tensor, routing: Routing, rows: tl.tensor, num_slots: tl.tensor, tile_stride: tl.tensor
) -> None:
    table, tile = open_table(routing, rows, num_slots, HEIGHT), tl.program_id(0)
    group, start, count = load_tile(routing, table, tile, False)
    while count > 0:
        row, is_row = load_rows(table, start, count, HEIGHT)
        adapter, _, _ = load_adapter(routing, table, group, 1)
        tl.store(slots + row, adapter[0], mask=is_row)
        tile += tile_stride
        group, start, count = load_tile(routing, table, tile, False)


def by_slot(builder: LauncherBuilder, batch: Batch) -> Batch:
    """Routes a batch's (token, expert) pairs again as dense rows, so that each slot's are together."""
    slots = builder.empty(batch.routing, (batch.rows,))
    builder.call(Tensor.fill_, slots, -1)
    config = Config(block_size_m=HEIGHT.value, num_warps=4, programs=1024)
    tile_stride = tile_stride_of(batch, config, 1)
    routing = bundles.routing(batch._replace(ranks=None), is_scaled=False)
    builder.launch(
        slots_kernel, tile_stride, slots, routing, batch.rows, batch.num_slots, tile_stride, config=config
    )
    return batch._replace(routing=prepare_route(builder, slots, batch.num_slots), top_k=0)
