"""The float64 oracle: the ops' equations, group by group. It shares no code with a back end.

It takes each row's slot rather than a routing, reads values on the host, and is slow.
`experts` is [T, top_k]: each pair's local expert, or -1. A dense layer has none. `slots` and `weights` are
as in `route`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lora_ops.functional import Adapters
from lora_ops.packed_weight import PackedWeight


class _Group(NamedTuple):
    """The rows that share a slot and an expert."""

    slot: int
    expert: int
    rank: int
    rows: Tensor  # bool, in the shape of a slice of hidden without its ranks

    def matrix(self, stacked: Tensor) -> Tensor:
        """Picks this group's matrix from one slice of A or B."""
        of_slot = stacked[self.slot]
        return (of_slot if of_slot.dim() == 2 else of_slot[self.expert if len(of_slot) > 1 else 0]).double()


def _groups(
    adapters: Adapters, slots: Tensor, experts: Tensor | None, weights: Tensor | None
) -> Iterator[_Group]:
    num_slots, capacity = len(adapters.a[0]), adapters.a[0].shape[-2]
    slots = slots if weights is None else slots.masked_fill(weights == 0, -1)
    if experts is not None:
        slots, experts = torch.broadcast_tensors(
            slots[:, None], experts if slots.dim() == 1 else experts[..., None]
        )
    for slot in slots.unique().tolist():
        if not 0 <= slot < num_slots:
            continue
        rank = capacity if adapters.ranks is None else min(int(adapters.ranks[slot]), capacity)
        if rank <= 0:
            continue
        if experts is None:
            yield _Group(slot, 0, rank, slots == slot)
            continue
        for expert in experts[slots == slot].unique().tolist():
            if expert >= 0:
                yield _Group(slot, expert, rank, (slots == slot) & (experts == expert))


def _scales(adapters: Adapters, group: _Group, weights: Tensor | None) -> Tensor | float:
    """Returns the slot's scaling, times the strength of each of the group's rows if there are any."""
    scale = 1.0 if adapters.scaling is None else float(adapters.scaling[group.slot])
    if weights is None:
        return scale
    weights = weights if weights.dim() == group.rows.dim() else weights[:, None]
    return scale * weights.double().expand_as(group.rows)[group.rows][:, None]


def shrink(
    x: Tensor, adapters: Adapters, slots: Tensor, experts: Tensor | None = None, weights: Tensor | None = None
) -> Tensor:
    """Computes hidden, scaled, in the shape that `lora_ops.shrink` gives."""
    if experts is None:
        x = x.reshape(len(slots), x.shape[-1])
    elif x.dim() == 2:
        x = x[:, None].expand(-1, experts.shape[1], -1)
    if slots.dim() == 2:
        x = torch.stack([x] * slots.shape[1], -2)
    hidden = x.new_zeros(len(adapters.a), *x.shape[:-1], adapters.a[0].shape[-2], dtype=torch.float64)
    for group in _groups(adapters, slots, experts, weights):
        for index, a in enumerate(adapters.a):
            product = x[group.rows].double() @ group.matrix(a)[: group.rank].T
            hidden[index, ..., : group.rank][group.rows] = _scales(adapters, group, weights) * product
    return hidden


def shrink_embedding(
    token_ids: Tensor, adapters: Adapters, slots: Tensor, weights: Tensor | None = None
) -> Tensor:
    """Computes hidden, scaled, from each token's column of A."""
    _, capacity, vocabulary = adapters.a[0].shape
    token_ids = token_ids.long().reshape(len(slots), *[1] * (slots.dim() - 1)).expand_as(slots)
    slots = slots.masked_fill((token_ids < 0) | (token_ids >= vocabulary), -1)
    hidden = token_ids.new_zeros(len(adapters.a), *slots.shape, capacity, dtype=torch.float64)
    for group in _groups(adapters, slots, None, weights):
        for index, a in enumerate(adapters.a):
            columns = group.matrix(a)[: group.rank, token_ids[group.rows]].T
            hidden[index, ..., : group.rank][group.rows] = _scales(adapters, group, weights) * columns
    return hidden


def expand(
    hidden: Tensor,
    adapters: Adapters,
    slots: Tensor,
    experts: Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """Multiplies hidden by B. It includes the strengths, so `weights` only says which adapters are read."""
    deltas = [hidden.new_zeros(*hidden.shape[1:-1], b.shape[-2], dtype=torch.float64) for b in adapters.b]
    for group in _groups(adapters, slots, experts, weights):
        for delta, part, b in zip(deltas, hidden, adapters.b, strict=True):
            in_rank = part[group.rows][:, : group.rank].double()
            delta[group.rows] = in_rank @ group.matrix(b)[:, : group.rank].T
    return torch.cat(deltas, -1) if slots.dim() == 1 else torch.cat(deltas, -1).sum(-2)


def delta(
    x: Tensor,
    adapters: Adapters,
    slots: Tensor,
    experts: Tensor | None = None,
    topk_weights: Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """Computes what the adapters add: [..., N], or [T, top_k, N]."""
    rows = expand(shrink(x, adapters, slots, experts, weights), adapters, slots, experts, weights)
    if experts is None:
        return rows.view(*x.shape[:-1], rows.shape[1])
    if topk_weights is not None:
        is_used = torch.zeros_like(experts, dtype=torch.bool)
        for group in _groups(adapters, slots, experts, weights):
            is_used |= group.rows if slots.dim() == 1 else group.rows.any(-1)
        rows[is_used] *= topk_weights[is_used][:, None]
    return rows


def expert_of(weight: Tensor | PackedWeight, expert: int) -> Tensor | PackedWeight:
    """Picks one matrix of a weight [E, N, K]. A whole layer of experts may not fit in memory in float64."""
    if isinstance(weight, PackedWeight):
        return PackedWeight(weight.words[expert], weight.scales[expert], weight.packing)
    return weight[expert]


def base_weight(weight: Tensor | PackedWeight, weight_scale: Tensor | None) -> Tensor:
    """Computes the float64 values that a weight in any format stands for."""
    if isinstance(weight, PackedWeight):
        return weight.dequantize(torch.float64)
    if weight_scale is None or weight_scale.numel() == 1 or weight_scale.shape == (len(weight), 1):
        return weight.double() * (1 if weight_scale is None else weight_scale.reshape(-1, 1))
    n, k = (torch.arange(size, device=weight.device) // 128 for size in weight.shape)
    return weight.double() * weight_scale[n[:, None], k]


def linear(
    x: Tensor,
    weight: Tensor | PackedWeight,
    adapters: Adapters,
    slots: Tensor,
    bias: Tensor | None = None,
    weight_scale: Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """Computes the base layer plus the adapters."""
    y = x.double() @ base_weight(weight, weight_scale).T + delta(x, adapters, slots, weights=weights)
    return y if bias is None else y + bias.double()


def _activated(z: Tensor, activation: str) -> Tensor:
    if activation == "relu2":
        return z.clamp(min=0) ** 2
    if activation == "swiglu_oai":
        gate, up = z[..., ::2].clamp(max=7), z[..., 1::2].clamp(-7, 7)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    gate, up = z.tensor_split(2, -1)
    if activation == "silu":
        return gate * torch.sigmoid(gate) * up
    cubic = (2 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3)
    return gate * (1 + (torch.erf(gate / 2**0.5) if activation == "gelu" else torch.tanh(cubic))) / 2 * up


def moe(
    x: Tensor,
    w13: Tensor | PackedWeight,
    w2: Tensor | PackedWeight,
    adapters13: Adapters | None,
    adapters2: Adapters | None,
    slots: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    activation: str = "silu",
    bias13: Tensor | None = None,
    bias2: Tensor | None = None,
    w13_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    expert_map: Tensor | None = None,
    slot_weights: Tensor | None = None,
) -> Tensor:
    """Computes an expert layer from the arguments of `lora_ops.moe`. Autograd can follow it."""

    def project(
        rows: Tensor,
        weight: Tensor | PackedWeight,
        scale: Tensor | None,
        bias: Tensor | None,
        adapters: Adapters | None,
    ) -> Tensor:
        z = rows @ base_weight(expert_of(weight, expert), None if scale is None else scale[expert]).T
        if adapters is not None:
            weights = None if slot_weights is None else slot_weights[token]
            experts = torch.full_like(token, expert)[:, None]
            added = delta(rows, adapters, slots[token], experts, weights=weights)[:, 0]
            if activation == "swiglu_oai" and len(adapters.b) == 2:
                added = torch.stack(added.tensor_split(2, -1), -1).flatten(-2)
            z = z + added
        return z if bias is None else z + bias[expert].double()

    y, local = (
        torch.zeros_like(x, dtype=torch.float64),
        range(w13.shape[0]) if expert_map is None else expert_map.tolist(),
    )
    for named in topk_ids.unique().tolist():
        if 0 <= named < len(local) and 0 <= (expert := local[named]) < w13.shape[0]:
            token, j = (topk_ids == named).nonzero().T
            inner = _activated(project(x[token].double(), w13, w13_scale, bias13, adapters13), activation)
            outputs = project(inner, w2, w2_scale, bias2, adapters2)
            y = y.index_add(0, token, outputs * topk_weights[token, j, None])
    return y
