"""The slots' tensors on the device, and adapters packed for them in host memory.

Tensors of one shape are stacked across layers, so an adapter enters a slot by a few large copies
rather than by one for each of its hundreds of tensors.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

_Key = TypeVar("_Key", bound=Hashable)

# Inductor copies an input that is not aligned, and the kernels read it more slowly.
_ALIGNED_ELEMENTS = 64


def _static(tensor: Tensor) -> Tensor:
    """CUDA graphs read such a tensor in place."""
    torch._dynamo.mark_static_address(tensor, guard=False)
    return tensor


def static_zeros(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """It can be written in or out of inference mode."""
    with torch.inference_mode(False):
        return _static(torch.zeros(size, dtype=dtype, device=device))


class Spec(NamedTuple):
    """What a layer keeps in each slot."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    # The value for an adapter that has none. Without it, the last owner's values stay, and must not be used.
    neutral: int | None = None


class Cell:
    """One tensor of one layer, for all slots."""

    def __init__(self, stack: Tensor, index: int, num_slots: int) -> None:
        self.stack, self.index = stack, index
        self.tensor = _static(stack[index, :num_slots].detach())
        self._with_neutral = _static(stack[index].detach())
        self.users = 0  # the loaded adapters that have a value for it, paged out or not

    def of(self, slots: Tensor) -> Tensor:
        """Each slot's value. Slot -1 reads the neutral one, which follows the real slots."""
        return self._with_neutral[slots]


class _Pack(NamedTuple):
    stack: Tensor
    indices: Tensor  # on the device
    values: Tensor  # on the host


class Image(NamedTuple):
    """An adapter in host memory, at its own ranks."""

    cells: Sequence[Cell]
    packs: Sequence[_Pack]

    @property
    def nbytes(self) -> int:
        return sum(pack.values.nbytes for pack in self.packs)


class Bank:
    def __init__(self, num_slots: int, device: torch.device) -> None:
        self.num_slots, self.device = num_slots, device
        self._stacks: list[tuple[Spec, Tensor]] = []

    @property
    def nbytes(self) -> int:
        return sum(stack.untyped_storage().nbytes() for _, stack in self._stacks)

    @torch.inference_mode(False)
    def allocate(self, specs: Mapping[_Key, Spec]) -> dict[_Key, Cell]:
        """All of the cells, or none if memory runs out."""
        groups: dict[Spec, list[_Key]] = defaultdict(list)
        for key, spec in specs.items():
            groups[spec].append(key)
        stacks = {spec: self._stack(spec, len(keys)) for spec, keys in groups.items()}
        self._stacks += stacks.items()
        return {
            key: Cell(stacks[spec], index, self.num_slots)
            for spec, keys in groups.items()
            for index, key in enumerate(keys)
        }

    def _stack(self, spec: Spec, cells: int) -> Tensor:
        shape = (self.num_slots + (spec.neutral is not None), *spec.shape)
        size = math.prod(shape)
        padded = size + -size % _ALIGNED_ELEMENTS
        memory = torch.full((cells, padded), spec.neutral or 0, dtype=spec.dtype, device=self.device)
        return memory[:, :size].view(cells, *shape)

    @torch.no_grad()
    def pack(self, values: Mapping[Cell, Tensor]) -> Image:
        """Copy an adapter's values. One that is smaller than its cell will fill the leading corner."""
        groups: dict[tuple[int, torch.Size], list[Cell]] = defaultdict(list)
        for cell, value in values.items():
            groups[id(cell.stack), value.shape].append(cell)
        packs = []
        for (_, shape), cells in groups.items():
            stack = cells[0].stack
            packed = torch.empty(
                (len(cells), *shape), dtype=stack.dtype, device="cpu", pin_memory=stack.is_cuda
            )
            for place, cell in zip(packed, cells, strict=True):
                place.copy_(values[cell])
            packs.append(
                _Pack(stack, torch.tensor([cell.index for cell in cells], device=self.device), packed)
            )
        return Image(list(values), packs)

    def upload(self, image: Image) -> Image:
        """The part of paging in that can run out of memory. It does not wait for the GPU."""
        is_async = self.device.type == "cuda"
        packs = [
            pack._replace(values=pack.values.to(self.device, non_blocking=is_async)) for pack in image.packs
        ]
        return image._replace(packs=packs)

    def write(self, slot: int, uploaded: Image) -> None:
        for spec, stack in self._stacks:
            if spec.neutral is not None:
                stack.select(1, slot).fill_(spec.neutral)
        for stack, indices, values in uploaded.packs:
            corner = stack.select(1, slot)[(slice(None), *(slice(size) for size in values.shape[1:]))]
            corner.index_copy_(0, indices, values)
