"""Builds a routing, and reads it back as batches of equal tiles, without looking at its values."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fake_impls import layout

# Gathered weights and activations are held for one batch of tiles at a time, of about this size.
_BATCH_ELEMENTS = 1 << 20


def route(slots: Tensor, num_slots: int) -> Tensor:
    rows, device = len(slots), slots.device
    groups = torch.where((slots >= 0) & (slots < num_slots), slots, num_slots).long()
    groups, order = groups.sort(stable=True)
    bounds = torch.searchsorted(groups, torch.arange(num_slots + 2, device=device))
    starts, stops = bounds[:-1], bounds[1:]
    routing = slots.new_zeros(layout.length(rows, num_slots), dtype=torch.int32)
    routing[:rows] = order
    for height in layout.TILE_HEIGHTS:
        table = _table(routing, rows, num_slots, height)
        counts = (stops - starts + height - 1) // height
        ends = counts.cumsum(0)
        tile = torch.arange(len(table), device=device)
        group = torch.searchsorted(ends, tile, right=True).clamp(max=num_slots)
        start = starts[group] + (tile - (ends - counts)[group]) * height
        stop = torch.minimum(start + height, stops[group])
        entries = torch.stack([torch.where(group < num_slots, group, -1), start, stop], 1)
        table.copy_(entries * (tile < ends[-1])[:, None])
    return routing


def _table(routing: Tensor, rows: int, num_slots: int, height: int) -> Tensor:
    start, capacity = (
        layout.table_start(rows, num_slots, height),
        layout.table_capacity(rows, num_slots, height),
    )
    return routing[start : start + capacity * layout.ENTRY_WORDS].view(capacity, layout.ENTRY_WORDS)


class TileBatch(NamedTuple):
    slots: Tensor  # [tiles]: safe to index with, even where the tile has no adapter
    in_rank: Tensor  # bool [tiles, R]
    sources: Tensor  # [tiles, height]: the rows to read; padding reads some valid row
    targets: Tensor  # [tiles * height]: the rows to write; T for padding and for rows with no adapter


def tile_batches(
    routing: Tensor, ranks: Tensor | None, rows: int, num_slots: int, rank: int, features: int
) -> Iterator[TileBatch]:
    """Every tile that the routing could hold, for a product with `features` inputs or outputs.

    All batches have one shape, so BLAS sums a row in the same order whichever batch it falls in.
    """
    if rows == 0:
        return
    # Each slot may end in a nearly empty tile, so tiles grow only as far as that stays a small share.
    height = max(
        (h for h in layout.TILE_HEIGHTS if 4 * h * num_slots <= rows), default=layout.TILE_HEIGHTS[0]
    )
    tiles = layout.most_tiles(rows, num_slots, height)
    batches = min(tiles, max(1, -(-tiles * (height + rank) * features // _BATCH_ELEMENTS)))
    per_batch = -(-tiles // batches)
    table = _table(routing, rows, num_slots, height)[:tiles].long()
    slot, start, stop = torch.nn.functional.pad(table, (0, 0, 0, -tiles % per_batch)).unbind(1)

    safe_slot = slot.clamp(0, num_slots - 1)
    tile_rank = torch.where(slot == safe_slot, rank if ranks is None else ranks[safe_slot], 0)
    in_rank = torch.arange(rank, device=routing.device) < tile_rank[:, None]
    places = start[:, None] + torch.arange(height, device=routing.device)
    sources = routing[places.clamp(0, rows - 1)].long().clamp(0, rows - 1)
    targets = torch.where((places < stop[:, None]) & in_rank[:, :1], sources, rows)
    for first in range(0, len(slot), per_batch):
        batch = slice(first, first + per_batch)
        yield TileBatch(safe_slot[batch], in_rank[batch], sources[batch], targets[batch].flatten())
