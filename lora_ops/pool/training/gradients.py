"""Carries the gradients of the slots to the parameters of the adapters that are in them.

The layers, and so the compiled graphs, see only the slots. The link is made outside the graphs, from just
the adapters of one batch, so the others' `.grad` stays None.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lora_ops import _compat
from lora_ops.pool import torch_internals
from lora_ops.pool.store.adapter import PackedAdapter, Page
from lora_ops.pool.store.memory import SlotBuffer, corner
from lora_ops.pool.training.registry import Registry

# From so many elements on, copying a gradient twice takes longer than a launch for it alone.
_LARGE = 1 << 19


class Trained(NamedTuple):
    """What is trained in one batch."""

    buffers: Sequence[SlotBuffer]  # in which any adapter has been trained
    packed_adapters: Mapping[Page, PackedAdapter]
    registry: Registry


class _Link(torch.autograd.Function):
    """Passes the slots' tensors on, and hands each slot's gradient to its adapter's parameters."""

    @staticmethod
    def forward(
        ctx: Any, trained: Trained, tensors: list[Tensor], places: list[int], absent: list[Tensor], *_: Tensor
    ) -> tuple[Tensor, ...]:
        """`places` are those of the adapters in the tensors' first dimension."""
        ctx.trained, ctx.places, ctx.absent = trained, places, absent
        ctx.is_replicated = trained.registry.is_replicated()
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        buffers, packed_adapters, registry = ctx.trained
        if any(packed.version() != page.version for page, packed in packed_adapters.items()):
            raise RuntimeError(
                "an adapter's parameters were changed after the forward pass, so this backward pass belongs "
                "to their old values. Call backward before the update"
            )
        found = {
            buffer: gradient
            for buffer, gradient in zip(buffers, gradients, strict=True)
            if gradient is not None
        }
        parts: list[Tensor | None] = []
        cut_out = _cut_out(dict(zip(packed_adapters.values(), ctx.places, strict=True)), found)
        for page, packed in packed_adapters.items():
            parts += _gradients_of(packed, cut_out[packed], ctx.is_replicated)
            packed.differentiated_version = page.version
        registry.reduce_after_backward()
        return None, None, None, None, None, *parts, *map(torch.zeros_like, ctx.absent)


def _cut_out(
    places: Mapping[PackedAdapter, int], found: Mapping[SlotBuffer, Tensor]
) -> dict[PackedAdapter, dict[SlotBuffer, Tensor]]:
    """Copies each adapter's part of the slots' gradients, as contiguous float32 tensors.

    There are thousands, so small ones are stacked, once for all adapters that have the same buffers.
    """
    sharers: dict[tuple[SlotBuffer, ...], list[tuple[PackedAdapter, torch.Size]]] = defaultdict(list)
    for packed in places:
        for pack in packed.packs:
            if pack.copy is not None and (buffers := tuple(filter(found.__contains__, pack.buffers))):
                sharers[buffers].append((packed, pack.shape))
    parts: dict[PackedAdapter, dict[SlotBuffer, Tensor]] = {packed: {} for packed in places}
    for buffers, adapters in sharers.items():
        gradients = [found[buffer] for buffer in buffers]
        is_large, is_shared = gradients[0][0].numel() >= _LARGE, 2 * len(adapters) >= len(gradients[0])
        all_slots = torch.stack(gradients) if is_shared and not is_large else None
        for packed, shape in adapters:
            place = places[packed]
            if is_large:
                stacks = [gradient[place : place + 1] for gradient in gradients]
            elif all_slots is None:
                stacks = [torch.stack([gradient[place] for gradient in gradients])]
            else:
                stacks = [all_slots[:, place]]
            # Always a copy: a view would keep the other adapters' gradients alive.
            copies = (
                corner(stack, shape).to(torch.float32, copy=True, memory_format=torch.contiguous_format)
                for stack in stacks
            )
            parts[packed].update(zip(buffers, itertools.chain(*map(Tensor.unbind, copies)), strict=True))
    return parts


def _gradients_of(
    packed: PackedAdapter, by_buffer: Mapping[SlotBuffer, Tensor], fills: bool
) -> list[Tensor | None]:
    """Returns a gradient for each of an adapter's sources. `fills` gives zeros in place of None."""
    if packed.has_plain_sources and not fills:
        return list(map(by_buffer.get, packed.sources))
    return [
        source.gradient(by_buffer[buffer])
        if buffer in by_buffer
        else torch.zeros_like(source.parameter)
        if fills
        else None
        for buffer, source in packed.sources.items()
    ]


@torch.enable_grad()
def _linked(trained: Trained, tensors: list[Tensor], places: list[int]) -> tuple[Tensor, ...]:
    """Returns aliases of the tensors whose gradients reach the parameters, even under `no_grad`.

    Gradients may be switched on later, inside the `use`.
    """
    # With this they need gradients in a batch of untrained adapters too, and one graph serves both.
    anchor, present = torch.empty(0, requires_grad=True), trained.packed_adapters.values()
    parameters = [source.parameter for packed in present for source in packed.sources.values()]
    absent = trained.registry.awaited_beside(present)
    return _compat.apply_directly(_Link, trained, tensors, places, absent, anchor, *parameters, *absent)


class Linker:
    """Makes the links of each batch."""

    def __init__(self, registry: Registry, num_slots: int) -> None:
        self.registry, self.num_slots = registry, num_slots
        # The buffers in which any adapter has been trained. It only grows, so that graphs stay valid.
        self.buffers: tuple[SlotBuffer, ...] = ()

    def add(self, buffers: Iterable[SlotBuffer]) -> None:
        self.buffers = tuple(dict.fromkeys([*self.buffers, *buffers]))

    def __call__(self, pages: Sequence[Page]) -> "BatchLinks":
        return BatchLinks(self, pages)


class BatchLinks:
    """Ties one batch's slots to their parameters. Doing so takes long, so it waits until they are read.

    The history of gradient checkpointing keeps it for long, so after `release` it holds no tensor or adapter.
    """

    def __init__(self, linker: Linker, pages: Sequence[Page]) -> None:
        self._linker, self._buffers, self._pages = linker, linker.buffers, pages
        self._trained: Trained | None = None
        self._aliases: dict[SlotBuffer, Tensor] | None = None
        self._gathered: SlotCopies | None = None
        self._is_gathered = SlotCopies.saves_work(pages, linker.num_slots)
        self._find_trained()

    def _find_trained(self) -> Trained:
        if self._trained is None:
            present = {page: page.packed for page in self._pages if page.is_trained and page.packed}
            if len(present) < sum(page.is_trained for page in self._pages):
                raise RuntimeError(
                    "an adapter was updated or unloaded between this forward pass and its backward pass: "
                    "call backward first"
                )
            self._trained = Trained(self._buffers, present, self._linker.registry)
        return self._trained

    @torch_internals.never_traced
    @torch.inference_mode(False)
    def _make(self) -> dict[SlotBuffer, Tensor]:
        trained = self._find_trained()
        slots = [page.slot for page in trained.packed_adapters]
        linked = _linked(trained, [buffer.tensor for buffer in trained.buffers], slots)
        return dict(zip(trained.buffers, linked, strict=True))

    def aliases(self) -> Mapping[SlotBuffer, Tensor]:
        if self._aliases is None:
            self._aliases = self._make()
        return self._aliases

    @property
    def gathered(self) -> "SlotCopies | None":
        if self._gathered is None and self._is_gathered:
            self._gathered = SlotCopies(self._find_trained(), self._pages, self._linker.num_slots)
        return self._gathered

    @property
    def nbytes(self) -> int:
        return 0 if self._gathered is None else self._gathered.nbytes

    def release(self) -> None:
        self._trained = self._aliases = self._gathered = None


class SlotCopies:
    """Copies of a batch's slots, for a pool with many more. A gradient is as large as its tensor, so the
    backward pass then costs by the batch's adapters. Nothing is copied until a layer needs gradients."""

    def __init__(self, trained: Trained, pages: Sequence[Page], num_slots: int) -> None:
        self._trained, self._num_slots = trained, num_slots
        self._slots = [page.slot for page in pages]
        self.count = max(1, len(pages))
        self._stacks: dict[int, Tensor] = {}
        self._indices: dict[torch.device, Tensor] = {}
        self._links: dict[SlotBuffer, Tensor] = {}

    @staticmethod
    def saves_work(pages: Sequence[Page], num_slots: int) -> bool:
        return 2 * max(1, len(pages)) <= num_slots

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self._stacks.values(), *self._indices.values()))

    def _on(self, device: torch.device) -> Tensor:
        """Returns the batch's slots, and then each slot's place among those. The last is for no adapter."""
        if device not in self._indices:
            places = [-1] * (self._num_slots + 1)
            for place, slot in enumerate(self._slots):
                places[slot] = place
            is_cuda = device.type == "cuda"
            staged = torch.tensor(
                (self._slots or [0]) + places, dtype=torch.int32, device="cpu", pin_memory=is_cuda
            )
            self._indices[device] = staged.to(device, non_blocking=is_cuda)
        return self._indices[device]

    def places(self, slots: Tensor) -> Tensor:
        return self._on(slots.device)[self.count :][slots]

    def _copy(self, buffer: SlotBuffer) -> Tensor:
        if id(stack := buffer.stack) not in self._stacks:
            self._stacks[id(stack)] = stack.index_select(1, self._on(stack.device)[: self.count])
        return self._stacks[id(stack)][buffer.index]

    def of(self, buffer: SlotBuffer) -> Tensor:
        if not self._links:
            buffers = self._trained.buffers
            places = [self._slots.index(page.slot) for page in self._trained.packed_adapters]
            linked = _linked(self._trained, [self._copy(buffer) for buffer in buffers], places)
            self._links = dict(zip(buffers, linked, strict=True))
        return self._links[buffer] if buffer in self._links else self._copy(buffer)
