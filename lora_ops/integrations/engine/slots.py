"""Each token's slot, and a routing of those slots, at addresses that never change."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lora_ops.ops.fixed_routing import new_fixed_routing, route_into


def to_device(values: Sequence[int] | np.ndarray, device: torch.device) -> Tensor:
    """Returns the values as int32. On a GPU the copy does not wait for the work that is already queued."""
    on_host = torch.from_numpy(np.asarray(values, np.int32))
    return (on_host.pin_memory() if device.type == "cuda" else on_host).to(device, non_blocking=True)


class TokenSlots:
    """The slots of a batch of up to `capacity` tokens. A CUDA graph that reads them follows every `assign`.

    slots: int32 [capacity], with -1 for no adapter and past the batch's tokens.
    routing: of `slots`. It serves a call on any number of rows up to `capacity`.
    is_idle: bool [1] on the CPU. A plugin sets it to let calls skip their launches, when no token has an
        adapter. A CUDA graph that is captured then can serve only such batches.
    """

    def __init__(self, num_slots: int, capacity: int, device: torch.device | str) -> None:
        self.num_slots, self.capacity = num_slots, capacity
        self.slots = torch.full((capacity,), -1, dtype=torch.int32, device=device)
        self.routing = new_fixed_routing(capacity, num_slots, device)
        self.is_idle = torch.zeros(1, dtype=torch.bool, device="cpu")

    def assign(self, slots: Tensor) -> None:
        """Gives the first tokens these slots, and all others no adapter, without a synchronisation."""
        self.slots.fill_(-1)
        # Clamped, so that no int64 wraps round into a slot.
        self.slots[: slots.shape[0]].copy_(slots.clamp(-1, self.num_slots), non_blocking=True)
        route_into(self.routing, self.slots)
