"""Gives each adapter TRL's own loss and metrics, from one forward pass for all.

The model runs once on the mixed batch. TRL's `compute_loss` then runs on each adapter's rows, with a stand-in
for the model that returns those rows of the outputs. So all of TRL's losses work, and none is copied.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lora_ops.integrations.transformers.training import losses
from lora_ops.integrations.transformers.training.attributes import temporarily
from lora_ops.integrations.transformers.training.batches import AdapterBatch
from lora_ops.integrations.transformers.training.collation import NO_ADAPTER, Inputs
from lora_ops.integrations.transformers.training.trainer import AdapterTrainerMixin
from lora_ops.integrations.trl.metrics import TOKENS, AdapterMetrics, SingleProcess
from lora_ops.integrations.trl.recording import RecordedModel

_LOSS_METHODS = ("compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies")


class ReplayMixin(AdapterTrainerMixin):
    """`AdapterTrainerMixin` for a trainer of TRL whose loss is a function of the model's outputs by row."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._adapter_metrics = AdapterMetrics()
        super().__init__(*args, **kwargs)

    @contextmanager
    def _training_run(self) -> Iterator[None]:
        # An earlier run may have stopped between two logs.
        self._adapter_metrics = AdapterMetrics()
        self._metrics["train"].clear()
        self._metrics["eval"].clear()
        # TRL's switch reaches only `nn.Dropout` modules.
        with temporarily(self._adapted.memory, is_dropout_on=not self.args.disable_dropout):
            yield

    def _with_head(self, model: Any) -> Any:
        """Returns the model as TRL's loss should call it."""
        return model

    def _has_known_loss(self, inputs: Inputs) -> bool:
        """Whether the loss is TRL's. A subclass's may call the model in any way, so it cannot be replayed."""
        owners = {
            base.__module__ for base in type(self).__mro__ if not vars(base).keys().isdisjoint(_LOSS_METHODS)
        }
        # Compiled code would not run the hook that keeps the routers' logits.
        if self.args.torch_compile and self._has_router_loss(inputs):
            return False
        return all(module.startswith(("trl.", "transformers.", "lora_ops.")) for module in owners)

    def _sums_in_one_pass(
        self, model: nn.Module, batch: AdapterBatch, counts: Tensor, return_outputs: bool
    ) -> tuple[Tensor, Any]:
        recorded = RecordedModel(model, self._adapted.model)
        whole = self._whole_loss(recorded, batch, return_outputs)
        loss, outputs = whole if return_outputs else (whole, None)
        present = batch.adapters()
        sums = [self._replayed_sum(recorded, adapter_id, batch, counts) for adapter_id in present]
        # With no adapter in the batch, there must still be a backward pass, for its collectives.
        ids = torch.tensor(present or [NO_ADAPTER])
        return losses.sums_by_adapter(torch.stack(sums or [loss.float()]), ids, len(counts)), outputs

    def _replayed_sum(
        self, recorded: RecordedModel, adapter_id: int, batch: AdapterBatch, counts: Tensor
    ) -> Tensor:
        is_chosen = batch.adapter_ids == adapter_id
        rows = is_chosen.nonzero().flatten()
        fields = {
            key: value[rows]
            for key, value in recorded.outputs.items()
            if isinstance(value, Tensor) and value.shape[:1] == is_chosen.shape
        }
        if getattr(self, "aux_loss_enabled", False):
            fields["aux_loss"] = recorded.router_loss(is_chosen)
        outputs, part = type(recorded.outputs)(**fields), batch.rows_of(adapter_id, self._rows_per_example)
        return self._sum_of_part(lambda **_: outputs, adapter_id, part, counts)

    def _sums_of(self, model: nn.Module, *args: Any) -> tuple[Tensor, Any]:
        return super()._sums_of(self._with_head(model), *args)

    def _sum_of_part(self, model: Any, adapter_id: int, part: AdapterBatch, counts: Tensor) -> Tensor:
        with self._alone(part) as metrics:
            loss = super()._sum_of_part(model, adapter_id, part, counts)
        if adapter_id != NO_ADAPTER:
            self._adapter_metrics.add(self._names[adapter_id], metrics, len(part.adapter_ids))
        return loss

    def _whole_loss(self, model: Any, batch: AdapterBatch, return_outputs: bool) -> Any:
        with self._alone(batch):
            return super()._whole_loss(model, batch, return_outputs)

    @contextmanager
    def _alone(self, part: AdapterBatch) -> Iterator[dict[str, list[float]]]:
        """Lets TRL's loss see these rows as all there are, and yields the metrics that it will record."""
        metrics: dict[str, list[float]] = defaultdict(list)
        by_mode, accelerator = dict.fromkeys(("train", "eval"), metrics), SingleProcess(self.accelerator)
        with temporarily(self, accelerator=accelerator, _metrics=by_mode, _total_train_tokens=0):
            yield metrics

    def _repeat_alone(self, model: nn.Module, name: str) -> None:
        """Does nothing. No two examples share a row here, so no adapter catches another's NaN."""

    def _gather_metrics(self, mode: str) -> None:
        if (tokens := self._adapter_metrics.gather()) is not None:
            self._total_train_tokens += tokens
            self._metrics[mode][TOKENS] = [self._total_train_tokens]

    def _log_adapter_metrics(self, mode: str) -> None:
        """Hands TRL the adapters' metrics for its next log."""
        for key, value in self._adapter_metrics.take().items():
            self._metrics[mode][key].append(value)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> float:
        self._gather_metrics("train")
        return super()._get_grad_norm(model, grad_norm)

    def log(self, *args: Any, **kwargs: Any) -> None:
        if self.model.training:  # as TRL tells a training log
            self._log_adapter_metrics("train")
        super().log(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with temporarily(self, _adapter_metrics=AdapterMetrics()):
            output = super().evaluation_loop(*args, **kwargs)
            self._gather_metrics("eval")
            self._log_adapter_metrics("eval")
        return output
