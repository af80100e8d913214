"""A dense routing at a fixed address, which serves every batch of up to some number of rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fake_impls import layout


def new_fixed_routing(capacity: int, num_slots: int, device: torch.device | str) -> Tensor:
    """Allocates a fixed-capacity routing in which no row has an adapter."""
    routing = torch.zeros(layout.fixed_shape(capacity, num_slots), dtype=torch.int32, device=device)
    route_into(routing, routing.new_empty(0))
    return routing


def route_into(routing: Tensor, slots: Tensor) -> None:
    """Give the first rows their slots, and all others no adapter."""
    num_slots = routing.shape[1]
    spare = layout.describe(routing, num_slots).capacity - slots.shape[0]
    if spare < 0:
        raise ValueError(f"slots must fit the routing, but has {-spare} rows too many")
    words = torch.ops.lora.route.default(F.pad(slots, (0, spare), value=-1), num_slots)
    routing.view(-1)[: words.shape[0]].copy_(words)
