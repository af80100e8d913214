"""The ops that turn an assignment of adapters into a routing."""

import torch
from torch import Tensor

from fake_impls import checks, layout


def route(slots: Tensor, num_slots: int) -> Tensor:
    """Sort rows by adapter. Row t uses slot `slots[t]`, or no adapter if that is not in [0, num_slots).

    slots: int32 or int64 [T]. Returns an opaque int32 tensor whose shape follows from T and num_slots.
    """
    _check_slots(slots, num_slots)
    _check_limit("slots", slots.shape[0], checks.MAX_ROWS, "rows")
    return slots.new_empty(layout.length(slots.shape[0], num_slots), dtype=torch.int32)


def route_moe(
    slots: Tensor, topk_ids: Tensor, num_slots: int, num_experts: int, expert_map: Tensor | None = None
) -> Tensor:
    """Sort (token, expert) pairs by adapter and expert.

    Pair (t, j) uses slot `slots[t]` and expert `expert_map[topk_ids[t, j]]`, or `topk_ids[t, j]` without
    a map. It has no adapter if any of these ids is out of range. `num_experts` counts the local experts.

    slots: [T]. topk_ids: [T, top_k]. expert_map: [global experts]. Each is int32 or int64.
    Returns an opaque int32 tensor whose shape follows from T, top_k and num_slots.
    """
    check_pairs(slots, topk_ids, num_slots, num_experts, expert_map)
    return slots.new_empty(layout.moe_shape(slots.shape[0], topk_ids.shape[1], num_slots), dtype=torch.int32)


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
    _check_limit("topk_ids", tokens * top_k, checks.MAX_PAIRS, "pairs")
    if not 1 <= num_experts <= checks.MAX_EXPERTS:
        raise ValueError(f"num_experts must be 1 to {checks.MAX_EXPERTS}, got {int(num_experts)}")
    if expert_map is not None:
        _check_ids("expert_map", expert_map, 1, "[global experts]", slots.device)


def _check_ids(name: str, ids: Tensor, dimensions: int, form: str, device: torch.device) -> None:
    checks.ids(name, ids)
    if ids.dim() != dimensions:
        raise ValueError(f"{name} must be {form}, got shape {checks.shape_of(ids)}")
    checks.placed(name, ids, ids.dtype, device)


def _check_slots(slots: Tensor, num_slots: int) -> None:
    _check_ids("slots", slots, 1, "[T], one slot per row", slots.device)
    if not 1 <= num_slots <= checks.MAX_SLOTS:
        raise ValueError(f"num_slots must be 1 to {checks.MAX_SLOTS}, got {int(num_slots)}")


def _check_limit(name: str, size: int, limit: int, unit: str) -> None:
    """A symbolic size is left to the real call, so that the limit adds no guard to a graph."""
    if isinstance(size, int) and size > limit:
        raise ValueError(f"{name} must have at most {limit} {unit}, got {size}")
