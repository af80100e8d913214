"""`attach`, and the pool of named adapters that it returns."""

import copy
import logging
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fake_impls import checks
from lora_ops.core.arguments import require
from lora_ops.pool import calls, merging
from lora_ops.pool.choice.request import Names
from lora_ops.pool.choice.scheduler import Scheduler, finish
from lora_ops.pool.choice.use import Use
from lora_ops.pool.families import Family, Source, model_and_families
from lora_ops.pool.files import matching, reading, writer
from lora_ops.pool.layers.targets import ALL_LINEAR, select
from lora_ops.pool.patches import has_pool
from lora_ops.pool.peft.config import parse
from lora_ops.pool.peft.patterns import PatternError
from lora_ops.pool.training import creation, trainable
from lora_ops.pool.training.model import TrainableModel

_log = logging.getLogger("lora_ops")


def attach(model: Any, num_slots: int, max_rank: int, targets: str | Collection[str] | None = None) -> "Pool":
    """Make room in a model for batches that mix adapters.

    The model keeps its modules and its `state_dict`, and its parameters but for 4-bit weights, which are
    packed until `detach`. Move, cast and quantise it first.

    Args:
        model: Any module, or a pipeline of transformers or diffusers.
            Hugging Face models also get `adapter_names=` on `generate`.
        num_slots: The most adapters that can be in use at once, over all threads.
        max_rank: The highest rank that an adapter may have.
        targets: A list of module paths or their tails, or one regular expression for whole paths. None
            adapts all linear layers, embeddings, routers and experts, and warns of those that it cannot.
            "all-linear" does the same, without the embeddings and the head.

    Returns:
        The model's pool, which has no adapters yet.

    Raises:
        ValueError: A target matches nothing or cannot be adapted, or the model has a pool already.
    """
    _check_size("num_slots", num_slots, checks.MAX_SLOTS)
    _check_size("max_rank", max_rank, checks.MAX_RANK)
    # The wrapper from torch.compile adds a step to every path, which no adapter's keys have.
    owner = getattr(model, "_orig_mod", model)
    model, families = model_and_families(owner)
    if has_pool(model):
        raise ValueError("the model, or a part of it, already has a pool attached: detach that first")
    for family in families:
        family.prepare(model)
    adapted = TrainableModel(model, select(model, targets, max_rank), num_slots, max_rank)
    adapted.owner = owner
    try:
        for family in families:
            family.install(adapted)
        if (model, "forward") not in adapted.pass_starts:
            adapted.start_passes_at(model, calls.Forward())
    except BaseException:
        adapted.restore()
        raise
    pool = Pool(adapted, families)
    _log.info("attached %r", pool)
    return pool


def _check_size(name: str, value: int, limit: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if not 1 <= value <= limit:
        raise ValueError(f"{name} must be 1 to {limit}, got {value}")


class Pool:
    """The adapters of one model, by name. `attach` makes it, and any thread may call its methods."""

    def __init__(self, adapted: TrainableModel, families: list[Family]) -> None:
        self._families = families
        self._adapted: TrainableModel | None = adapted

    def __repr__(self) -> str:
        if self._adapted is None:
            return "<lora_ops pool, detached>"
        adapted, mebibytes = self._adapted, {place: size / 2**20 for place, size in self.memory().items()}
        return (
            f"<lora_ops pool: {len(adapted.targets)} layers, {adapted.memory.num_slots} slots of rank "
            f"{adapted.max_rank} in {mebibytes['slots']:,.1f} MiB on "
            f"{', '.join(map(str, adapted.memory.devices))}, "
            f"{mebibytes['host']:,.1f} MiB of adapters on the host>"
        )

    def load(self, name: str, source: Source, config: Any = None) -> None:
        """Load an adapter, replacing any of that name.

        Wherever this stops, the name has the old adapter or the new one. Running calls finish with the old.

        Args:
            name: What `use` will call it.
            source: A folder that PEFT saved, a hub id, or a state dict with PEFT's keys. For diffusers, also
                a file or a state dict that `load_lora_weights` takes.
            config: For a state dict, its `LoraConfig` or a dict of the fields.

        Raises:
            ValueError: The pool could not give PEFT's results. The message names the file and the cause.
        """
        adapted, scheduler = self._attached()
        require("name", name, str, "a string")
        converted = (family.read(adapted, name, source, config) for family in self._families)
        saved = next(filter(None, converted), None) or _saved(name, source, config)
        parsed = parse(saved.fields, saved.config_name)
        with adapted.selection.loading, torch.no_grad(), adapted.without_autocast():
            old = scheduler.pager.packed_adapters.get(name)
            try:
                adapter = matching.match(saved.tensors, parsed, adapted, trainable.copied_paths(old))
            except ValueError as error:
                file = saved.config_name if isinstance(error, PatternError) else saved.tensors_name
                raise ValueError(f"{file}: {error}") from None
            fields = copy.deepcopy(saved.fields)
            if old is not None and old.parameters:
                with scheduler.lock:
                    adapted.resume(name, adapter, fields)
            else:
                scheduler.put(name, adapted.pack(name, adapter, fields))

    def create(
        self,
        name: str,
        rank: int = 16,
        alpha: float = 32,
        targets: str | Collection[str] | None = None,
        dropout: float = 0.0,
        modules_to_save: Collection[str] | None = None,
        *,
        config: Any = None,
    ) -> None:
        """Add an adapter to train. It starts as PEFT's do, with no effect.

        Args:
            name: One that no adapter has.
            rank: At most the pool's `max_rank`.
            alpha: The adapter's scaling is `alpha / rank`.
            targets: As for `attach`, among the layers that it adapted. None takes them all.
            dropout: The probability that the adapter sees an input as zero, in training mode.
            modules_to_save: Paths, or their tails, of modules of which the adapter trains a whole copy.
            config: PEFT's `LoraConfig` or a dict of its fields, in place of the five arguments above.

        Raises:
            ValueError: The name is taken, or the adapter cannot be trained. The message names the field.
        """
        adapted, scheduler = self._attached()
        require("name", name, str, "a string")
        with adapted.selection.loading, torch.no_grad():
            if name in scheduler.pager.packed_adapters:
                raise ValueError(f"an adapter is named {name!r} already: unload it first")
            if config is None:
                _check_size("rank", rank, adapted.max_rank)
                fields = creation.fields_of_arguments(adapted.model, rank, alpha, dropout, modules_to_save)
                if targets == ALL_LINEAR:
                    fields["target_modules"] = ALL_LINEAR
            elif (rank, alpha, targets, dropout, modules_to_save) != (16, 32, None, 0, None):
                raise ValueError(
                    "config takes the place of rank, alpha, targets, dropout and modules_to_save"
                )
            else:
                fields = creation.fields_of_config(adapted.model, copy.deepcopy(_fields_of(config)))
            trainable.check_trainable(name, fields)
            parsed = parse(fields, f"config of {name!r}")
            if config is None and targets != ALL_LINEAR:
                adapter = creation.of_targets(adapted, parsed, targets)
            else:
                adapter = creation.of_config(adapted, parsed, fields.get("init_lora_weights", True))
            with scheduler.lock:
                adapted.make_trainable(name, adapter, fields)

    def use(self, names: Names, *, index: Tensor | None = None) -> Use:
        """Choose the adapters that the model runs with, in a `with` block or in a decorated function.

        A block covers the thread, asyncio task or generator that entered it, and what inherits its context.
        Code with no block of its own gets the base while no block is open, and raises while one is.

        Args:
            names: A name or None for each sequence, or one for a batch of any size. Packed rows take one
                for each packed sequence, and `generate` one for each prompt. In a name's place, a dict such
                as `{"sql": 0.7, "chat": 0.3}` adds up to 8 adapters, each at its strength.
            index: Integers `[batch, tokens]`: each token's position in `names`, or -1 for no adapter.

        Returns:
            A context manager and decorator. The adapters are paged in when it is entered.

        Raises:
            ValueError: A name is unknown, the open blocks would need more than `num_slots` adapters, a
                strength is not finite, or an adapter in a dict has more than LoRA's A and B.
        """
        return Use(lambda: self._attached()[0].selection, names, index)

    def names(self) -> list[str]:
        """The adapters' names, in the order in which they were added."""
        return list(self._attached()[1].pager.packed_adapters)

    def config(self, name: str) -> dict[str, Any]:
        """The fields of an adapter's `LoraConfig`, as `save` writes them. They go with `state_dict`."""
        return self._exported(name)[1]

    def state_dict(self, name: str) -> dict[str, Tensor]:
        """Copies of an adapter's tensors on the host, under PEFT's keys.

        `pool.load(new, pool.state_dict(name), config=pool.config(name))` copies an adapter.
        """
        return self._exported(name)[0]

    def parameters(self, name: str) -> list[nn.Parameter]:
        """What an adapter trains, in float32, for an optimiser. This call makes a loaded adapter trainable.

        That is its A and B, and its copies of `modules_to_save`. Under FSDP2 they are this process's shards.
        """
        adapted, scheduler = self._attached()
        with adapted.selection.loading, scheduler.lock:
            packed = scheduler.pager.packed(name)
            if not packed.parameters:
                trainable.check_trainable(name, packed.fields)
                if scheduler.is_in_use(name):
                    raise ValueError("an adapter cannot start training inside a pool.use that names it")
                with torch.no_grad():
                    adapted.make_trainable(
                        name, adapted.by_layer(adapted.checked(name).values()), packed.fields
                    )
            return adapted.registry.adapters[name].optimised()

    def named_parameters(self, name: str) -> list[tuple[str, nn.Parameter]]:
        """`parameters`, each with its key in `state_dict`.

        An embedding's A is the transpose of PEFT's. Experts have a leading dimension of experts, and their
        keys name the weight, as in `experts.down_proj.lora_A.weight`. A tied parameter comes once.
        """
        adapted, scheduler = self._attached()
        with adapted.selection.loading:
            parameters = self.parameters(name)
            return list(zip(scheduler.pager.packed(name).parameters, parameters, strict=True))

    def register_parameters(self) -> None:
        """From now on the model holds every trainable adapter's parameters, in `model.lora_adapters`.

        So `model.parameters()`, `state_dict`, DDP, FSDP2 and accelerate see them. Freeze the base first,
        since `model.requires_grad_` now reaches the adapters too.
        """
        adapted, _ = self._attached()
        with adapted.selection.loading:
            if not adapted.registry.is_registered:
                adapted.registry.register(adapted.model, adapted.selection.refresh)

    def save(self, name: str, folder: str | os.PathLike[str]) -> None:
        """Write an adapter in PEFT's format. Wherever it stops, the folder holds the old one or the new.

        Args:
            name: The adapter.
            folder: It is made if it is missing. Other files in it stay. For diffusers, it gets the file that
                `load_lora_weights` reads.
        """
        adapted, _ = self._attached()
        with adapted.selection.loading:
            packed = adapted.checked(name)
            if not any(family.save(adapted, name, folder) for family in self._families):
                writer.save(adapted, packed.values(), folder, packed.fields)

    def unload(self, name: str) -> None:
        """Forget an adapter.

        Raises:
            ValueError: An open `use` or a running call has it, in any thread.
        """
        adapted, scheduler = self._attached()
        require("name", name, str, "a string")
        with adapted.selection.loading, scheduler.lock:
            if scheduler.is_in_use(name):
                raise ValueError(f"cannot unload {name!r} while a pool.use or a running call names it")
            scheduler.pager.remove(name)
            adapted.registry.remove(name)

    def memory(self) -> dict[str, int]:
        """The bytes of all tensors that the pool holds.

        Returns:
            On the device, the "slots", the trainable adapters' "parameters", their "gradients", and the
            "working" memory of the threads and their open blocks. The other adapters are on the "host".
            "base" is what stands in for the model's 4-bit weights, which have been let go.
        """
        adapted, scheduler = self._attached()
        packed_adapters = list(scheduler.pager.packed_adapters.values())
        parameters = [parameter for packed in packed_adapters for parameter in packed.parameters.values()]
        return {
            "slots": adapted.memory.nbytes,
            "parameters": sum(parameter.nbytes for parameter in parameters),
            "gradients": sum(parameter.grad.nbytes for parameter in parameters if parameter.grad is not None),
            "working": adapted.selection.nbytes + sum(packed.index_bytes for packed in packed_adapters),
            "base": sum(layer.base_bytes for layer in list(adapted.layers.values())),
            "host": sum(packed.host_bytes for packed in packed_adapters),
        }

    def merge(self, name: str) -> Any:
        """Write an adapter into the base weights, and detach.

        Args:
            name: The adapter. All others are let go.

        Returns:
            The model, which from now on gives that adapter's results on its own.

        Raises:
            ValueError: The adapter changes a quantised weight, changes tied weights differently, or needs a
                bias that a layer lacks. The model and the pool are then as they were.
        """
        adapted, scheduler = self._attached()
        with adapted.selection.loading, scheduler.lock, torch.no_grad(), adapted.without_autocast():
            packed = adapted.checked(name)
            try:
                if scheduler.is_in_use():
                    raise ValueError("a pool.use is open or the model is running")
                adapted.replaced_layers.check(packed.paths)
                updates = merging.plan(adapted.model, adapted.by_layer(packed.values()))
            except ValueError as error:
                raise ValueError(f"cannot merge {name!r}: {error}") from None

            def merge() -> None:
                merging.write(updates)
                adapted.restore()
                self._adapted = None

            finish(merge)
        return adapted.owner

    def detach(self) -> None:
        """Leave the model as it was before `attach`, and let go of the adapters.

        Raises:
            ValueError: A `use` is open or a call is running, in any thread.
        """
        adapted, scheduler = self._attached()
        with adapted.selection.loading, scheduler.lock:
            if scheduler.is_in_use():
                raise ValueError("cannot detach while a pool.use is open or the model is running")
            adapted.restore()
            self._adapted = None

    def _attached(self) -> tuple[TrainableModel, Scheduler]:
        if self._adapted is None:
            raise ValueError("this pool is detached: attach makes a new one")
        return self._adapted, self._adapted.selection.scheduler

    def _exported(self, name: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
        adapted, _ = self._attached()
        with adapted.selection.loading:
            packed = adapted.checked(name)
            return writer.state_dict_and_config(adapted, packed.values(), packed.fields)


def adapted_model(pool: Pool) -> TrainableModel:
    """For the integrations."""
    return pool._attached()[0]


@contextmanager
def reattached(pool: Pool) -> Iterator[None]:
    """Detaches a pool for a block that replaces layers, and attaches it to them again, with no adapters."""
    adapted = adapted_model(pool)
    targets = [layer.path for layer in adapted.targets.values()]
    pool.detach()
    try:
        yield
    finally:
        vars(pool).update(vars(attach(adapted.owner, adapted.memory.num_slots, adapted.max_rank, targets)))


def _fields_of(config: Any) -> Mapping[str, Any]:
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping):
        raise TypeError(f"config must be a LoraConfig or a dict, got {type(config).__name__}")
    return fields


def _saved(name: str, source: object, config: Any) -> reading.Saved:
    if isinstance(source, Mapping):
        return reading.Saved(_fields_of(config), f"config of {name!r}", source, f"state dict of {name!r}")
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"source must be a folder, a hub id or a state dict, got {type(source).__name__}")
    if config is not None:
        raise ValueError("config goes with a state dict only: a folder has its own")
    return reading.read(source)
