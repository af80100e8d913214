"""The op that turns an assignment of adapters into a routing."""

import torch
from torch import Tensor

from fake_impls import checks, layout


def route(slots: Tensor, num_slots: int) -> Tensor:
    """Sort rows by adapter. Row t uses slot `slots[t]`, or no adapter if that is not in [0, num_slots).

    slots: int32 or int64 [T]. Returns an opaque int32 tensor whose shape follows from T and num_slots.
    """
    if slots.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"slots must be int32 or int64, got {slots.dtype}")
    if slots.dim() != 1:
        raise ValueError(f"slots must be [T], one slot per row, got shape {checks.shape_of(slots)}")
    if not 1 <= num_slots <= checks.MAX_SLOTS:
        raise ValueError(f"num_slots must be 1 to {checks.MAX_SLOTS}, got {int(num_slots)}")
    rows = slots.shape[0]
    # A symbolic T is left to the real call, so that the limit adds no guard to a graph.
    if isinstance(rows, int) and rows > checks.MAX_ROWS:
        raise ValueError(f"slots must have at most {checks.MAX_ROWS} rows, got {rows}")
    return slots.new_empty(layout.length(rows, num_slots), dtype=torch.int32)
