"""Which slot each sequence of the batch uses, kept so that changing it never changes a compiled graph."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.sym_node import DynamicInt

from lora_ops.functional import route

NO_ADAPTER = -1
MAX_SEQUENCES = 1 << 16


def static_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor that CUDA graphs read in place, and that can be written in or out of inference mode."""
    with torch.inference_mode(False):
        tensor = torch.zeros(shape, dtype=dtype, device=device)
    torch._dynamo.mark_static_address(tensor, guard=False)
    return tensor


class Assignment:
    def __init__(self, num_slots: int, device: torch.device) -> None:
        self._num_slots = num_slots
        self._slots = static_zeros([MAX_SEQUENCES], torch.int32, device)
        # The state of the forward pass that is running; None when a part of the model is called alone.
        self._routings: list[tuple[int, int, Tensor]] | None = None
        self._input_is_rows = False
        self.set(NO_ADAPTER)

    def set(self, slots: int | Sequence[int]) -> None:
        """Give each sequence its slot, or one slot to a batch of any size. Does not wait for the device."""
        if isinstance(slots, int):
            self._slots.fill_(slots)
        else:
            staged = torch.tensor(slots, dtype=torch.int32, device="cpu", pin_memory=self._slots.is_cuda)
            self._slots[: len(slots)].copy_(staged, non_blocking=self._slots.is_cuda)
        # 0 stands for any batch size. A graph would be specialised to the value of a plain int.
        self._count: int = DynamicInt(0 if isinstance(slots, int) else len(slots))

    def forward_pass(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the model's forward, with its layers sharing routings.

        None outlives the pass, so a graph always builds its own, and keeps them out of its outputs.
        """
        first = args[0] if args else None
        self._input_is_rows = isinstance(first, Tensor) and first.dim() == 2 and first.is_floating_point()
        self._routings = []
        try:
            return forward(*args, **kwargs)
        finally:
            self._routings, self._input_is_rows = None, False

    def routing(self, x: Tensor, path: str) -> Tensor:
        """The routing for the input of the layer at `path`."""
        self._check_rows(x, path)
        sequences, length = math.prod(x.shape[:-1][:1]), math.prod(x.shape[1:-1])
        # A list, since hashing a symbolic size would pin it.
        for known_sequences, known_length, routing in self._routings or ():
            if known_sequences == sequences and known_length == length:
                return routing
        # A batch beyond the buffer has passed the check only if all its entries are the same.
        index = torch.arange(sequences, device=self._slots.device).clamp(max=MAX_SEQUENCES - 1)
        routing = route(self._slots[index][:, None].expand(sequences, length).flatten(), self._num_slots)
        if self._routings is not None:
            self._routings.append((sequences, length, routing))
        return routing

    def _check_rows(self, x: Tensor, path: str) -> None:
        count = self._count
        if x.dim() < (2 if self._input_is_rows else 3):
            # Even with as many rows as names, these may be tokens gathered from anywhere in the batch.
            if count != 0:
                raise ValueError(
                    f"{path} got rows without a dimension of sequences, so it cannot tell their adapters. "
                    "Leave it out of attach's targets, or use one name for the whole batch"
                )
        # `|` makes this one guard, true for every fitting count. `or` would compile each side apart.
        elif not ((count == 0) | (count == x.shape[0])):
            raise ValueError(
                f"pool.use got {int(count)} names, but {path} got a batch of {int(x.shape[0])}. "
                "Give one entry for each sequence that the model runs, beams included"
            )
