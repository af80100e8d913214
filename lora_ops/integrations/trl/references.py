"""Reference policies: each adapter as it was when training began, on the same base weights."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from torch import Tensor, nn

from lora_ops.integrations.transformers.training import settings
from lora_ops.integrations.transformers.training.attributes import temporarily
from lora_ops.integrations.transformers.training.batches import use_adapters
from lora_ops.integrations.transformers.training.collation import BASE
from lora_ops.integrations.trl.replay import ReplayMixin
from lora_ops.pool.pool import Pool

_FILE = "reference_adapters.pt"
# Ends the name of a reference in the pool. No trained adapter has it, since its name must be a folder's.
_SUFFIX = "/reference"

_Snapshot = tuple[dict[str, Tensor], dict[str, Any]] | None  # tensors and config, or None for the base


class References:
    """Frozen copies of a pool's adapters. They are loaded into the pool when a batch first needs them."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._snapshots: dict[str, _Snapshot] = {}
        self.loaded: set[str] = set()

    def capture(self, names: Iterable[str]) -> None:
        """Copies those of the adapters that have no reference yet. All processes must call it."""
        new = {name: self._snapshot(name) for name in names if name not in self._snapshots}
        # DDP and FSDP2 will give every process the first one's adapters.
        self._snapshots |= broadcast_object_list([new])[0]

    def _snapshot(self, name: str) -> _Snapshot:
        tensors = self._pool.state_dict(name)
        return None if _has_no_effect(tensors) else (tensors, self._pool.config(name))

    def use(self, names: Iterable[str], adapter_ids: Tensor) -> AbstractContextManager[None]:
        """Returns `pool.use` for the references of a batch's adapters, whose ids are positions in `names`."""
        return use_adapters(self._pool, [self._in_pool(name) for name in names], adapter_ids)

    def _in_pool(self, name: str) -> str:
        """Returns the name of an adapter's reference. One that has not been trained is its own."""
        if name not in self._snapshots:
            return name
        if (snapshot := self._snapshots[name]) is None:
            return BASE
        if (reference := name + _SUFFIX) not in self.loaded:
            self._pool.load(reference, snapshot[0], config=snapshot[1])
            self.loaded.add(reference)
        return reference

    def unload(self) -> None:
        while self.loaded:
            self._pool.unload(self.loaded.pop())

    def save(self, folder: str) -> None:
        torch.save(self._snapshots, os.path.join(folder, _FILE))

    def load(self, folder: str) -> None:
        """Takes a checkpoint's references, if it has any, in place of those captured."""
        if os.path.isfile(path := os.path.join(folder, _FILE)):
            self.unload()
            self._snapshots |= torch.load(path, weights_only=True)


def _has_no_effect(tensors: Mapping[str, Tensor]) -> bool:
    """Whether an adapter has only LoRA's A and B, with the zeros that a new one starts with."""
    others = (tensor for key, tensor in tensors.items() if not key.endswith(("lora_A.weight", "embedding_B")))
    is_lora = all(key.endswith(("_A.weight", "_B.weight", "embedding_A", "embedding_B")) for key in tensors)
    return is_lora and not any(tensor.any() for tensor in others)


class ReferenceModel:
    """Stands in for TRL's `ref_model`: the trainer's model, with the references of the running batch."""

    def __init__(self, trainer: "ReferenceMixin") -> None:
        self._trainer = trainer

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        return self._trainer._call_reference(*args, **inputs)


class ReferenceMixin(ReplayMixin):
    """`ReplayMixin` for a trainer that compares each adapter with a reference policy."""

    def __init__(self, *args: Any, pool: Pool, **kwargs: Any) -> None:
        self._references = References(pool)
        # TRL would load the base a second time, from the disk.
        trl_module = sys.modules[self._served_trainer.__module__]
        with temporarily(trl_module, create_model_from_path=lambda *_, **__: None):
            super().__init__(*args, pool=pool, **kwargs)
        settings.refuse({"sync_ref_model": self.args.sync_ref_model})
        if self.ref_model is None:
            self.ref_model: Any = ReferenceModel(self)

    def _nameable(self) -> Iterable[str]:
        return set(self.pool.names()) - self._references.loaded

    def _call_reference(self, *args: Any, **inputs: Any) -> Any:
        if self._batch is None:
            raise ValueError(
                "ref_model can be called only while the trainer runs a batch, as in compute_loss"
            )
        with self._references.use(self._names, self._batch.adapter_ids):
            return self._with_head(self.model)(*args, **inputs)

    def _needs_references(self) -> bool:
        return isinstance(self.ref_model, ReferenceModel)

    @contextmanager
    def _training_run(self) -> Iterator[None]:
        if self._needs_references():
            self._references.capture(self._trainable())
        try:
            with super()._training_run():
                yield
        finally:
            self._references.unload()

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().evaluation_loop(*args, **kwargs)
        finally:
            if not self.is_in_train:
                self._references.unload()

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        super()._save_checkpoint(model, trial)
        if self.args.should_save and self._needs_references():
            self._references.save(self._checkpoint_folder(trial))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        self._references.load(resume_from_checkpoint)
