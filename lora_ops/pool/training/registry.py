"""The module that holds the trainable adapters' parameters, and what data parallelism needs of it.

DDP waits for a gradient of every parameter from every process. So an absent adapter gets zeros, and before
an optimiser's step, one whose gradient is still all zeros has it taken away again.

FSDP2 puts shards in the place of the parameters. The pool keeps the whole ones, so that `use` and `save`
need no collective and can differ between processes. They are gathered after each step, and their gradients
are reduced into the shards' after each backward pass.
"""

import functools
import urllib.parse
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lora_ops.pool import torch_internals
from lora_ops.pool.peft import keys
from lora_ops.pool.store.adapter import PackedAdapter, call_after_steps, watch_steps
from lora_ops.pool.training import shards

ATTRIBUTE = "lora_adapters"

_REGISTERED: "weakref.WeakSet[Registry]" = weakref.WeakSet()


def _as_attribute(text: str) -> str:
    """Escapes a key or a name for use as a module's attribute, which can have no dots."""
    return urllib.parse.quote(text, safe="").replace(".", "/")


class AdapterParameters(nn.Module):
    """One adapter's parameters: the whole ones that the pool reads, and under FSDP2 their shards."""

    def __init__(self, name: str, packed: PackedAdapter) -> None:
        super().__init__()
        self.name, self.packed = name, packed
        self.whole = {
            _as_attribute(key.removeprefix(keys.PREFIX)): parameter
            for key, parameter in packed.parameters.items()
        }
        self.shards: dict[str, nn.Parameter] = {}
        self._gathered: list[tuple[int, int]] = []
        for attribute, parameter in self.whole.items():
            setattr(self, attribute, parameter)

    def __setattr__(self, name: str, value: Any) -> None:
        """Notes the shards that FSDP2 sets. The pool ignores its gathered copies during a forward pass."""
        if shards.is_shard(value):
            self.shards[name] = value
            watch_steps([value])
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """Keeps the parameters in float32 when the model is cast, as by `bf16_full_eval`."""

        def uncast(tensor: Tensor) -> Tensor:
            return new if (new := fn(tensor)).dtype == tensor.dtype else tensor.to(new.device)

        return super()._apply(uncast, *args, **kwargs)

    def optimised(self) -> list[nn.Parameter]:
        """Returns what an optimiser should hold: the shards if there are any, or else the whole ones."""
        return [self.shards.get(attribute, whole) for attribute, whole in self.whole.items()]

    def pairs(self) -> shards.Pairs:
        return [(self.whole[attribute], shard) for attribute, shard in self.shards.items()]

    def take_change(self) -> bool:
        """Whether the shards have changed since this was last asked."""
        earlier = self._gathered
        self._gathered = [(id(shard), torch_internals.version_of(shard)) for shard in self.shards.values()]
        return self._gathered != earlier

    def check_held(self) -> None:
        """Raises if the module's parameters were replaced. One is checked, since all would have been."""
        attribute, whole = next(iter(self.whole.items()))
        held = getattr(self, attribute, None)
        if held is not self.shards.get(attribute, whole) and (not self.shards or shards.is_shard(held)):
            raise RuntimeError(
                f"the model's parameters of {self.name!r} were replaced, so the pool no longer sees them. "
                "FSDP1, DeepSpeed, to_empty and load_state_dict(assign=True) are not supported"
            )


class Registry(nn.Module):
    """Holds all trainable adapters' parameters. `register` makes it a child of the model."""

    def __init__(self) -> None:
        super().__init__()
        self.adapters: dict[str, AdapterParameters] = {}
        self.is_registered = False
        self._refresh: Callable[[], None] | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.is_registered:
            self._watch()

    def forward(self, x: Any) -> Any:
        """Passes its input on, since `nn.Sequential` calls all its children."""
        return x

    def add(self, name: str, packed: PackedAdapter, model: nn.Module) -> None:
        self.adapters[name] = adapter = AdapterParameters(name, packed)
        self.add_module(f"adapter_{_as_attribute(name)}", adapter)
        if self.is_registered:
            self._shard([adapter], model)

    def remove(self, name: str) -> None:
        if self.adapters.pop(name, None) is not None:
            delattr(self, f"adapter_{_as_attribute(name)}")

    def register(self, model: nn.Module, refresh: Callable[[], None]) -> None:
        """Becomes a child of the model. `refresh` makes the open blocks take the parameters' new values."""
        if hasattr(model, ATTRIBUTE):
            raise ValueError(f"the model has an attribute {ATTRIBUTE} already")
        self._refresh, self.is_registered = refresh, True
        self._shard(self.adapters.values(), model)
        model.add_module(ATTRIBUTE, self)
        self._hook = model.register_forward_pre_hook(self._before_forward)
        self._watch()

    def unregister(self, model: nn.Module) -> None:
        if self.is_registered:
            self._hook.remove()
            torch_internals.children_of(model).pop(ATTRIBUTE, None)
            self.is_registered = False
            _REGISTERED.discard(self)

    def _watch(self) -> None:
        _REGISTERED.add(self)
        _register_step_hook()
        call_after_steps(self.gather)

    def _shard(self, added: Collection[AdapterParameters], model: nn.Module) -> None:
        """Shards the parameters that come after FSDP2 has sharded the model, which it would not see."""
        if any(hasattr(module, "reshard") for module in model.modules()):
            like = next(filter(shards.is_shard, model.parameters()))
            for adapter in added:
                for attribute, whole in adapter.whole.items():
                    setattr(adapter, attribute, shards.sharded_like(whole, like))
            self.gather()

    def _before_forward(self, *_: object) -> None:
        if not torch_internals.is_tracing():
            for adapter in self.adapters.values():
                adapter.check_held()
            self.gather()

    def _sharded(self) -> Iterator[AdapterParameters]:
        return (
            (adapter for adapter in self.adapters.values() if adapter.shards)
            if self.is_registered
            else iter(())
        )

    def gather(self) -> None:
        """Updates the whole parameters from shards that have changed. All processes must call it."""
        if changed := [
            pair for adapter in self._sharded() if adapter.take_change() for pair in adapter.pairs()
        ]:
            shards.gather(changed)
            if self._refresh is not None:
                self._refresh()

    def reduce_after_backward(self) -> None:
        if pairs := [pair for adapter in self._sharded() for pair in adapter.pairs()]:
            torch_internals.queue_after_backward(functools.partial(shards.reduce_gradients, pairs))

    def is_replicated(self) -> bool:
        is_distributed = self.is_registered and dist.is_available() and dist.is_initialized()
        return is_distributed and dist.get_world_size() > 1 and not any(self._sharded())

    def awaited_beside(self, present: Collection[PackedAdapter]) -> list[Tensor]:
        """Returns the absent adapters' parameters, for whose gradients DDP would wait in vain."""
        absent = (adapter for adapter in self.adapters.values() if adapter.packed not in present)
        return (
            [whole for adapter in absent for whole in adapter.whole.values()] if self.is_replicated() else []
        )

    def drop_zero_gradients(self, among: Collection[Tensor]) -> None:
        """Sets gradients back to None where an adapter's are all zeros, since no process has seen it."""
        found = {
            adapter: gradients
            for adapter in self.adapters.values()
            if (
                gradients := [
                    whole.grad
                    for whole in adapter.whole.values()
                    if whole.grad is not None and whole in among
                ]
            )
        }
        if found:
            largest = [torch.nn.utils.get_total_norm(gradients, torch.inf) for gradients in found.values()]
            for adapter, size in zip(found, torch.stack(largest).tolist(), strict=True):
                for whole in adapter.whole.values() if size == 0 else ():
                    whole.grad = None

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients, and warns of any that no optimiser has used, as under a plain `Trainer`."""
        unused = [
            name
            for name, adapter in self.adapters.items()
            if adapter.packed.differentiated_version is not None
            and adapter.packed.differentiated_version == adapter.packed.version()
            and any(whole.grad is not None for whole in adapter.whole.values())
        ]
        if unused:
            warnings.warn(
                f"the gradients of {unused[0]!r} are being cleared, and no optimiser has used them. "
                "model.parameters() has the adapters only after pool.register_parameters(); for "
                "transformers, use lora_ops.integrations.transformers.Trainer",
                stacklevel=3,
            )
        super().zero_grad(set_to_none)


@functools.cache
def _register_step_hook() -> None:
    def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for registry in list(_REGISTERED):
            if registry.is_replicated():
                registry.drop_zero_gradients(
                    {tensor for group in optimizer.param_groups for tensor in group["params"]}
                )

    register_optimizer_step_pre_hook(before_step)
