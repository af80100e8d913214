"""The ops that build a routing, once for all back ends. Each takes a back end, then its fake's arguments."""

import torch
from torch import Tensor

from fake_impls import layout, routing_checks
from lora_ops.core.back_end import BackEnd
from lora_ops.torch_backend import blends


def route(back_end: BackEnd, slots: Tensor, num_slots: int, weights: Tensor | None = None) -> Tensor:
    tokens, blend = len(slots), layout.blend_in(slots)
    if weights is None and not blend:
        routing = back_end.route(slots, num_slots)
    else:
        used = _used_slots(back_end, slots, weights, 1, num_slots)
        tables = back_end.route(used.view(-1), num_slots)
        routing = back_end.empty(tables, layout.weighted_shape(tokens, 0, blend, num_slots))
        back_end.call(blends.write_routing, routing, tables, used, weights, num_slots)
    back_end.call(routing_checks.label, routing, tokens, num_slots, 0, 0, blend)
    return routing


def route_moe(
    back_end: BackEnd,
    slots: Tensor,
    topk_ids: Tensor,
    num_slots: int,
    num_experts: int,
    expert_map: Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    (tokens, top_k), blend = topk_ids.shape, layout.blend_in(slots)
    if weights is None and not blend:
        routing = back_end.route_moe(slots, topk_ids, num_slots, num_experts, expert_map)
    else:
        used = _used_slots(back_end, slots, weights, top_k, num_slots)
        experts = back_end.empty(used, used.shape)
        back_end.call(blends.write_experts, experts, used, topk_ids, num_experts, expert_map)
        tables = back_end.route_moe(used.view(-1), experts.view(-1, 1), num_slots, num_experts, None)
        routing = back_end.empty(tables, layout.weighted_shape(tokens, top_k, blend, num_slots))
        back_end.call(blends.write_routing, routing, tables, used, weights, num_slots)
    back_end.call(routing_checks.label, routing, tokens, num_slots, top_k, num_experts, blend)
    return routing


def _used_slots(
    back_end: BackEnd, slots: Tensor, weights: Tensor | None, top_k: int, num_slots: int
) -> Tensor:
    used = back_end.empty(slots, (len(slots), top_k, layout.blend_in(slots) or 1), torch.int32)
    back_end.call(blends.write_used_slots, used, slots, weights, num_slots)
    return used
