"""Checks that a routing was built for the call that is given it, without reading the device.

The shape proves that the kernels stay in bounds, but two wrong sizes can cancel out in it, and it says
nothing of the experts. So a routing also carries a label on the host, with the sizes that it was built for.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fake_impls import checks, layout

# The tensor's attribute that holds the label.
LABEL = "_lora_ops_built_for"


class BuiltFor(NamedTuple):
    """The arguments of `route` or `route_moe`, as far as they fix which calls the routing serves."""

    tokens: int
    num_slots: int
    top_k: int = 0  # 0 for a dense routing
    num_experts: int = 0
    blend: int = 0  # M, or 0 if the slots had one dimension


def label(routing: Tensor, *built_for: int) -> None:
    """Notes the fields of `BuiltFor` on a new routing, as a plain tuple, which `torch.load` accepts."""
    setattr(routing, LABEL, built_for)


def dense(routing: Tensor, rows: int, num_slots: int, device: torch.device) -> None:
    """Checks that `route` made this routing, for so many rows and slots."""
    checks.placed("routing", routing, torch.int32, device)
    if layout.is_fixed(routing, num_slots) and rows <= layout.describe(routing, num_slots).capacity:
        return
    is_plain = routing.dim() == 1 and routing.shape[0] == layout.length(rows, num_slots)
    if not (is_plain or _is_weighted_for(routing, rows, 0, num_slots)) or _label_differs(routing, num_slots):
        wanted = f"{int(rows)} rows and {int(num_slots)} slots"
        raise ValueError(f"routing must come from route() for {wanted}, got {_origin(routing, num_slots)}")


def with_experts(
    routing: Tensor, tokens: int, top_k: int, num_slots: int, num_experts: int, device: torch.device
) -> None:
    """Checks that `route_moe` made this routing, for these sizes. Weights with an E of 1 suit any experts."""
    checks.placed("routing", routing, torch.int32, device)
    has_shape = top_k > 0 and (
        routing.shape == layout.moe_shape(tokens, top_k, num_slots)
        or _is_weighted_for(routing, tokens, top_k, num_slots)
    )
    if not has_shape or _label_differs(routing, num_slots, num_experts):
        wanted = _sizes(BuiltFor(*map(int, (tokens, num_slots, top_k, num_experts))), "tokens")
        raise ValueError(
            f"routing must come from route_moe() for {wanted}, got {_origin(routing, num_slots)}"
        )


def _is_weighted_for(routing: Tensor, tokens: int, top_k: int, num_slots: int) -> bool:
    if not layout.is_weighted(routing) or (size := layout.blend_of(routing)) > checks.MAX_BLEND:
        return False
    return routing.shape == layout.weighted_shape(tokens, top_k, size, num_slots)


def _label_of(routing: Tensor) -> BuiltFor | None:
    fields = getattr(routing, LABEL, None)
    return fields and BuiltFor(*fields)


def _label_differs(routing: Tensor, num_slots: int, num_experts: int = 1) -> bool:
    """Compares L and E with the label, if there is one. Given L, the shape has fixed the other sizes."""
    built = _label_of(routing)
    return built is not None and (built.num_slots != num_slots or num_experts not in (1, built.num_experts))


def _sizes(built: BuiltFor, unit: str) -> str:
    details = [
        *[f"top_k = {built.top_k}"] * (built.top_k > 0),
        *[f"{built.num_experts} experts"] * (built.num_experts > 1),
        *[f"blends of M = {built.blend}"] * (built.blend > 0),
    ]
    sizes = f"{built.tokens} {unit} and {built.num_slots} slots"
    return f"{sizes}, with {' and '.join(details)}" if details else sizes


def _origin(routing: Tensor, num_slots: int) -> str:
    """Describes a refused routing. A traced one has no label, so its size is read as if L were right."""
    if built := _label_of(routing):
        source, unit = ("route_moe()", "tokens") if built.top_k else ("route()", "rows")
        return f"one for {_sizes(built, unit)}, from {source}"
    if routing.dim() == 1:
        rows, rest = divmod(int(routing.shape[0]) - layout.length(0, int(num_slots)), layout.ROW_WORDS)
        if rows >= 0 and not rest:
            return f"one for {rows} rows, or for other slots, from route()"
    if routing.dim() == 2:
        top_k, words = map(int, routing.shape)
        tokens, rest = divmod(words - layout.moe_shape(0, top_k, int(num_slots))[1], layout.PAIR_WORDS)
        if tokens >= 0 and not rest:
            return f"one for {tokens} tokens with top_k = {top_k}, or for other slots, from route_moe()"
    return f"a tensor of shape {checks.shape_of(routing)}"
