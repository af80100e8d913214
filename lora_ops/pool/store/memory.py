"""The slots' tensors on the device. Those of one shape are stacked across layers, to be written together."""

import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from lora_ops.pool import torch_internals

_Key = TypeVar("_Key", bound=Hashable)

# Inductor copies an input that is not aligned, and the kernels read it more slowly.
_ALIGNED_ELEMENTS = 64


def static(tensor: Tensor) -> Tensor:
    """CUDA graphs read such a tensor in place."""
    torch_internals.mark_static_address(tensor)
    return tensor


class Spec(NamedTuple):
    """What a layer keeps in each slot."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    # The value for an adapter that has none. Without it, the last owner's values stay, and must not be used.
    neutral: int | None = None


class _ThreadLink(threading.local):
    def __init__(self) -> None:
        self.linked: Tensor | None = None


class SlotBuffer:
    """One tensor of one layer, for all slots."""

    def __init__(self, stack: Tensor, index: int, num_slots: int, allocation: int) -> None:
        self.stack, self.index = stack, index
        self.allocation = allocation  # the memory's `allocations` once it was made
        self.tensor = static(stack[index, :num_slots].detach())
        self._with_neutral = static(stack[index].detach())
        self.path = ""  # of its layer
        self.is_lora = False  # A, B, B's bias, or their scaling or rank
        # The links that graphs read: for the shared table, and for each thread's.
        self._linked: Tensor | None = None
        self._thread = _ThreadLink()

    def __getstate__(self) -> dict[str, object]:
        """A copy is outside any `use`."""
        return vars(self) | {"_linked": None, "_thread": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _thread=_ThreadLink())

    def link(self, linked: Tensor | None, is_shared: bool) -> None:
        if linked is not None:
            static(linked)
        if is_shared:
            self._linked = linked
        else:
            self._thread.linked = linked

    def for_graph(self, is_shared: bool) -> Tensor:
        linked = self._linked if is_shared else self._thread.linked
        return self.tensor if linked is None else linked

    def of(self, slots: Tensor) -> Tensor:
        """Each slot's value. Slot -1 reads the neutral one, which follows the real slots."""
        return self._with_neutral[slots]


class Upload(NamedTuple):
    """Values for some buffers of one stack, ready to be written."""

    stack: Tensor
    indices: Tensor
    values: Tensor

    def write(self, slot: int) -> None:
        corner(self.stack.data.select(1, slot), self.values.shape[1:]).index_copy_(
            0, self.indices, self.values
        )


class DeviceCopy:
    """A copy to be made into some buffers of one stack, from tensors of one shape that are on the device.

    A trained adapter is written at every step, so the views of its slot are kept.
    """

    def __init__(self, buffers: list[SlotBuffer], sources: Callable[[], list[Tensor]]) -> None:
        self._buffers, self._sources = buffers, sources
        self._targets: tuple[int, list[Tensor]] = -1, []

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """A deep copy of the pool makes views of its own."""
        return type(self), (self._buffers, self._sources)

    def pairs(self, slot: int) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the places in a slot, and the tensor that belongs in each."""
        sources = self._sources()
        if self._targets[0] != slot:
            views = corner(self._buffers[0].stack.data.select(1, slot), sources[0].shape)
            self._targets = slot, [views[buffer.index] for buffer in self._buffers]
        return self._targets[1], sources


@torch.inference_mode(False)
@torch.no_grad()
def _copy_together(copies: Iterable[DeviceCopy], slot: int) -> None:
    """Makes the copies in few launches, with one list for each device and dtype.

    Tensors that are not contiguous get their own list, since one would make all in a list take a launch each.
    """
    lists: dict[object, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for targets, sources in (copy.pairs(slot) for copy in copies):
        is_dense = targets[0].is_contiguous() and sources[0].is_contiguous()
        all_targets, all_sources = lists[targets[0].device, targets[0].dtype, is_dense]
        all_targets += targets
        all_sources += sources
    for targets, sources in lists.values():
        torch_internals.copy_all(targets, sources)


class SlotMemory:
    def __init__(self, num_slots: int, device: torch.device) -> None:
        """`device` is that of the first layer, and of the slot tables."""
        self.num_slots, self.device = num_slots, device
        self._stacks: list[tuple[Spec, Tensor]] = []
        # The slots that a backward pass may yet read. Of compiled code we do not learn which they are.
        self.differentiated: set[int] = set()
        self.is_differentiated_in_graphs = False
        self.is_dropout_on = True  # a trainer may switch it off for all adapters
        self.writes = 0  # how often a slot has been given other values
        self.dropout: SlotBuffer | None = None  # each slot's probability, once an adapter trains with one
        # As long as the widest blend so far. The compiler would make a symbol of an int that changes.
        self.blend_columns: tuple[int, ...] = ()
        # Whether a compiled graph takes each call's width as a symbol, and so is the same for all widths.
        self.has_symbolic_width = False
        self._gpus: list[torch.device] = []
        self._streams: set[torch.cuda.Stream] = set()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"differentiated": set(), "_streams": set()}

    @property
    def nbytes(self) -> int:
        return sum(stack.untyped_storage().nbytes() for _, stack in self._stacks)

    @property
    def allocations(self) -> int:
        """A number that grows whenever there are new buffers."""
        return len(self._stacks)

    @property
    def devices(self) -> list[torch.device]:
        return list(dict.fromkeys(stack.device for _, stack in self._stacks))

    def is_capturing(self) -> bool:
        return bool(self._gpus) and torch.cuda.is_current_stream_capturing()

    @torch.inference_mode(False)
    def allocate(self, specs: Mapping[_Key, tuple[Spec, torch.device]]) -> dict[_Key, SlotBuffer]:
        """All of the buffers, or none if memory runs out."""
        groups: dict[tuple[Spec, torch.device], list[_Key]] = defaultdict(list)
        for key, placed in specs.items():
            groups[placed].append(key)
        try:
            stacks = {placed: self._stack(*placed, len(keys)) for placed, keys in groups.items()}
        except RuntimeError as error:
            if not torch_internals.is_out_of_memory(error):
                raise
            size = self.num_slots * sum(math.prod(s.shape) * s.dtype.itemsize for s, _ in specs.values())
            raise torch.OutOfMemoryError(
                f"there is no room for {size / 2**30:,.2f} GiB of slots, with num_slots = {self.num_slots}: "
                "attach with a lower num_slots or max_rank, or with fewer targets"
            ) from error
        self._stacks += [(spec, stack) for (spec, _), stack in stacks.items()]
        self._gpus = [device for device in self.devices if device.type == "cuda"]
        return {
            key: SlotBuffer(stacks[placed], index, self.num_slots, self.allocations)
            for placed, keys in groups.items()
            for index, key in enumerate(keys)
        }

    def _stack(self, spec: Spec, device: torch.device, buffers: int) -> Tensor:
        shape = (self.num_slots + (spec.neutral is not None), *spec.shape)
        size = math.prod(shape)
        padded = size + -size % _ALIGNED_ELEMENTS
        memory = torch.full((buffers, padded), spec.neutral or 0, dtype=spec.dtype, device=device)
        return memory[:, :size].view(buffers, *shape)

    def differentiated_among(self, slots: Collection[int]) -> Collection[int]:
        if self.is_differentiated_in_graphs:
            return slots
        return self.differentiated.copy()

    def write(self, slot: int, uploads: Sequence[Upload | DeviceCopy], only_trained: bool) -> None:
        """Gives a slot new values. Buffers without an upload go back to neutral, unless `only_trained`.

        If a backward pass may need what the slot holds, autograd will refuse that pass.
        """
        self.writes += 1
        if slot in self.differentiated_among([slot]):
            self.differentiated = set()
            increment_version([stack for _, stack in self._stacks])
        with self._between_streams():
            for spec, stack in () if only_trained else self._stacks:
                if spec.neutral is not None:
                    stack.data.select(1, slot).fill_(spec.neutral)
            self.rewrite(slot, uploads)

    def rewrite(self, slot: int, uploads: Sequence[Upload | DeviceCopy]) -> None:
        """With the values that the slot has already, which spoils no backward pass."""
        for upload in uploads:
            if isinstance(upload, Upload):
                upload.write(slot)
        _copy_together((upload for upload in uploads if isinstance(upload, DeviceCopy)), slot)

    def join_stream(self) -> list[torch.cuda.Stream]:
        """Note that the current CUDA streams use the slots, and return them."""
        current = [] if self.is_capturing() else [torch.cuda.current_stream(gpu) for gpu in self._gpus]
        for stream in current:
            if stream not in self._streams:
                _wait([stream], self._streams)
                self._streams.add(stream)
        return current

    @contextmanager
    def _between_streams(self) -> Iterator[None]:
        """A write comes after what other streams have queued, and before what they queue later."""
        current = self.join_stream()
        _wait(current, self._streams)
        yield
        _wait(self._streams, current)


def _wait(streams: Collection[torch.cuda.Stream], others: Collection[torch.cuda.Stream]) -> None:
    for stream, other in itertools.product(streams, others):
        if stream != other and stream.device == other.device:
            stream.wait_stream(other)


def corner(stacked: Tensor, shape: Sequence[int]) -> Tensor:
    """The leading part of each tensor in a stack."""
    return stacked[(slice(None), *(slice(size) for size in shape))]
