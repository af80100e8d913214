"""Routings with weights, for every back end. Each of a row's M adapters is routed as a row of its own."""

import torch
from torch import Tensor

from fake_impls import layout
from lora_ops.ops.back_ends import BackEnd
from lora_ops.torch_backend.routing import local_experts

_BITS_OF_ONE = 0x3F800000


def route(back_end: BackEnd, slots: Tensor, weights: Tensor | None, num_slots: int) -> Tensor:
    shape = layout.weighted_shape(len(slots), 0, layout.blend_in(slots), num_slots)
    slots, weights = _used(slots, weights, num_slots)
    return _joined(shape, back_end.route(slots.flatten(), num_slots), slots, weights, num_slots)


def route_moe(
    back_end: BackEnd,
    slots: Tensor,
    weights: Tensor | None,
    topk_ids: Tensor,
    num_slots: int,
    num_experts: int,
    expert_map: Tensor | None,
) -> Tensor:
    shape = layout.weighted_shape(len(slots), topk_ids.shape[1], layout.blend_in(slots), num_slots)
    slots, weights = _used(slots, weights, num_slots)
    experts = local_experts(topk_ids, num_experts, expert_map)[:, :, None]
    slots, weights, experts = torch.broadcast_tensors(
        torch.where(experts >= 0, slots[:, None], -1), weights[:, None], experts
    )
    tables = back_end.route_moe(slots.flatten(), experts.reshape(-1, 1), num_slots, num_experts, None)
    return _joined(shape, tables, slots, weights, num_slots)


def _used(slots: Tensor, weights: Tensor | None, num_slots: int) -> tuple[Tensor, Tensor]:
    """Both as [T, M], with slot -1 where no adapter is to be read."""
    weights = torch.ones_like(slots, dtype=torch.float32) if weights is None else weights
    slots = torch.where((slots >= 0) & (slots < num_slots) & (weights != 0), slots, -1)
    return (slots, weights) if slots.dim() == 2 else (slots[:, None], weights[:, None])


def _joined(shape: tuple[int, ...], tables: Tensor, slots: Tensor, weights: Tensor, num_slots: int) -> Tensor:
    routing, rows = tables.new_zeros(shape), slots.numel()
    words, start = routing.view(-1), layout.weights_start(rows, num_slots)
    words[: tables.numel()] = tables.flatten()
    words[start - rows : start] = slots.flatten()
    words[start : start + rows].view(torch.float32).copy_(weights.flatten())
    return routing


def unweighted(routing: Tensor, num_slots: int) -> Tensor:
    """The same routing, with every weight 1."""
    if not layout.is_weighted(routing):
        return routing
    start = layout.weights_start(layout.describe(routing, num_slots).capacity, num_slots)
    index = torch.arange(routing.numel(), device=routing.device).view(routing.shape)
    return routing.masked_fill(index >= start, _BITS_OF_ONE)
