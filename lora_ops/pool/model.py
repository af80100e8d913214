"""A model with our forwards in place of its own, and the buffers that they read."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lora_ops.pool import calls, patches
from lora_ops.pool.choice.scheduler import finish
from lora_ops.pool.choice.selection import Selection
from lora_ops.pool.layers import kinds, parents
from lora_ops.pool.layers.base import AdaptedLayer, Values
from lora_ops.pool.layers.changes import BaseWeights, ReplacedLayers
from lora_ops.pool.layers.matrix import LORA_BIAS, PER_OUTPUT
from lora_ops.pool.store.adapter import PackedAdapter
from lora_ops.pool.store.memory import SlotBuffer
from lora_ops.pool.warm_up import WarmUp


class AdaptedModel:
    """A model's adapted layers, the slots that they read, and the selection that tells them which."""

    def __init__(
        self, model: nn.Module, layers: list[AdaptedLayer], selection: Selection, max_rank: int
    ) -> None:
        self.model, self.max_rank = model, max_rank
        self.owner: Any = model  # what `attach` was given, which may be a pipeline around the model
        self.selection, self.memory = selection, selection.memory
        # The targets, which take LoRA. `layers` adds the packed modules, and those that adapters replace.
        self.targets = {layer.module: layer for layer in layers}
        self.layers: dict[nn.Module, AdaptedLayer] = {}
        self.pass_starts: dict[tuple[nn.Module, str], calls.Forward] = {}
        self._wrapped: list[object] = []
        self._install((layer, name) for layer in layers for lora in layer.loras() for name in lora.specs())
        self.on_restore: list[Callable[[], None]] = []  # each is safe to repeat
        calls.leave_to_python()
        try:
            self._take_weights()
            self._watch_parents()
        except BaseException:
            AdaptedModel.restore(self)
            raise
        self.replaced_layers = ReplacedLayers(model, self.layers)
        self.selection.checks.append(self.replaced_layers)
        self.selection.before_pass.append(WarmUp(model, self.layers))

    def start_passes_at(self, module: nn.Module, kind: calls.Forward, name: str = "forward") -> None:
        """Makes a method a call of its own: it takes `adapter_names`, and its layers share their routings."""
        self.pass_starts[module, name] = kind
        self.wrap(module, name, calls.forward, kind)
        if name == "forward" and (hook := patches.accelerate_hook(module)) is not None:
            guard = functools.partial(_refuse_without_hook, hook)
            self.on_restore.append(module.register_forward_pre_hook(guard).remove)

    def wrap(self, owner: object, name: str, around: calls.Method, context: object) -> None:
        """Has `around(selection, method, context, *args, **kwargs)` stand in for a method."""
        self._wrapped.append(owner)
        patches.wrap(owner, name, around, self.selection, context)

    def _take_weights(self) -> None:
        for path, module in self.model.named_modules():
            is_new = path and module not in self.layers
            if is_new and (layer := kinds.packed_at(self.model, path, self.max_rank)) is not None:
                self._stand_in(layer)
        for layer in self.layers.values():
            layer.install()

    def _watch_parents(self) -> None:
        for module in self.model.modules():
            for name, value in parents.without_fused_paths(module).items():
                patches.patch(module, name, value)
        read: dict[nn.Module, list[AdaptedLayer]] = defaultdict(list)
        around_time_first = parents.around_time_first(self.model)
        for layer in self.targets.values():
            layer.may_be_time_first = parents.nearest_model(self.model, layer.path) in around_time_first
            layer.is_time_first = parents.is_time_first(
                self.model.get_submodule(layer.path.rpartition(".")[0])
            )
            for reader in parents.readers(self.model, layer.path) if layer.may_be_only_read else ():
                layer.is_watched = True
                read[reader].append(layer)
        for parent, layers in read.items():
            self.wrap(parent, "forward", calls.watching_forward, layers)

    def pack(
        self, name: str, adapter: Mapping[AdaptedLayer, Values], fields: Mapping[str, Any]
    ) -> PackedAdapter:
        """An adapter in host memory, ready for the scheduler. `fields` are those of its config."""
        packed = PackedAdapter(self.by_buffer(adapter))
        packed.fields = fields
        if any("gain" in values for values in adapter.values()):
            packed.check_base = BaseWeights(name, adapter, bool(fields.get("use_dora"))).check
        return packed

    def checked(self, name: str) -> PackedAdapter:
        """The adapter of this name, unless base weights that it was computed from have changed."""
        packed = self.selection.pager.packed(name)
        if packed.check_base is not None:
            packed.check_base({})
        return packed

    def replaceable(self, path: str) -> AdaptedLayer:
        """The layer that would serve an adapter's own copy of a module."""
        layer = self.layers.get(self.model.get_submodule(path))
        return layer or kinds.replaceable_at(self.model, path, self.max_rank)

    def by_buffer(self, adapter: Mapping[AdaptedLayer, Values]) -> dict[SlotBuffer, Tensor]:
        """Makes the buffers that no adapter has needed so far, which is all that can cause a recompile."""
        wanted = [(layer, name) for layer, values in adapter.items() for name in values]
        # All of these, and for all layers at once, so that the next such adapter costs no compile.
        names, lacking = (
            (*PER_OUTPUT, LORA_BIAS),
            {name for layer, name in wanted if name not in layer.buffers},
        )
        if not lacking.isdisjoint(PER_OUTPUT):
            wanted += _having(self.targets.values(), names)
        elif LORA_BIAS in lacking:  # The layers that have reserved it are to keep their graphs.
            wanted += _having(
                (layer for layer in self.targets.values() if LORA_BIAS not in layer.buffers), names
            )
        self._install(wanted)
        return {
            layer.buffers[name]: value for layer, values in adapter.items() for name, value in values.items()
        }

    def reserve(self, layers: Iterable[AdaptedLayer], names: Collection[str]) -> None:
        """Makes these buffers now, so that the first adapter that needs them costs no compile."""
        self._install(_having(layers, names))

    def by_layer(self, values: Mapping[SlotBuffer, Tensor]) -> dict[AdaptedLayer, Values]:
        found = {
            layer: {name: values[buffer] for name, buffer in layer.buffers.items() if buffer in values}
            for layer in self.layers.values()
        }
        return {layer: held for layer, held in found.items() if held}

    @contextmanager
    def without_autocast(self) -> Iterator[None]:
        with ExitStack() as stack:
            for kind in {device.type for device in self.memory.devices}:
                stack.enter_context(torch.autocast(kind, enabled=False))
            yield

    def restore(self) -> None:
        for layer in self.layers.values():
            layer.uninstall()
        for undo in self.on_restore:
            undo()
        self.selection.is_detached = True
        for owner in (*self.model.modules(), *self.layers, *self._wrapped):
            patches.restore(owner)

    def _install(self, wanted: Iterable[tuple[AdaptedLayer, str]]) -> None:
        specs = {
            (layer, name): (layer.specs()[name], layer.device)
            for layer, name in wanted
            if name not in layer.buffers
        }
        with self.selection.scheduler.lock:
            finish(functools.partial(self._hand_out, self.memory.allocate(specs)))

    def _hand_out(self, buffers: Mapping[tuple[AdaptedLayer, str], SlotBuffer]) -> None:
        for (layer, name), buffer in buffers.items():
            buffer.path, layer.buffers[name] = layer.path, buffer
            buffer.is_lora = name == LORA_BIAS or any(name in lora.buffer_names for lora in layer.loras())
            if layer.module not in self.layers:
                self._stand_in(layer)

    def _stand_in(self, layer: AdaptedLayer) -> None:
        head = getattr(self.model, "get_output_embeddings", lambda: None)()
        layer.selection, layer.is_head = self.selection, layer.module is head
        layer.stand_in()
        self.layers[layer.module] = layer


def _refuse_without_hook(hook: object, module: nn.Module, _: object) -> None:
    """Raises once accelerate has taken this hook away, and our forward with it.

    The module's own forward would accept `adapter_names` among its keywords, and give the base's result.
    """
    if patches.accelerate_hook(module) is not hook:
        raise ValueError(
            f"the forward of {type(module).__name__} was replaced after attach, when accelerate's hook was"
            " removed or changed: detach the pool, and attach again"
        )


def _having(layers: Iterable[AdaptedLayer], names: Collection[str]) -> list[tuple[AdaptedLayer, str]]:
    return [(layer, name) for layer in layers for name in layer.specs() if name in names]
