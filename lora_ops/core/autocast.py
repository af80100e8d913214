"""Autocast acts in the wrappers. The ops and their gradients keep the dtypes that they are given."""

from contextlib import AbstractContextManager, nullcontext

import torch


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Returns the dtype that `F.linear` would now cast its arguments to, if any."""
    # torch 2.11 cannot trace the question. Of the devices that compile, only meta has no autocast.
    is_tracing = torch.compiler.is_dynamo_compiling()
    exists = device.type != "meta" if is_tracing else torch.amp.is_autocast_available(device.type)
    is_on = exists and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Turns autocast off. Inside an op it would change the sums, and the dtype that the fake promised."""
    return nullcontext() if autocast_dtype(device) is None else torch.autocast(device.type, enabled=False)
