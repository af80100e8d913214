"""One adapter, packed so that it enters a slot by a few large copies rather than by one for each tensor."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.optim.optimizer import register_optimizer_step_post_hook

from lora_ops.pool import torch_internals
from lora_ops.pool.peft.keys import PREFIX
from lora_ops.pool.store.memory import DeviceCopy, SlotBuffer, Upload

_WATCHED = "_lora_ops_watched"
_AFTER_STEPS: list[weakref.WeakMethod[Callable[[], None]]] = []

# Short forms of the base's parameters by their ids, so that several adapters' checks read each one once.
Digests = dict[int, list[Tensor]]


class Derived(NamedTuple):
    """A value that is computed from a parameter, element by element, and its derivative by that."""

    value: Tensor
    slope: Tensor


class Source(NamedTuple):
    """The parameter that a buffer's value comes from. Tied buffers have the same."""

    key: str  # PEFT's
    parameter: nn.Parameter
    is_transposed: bool = False
    derived: Derived | None = None  # what the buffer holds, if not the parameter itself

    @property
    def is_plain(self) -> bool:
        """Whether the buffer holds the parameter just as it is."""
        return not self.is_transposed and self.derived is None

    def oriented(self, tensor: Tensor) -> Tensor:
        """Turns a tensor from the buffer's shape to the parameter's, or back."""
        return tensor.mT if self.is_transposed else tensor

    def value(self) -> Tensor:
        """Returns the buffer's value."""
        return self.oriented(self.parameter if self.derived is None else self.derived.value)

    def gradient(self, of_buffer: Tensor) -> Tensor:
        """Returns what the gradient of the buffer's value adds to the parameter's."""
        return self.oriented(of_buffer) if self.derived is None else of_buffer * self.derived.slope


class Pack(NamedTuple):
    """The values of one shape for buffers of one stack."""

    buffers: list[SlotBuffer]
    indices: Tensor  # of the buffers in their stack, on the device
    shape: torch.Size  # of each value
    # Stacked in host memory, or float32 parameters on the device once it is trained.
    values: Tensor | list[Source]
    copy: DeviceCopy | None  # of the parameters

    def each(self) -> Iterable[Tensor]:
        """Returns each buffer's value."""
        return self.values if isinstance(self.values, Tensor) else _values_of(self.values)


def _values_of(sources: list[Source]) -> list[Tensor]:
    """Each `use` asks for hundreds, so the usual kind takes no call."""
    return [
        source.parameter if source.derived is None and not source.is_transposed else source.value()
        for source in sources
    ]


@dataclass(eq=False)
class Page:
    """The values of one adapter in one slot."""

    slot: int
    packed: "PackedAdapter | None"  # None once the adapter has other values, or has left the slot
    source: object  # the adapter's
    version: int  # of its parameters
    is_trained: bool
    is_intact: bool = True  # the slot still has the values

    @property
    def is_current(self) -> bool:
        return self.packed is not None


class PackedAdapter:
    """A value that is smaller than its buffer fills the leading corner, so a low rank takes little room."""

    def __init__(self, values: Mapping[SlotBuffer, Tensor]) -> None:
        self.source = object()  # tells it from other adapters, without keeping it alive
        self.fields: Mapping[str, Any] = {}  # of the config that it came with
        self.buffers = list(values)
        self.packs = _packs(values, {})
        self.sources: Mapping[SlotBuffer, Source] = {}
        self.parameters: dict[str, nn.Parameter] = {}  # by PEFT's keys
        self.has_plain_sources = True
        self.differentiated_version: int | None = None  # of the parameters, in the latest backward pass
        self.paths = dict.fromkeys(buffer.path for buffer in values)  # of its layers
        # Raises if base weights that its values were computed from have changed.
        self.check_base: Callable[[Digests | None], None] | None = None
        self.derive: Callable[[], None] | None = None  # brings its sources' derived values up to date
        self.page: Page | None = None  # its latest
        # Whether its page must be written whole, scaling and dropout too, whatever the versions say.
        self.is_page_stale = False
        # A layer in which it has something that no strength can scale.
        self.path_beyond_lora = next((buffer.path for buffer in values if not buffer.is_lora), None)

    def __setstate__(self, state: dict[str, object]) -> None:
        """A copied parameter loses its attributes, and counts its versions from the start."""
        vars(self).update(state)
        if self.parameters:
            watch_steps(self.parameters.values())
            self.is_page_stale = True

    @property
    def has_dropout(self) -> bool:
        return bool(self.parameters and self.fields.get("lora_dropout"))

    @property
    def host_bytes(self) -> int:
        return sum(pack.values.nbytes for pack in self.packs if isinstance(pack.values, Tensor))

    @property
    def index_bytes(self) -> int:
        return sum(pack.indices.nbytes for pack in self.packs)

    def values(self) -> dict[SlotBuffer, Tensor]:
        """Returns what each buffer holds for the adapter. Trained values are not copied."""
        if self.derive is not None:
            self.derive()
        return {
            buffer: value
            for pack in self.packs
            for buffer, value in zip(pack.buffers, pack.each(), strict=True)
        }

    def make_trainable(
        self, values: Mapping[SlotBuffer, Tensor], sources: Mapping[SlotBuffer, Source]
    ) -> None:
        """From now on these buffers have parameters, which start as copies of `values`."""
        self.sources = sources
        self.parameters = {source.key: source.parameter for source in sources.values()}
        self.has_plain_sources = all(source.is_plain for source in sources.values())
        watch_steps(self.parameters.values())
        self.assign(values)

    @torch.no_grad()
    def assign(self, values: Mapping[SlotBuffer, Tensor]) -> None:
        """Give a trainable adapter other values of the same shapes, in the parameters that it has."""
        self.is_page_stale, self.packs = True, _packs(values, self.sources)
        for buffer, source in self.sources.items():
            # Of tied buffers, the parameter's own has the say.
            if source.derived is None and source.key.startswith(f"{PREFIX}{buffer.path}."):
                source.parameter.copy_(source.oriented(values[buffer]))

    def has_changed(self) -> bool:
        """Whether a parameter was written, other than through `.data`, since it was paged in."""
        return self.page is not None and (self.is_page_stale or self.version() != self.page.version)

    def version(self) -> int:
        return sum(map(torch_internals.version_of, self.parameters.values()))

    @torch.no_grad()
    def upload(self, only_trained: bool = False) -> list[Upload | DeviceCopy]:
        """Returns its values on the device, without waiting. This part of paging can run out of memory."""
        if self.derive is not None:
            self.derive()
        uploads: list[Upload | DeviceCopy] = [pack.copy for pack in self.packs if pack.copy is not None]
        for pack in () if only_trained else self.packs:
            if isinstance(pack.values, Tensor):
                stack = pack.buffers[0].stack
                values = pack.values.to(stack.device, stack.dtype, non_blocking=stack.is_cuda)
                uploads.append(Upload(stack, pack.indices, values))
        return uploads


def watch_steps(parameters: Iterable[nn.Parameter]) -> None:
    """Has each optimiser's step raise these parameters' versions, which a fused one would not do."""
    for parameter in parameters:
        setattr(parameter, _WATCHED, True)
    _register_step_hook()


def call_after_steps(method: Callable[[], None]) -> None:
    """Calls a method after each step that changes an adapter, for as long as its object lives."""
    _AFTER_STEPS.append(weakref.WeakMethod(method, _AFTER_STEPS.remove))


@functools.cache
def _register_step_hook() -> None:
    def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        held = (tensor for group in optimizer.param_groups for tensor in group["params"])
        if stepped := [tensor for tensor in held if hasattr(tensor, _WATCHED) and tensor.grad is not None]:
            increment_version(stepped)
            for reference in _AFTER_STEPS.copy():
                if method := reference():
                    method()

    register_optimizer_step_post_hook(after_step)


def _packs(values: Mapping[SlotBuffer, Tensor], sources: Mapping[SlotBuffer, Source]) -> list[Pack]:
    groups: dict[tuple[int, torch.Size, bool, bool], list[SlotBuffer]] = defaultdict(list)
    for buffer, value in values.items():
        is_transposed = buffer in sources and sources[buffer].is_transposed
        groups[id(buffer.stack), value.shape, buffer in sources, is_transposed].append(buffer)
    packs = []
    for (_, shape, is_trained, _), buffers in groups.items():
        indices = torch.tensor([buffer.index for buffer in buffers], device=buffers[0].stack.device)
        if is_trained:
            trained = [sources[buffer] for buffer in buffers]
            if all(source.is_plain for source in trained):
                copy = DeviceCopy(buffers, functools.partial(list, [source.parameter for source in trained]))
            else:
                copy = DeviceCopy(buffers, functools.partial(_values_of, trained))
            packs.append(Pack(buffers, indices, shape, trained, copy))
        else:
            packs.append(Pack(buffers, indices, shape, _on_host(buffers, values), None))
    return packs


@torch.no_grad()
def _on_host(buffers: list[SlotBuffer], values: Mapping[SlotBuffer, Tensor]) -> Tensor:
    stack, shape = buffers[0].stack, (len(buffers), *values[buffers[0]].shape)
    packed = torch.empty(shape, dtype=stack.dtype, device="cpu", pin_memory=stack.is_cuda)
    for place, buffer in zip(packed, buffers, strict=True):
        place.copy_(values[buffer])
    return packed
