"""A model with our forwards in place of its own, and the buffers that they read."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from lora_ops.pool import patches
from lora_ops.pool.changes import ReplacedLayers
from lora_ops.pool.layers import targets
from lora_ops.pool.layers.base import Layer, Values
from lora_ops.pool.layers.matrix import AFFINE, MatrixLayer
from lora_ops.pool.slots.memory import SlotBuffer, SlotMemory, Spec
from lora_ops.pool.slots.paging import Pager
from lora_ops.pool.slots.scheduler import finish
from lora_ops.pool.slots.selection import Selection
from lora_ops.pool.training.head import HeadCheck
from lora_ops.pool.training.registry import Registry


class AdaptedModel:
    def __init__(self, model: nn.Module, layers: list[Layer], num_slots: int, max_rank: int) -> None:
        self.model, self.max_rank = model, max_rank
        self.memory = SlotMemory(num_slots, layers[0].device)
        self.selection = Selection(Pager(self.memory))
        # The targets, which take LoRA. `layers` adds the modules that adapters only replace.
        self.targets = {layer.module: layer for layer in layers}
        self.layers: dict[nn.Module, Layer] = {}
        self._install((layer, name) for layer in layers for own in layer.loras() for name in own.specs())
        patches.wrap_calls(model, self.selection, layers)
        self.replaced_layers = ReplacedLayers(model, self.layers)
        self.selection.checks.append(self.replaced_layers)
        self.registry = self.selection.pager.registry
        self._head_check: HeadCheck | None = None
        patches.patch(model, "zero_grad", functools.partial(_zero_grad, model.zero_grad, self.registry))

    def replaceable(self, path: str) -> Layer:
        """The layer that would serve an adapter's own copy of a module."""
        layer = self.layers.get(self.model.get_submodule(path))
        return layer or targets.replaceable_at(self.model, path, self.max_rank)

    def by_buffer(self, adapter: Mapping[Layer, Values]) -> dict[SlotBuffer, Tensor]:
        """Makes the buffers that no adapter has needed so far, which is all that can cause a recompile."""
        wanted = [(layer, name) for layer, values in adapter.items() for name in values]
        if any(name in AFFINE for _, name in wanted):
            # For all layers at once, so that the next such adapter costs no compile.
            matrices = [layer for layer in self.targets.values() if isinstance(layer, MatrixLayer)]
            wanted += [(layer, name) for layer in matrices for name in AFFINE]
        self._install(wanted)
        return {
            layer.buffers[name]: value for layer, values in adapter.items() for name, value in values.items()
        }

    def by_layer(self, values: Mapping[SlotBuffer, Tensor]) -> dict[Layer, Values]:
        found = {
            layer: {name: values[buffer] for name, buffer in layer.buffers.items() if buffer in values}
            for layer in self.layers.values()
        }
        return {layer: own for layer, own in found.items() if own}

    def dropout_buffer(self) -> SlotBuffer:
        """Until an adapter needs it, the layers run without dropout's arithmetic."""
        with self.selection.scheduler.lock:
            if self.memory.dropout is None:
                spec = Spec((), torch.float32, neutral=0)
                self.memory.dropout = self.memory.allocate({"": (spec, self.memory.device)})[""]
            return self.memory.dropout

    def check_head(self, trained: Collection[str]) -> None:
        """From now on, if the head is among these paths."""
        head = self.layers.get(getattr(self.model, "get_output_embeddings", lambda: None)())  # type: ignore[arg-type]
        if head is not None and head.path in trained and self._head_check is None:
            self._head_check = HeadCheck(self.model, head)

    @contextmanager
    def without_autocast(self) -> Iterator[None]:
        with ExitStack() as stack:
            for kind in {device.type for device in self.memory.devices}:
                stack.enter_context(torch.autocast(kind, enabled=False))
            yield

    def restore(self) -> None:
        self.selection.is_detached = True
        self.registry.unregister(self.model)
        if self._head_check is not None:
            self._head_check.remove()
        for module in {*self.model.modules(), *self.layers}:
            patches.restore(module)

    def _install(self, wanted: Iterable[tuple[Layer, str]]) -> None:
        specs = {
            (layer, name): (layer.specs()[name], layer.device)
            for layer, name in wanted
            if name not in layer.buffers
        }
        with self.selection.scheduler.lock:
            finish(functools.partial(self._hand_out, self.memory.allocate(specs)))

    def _hand_out(self, buffers: Mapping[tuple[Layer, str], SlotBuffer]) -> None:
        for (layer, name), buffer in buffers.items():
            buffer.path, layer.buffers[name] = layer.path, buffer
            buffer.is_lora = any(name in own.buffer_names for own in layer.loras())
            if layer.module not in self.layers:
                layer.selection = self.selection
                patches.patch(layer.module, "forward", layer.forward)
                self.layers[layer.module] = layer


def _zero_grad(original: Callable[[bool], None], registry: Registry, set_to_none: bool = True) -> None:
    """Training loops such as transformers' clear gradients through the model, which may not hold ours."""
    original(set_to_none)
    if not registry.is_registered:
        registry.zero_grad(set_to_none)
