"""Finds all the rows of one group in a routing, for sums over rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fake_impls import layout
from lora_ops.kernels.launch import launch
from lora_ops.kernels.route.dense import route
from lora_ops.kernels.schedule import UNSPECIALIZED, load_owner, load_rows, load_tile, make_schedule
from lora_ops.ops.batch import Batch
from lora_ops.tuning.configs import Config

# The tallest tiles have the shortest table.
HEIGHT = layout.TILE_HEIGHTS[-1]
_PROBES = tl.constexpr(128)


@triton.jit
def _tiles_before(entries: tl.tensor, capacity: tl.tensor, owner: tl.tensor) -> tl.tensor:
    """A table is sorted by owner. Each round of this search cuts it in _PROBES, so few wait for memory."""
    low, size = 0, capacity
    while size > 0:
        step, high = tl.cdiv(size, _PROBES), low + size
        other, _, count = load_tile(entries, low + (tl.arange(0, _PROBES) + 1) * step - 1, high, False)
        low += step * tl.sum(((count > 0) & (other < owner)).to(tl.int32))
        size = tl.minimum(step - 1, high - low)
    return low


@triton.jit
def places_of(entries: tl.tensor, capacity: tl.tensor, owner: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """Where an owner's rows start and stop in the routing's order."""
    first, after = _tiles_before(entries, capacity, owner), _tiles_before(entries, capacity, owner + 1)
    _, start, _ = load_tile(entries, first, after, False)
    _, last, count = load_tile(entries, tl.maximum(after - 1, first), after, False)
    start = tl.minimum(tl.maximum(start, 0), rows)
    return start, tl.minimum(tl.maximum(last + count, start), rows)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def slots_kernel(
    slots: tl.tensor,
    routing: tl.tensor,
    rows: tl.tensor,
    num_slots: tl.tensor,
    table: tl.tensor,
    capacity: tl.tensor,
    lanes: tl.tensor,
    BLOCK_SIZE_M: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    owner, start, count = load_tile(routing + table, tile, capacity, False)
    while count > 0:
        row, is_row = load_rows(routing, start, count, rows, BLOCK_SIZE_M)
        group, _, _ = load_owner(owner, None, None, num_slots, 1, 1, (1, 1))
        tl.store(slots + row, group[0], mask=is_row)
        tile += lanes
        owner, start, count = load_tile(routing + table, tile, capacity, False)


def by_slot(batch: Batch) -> Batch:
    """The pairs of a batch with experts as the rows of a dense one, where each slot's are together."""
    slots: Tensor = torch.full((batch.rows,), -1, dtype=torch.int32, device=batch.routing.device)
    schedule = make_schedule(batch, Config(block_size_m=HEIGHT, programs=1024), 1)
    launch(slots_kernel, schedule.lanes, slots, batch.routing, *schedule, BLOCK_SIZE_M=HEIGHT)
    return batch._replace(routing=route(slots, batch.num_slots), top_k=0)
