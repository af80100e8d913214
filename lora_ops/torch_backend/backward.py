"""The steps of the backward pass, as float32 matmuls over the routing's tiles."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lora_ops.core import activations
from lora_ops.core.autocast import without_autocast
from lora_ops.core.operands import Batch
from lora_ops.torch_backend.dropout import drop_
from lora_ops.torch_backend.forward import shrink
from lora_ops.torch_backend.routing import row_slots, tile_batches


def hidden_gradient(out: Tensor, d_y: Tensor, b: Tensor, batch: Batch) -> None:
    with without_autocast(d_y.device):
        out.copy_(shrink(d_y, [b.mT], batch._replace(scaling=None)))


def _accumulate(sums: Tensor, index: Tensor, terms: Tensor) -> None:
    """Adds `terms` to `sums[index]` in a fixed order. Either call would use atomics on the other's device."""
    if sums.is_cpu:
        sums.index_add_(0, index, terms)
    else:
        sums.index_put_((index,), terms, accumulate=True)


def _sums_of_rows(x: Tensor, hidden: Tensor, batch: Batch) -> Tensor:
    """Sums outer(x, hidden) over each group's rows. hidden: [rows, S, R]. Returns [L * E, K, S * R]."""
    (rows, slices, rank), in_features = hidden.shape, x.shape[1]
    sums = x.new_zeros((batch.num_slots * batch.experts, in_features, slices * rank), dtype=torch.float32)
    for tiles in tile_batches(batch, slices * rank, in_features):
        in_rank = tiles.in_rank[:, None, None, :rank]
        is_row = (tiles.targets < rows).view(*tiles.sources.shape, 1)
        x_tiles = x[tiles.sources // (rows // len(x))].float().masked_fill_(~is_row, 0)
        drop_(x_tiles, tiles.sources, tiles.slots, batch.dropout)
        hidden_tiles = hidden[tiles.sources].float().masked_fill_(~is_row[..., None], 0)
        terms = torch.bmm(x_tiles.mT, hidden_tiles.flatten(2)).unflatten(2, (slices, rank))
        if batch.scaling is not None:
            terms *= batch.scaling[tiles.slots, None, None, None]
        groups = tiles.slots * batch.experts + tiles.experts % batch.experts
        _accumulate(sums, groups, terms.masked_fill_(~in_rank, 0).flatten(2))
    return sums


def _sums_of_tokens(token_ids: Tensor, hidden: Tensor, batch: Batch, vocabulary: int) -> Tensor:
    """Sums hidden, [rows, S, R], over the rows of each slot and token. Returns [L * V, S, R]."""
    slots, in_rank = row_slots(batch, hidden.shape[-1])
    safe_ids = token_ids.clamp(0, vocabulary - 1)
    terms = hidden.float() if batch.scaling is None else hidden * batch.scaling[slots, None, None]
    is_used = in_rank[:, 0] & (token_ids == safe_ids)[:, None]
    sums = terms.new_zeros((batch.num_slots * vocabulary, *hidden.shape[1:]))
    _accumulate(sums, slots.long() * vocabulary + safe_ids, torch.where(is_used[:, None], terms, 0))
    return sums


def weight_gradient(x: Tensor, hidden: Tensor, a: Sequence[Tensor], batch: Batch, transposed: bool) -> Tensor:
    *groups, rank, in_features = a[0].shape
    result = a[0].new_empty((len(a), *(a[0].mT if transposed else a[0]).shape))
    by_row = hidden.transpose(0, 1)
    with without_autocast(x.device):
        if x.is_floating_point():
            sums = _sums_of_rows(x, by_row, batch)
        else:
            sums = _sums_of_tokens(x.long().repeat_interleave(batch.blend), by_row, batch, in_features)
    (result if transposed else result.mT).copy_(sums.view(*groups, in_features, len(a), rank).movedim(-2, 0))
    return result


def input_gradient(hidden: Tensor, a: Sequence[Tensor], batch: Batch) -> Tensor:
    (rank, in_features), scaling = a[0].shape[-2:], batch.scaling
    # One more row takes what is to be thrown away.
    result = hidden.new_zeros((batch.rows + 1, in_features))
    with without_autocast(hidden.device):
        for tiles in tile_batches(batch, len(a) * rank, in_features):
            in_rank = tiles.in_rank[:, :rank].repeat(1, len(a))
            hidden_tiles = torch.cat([part[tiles.sources] for part in hidden], 2).float()
            a_tiles = torch.cat([tiles.of(matrix) for matrix in a], 1).float()
            terms = hidden_tiles.masked_fill_(~in_rank[:, None], 0) @ a_tiles.masked_fill_(
                ~in_rank[..., None], 0
            )
            if scaling is not None:
                terms *= scaling[tiles.slots, None, None]
            drop_(terms, tiles.sources, tiles.slots, batch.dropout)
            result[tiles.targets] = terms.flatten(0, 1).to(result.dtype)
    return result[: batch.rows]


def activation_gradient(
    z: tuple[Tensor, Tensor | None],
    d_inner: tuple[Tensor, Tensor | None],
    topk_weights: Tensor,
    activation: str,
    delta_slices: int,
) -> tuple[Tensor, Tensor, Tensor]:
    (base, delta), (d_base, d_delta) = z, d_inner
    with without_autocast(base.device):
        total, d_total = base.float(), d_base.float() if d_delta is None else d_base.float() + d_delta
        if delta is not None:
            total = total + activations.joined(delta.chunk(delta_slices, -1), activation)
        inner = activations.activated(total, activation).to(base.dtype)
        d_z = activations.gradient(d_total * topk_weights[..., None], total, activation).to(base.dtype)
        return inner.contiguous(), d_z.contiguous(), (d_total * inner).sum(-1).contiguous()
