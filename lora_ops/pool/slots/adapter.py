"""One adapter, packed so that it enters a slot by a few large copies rather than by one for each tensor."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.optim.optimizer import register_optimizer_step_post_hook

from lora_ops import _compat
from lora_ops.pool.slots.memory import Block, Page, SlotBuffer

if TYPE_CHECKING:
    from lora_ops.pool.changes import BaseWeights

_WATCHED = "_lora_ops_watched"
_AFTER_STEPS: list[weakref.WeakMethod[Callable[[], None]]] = []


class Pack(NamedTuple):
    """The values of one shape for buffers of one stack."""

    buffers: list[SlotBuffer]
    indices: Tensor  # of the buffers in their stack, on the device
    # Stacked in host memory, or float32 parameters on the device once the adapter is trained.
    values: Tensor | list[nn.Parameter]


class PackedAdapter:
    """A value that is smaller than its buffer fills the leading corner, so a low rank takes little room."""

    def __init__(self, values: Mapping[SlotBuffer, Tensor], features: Collection[str] = ()) -> None:
        self.source = object()  # tells it from other adapters, without keeping it alive
        self.features = features  # what it has beyond plain LoRA, by the config's names
        self.fields: Mapping[str, object] = {}  # of the config that it came with
        groups: dict[tuple[int, torch.Size], list[SlotBuffer]] = defaultdict(list)
        for buffer, value in values.items():
            groups[id(buffer.stack), value.shape].append(buffer)
        self.buffers = list(values)
        self.packs = [_pack(buffers, [values[buffer] for buffer in buffers]) for buffers in groups.values()]
        self.parameters: dict[SlotBuffer, nn.Parameter] = {}
        self.paths = dict.fromkeys(buffer.path for buffer in values)  # of its layers
        self.base: BaseWeights | None = None
        self.page: Page | None = None  # its latest

    def __setstate__(self, state: dict[str, object]) -> None:
        """A copied parameter loses its attributes."""
        vars(self).update(state)
        if self.parameters:
            _watch_steps(self.parameters.values())

    @property
    def host_bytes(self) -> int:
        return sum(pack.values.nbytes for pack in self.packs if isinstance(pack.values, Tensor))

    def values(self) -> dict[SlotBuffer, Tensor]:
        return {
            buffer: value
            for pack in self.packs
            for buffer, value in zip(pack.buffers, pack.values, strict=True)
        }

    @torch.inference_mode(False)
    def make_trainable(self, values: Mapping[SlotBuffer, Tensor], buffers: Collection[SlotBuffer]) -> None:
        """From now on these buffers have parameters, which start as copies of `values`."""
        self.parameters = {
            buffer: nn.Parameter(
                torch.empty(values[buffer].shape, dtype=torch.float32, device=buffer.stack.device)
            )
            for buffer in buffers
        }
        _watch_steps(self.parameters.values())
        self.assign(values)

    @torch.no_grad()
    def assign(self, values: Mapping[SlotBuffer, Tensor]) -> None:
        """Give a trainable adapter other values of the same shapes, in the parameters that it has."""
        self.packs = [
            pack._replace(values=[self.parameters[buffer] for buffer in pack.buffers])
            if pack.buffers[0] in self.parameters
            else _pack(pack.buffers, [values[buffer] for buffer in pack.buffers])
            for pack in self.packs
        ]
        for buffer, parameter in self.parameters.items():
            parameter.copy_(values[buffer])

    def has_changed(self) -> bool:
        """Since it was paged in. A write through `.data` does not show."""
        return self.page is not None and self.version() != self.page.version

    def version(self) -> int:
        return sum(map(_compat.version_of, self.parameters.values()))

    @torch.no_grad()
    def upload(self) -> list[Block]:
        """The part of paging in that can run out of memory. It does not wait for the GPU."""
        blocks = []
        for buffers, indices, values in self.packs:
            stack, stacked = (
                buffers[0].stack,
                values if isinstance(values, Tensor) else torch.stack([*values]),
            )
            blocks.append(
                Block(stack, indices, stacked.to(stack.device, stack.dtype, non_blocking=stack.is_cuda))
            )
        return blocks


def _watch_steps(parameters: Iterable[nn.Parameter]) -> None:
    """A fused optimiser's step leaves the versions of its parameters as they were, so we raise them."""
    for parameter in parameters:
        setattr(parameter, _WATCHED, True)
    _register_step_hook()


def call_after_steps(method: Callable[[], None]) -> None:
    """Whenever an optimiser has changed any adapter's parameters, while the method's object lives."""
    _AFTER_STEPS.append(weakref.WeakMethod(method, _AFTER_STEPS.remove))


@functools.cache
def _register_step_hook() -> None:
    def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        held = (own for group in optimizer.param_groups for own in group["params"])
        if stepped := [own for own in held if hasattr(own, _WATCHED) and own.grad is not None]:
            increment_version(stepped)
            for reference in _AFTER_STEPS.copy():
                if method := reference():
                    method()

    register_optimizer_step_post_hook(after_step)


@torch.no_grad()
def _pack(buffers: list[SlotBuffer], values: list[Tensor]) -> Pack:
    stack, shape = buffers[0].stack, (len(buffers), *values[0].shape)
    packed = torch.empty(shape, dtype=stack.dtype, device="cpu", pin_memory=stack.is_cuda)
    for place, value in zip(packed, values, strict=True):
        place.copy_(value)
    return Pack(buffers, torch.tensor([buffer.index for buffer in buffers], device=stack.device), packed)
