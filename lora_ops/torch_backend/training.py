"""The internal ops of training, as float32 products over the routing's tiles."""

import torch
from torch import Tensor

from fake_impls import dense
from lora_ops.ops.autocast import without_autocast
from lora_ops.ops.batch import Batch, batch_of
from lora_ops.ops.views import as_rows
from lora_ops.torch_backend.products import expand, linear, shrink
from lora_ops.torch_backend.routing import owners_of, tile_batches


def _linear_with_hidden(
    x: Tensor,
    weight: Tensor,
    a: list[Tensor],
    b: list[Tensor],
    routing: Tensor,
    bias: Tensor | None,
    scaling: Tensor | None,
    ranks: Tensor | None,
    scalars: list[int],
) -> tuple[Tensor, Tensor]:
    y = linear(x, weight, a, b, routing, bias, scaling, ranks)
    # y is a view, which autograd would forbid the caller to change in place.
    return y.detach(), shrink(x, a, routing, None, ranks).to(x.dtype)


def _expanded(hidden: Tensor, b: list[Tensor], routing: Tensor, ranks: Tensor | None) -> Tensor:
    delta = dense.new_delta(hidden, b)
    expand(delta, hidden, b, routing, ranks, add_inputs=False)
    return delta


def _accumulate(sums: Tensor, index: Tensor, terms: Tensor) -> None:
    """Each of these adds in a fixed order on its own kind of device, and with atomics on the other."""
    if sums.is_cpu:
        sums.index_add_(0, index, terms)
    else:
        sums.index_put_((index,), terms, accumulate=True)


def _sums_of_rows(x: Tensor, hidden: Tensor, batch: Batch) -> Tensor:
    """hidden: [rows, S, R]. Returns [L * E, K, S * R]."""
    (rows, slices, rank), inputs = hidden.shape, x.shape[1]
    sums = x.new_zeros((batch.num_slots * batch.experts, inputs, slices * rank), dtype=torch.float32)
    for tiles in tile_batches(batch, slices * rank, inputs):
        in_rank = tiles.in_rank[:, None, None, :rank]
        is_row = (tiles.targets < rows).view(*tiles.sources.shape, 1)
        x_tiles = x[tiles.sources // (rows // len(x))].float().masked_fill_(~is_row, 0)
        hidden_tiles = hidden[tiles.sources].float().masked_fill_(~is_row[..., None], 0)
        terms = torch.bmm(x_tiles.mT, hidden_tiles.flatten(2)).unflatten(2, (slices, rank))
        if batch.scaling is not None:
            terms *= batch.scaling[tiles.slots, None, None, None]
        groups = tiles.slots * batch.experts + tiles.experts % batch.experts
        _accumulate(sums, groups, terms.masked_fill_(~in_rank, 0).flatten(2))
    return sums


def _sums_of_tokens(token_ids: Tensor, hidden: Tensor, batch: Batch, vocabulary: int) -> Tensor:
    """hidden: [rows, S, R]. Returns [L * V, S, R]."""
    slots, in_rank = owners_of(batch, hidden.shape[-1])
    safe_ids = token_ids.clamp(0, vocabulary - 1)
    terms = hidden.float() if batch.scaling is None else hidden * batch.scaling[slots, None, None]
    is_used = in_rank[:, 0] & (token_ids == safe_ids)[:, None]
    sums = terms.new_zeros((batch.num_slots * vocabulary, *hidden.shape[1:]))
    _accumulate(sums, slots.long() * vocabulary + safe_ids, torch.where(is_used[:, None], terms, 0))
    return sums


def _factor_gradient(
    x: Tensor,
    hidden: Tensor,
    a: list[Tensor],
    routing: Tensor,
    scaling: Tensor | None,
    ranks: Tensor | None,
    transposed: bool,
) -> Tensor:
    batch, (*groups, rank, inputs) = batch_of(routing, a, scaling, ranks), a[0].shape
    result = hidden.new_empty((len(a), *(a[0].mT if transposed else a[0]).shape))
    if batch.rows * inputs == 0:
        return result.zero_()
    by_row = hidden.flatten(1, -2).transpose(0, 1)
    with without_autocast(x.device):
        if x.is_floating_point():
            sums = _sums_of_rows(as_rows(x), by_row, batch)
        else:
            sums = _sums_of_tokens(x.reshape(-1).long(), by_row, batch, inputs)
    (result if transposed else result.mT).copy_(sums.view(*groups, inputs, len(a), rank).movedim(-2, 0))
    return result


def _input_gradient(
    hidden: Tensor, a: list[Tensor], routing: Tensor, scaling: Tensor | None, ranks: Tensor | None
) -> Tensor:
    batch, (rank, inputs) = batch_of(routing, a, scaling, ranks), a[0].shape[-2:]
    # One more row takes what is to be thrown away.
    result = hidden.new_zeros((batch.rows + 1, inputs))
    with without_autocast(hidden.device):
        for tiles in tile_batches(batch, len(a) * rank, inputs):
            in_rank = tiles.in_rank[:, :rank].repeat(1, len(a))
            hidden_tiles = torch.cat([part[tiles.sources] for part in hidden.flatten(1, -2)], 2).float()
            a_tiles = torch.cat([tiles.of(factor) for factor in a], 1).float()
            terms = hidden_tiles.masked_fill_(~in_rank[:, None], 0) @ a_tiles.masked_fill_(
                ~in_rank[..., None], 0
            )
            if scaling is not None:
                terms *= scaling[tiles.slots, None, None]
            result[tiles.targets] = terms.flatten(0, 1).to(result.dtype)
    return result[: batch.rows].view(*hidden.shape[1:-1], inputs)


def _linear_gradients(
    d_y: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    hidden: Tensor | None,
    a: list[Tensor],
    b: list[Tensor],
    routing: Tensor,
    scaling: Tensor | None,
    ranks: Tensor | None,
) -> list[Tensor]:
    columns, gradients = d_y.split([factor.shape[1] for factor in b], 1), []
    if x is not None or weight is not None:
        parts = [
            shrink(own, [factor.mT], routing, None, ranks) for own, factor in zip(columns, b, strict=True)
        ]
        d_hidden = torch.cat(parts).to(d_y.dtype)
    if weight is not None:
        gradients.append(_input_gradient(d_hidden, a, routing, scaling, ranks).addmm_(d_y, weight))
    if x is not None:
        gradients.append(_factor_gradient(x, d_hidden, a, routing, scaling, ranks, False))
    if hidden is not None:
        for own, part, factor in zip(columns, hidden.split(1), b, strict=True):
            gradients.append(_factor_gradient(own, part, [factor.mT], routing, scaling, ranks, True)[0])
    return gradients
