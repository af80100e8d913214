"""`attach`, and the pool of named adapters that it returns."""

import copy
import logging
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from fake_impls import checks
from lora_ops.ops.arguments import require
from lora_ops.pool.layers.targets import select
from lora_ops.pool.model import AdaptedModel, has_pool
from lora_ops.pool.peft import files, tensors, writer
from lora_ops.pool.peft.config import parse
from lora_ops.pool.peft.patterns import PatternError
from lora_ops.pool.slots.adapter import PackedAdapter
from lora_ops.pool.slots.memory import SlotBuffer
from lora_ops.pool.slots.paging import Pager
from lora_ops.pool.slots.selection import MAX_SEQUENCES, NO_ADAPTER, NO_CHOICE, Choice
from lora_ops.pool.training import recomputation, trainable
from lora_ops.pool.training.gradients import link

_log = logging.getLogger("lora_ops")


def attach(
    model: nn.Module, num_slots: int, max_rank: int, targets: str | Collection[str] | None = None
) -> "Pool":
    """Make room in the model for batches with up to `num_slots` adapters of rank up to `max_rank`.

    targets: a list of module paths or their tails, or one regular expression for whole paths. None adapts
    all linear layers, embeddings, routers and experts. Move, cast and quantise the model first.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    _check_size("num_slots", num_slots, checks.MAX_SLOTS)
    _check_size("max_rank", max_rank, checks.MAX_RANK)
    # The wrapper from torch.compile adds a step to every path, which no adapter's keys have.
    model = getattr(model, "_orig_mod", model)
    if has_pool(model):
        raise ValueError("the model, or a part of it, already has a pool attached: detach that first")
    pool = Pool(AdaptedModel(model, select(model, targets, max_rank), num_slots, max_rank))
    _log.info("attached %r", pool)
    return pool


def _check_size(name: str, value: int, limit: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if not 1 <= value <= limit:
        raise ValueError(f"{name} must be 1 to {limit}, got {value}")


class _Use(NamedTuple):
    names: Collection[str]
    choice: Choice


class Pool:
    """The adapters of one model, by name. It is made by `attach`, and serves one thread at a time."""

    def __init__(self, adapted: AdaptedModel) -> None:
        self._parts: tuple[AdaptedModel, Pager] | None = adapted, Pager(adapted.memory)
        self._open_uses: list[_Use] = []
        # The buffers in which any adapter has been trained. It only grows, so that graphs stay valid.
        self._trained_buffers: dict[SlotBuffer, None] = {}

    def __repr__(self) -> str:
        if self._parts is None:
            return "<lora_ops pool, detached>"
        adapted, mebibytes = self._parts[0], {place: size / 2**20 for place, size in self.memory().items()}
        return (
            f"<lora_ops pool: {len(adapted.targets)} layers, {adapted.memory.num_slots} slots of rank "
            f"{adapted.max_rank} in {mebibytes['slots']:,.1f} MiB on {adapted.memory.device}, "
            f"{mebibytes['host']:,.1f} MiB of adapters on the host>"
        )

    def memory(self) -> dict[str, int]:
        """Bytes of the "slots" and trained "parameters" on the device, and of adapters on the "host"."""
        adapted, pager = self._attached()
        packed_adapters = pager.packed_adapters.values()
        return {
            "slots": adapted.memory.nbytes,
            "parameters": sum(own.nbytes for packed in packed_adapters for own in packed.parameters.values()),
            "host": sum(packed.host_bytes for packed in packed_adapters),
        }

    def load(
        self, name: str, source: str | os.PathLike[str] | Mapping[str, Tensor], config: Any = None
    ) -> None:
        """Load an adapter, replacing any of that name. If this raises, the old one goes on serving.

        source: a folder that PEFT saved, a hub id, or a state dict with PEFT's keys.
        config: for a state dict, its `LoraConfig` or a dict of the fields.
        """
        adapted, pager = self._attached()
        require("name", name, str, "a string")
        saved = _saved(name, source, config)
        parsed = parse(saved.fields, saved.config_name)
        with torch.no_grad(), torch.autocast(adapted.memory.device.type, enabled=False):
            try:
                adapter = tensors.match(saved.tensors, parsed, adapted)
            except ValueError as error:
                file = saved.config_name if isinstance(error, PatternError) else saved.tensors_name
                raise ValueError(f"{file}: {error}") from None
            values = adapted.by_buffer(adapter)
            packed = PackedAdapter(values, trainable.features_of(saved.fields, adapter))
            packed.fields = copy.deepcopy(saved.fields)
            old = pager.packed_adapters.get(name)
            if old is not None and old.parameters:
                trainable.check_resumable(name, old, packed)
                old.assign(values)
                pager.refresh()
            else:
                pager.put(name, packed)

    def create(
        self, name: str, rank: int = 16, alpha: float = 32, targets: str | Collection[str] | None = None
    ) -> None:
        """Add an adapter to train. It starts as PEFT's do, with no effect, and its scaling is alpha / rank.

        targets: as for `attach`, among the layers that it adapted. None takes them all.
        """
        adapted, pager = self._attached()
        require("name", name, str, "a string")
        if name in pager.packed_adapters:
            raise ValueError(f"an adapter is named {name!r} already: unload it first")
        _check_size("rank", rank, adapted.max_rank)
        values = adapted.by_buffer(trainable.initial(adapted, rank, alpha, targets))
        packed = PackedAdapter(values)
        self._train(name, packed, values)
        pager.put(name, packed)

    def parameters(self, name: str) -> list[nn.Parameter]:
        """An adapter's A and B in float32, for an optimiser. This call makes a loaded adapter trainable."""
        packed = self._attached()[1].packed(name)
        if not packed.parameters:
            trainable.check_trainable(name, packed)
            self._train(name, packed, packed.values())
        return list(packed.parameters.values())

    def save(self, name: str, folder: str | os.PathLike[str]) -> None:
        """Write an adapter in PEFT's format. Wherever it stops, the folder holds the old one or the new."""
        adapted, pager = self._attached()
        packed = pager.packed(name)
        writer.save(adapted, packed.values(), folder, packed.fields)

    def unload(self, name: str) -> None:
        """Forget an adapter."""
        adapted, pager = self._attached()
        require("name", name, str, "a string")
        if name in self._held():
            raise ValueError(f"cannot unload {name!r} inside a pool.use that names it")
        pager.remove(name)
        adapted.trained.pop(name, None)

    @contextmanager
    def use(self, names: str | Sequence[str | None] | None) -> Iterator[None]:
        """Run the model with an adapter or None for each sequence, or with one for all of them."""
        adapted, pager = self._attached()
        if recomputation.is_in_backward():
            raise RuntimeError("pool.use cannot be entered in a checkpointed function: enter it outside")
        use = self._page_in(names)
        self._open_uses.append(use)
        try:
            adapted.selection.set(use.choice)
            with register_optimizer_step_post_hook(lambda *_: pager.refresh()):
                yield
        finally:
            self._open_uses.pop()
            adapted.selection.set(self._open_uses[-1].choice if self._open_uses else NO_CHOICE)

    def detach(self) -> None:
        """Leave the model as it was before `attach`, and let go of the adapters."""
        adapted, _ = self._attached()
        if self._open_uses:
            raise ValueError("cannot detach inside pool.use")
        adapted.restore()
        self._parts = None

    def _attached(self) -> tuple[AdaptedModel, Pager]:
        if self._parts is None:
            raise ValueError("this pool is detached: attach makes a new one")
        return self._parts

    def _held(self) -> set[str]:
        return {name for use in self._open_uses for name in use.names}

    def _page_in(self, names: str | Sequence[str | None] | None) -> _Use:
        _, pager = self._attached()
        is_single = names is None or isinstance(names, str)
        entries: Any = [names] if is_single else names
        if not isinstance(entries, Sequence):
            raise TypeError(f"names must be a name, None or a list of those, got {type(names).__name__}")
        if not 1 <= len(entries) <= MAX_SEQUENCES:
            raise ValueError(f"names must have 1 to {MAX_SEQUENCES} entries, got {len(entries)}")
        named = [name for name in entries if name is not None]
        packed_adapters = {name: packed for packed, name in zip(map(pager.packed, named), named, strict=True)}
        places = pager.page_in(packed_adapters, self._held())
        slots = [NO_ADAPTER if name is None else places[name] for name in entries]
        choice = Choice(slots[0] if is_single else slots)
        if self._trained_buffers and not torch.is_inference_mode_enabled():
            trained = {places[name]: packed for name, packed in packed_adapters.items() if packed.parameters}
            choice = choice._replace(links=link(list(self._trained_buffers), trained))
        return _Use(places, choice)

    def _train(self, name: str, packed: PackedAdapter, values: Mapping[SlotBuffer, Tensor]) -> None:
        adapted, _ = self._attached()
        if name in self._held():
            raise ValueError("an adapter cannot start training inside a pool.use that names it")
        packed.make_trainable(values, adapted.lora_buffers(values))
        adapted.trained[name] = nn.ParameterList(packed.parameters.values())
        self._trained_buffers |= dict.fromkeys(packed.parameters)


def _saved(name: str, source: object, config: Any) -> files.Saved:
    if isinstance(source, Mapping):
        fields = config.to_dict() if hasattr(config, "to_dict") else config
        if not isinstance(fields, Mapping):
            raise TypeError(f"config must be a LoraConfig or a dict, got {type(config).__name__}")
        return files.Saved(fields, f"config of {name!r}", source, f"state dict of {name!r}")
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"source must be a folder, a hub id or a state dict, got {type(source).__name__}")
    if config is not None:
        raise ValueError("config goes with a state dict only: a folder has its own")
    return files.read(source)
