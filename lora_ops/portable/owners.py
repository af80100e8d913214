"""Reads a dense routing back as each row's adapter, for work that needs no tiles."""

import torch
from torch import Tensor

from fake_impls import layout
from lora_ops.batch import Batch


def owners_of(batch: Batch, rank: int) -> tuple[Tensor, Tensor]:
    """Each row's slot, safe to index with, and bool [T, R]: the ranks that it uses. T is not 0."""
    routing, rows = batch.routing, batch.rows
    first, capacity = batch.table(layout.TILE_HEIGHTS[-1])
    count, slot, _ = layout.untag(routing[first + 1 :: layout.ENTRY_WORDS][:capacity].long())
    tile = torch.searchsorted(count.cumsum(0), torch.arange(rows, device=routing.device), right=True)
    slots = slot.new_full((rows,), -1)
    slots[routing[:rows].long().clamp(0, rows - 1)] = slot[tile.clamp(max=capacity - 1)]
    safe_slots = slots.clamp(0, batch.num_slots - 1)
    ranks = torch.where(slots == safe_slots, rank if batch.ranks is None else batch.ranks[safe_slots], 0)
    return safe_slots, torch.arange(rank, device=routing.device) < ranks[:, None]
