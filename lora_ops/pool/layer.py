"""The slots of one linear layer, and the forward that applies them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from lora_ops.functional import Adapters, linear
from lora_ops.pool.assignment import Assignment, static_zeros


class Factors(NamedTuple):
    """What one adapter adds to one layer."""

    a: Tensor  # [r, K]
    b: Tensor  # [N, r]
    scaling: float


class AdaptedLinear:
    """Not a module: the model's tree, parameters and state_dict stay as they are."""

    def __init__(
        self, path: str, base: nn.Linear, assignment: Assignment, num_slots: int, max_rank: int
    ) -> None:
        self.path, self.base, self.assignment, self.max_rank = path, base, assignment, max_rank
        (outputs, inputs), dtype, device = base.weight.shape, base.weight.dtype, base.weight.device
        self.a = static_zeros([num_slots, max_rank, inputs], dtype, device)
        self.b = static_zeros([num_slots, outputs, max_rank], dtype, device)
        self.scaling = static_zeros([num_slots], torch.float32, device)
        self.ranks = static_zeros([num_slots], torch.int32, device)

    def write(self, slot: int, factors: Factors | None) -> None:
        """Fill a slot, or switch it off. The ops read nothing past its rank, so nothing is cleared."""
        rank = 0
        if factors is not None:
            rank = len(factors.a)
            self.a[slot, :rank].copy_(factors.a)
            self.b[slot, :, :rank].copy_(factors.b)
            self.scaling[slot].fill_(factors.scaling)
        self.ranks[slot].fill_(rank)

    def forward(self, input: Tensor) -> Tensor:
        """Stands in for `nn.Linear.forward`, whose parameter is called `input`."""
        weight = self.base.weight
        if weight.dtype != self.a.dtype or weight.device != self.a.device:
            raise ValueError(f"{self.path} was moved or cast after attach: detach, and attach again")
        if torch.is_autocast_enabled(weight.device.type):
            if torch.get_autocast_dtype(weight.device.type) != weight.dtype:
                raise ValueError("autocast to another dtype than the model's is not supported: cast it first")
            input = input.to(weight.dtype)
        adapters = Adapters([self.a], [self.b], self.scaling, self.ranks)
        return linear(input, weight, adapters, self.assignment.routing(input, self.path), self.base.bias)
