"""`attach`, and the pool of named adapters that it returns."""

import functools
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fake_impls import checks
from lora_ops.pool import files, tensors
from lora_ops.pool.assignment import MAX_SEQUENCES, NO_ADAPTER, Assignment
from lora_ops.pool.config import parse
from lora_ops.pool.layer import AdaptedLinear, Factors
from lora_ops.pool.targets import select

# Set on every module whose forward a pool has replaced, to its earlier instance attribute or None.
_REPLACED = "_lora_ops_replaced_forward"


def attach(
    model: nn.Module, num_slots: int, max_rank: int, targets: str | Collection[str] | None = None
) -> "Pool":
    """Make room in the model's linear layers for `num_slots` adapters of rank up to `max_rank`.

    targets: a list of module paths or their tails, or one regular expression for whole paths.
    None adapts every plain `nn.Linear`, the head included. Move and cast the model first.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    _check_size("num_slots", num_slots, checks.MAX_SLOTS)
    _check_size("max_rank", max_rank, checks.MAX_RANK)
    # The wrapper from torch.compile adds a step to every path, which no adapter's keys have.
    model = getattr(model, "_orig_mod", model)
    if any(_REPLACED in vars(module) for module in model.modules()):
        raise ValueError("the model, or a part of it, already has a pool attached: detach that first")
    return Pool(model, select(model, targets), num_slots, max_rank)


def _check_size(name: str, value: int, limit: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if not 1 <= value <= limit:
        raise ValueError(f"{name} must be 1 to {limit}, got {value}")


class Pool:
    """The adapters of one model, by name. It is made by `attach`, and serves one thread at a time."""

    def __init__(self, model: nn.Module, bases: dict[str, nn.Linear], num_slots: int, max_rank: int) -> None:
        devices = {base.weight.device for base in bases.values()}
        if len(devices) > 1:
            raise ValueError(f"the adapted layers must be on one device, got {sorted(map(str, devices))}")
        self._model, self._num_slots = model, num_slots
        self._slots: dict[str, int] = {}
        self._open_uses: list[int | list[int]] = []
        self._assignment = Assignment(num_slots, devices.pop())
        self._layers = {
            path: AdaptedLinear(path, base, self._assignment, num_slots, max_rank)
            for path, base in bases.items()
        }
        for layer in self._layers.values():
            _replace_forward(layer.base, layer.forward)
        # `generate` reads the forward's signature to decide what to pass.
        forward_pass = functools.partial(Assignment.forward_pass, self._assignment, model.forward)
        _replace_forward(model, functools.update_wrapper(forward_pass, model.forward, updated=()))

    def load(
        self, name: str, source: str | os.PathLike[str] | Mapping[str, Tensor], config: Any = None
    ) -> None:
        """Load an adapter, replacing any of that name. If this raises, the pool is as it was.

        source: a local folder that PEFT saved, or a state dict with PEFT's keys.
        config: for a state dict, its `LoraConfig` or a dict of the fields.
        """
        self._check_attached()
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, got {type(name).__name__}")
        slot = self._slots[name] if name in self._slots else self._free_slot(name)
        factors = self._read(name, source, config)
        for path, layer in self._layers.items():
            layer.write(slot, factors.get(path))
        self._slots[name] = slot

    def unload(self, name: str) -> None:
        """Forget an adapter and free its slot."""
        self._check_attached()
        slot = self._slot_of(name)
        if any(slot in slots if isinstance(slots, list) else slot == slots for slots in self._open_uses):
            raise ValueError(f"cannot unload {name!r} inside a pool.use that names it")
        del self._slots[name]

    @contextmanager
    def use(self, names: str | Sequence[str | None] | None) -> Iterator[None]:
        """Run the model with an adapter or None for each sequence, or with one for all of them."""
        self._check_attached()
        slots = self._resolve(names)
        self._open_uses.append(slots)
        try:
            self._assignment.set(slots)
            yield
        finally:
            self._open_uses.pop()
            self._assignment.set(self._open_uses[-1] if self._open_uses else NO_ADAPTER)

    def detach(self) -> None:
        """Leave the model as it was before `attach`, and let go of the slots."""
        self._check_attached()
        if self._open_uses:
            raise ValueError("cannot detach inside pool.use")
        for module in (self._model, *(layer.base for layer in self._layers.values())):
            _restore_forward(module)
        self._layers = {}

    def _check_attached(self) -> None:
        if not self._layers:
            raise ValueError("this pool is detached: attach makes a new one")

    def _slot_of(self, name: str) -> int:
        if not isinstance(name, str):
            raise TypeError(f"an adapter's name must be a string, got {type(name).__name__}")
        if name not in self._slots:
            raise ValueError(f"no adapter is named {name!r}; the pool has {list(self._slots)}")
        return self._slots[name]

    def _free_slot(self, name: str) -> int:
        free = set(range(self._num_slots)).difference(self._slots.values())
        if not free:
            raise ValueError(
                f"no free slot for {name!r}: num_slots is {self._num_slots}, and the pool has "
                f"{list(self._slots)}. Unload one first"
            )
        return min(free)

    def _resolve(self, names: str | Sequence[str | None] | None) -> int | list[int]:
        if names is None:
            return NO_ADAPTER
        if isinstance(names, str):
            return self._slot_of(names)
        if not isinstance(names, Sequence):
            raise TypeError(f"names must be a name, None or a list of those, got {type(names).__name__}")
        if not 1 <= len(names) <= MAX_SEQUENCES:
            raise ValueError(f"names must have 1 to {MAX_SEQUENCES} entries, got {len(names)}")
        return [NO_ADAPTER if name is None else self._slot_of(name) for name in names]

    def _read(self, name: str, source: object, config: Any) -> dict[str, Factors]:
        if isinstance(source, Mapping):
            fields = config.to_dict() if hasattr(config, "to_dict") else config
            if not isinstance(fields, Mapping):
                raise TypeError(f"config must be a LoraConfig or a dict, got {type(config).__name__}")
            parsed = parse(fields, f"config of {name!r}")
            return tensors.match(source, parsed, self._model, self._layers, f"state dict of {name!r}")
        if not isinstance(source, (str, os.PathLike)):
            raise TypeError(f"source must be a folder or a state dict, got {type(source).__name__}")
        if config is not None:
            raise ValueError("config goes with a state dict only: a folder has its own")
        config_file, weights_file = files.locate(Path(source))
        parsed = parse(files.read_config(config_file), str(config_file))
        saved = files.read_tensors(weights_file)
        return tensors.match(saved, parsed, self._model, self._layers, str(weights_file))


def _replace_forward(module: nn.Module, forward: object) -> None:
    vars(module).update({_REPLACED: vars(module).get("forward"), "forward": forward})


def _restore_forward(module: nn.Module) -> None:
    del vars(module)["forward"]
    if (earlier := vars(module).pop(_REPLACED)) is not None:
        vars(module)["forward"] = earlier
