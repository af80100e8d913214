"""Measures what an action allocates on a GPU."""

import gc
from collections.abc import Callable
from typing import NamedTuple

import torch


class Allocated(NamedTuple):
    """Bytes beyond those that were allocated before an action."""

    kept: int
    peak: int


def allocated_by(action: Callable[[], object], device: torch.device) -> Allocated:
    """Runs an action, and returns what it allocated. On a CPU that is 0."""
    if device.type != "cuda":
        action()
        return Allocated(0, 0)
    gc.collect()  # Garbage that was freed during the action would count against its bytes.
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    action()
    return Allocated(
        torch.cuda.memory_allocated(device) - before, torch.cuda.max_memory_allocated(device) - before
    )
