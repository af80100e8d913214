"""An adapted model whose adapters can be trained."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lora_ops.pool import patches
from lora_ops.pool.choice.choice import Choice
from lora_ops.pool.choice.scheduler import finish
from lora_ops.pool.layers.base import AdaptedLayer
from lora_ops.pool.model import AdaptedModel
from lora_ops.pool.peft.config import parse
from lora_ops.pool.store.memory import SlotBuffer, SlotMemory, Spec
from lora_ops.pool.store.paging import Pager
from lora_ops.pool.training import dora, shards, trainable
from lora_ops.pool.training.checkpointing import RecordingSelection, before_backward
from lora_ops.pool.training.gradients import Linker
from lora_ops.pool.training.head import HeadCheck
from lora_ops.pool.training.registry import Registry


class TrainableModel(AdaptedModel):
    """Adds the adapters' parameters, in `registry`, and the links that carry gradients to them."""

    def __init__(self, model: nn.Module, layers: list[AdaptedLayer], num_slots: int, max_rank: int) -> None:
        selection = RecordingSelection(Pager(SlotMemory(num_slots, layers[0].device)))
        super().__init__(model, layers, selection, max_rank)
        self.registry = Registry()
        self._linker = Linker(self.registry, num_slots)
        self._head_check: HeadCheck | None = None
        selection.result_checks += [selection.check_detach, self._check_chosen]
        patches.patch(model, "zero_grad", functools.partial(_zero_grad, model.zero_grad, self.registry))

    def make_trainable(self, name: str, adapter: trainable.Adapter, fields: Mapping[str, Any]) -> None:
        """Puts an adapter under this name, with parameters that start at its values. Hold the locks."""
        scheduler, config = self.selection.scheduler, parse(fields, f"config of {name!r}")
        adapter = trainable.with_copies(self, adapter, config)
        trainable.check_tokens(name, self, config, adapter)
        dora.allow_dropout(adapter, trainable.dropout_of(fields))
        packed, sources = self.pack(name, adapter, fields), trainable.new_sources(self, adapter, config)
        packed.make_trainable(self._with_dropout(self.by_buffer(adapter), fields), sources)
        packed.derive = dora.Gains(adapter, sources) if config.use_dora else None
        self._linker.add(sources)
        scheduler.make_links = self._linker
        self._check_head(packed.paths)

        def put() -> None:
            self.registry.add(name, packed, self.model)
            scheduler.put(name, packed)

        finish(put)

    def resume(self, name: str, adapter: trainable.Adapter, fields: Mapping[str, Any]) -> None:
        """Gives a trainable adapter a loaded one's values, in the parameters that it has. Hold the locks."""
        packed, values = self.selection.pager.packed(name), self.by_buffer(adapter)
        trainable.check_resumable(name, packed, fields, values)
        if fields.get("target_parameters") and not fields.get("lora_dropout"):
            # `save` had to leave it out, for PEFT's sake.
            fields = {**fields, "lora_dropout": packed.fields.get("lora_dropout")}
        values = self._with_dropout(values, fields)
        dora.allow_dropout(adapter, trainable.dropout_of(fields))
        derive = packed.derive and dora.Gains(adapter, packed.sources)

        def assign() -> None:
            packed.assign(values)
            packed.fields, packed.derive = fields, derive
            shards.scatter(self.registry.adapters[name].pairs())
            self.selection.refresh()

        finish(assign)

    def restore(self) -> None:
        self.registry.unregister(self.model)
        if self._head_check is not None:
            self._head_check.remove()
        super().restore()

    def _with_dropout(
        self, values: Mapping[SlotBuffer, Tensor], fields: Mapping[str, Any]
    ) -> dict[SlotBuffer, Tensor]:
        p = trainable.dropout_of(fields)
        return {**values, self._dropout_buffer(): torch.tensor(p, device="cpu")} if p else dict(values)

    def _dropout_buffer(self) -> SlotBuffer:
        """Returns the buffer of each slot's dropout. Until it is made, the layers skip dropout."""
        with self.selection.scheduler.lock:
            if self.memory.dropout is None:
                spec = Spec((), torch.float32, neutral=0)
                self.memory.dropout = self.memory.allocate({"": (spec, self.memory.device)})[""]
            return self.memory.dropout

    def _check_chosen(self, choice: Choice, result: object) -> None:
        """A training loop that never names an adapter would run to its end, and train none."""
        if choice.request is None and self.registry.adapters and self.model.training:
            before_backward(result, _refuse_unchosen)

    def _check_head(self, trained: Collection[str]) -> None:
        """Starts refusing fused losses, if the head is among the trained layers."""
        head = self.layers.get(getattr(self.model, "get_output_embeddings", lambda: None)())  # type: ignore[arg-type]
        if head is not None and head.path in trained and self._head_check is None:
            self._head_check = HeadCheck(self.model, head)


def _refuse_unchosen() -> None:
    raise RuntimeError(
        "the pool has adapters to train, and this forward pass named none, so none would be trained. Run it "
        "inside pool.use, with None to train the base alone, or use the Trainer of lora_ops.integrations"
    )


def _zero_grad(original: Callable[[bool], None], registry: Registry, set_to_none: bool = True) -> None:
    """Stands in for `model.zero_grad`, and also clears the adapters that the model does not hold."""
    original(set_to_none)
    if not registry.is_registered:
        registry.zero_grad(set_to_none)
