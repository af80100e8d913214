"""The slots' tensors on the device. Those of one shape are stacked across layers, to be written together."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from lora_ops import _compat

_Key = TypeVar("_Key", bound=Hashable)

# Inductor copies an input that is not aligned, and the kernels read it more slowly.
_ALIGNED_ELEMENTS = 64


def static(tensor: Tensor) -> Tensor:
    """CUDA graphs read such a tensor in place."""
    _compat.mark_static_address(tensor)
    return tensor


def static_zeros(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """It can be written in or out of inference mode."""
    with torch.inference_mode(False):
        return static(torch.zeros(size, dtype=dtype, device=device))


class Spec(NamedTuple):
    """What a layer keeps in each slot."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    # The value for an adapter that has none. Without it, the last owner's values stay, and must not be used.
    neutral: int | None = None


class SlotBuffer:
    """One tensor of one layer, for all slots."""

    def __init__(self, stack: Tensor, index: int, num_slots: int) -> None:
        self.stack, self.index = stack, index
        self.tensor = static(stack[index, :num_slots].detach())
        self._with_neutral = static(stack[index].detach())
        self.users = 0  # the loaded adapters that have a value for it, paged out or not
        self.linked: Tensor | None = None  # an alias whose gradient reaches the batch's trained adapters

    def __getstate__(self) -> dict[str, object]:
        """A copy is outside any `use`."""
        return vars(self) | {"linked": None}

    def for_graph(self) -> Tensor:
        return self.linked if torch.is_grad_enabled() and self.linked is not None else self.tensor

    def of(self, slots: Tensor) -> Tensor:
        """Each slot's value. Slot -1 reads the neutral one, which follows the real slots."""
        return self._with_neutral[slots]


class Block(NamedTuple):
    """Values for some buffers of one stack, ready to be written."""

    stack: Tensor
    indices: Tensor
    values: Tensor


class SlotMemory:
    def __init__(self, num_slots: int, device: torch.device) -> None:
        self.num_slots, self.device = num_slots, device
        self._stacks: list[tuple[Spec, Tensor]] = []
        self.revision = 0  # counts the changes to what the layers compute

    @property
    def nbytes(self) -> int:
        return sum(stack.untyped_storage().nbytes() for _, stack in self._stacks)

    @torch.inference_mode(False)
    def allocate(self, specs: Mapping[_Key, Spec]) -> dict[_Key, SlotBuffer]:
        """All of the buffers, or none if memory runs out."""
        groups: dict[Spec, list[_Key]] = defaultdict(list)
        for key, spec in specs.items():
            groups[spec].append(key)
        stacks = {spec: self._stack(spec, len(keys)) for spec, keys in groups.items()}
        self._stacks += stacks.items()
        return {
            key: SlotBuffer(stacks[spec], index, self.num_slots)
            for spec, keys in groups.items()
            for index, key in enumerate(keys)
        }

    def _stack(self, spec: Spec, buffers: int) -> Tensor:
        shape = (self.num_slots + (spec.neutral is not None), *spec.shape)
        size = math.prod(shape)
        padded = size + -size % _ALIGNED_ELEMENTS
        memory = torch.full((buffers, padded), spec.neutral or 0, dtype=spec.dtype, device=self.device)
        return memory[:, :size].view(buffers, *shape)

    def write(self, slot: int, blocks: Sequence[Block], is_change: bool = True) -> None:
        """`is_change` is false for the values that the slot has already, which spoil no backward pass."""
        self.revision += is_change

        def slot_of(stack: Tensor) -> Tensor:
            return (stack if is_change else stack.data).select(1, slot)

        for spec, stack in self._stacks:
            if spec.neutral is not None:
                slot_of(stack).fill_(spec.neutral)
        for stack, indices, values in blocks:
            corner(slot_of(stack), values.shape[1:]).index_copy_(0, indices, values)


def corner(stacked: Tensor, shape: Sequence[int]) -> Tensor:
    """The leading part of each tensor in a stack."""
    return stacked[(slice(None), *(slice(size) for size in shape))]
