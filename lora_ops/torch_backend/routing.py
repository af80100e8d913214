"""Builds a routing, and reads it back by rows or as batches of equal tiles, without looking at its values."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fake_impls import layout
from lora_ops.core.arithmetic import cdiv
from lora_ops.core.operands import Batch

# Gathered weights and activations are held for one batch of tiles at a time, of about this size.
_BATCH_ELEMENTS = 1 << 20
# Up to here, a copy of the weights for each row costs less than the calls that gather rows into tiles.
_FEW_ROWS = 32


def route(slots: Tensor, num_slots: int) -> Tensor:
    routing = slots.new_zeros(layout.length(len(slots), num_slots), dtype=torch.int32)
    groups = torch.where(_is_within(slots, num_slots), slots.long(), num_slots)
    _fill(routing, groups, num_slots, 1, has_experts=False)
    routing[len(routing) - len(slots) :] = groups
    routing[-len(slots) - 1] = routing.new_zeros(num_slots + 1).index_fill_(0, groups, 1)[:-1].sum()
    return routing


def route_moe(
    slots: Tensor, topk_ids: Tensor, num_slots: int, num_experts: int, expert_map: Tensor | None = None
) -> Tensor:
    routing = slots.new_zeros(layout.moe_shape(len(slots), topk_ids.shape[1], num_slots), dtype=torch.int32)
    slots, experts = slots.long()[:, None], local_experts(topk_ids, num_experts, expert_map)
    has_adapter = _is_within(slots, num_slots) & (experts >= 0)
    groups = torch.where(has_adapter, experts * num_slots + slots, num_experts * num_slots)
    _fill(routing.view(-1), groups.flatten(), num_slots, num_experts, has_experts=True)
    return routing


def local_experts(topk_ids: Tensor, num_experts: int, expert_map: Tensor | None) -> Tensor:
    """Maps each pair to its local expert, or to -1 if it has none."""
    experts = topk_ids.long()
    if expert_map is not None:
        known = torch.where(_is_within(experts, len(expert_map)), experts, len(expert_map))
        experts = F.pad(expert_map.long(), (0, 1), value=-1)[known]
    return torch.where(_is_within(experts, num_experts), experts, -1)


def _is_within(ids: Tensor, count: int) -> Tensor:
    return (ids >= 0) & (ids < count)


def _fill(routing: Tensor, groups: Tensor, num_slots: int, num_experts: int, has_experts: bool) -> None:
    """Writes the order and the tables. A row's group is expert * L + slot, or E * L with no adapter."""
    rows = len(groups)
    if rows == 0:
        return
    groups, routing[:rows] = groups.sort(stable=True)
    place = torch.arange(rows, device=groups.device)
    index, stop = place - torch.searchsorted(groups, groups), torch.searchsorted(groups, groups, right=True)
    slots = torch.where(groups < num_experts * num_slots, groups % num_slots, -1)
    experts = groups // num_slots % num_experts
    for height in layout.TILE_HEIGHTS:
        start, capacity = layout.table(rows, num_slots, height, has_experts)
        opened = (index % height == 0).cumsum(0)
        first = torch.searchsorted(opened, torch.arange(1, capacity + 1, device=groups.device))
        entries = torch.stack([place, layout.tag((stop - place).clamp(max=height), slots, experts)], 1)
        routing[start : start + capacity * layout.ENTRY_WORDS] = F.pad(entries, (0, 0, 0, 1))[first].flatten()


class RowSlots(NamedTuple):
    """A dense batch row by row, for work that needs no tiles."""

    slots: Tensor  # [T]: safe to index with, even where the row has no adapter
    in_rank: Tensor  # bool [T, 1, R]


def _slots_of(batch: Batch) -> Tensor:
    """Views each row's slot, at the end of a dense routing."""
    if batch.routing.dim() == 1:
        return batch.routing[-batch.rows :]
    places = batch.rows if batch.capacity is None else batch.capacity
    return batch.routing.view(-1).narrow(0, layout.length(places, batch.num_slots) - places, batch.rows)


def row_slots(batch: Batch, rank: int) -> RowSlots:
    """Reads a dense batch row by row.

    A decode step runs this in every layer, so every PyTorch call counts.
    """
    slots = _slots_of(batch)
    safe_slots = slots.clamp(0, batch.num_slots - 1)
    ranks = (slots == safe_slots) * (rank if batch.ranks is None else batch.ranks.index_select(0, safe_slots))
    return RowSlots(safe_slots, torch.arange(rank, device=slots.device) < ranks.view(-1, 1, 1))


def few_rows(batch: Batch, rank: int, features: int) -> RowSlots | None:
    """Reads the batch row by row if a copy of the weights for each row is cheap. L must not decide that."""
    if batch.dropout is not None or batch.is_weighted:
        return None
    if batch.top_k or not 0 < batch.rows <= _FEW_ROWS or batch.rows * rank * features > _BATCH_ELEMENTS:
        return None
    return row_slots(batch, rank)


class TileBatch(NamedTuple):
    slots: Tensor  # [tiles]: safe to index with, even where the tile has no adapter
    experts: Tensor  # [tiles]: likewise
    in_rank: Tensor  # bool [tiles, R]
    sources: Tensor  # [tiles, height]: the rows to read; padding reads some valid row
    targets: Tensor  # [tiles * height]: the rows to write; T for padding and for rows with no adapter

    def of(self, matrix: Tensor) -> Tensor:
        """Copies each tile's matrix out of a slice of A or B."""
        if matrix.dim() == 3:
            return matrix.index_select(0, self.slots)
        return matrix[self.slots, self.experts % matrix.shape[1]]


def tile_batches(batch: Batch, rank: int, features: int) -> Iterator[TileBatch]:
    """Yields every tile that could have an adapter, for a matmul with so many input or output features.

    All batches have one shape, so BLAS sums a row in the same order whichever batch it falls in.
    """
    rows, num_slots, routing = batch.rows, batch.num_slots, batch.routing.view(-1)
    if batch.capacity is not None:
        routing = route(_slots_of(batch), num_slots)
    # Weights that all experts share do not say into how many groups the routing has sorted the rows.
    groups = rows if batch.top_k and batch.experts == 1 else num_slots * batch.experts
    # Each group may end in a nearly empty tile, so tiles grow only as far as that stays a small share.
    height = max((h for h in layout.TILE_HEIGHTS if 4 * h * groups <= rows), default=layout.TILE_HEIGHTS[0])
    tiles = layout.most_tiles(rows, groups, height)
    batches = min(tiles, max(1, cdiv(tiles * (height + rank) * features, _BATCH_ELEMENTS)))
    per_batch = cdiv(tiles, batches)
    entries = (
        routing[layout.table(rows, num_slots, height, batch.top_k > 0)[0] :][: tiles * layout.ENTRY_WORDS]
        .view(tiles, -1)
        .long()
    )
    start, tag = F.pad(entries, (0, 0, 0, -tiles % per_batch)).unbind(1)
    count, slot, expert = layout.untag(tag)

    safe_slot = slot.clamp(0, num_slots - 1)
    has_adapter = (slot == safe_slot) & ((expert < batch.experts) | (batch.experts == 1))
    tile_rank = torch.where(has_adapter, rank if batch.ranks is None else batch.ranks[safe_slot], 0)
    in_rank = torch.arange(rank, device=routing.device) < tile_rank[:, None]
    index = torch.arange(height, device=routing.device)
    sources = routing[(start[:, None] + index).clamp(0, rows - 1)].long().clamp(0, rows - 1)
    targets = torch.where((index < count[:, None]) & in_rank[:, :1], sources, rows)
    for first in range(0, len(slot), per_batch):
        part = slice(first, first + per_batch)
        yield TileBatch(safe_slot[part], expert[part], in_rank[part], sources[part], targets[part].flatten())
