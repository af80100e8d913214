"""The ops that turn an assignment of adapters into a routing."""

import torch
from torch import Tensor

from fake_impls import checks, layout


def route(slots: Tensor, num_slots: int, weights: Tensor | None = None) -> Tensor:
    """Sort rows by adapter. Row t uses slot `slots[t]`, or no adapter if that is not in [0, num_slots).

    slots: int32 or int64, [T], or [T, M] for M adapters on each row. weights: float32, of the same shape;
    one of 0 means no adapter. Returns an opaque int32 tensor whose shape follows from those and num_slots.
    """
    is_weighted = check_weights("weights", weights, slots)
    _check_slots(slots, num_slots)
    _check_limit("slots", slots.numel(), checks.MAX_PAIRS if is_weighted else checks.MAX_ROWS, "rows")
    if is_weighted:
        shape = layout.weighted_shape(slots.shape[0], 0, layout.blend_in(slots), num_slots)
        return slots.new_empty(shape, dtype=torch.int32)
    return slots.new_empty(layout.length(slots.shape[0], num_slots), dtype=torch.int32)


def route_moe(
    slots: Tensor,
    topk_ids: Tensor,
    num_slots: int,
    num_experts: int,
    expert_map: Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """Sort (token, expert) pairs by adapter and expert.

    Pair (t, j) uses slot `slots[t]` and expert `expert_map[topk_ids[t, j]]`, or `topk_ids[t, j]` without
    a map. It has no adapter if any of these ids is out of range. `num_experts` counts the local experts.

    slots and weights: as in `route`. topk_ids: [T, top_k]. expert_map: [global experts]. Ids are int32 or
    int64. Returns an opaque int32 tensor whose shape follows from theirs and num_slots.
    """
    is_weighted = check_weights("weights", weights, slots)
    check_pairs(slots, topk_ids, num_slots, num_experts, expert_map)
    tokens, top_k = topk_ids.shape
    if is_weighted:
        shape = layout.weighted_shape(tokens, top_k, layout.blend_in(slots), num_slots)
        return slots.new_empty(shape, dtype=torch.int32)
    return slots.new_empty(layout.moe_shape(tokens, top_k, num_slots), dtype=torch.int32)


def check_weights(name: str, weights: Tensor | None, slots: Tensor) -> bool:
    """Checks the adapters' strengths. Returns whether the routing is a weighted one."""
    if weights is not None:
        checks.shaped(name, weights, "the shape of slots", slots.shape, torch.float32, slots.device)
    return weights is not None or slots.dim() == 2


def check_pairs(
    slots: Tensor, topk_ids: Tensor, num_slots: int, num_experts: int, expert_map: Tensor | None
) -> None:
    _check_slots(slots, num_slots)
    _check_ids("topk_ids", topk_ids, 2, "[T, top_k]", slots.device)
    tokens, top_k = slots.shape[0], topk_ids.shape[1]
    if topk_ids.shape[0] != tokens or top_k == 0:
        raise ValueError(
            f"topk_ids must be [T of slots, top_k] = [{int(tokens)}, 1 or more], "
            f"got {checks.shape_of(topk_ids)}"
        )
    _check_limit("topk_ids", slots.numel() * top_k, checks.MAX_PAIRS, "pairs")
    check_count("num_experts", num_experts, checks.MAX_EXPERTS)
    if expert_map is not None:
        _check_ids("expert_map", expert_map, 1, "[global experts]", slots.device)


def _check_ids(name: str, ids: Tensor, dimensions: int, form: str, device: torch.device) -> None:
    checks.ids(name, ids)
    if ids.dim() != dimensions:
        raise ValueError(f"{name} must be {form}, got shape {checks.shape_of(ids)}")
    checks.placed(name, ids, ids.dtype, device)


def _check_slots(slots: Tensor, num_slots: int) -> None:
    checks.ids("slots", slots)
    if slots.dim() != 1 and not 1 <= layout.blend_in(slots) <= checks.MAX_BLEND:
        raise ValueError(
            f"slots must be [T], or [T, M] with M from 1 to {checks.MAX_BLEND}, "
            f"got shape {checks.shape_of(slots)}"
        )
    check_count("num_slots", num_slots, checks.MAX_SLOTS)


def check_count(name: str, count: int, most: int) -> None:
    if not 1 <= count <= most:
        raise ValueError(f"{name} must be 1 to {most}, got {int(count)}")


def _check_limit(name: str, size: int, limit: int, unit: str) -> None:
    """Refuses too many rows.

    A symbolic size is left to the real call, so that it adds no guard to a graph.
    """
    if isinstance(size, int) and size > limit:
        raise ValueError(f"{name} must have at most {limit} {unit}, got {size}")
