"""The methods of transformers' `Trainer` that change when a batch trains many adapters."""

import math
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
import transformers
from accelerate.data_loader import DataLoaderDispatcher
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lora_ops.integrations.transformers.training import checkpoints, collation, losses, settings, updates
from lora_ops.integrations.transformers.training.attributes import temporarily
from lora_ops.integrations.transformers.training.batches import AdapterBatch, use_adapters
from lora_ops.integrations.transformers.training.collation import (
    BASE,
    COLUMN,
    NO_ADAPTER,
    AdapterIndex,
    Inputs,
)
from lora_ops.integrations.transformers.training.saving import SavingMixin
from lora_ops.pool.peft import keys
from lora_ops.pool.pool import Pool, adapted_model
from lora_ops.pool.training.model import TrainableModel


class AdapterTrainerMixin(SavingMixin):
    """Makes a subclass of transformers' `Trainer` train a pool's adapters. It goes first among the bases.

    The data's `adapter` column names each example's adapter. The base model is frozen.

    Args:
        model: The model that `pool` is attached to.
        *args: As for the trainer.
        pool: Its trainable adapters are trained, as are loaded ones that the training data names.
        learning_rates: By the adapters' names. The others take `args.learning_rate`.
        **kwargs: As for the trainer.

    Attributes:
        diverged: The step at which an adapter's loss or gradient was not finite, by its name. Such an
            adapter is no longer trained in that run.

    Raises:
        ValueError: Another base is a trainer of TRL or sentence-transformers that the mixin does not serve.
    """

    _served_trainer: type | None = None  # the trainer of TRL that a subclass has been written for
    _rows_per_example = 1

    def __init__(
        self,
        model: Any = None,
        *args: Any,
        pool: Pool,
        learning_rates: Mapping[str, float] | None = None,
        **kwargs: Any,
    ) -> None:
        settings.check_bases(type(self), self._served_trainer)
        settings.check_pool(pool, model, kwargs.get("peft_config"))
        self.pool, self.learning_rates = pool, dict(learning_rates or {})
        self.diverged: dict[str, int] = {}
        self._causal = losses.is_causal(model)
        self._step_logs = updates.StepLogs()
        self._names = [BASE]  # it only grows, since an adapter's id is its position here
        self._step_batches: list[Inputs] = []
        self.current_gradient_accumulation_steps = 1  # `Trainer` has none until its first step
        # While a batch runs: the batch, its `pool.use`, and in training the weight of each adapter's items.
        self._batch: AdapterBatch | None = None
        self._open_block = ExitStack()
        self._item_weights: Tensor | None = None
        # By adapter: this process's losses and items so far in a step or an evaluation, and the step's items.
        self._loss_sums = self._item_counts = self._step_counts = torch.zeros(0)
        settings.check_differentiable(self._adapted)
        with _frozen_for_trainer(self._adapted), settings.vocabulary_kept(pool):
            super().__init__(model, *args, **kwargs)
        settings.check(self, self._adapted)
        self._find_adapters()
        pool.register_parameters()
        # On the instance, so that they are outside any subclass's own methods.
        self._inner_compute_loss: Any = self.compute_loss
        self.compute_loss: Any = self._loss_of_adapters
        self._inner_create_optimizer: Any = self.create_optimizer
        self.create_optimizer: Any = self._optimizer_of_adapters
        self._inner_save_checkpoint: Any = self._save_checkpoint
        self._save_checkpoint: Any = self._save_whole_checkpoint

    @property
    def _adapted(self) -> TrainableModel:
        return adapted_model(self.pool)

    def _find_adapters(self) -> None:
        """Makes the adapters trainable that the training data names, and checks all the names."""
        names = self.pool.names()
        named = list(collation.names_in(self.train_dataset))
        for known in names:
            if known in named:
                self.pool.parameters(known)
        index = self._adapter_index()
        for dataset in (self.train_dataset, *self._eval_datasets()):
            for entry in collation.names_in(dataset):
                index.id_of(entry, is_training=False)
        for name in index.trainable:
            checkpoints.check_name(name, self.args.push_to_hub)
        if BASE in names:
            raise ValueError(f"{BASE} means no adapter in the data, so no adapter can have that name")
        settings.check_rates(self.learning_rates, index.trainable)

    def _eval_datasets(self) -> Iterable[Any]:
        return self.eval_dataset.values() if isinstance(self.eval_dataset, Mapping) else [self.eval_dataset]

    def _trainable(self) -> list[str]:
        return sorted(self._adapted.registry.adapters)

    def _nameable(self) -> Iterable[str]:
        """Returns the adapters that the data may name."""
        return self.pool.names()

    def _adapter_index(self, is_training: bool = False) -> AdapterIndex:
        """Gives ids to the pool's new adapters, except for a run's steps.

        A callback may load one in the middle of a step, or in one process, and the sums must keep their size.
        """
        if not (is_training and self.is_in_train):
            self._names += sorted(set(self._nameable()).difference(self._names))
        return AdapterIndex(tuple(self._names), self._trainable())

    def _parameters(self, names: Collection[str] | None = None) -> updates.Parameters:
        return {name: self.pool.parameters(name) for name in (self._trainable() if names is None else names)}

    def _sum_over_processes(self, values: Tensor) -> Tensor:
        return self.accelerator.reduce(values.to(self.args.device), "sum").cpu()

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._find_adapters()
        if not self._trainable():
            raise ValueError("the pool has no adapter to train: call pool.create")
        if self.args.eval_strategy != "no" and any(map(collation.lacks_column, self._eval_datasets())):
            self._adapter_index().default_id("the evaluation data")
        checkpoint = self._whole_checkpoint(resume_from_checkpoint)
        if self.args.world_size > 1 and not self.is_fsdp_enabled:
            self._allow_ddp()
        self._step_logs, self.diverged = updates.StepLogs(), {}
        # `Trainer` would stay in training after an error.
        with temporarily(self, is_in_train=False), self._training_run():
            return super().train(checkpoint, *args, **kwargs)

    @contextmanager
    def _training_run(self) -> Iterator[None]:
        """Surrounds a run, once its adapters are known and before any checkpoint is loaded."""
        yield

    def _allow_ddp(self) -> None:
        """Lets accelerate wrap a model that it has prepared for an evaluation, which it would leave bare."""
        if not any(isinstance(module, DistributedDataParallel) for module in self.model_wrapped.modules()):
            self.model_wrapped: nn.Module = self.model
            self.model_wrapped.__dict__.pop("_is_accelerate_prepared", None)

    # Data

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        if COLUMN not in self._signature_columns:
            self._signature_columns.append(COLUMN)

    def _get_dataloader(self, *args: Any, is_training: bool = False, **kwargs: Any) -> Any:
        with temporarily(self, data_collator=self._collator(is_training)):
            return super()._get_dataloader(*args, is_training=is_training, **kwargs)

    def _collator(self, is_training: bool) -> Any:
        index = self._adapter_index(is_training)
        return collation.Collator(self.data_collator, index, is_training, self._rows_per_example)

    def _batch_of(self, inputs: Inputs, is_training: bool) -> AdapterBatch:
        batch = AdapterBatch.of(inputs, self._adapter_index(is_training), is_training)
        # Attention would carry a NaN along a row that sequences share.
        return self._without_diverged(batch) if is_training or batch.is_packed else batch

    def _without_diverged(self, batch: AdapterBatch) -> AdapterBatch:
        return batch.without([self._names.index(name) for name in self.diverged])

    def _counts_in(self, batch: AdapterBatch) -> Tensor:
        """Returns the number of each adapter's items, over which its loss is a mean."""
        return losses.counts_by_adapter(batch, self._causal, len(self._names))

    def _use(self, adapter_ids: Tensor) -> AbstractContextManager[None]:
        return use_adapters(self.pool, self._names, adapter_ids)

    @contextmanager
    def _running(self, batch: AdapterBatch, weights: Tensor | None = None) -> Iterator[None]:
        """Puts the batch's adapters on the model, and tells `compute_loss` which batch it is given."""
        with ExitStack() as block, temporarily(self, _batch=batch, _item_weights=weights, _open_block=block):
            block.enter_context(self._use(batch.adapter_ids))
            yield

    # Losses

    def _loss_of_adapters(
        self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Takes the place of `compute_loss`: the weighted sum of the adapters' losses."""
        if self._batch is None:
            with self._running(batch := self._batch_of(inputs, is_training=False)):
                return self._loss_of_adapters(model, batch.inputs, return_outputs)
        if not self._batch.still_describes(inputs):
            raise ValueError(
                f"{type(self).__name__} added, dropped or reordered rows between the collator and "
                "compute_loss, so their adapters cannot be told. Do that in the data or inside compute_loss"
            )
        batch = self._batch._replace(inputs=dict(inputs))
        if self._item_weights is None:
            batch = self._without_repeats(batch)
        counts = self._counts_in(batch)
        sums, outputs = self._sums_of(model, batch, counts, return_outputs)
        if len(self._loss_sums) == len(counts):
            self._loss_sums = self._loss_sums.to(sums.device) + sums.detach()
            self._item_counts = self._item_counts + counts
        weights = 1 / counts.sum().clamp(min=1) if self._item_weights is None else self._item_weights
        loss = (sums * weights.to(sums.device)).sum()
        return (loss, outputs) if return_outputs else loss

    def _sums_of(
        self, model: nn.Module, batch: AdapterBatch, counts: Tensor, return_outputs: bool
    ) -> tuple[Tensor, Any]:
        """Returns each adapter's loss times its count of items, and the model's outputs."""
        if self._has_known_loss(batch.inputs):
            return self._sums_in_one_pass(model, batch, counts, return_outputs)
        sums = self._sums_in_a_pass_each(model, batch, counts)
        return sums, self._whole_loss(model, batch, True)[1] if return_outputs else None

    def _has_known_loss(self, inputs: Inputs) -> bool:
        """Whether `_sums_in_one_pass` gives the loss that the trainer's `compute_loss` would."""
        is_plain = self.compute_loss_func is None and self.label_smoother is None
        is_inherited = self._inner_compute_loss.__func__ is transformers.Trainer.compute_loss
        return is_plain and is_inherited and losses.is_cross_entropy(self._adapted.model, inputs)

    def _sums_in_one_pass(
        self, model: nn.Module, batch: AdapterBatch, counts: Tensor, return_outputs: bool
    ) -> tuple[Tensor, Any]:
        item_losses, outputs = losses.cross_entropy(model, batch.inputs, self._causal)
        return losses.sums_by_adapter(item_losses, batch.adapter_ids, len(counts)), outputs

    def _sums_in_a_pass_each(self, model: nn.Module, batch: AdapterBatch, counts: Tensor) -> Tensor:
        """Serves any other loss, which is taken to be a mean, by a forward pass on each adapter's rows."""
        present = [adapter_id for adapter_id in batch.adapters() if counts[adapter_id]]
        parts = [(adapter_id, batch.part(adapter_id, self._rows_per_example)) for adapter_id in present]
        is_uncut = any((part.adapter_ids != adapter_id).any() for adapter_id, part in parts)
        if is_uncut and self._has_router_loss(batch.inputs):
            raise ValueError(
                "the routers' auxiliary loss would tie the adapters together, since this batch cannot be "
                "split by example. Switch that loss off, or give each batch one adapter"
            )
        passes = int(self.accelerator.gather(torch.tensor([len(parts)], device=self.args.device)).max())
        # A forward pass has collectives, so every process must make as many.
        parts += [(NO_ADAPTER, batch.keeping(torch.tensor(False)))] * (max(1, passes) - len(parts))
        sums = []
        for adapter_id, part in parts:
            with temporarily(self, _batch=part), self._use(part.adapter_ids):
                sums.append(self._sum_of_part(model, adapter_id, part, counts))
        ids = torch.tensor([adapter_id for adapter_id, _ in parts])
        return losses.sums_by_adapter(torch.stack(sums), ids, len(counts))

    def _has_router_loss(self, inputs: Inputs) -> bool:
        return getattr(self, "aux_loss_enabled", False) or losses.has_router_loss(self._adapted.model, inputs)

    def _sum_of_part(self, model: Any, adapter_id: int, part: AdapterBatch, counts: Tensor) -> Tensor:
        """Returns the trainer's own loss on one adapter's rows, times their count of items."""
        count = (counts.new_ones(()) if adapter_id == NO_ADAPTER else counts[adapter_id]).to(self.args.device)
        # It must be a plain mean: `_step_weights` weighs it among the processes and the step's batches.
        with (
            temporarily(self.args, average_tokens_across_devices=False),
            temporarily(self, current_gradient_accumulation_steps=1),
        ):
            return (
                self._inner_compute_loss(model, dict(part.inputs), num_items_in_batch=count).float() * count
            )

    def _whole_loss(self, model: Any, batch: AdapterBatch, return_outputs: bool) -> Any:
        """Runs the trainer's own loss on all rows, for the sake of its forward pass."""
        return self._inner_compute_loss(model, dict(batch.inputs), return_outputs=return_outputs)

    def _remainder(self) -> int:
        """Counts the examples of an evaluation's last batch if repeated ones fill it up, and else is 0."""
        state = self.accelerator.gradient_state
        return max(state.remainder, 0) if self.args.world_size > 1 and state.end_of_dataloader else 0

    def _without_repeats(self, batch: AdapterBatch) -> AdapterBatch:
        """Leaves out the repeated examples that fill up an evaluation's last batch, in the last processes."""
        state, example_ids = self.accelerator.gradient_state, batch.example_ids
        if not (remainder := self._remainder()):
            return batch
        # A stream's batches are dealt out by rows, after the collator.
        if isinstance(state.active_dataloader, DataLoaderDispatcher) and batch.is_packed:
            example_ids = torch.zeros_like(example_ids)
        first = self.args.process_index * (example_ids.max() + 1)
        return batch.keeping(first + example_ids < remainder)

    def _start_sums(self, is_training: bool) -> None:
        self._loss_sums = self._item_counts = torch.zeros(len(self._adapter_index(is_training).names))

    # Steps

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._step_batches, count = super().get_batch_samples(*args, **kwargs)
        self._start_sums(is_training=True)
        self._step_counts = self._counts_in_step(self._step_batches)
        return self._step_batches, count

    def _counts_in_step(self, step_batches: list[Any]) -> Tensor:
        """Returns the number of each adapter's items in a step's batches, over all processes."""
        counts = (self._counts_in(self._batch_of(inputs, is_training=True)) for inputs in step_batches)
        return self._sum_over_processes(sum(counts, torch.zeros(len(self._names))))

    def training_step(self, model: nn.Module, inputs: Inputs, num_items_in_batch: Any = None) -> Tensor:
        batch, earlier = self._batch_of(inputs, is_training=True), self._loss_sums
        loss = self._backward(model, batch)
        if self._step_batches and self._loss_sums is earlier and len(self._trainable()) > 1:
            raise ValueError(
                f"{type(self).__name__}.training_step does not call compute_loss, so its loss cannot be "
                "split by adapter. Put that loss in compute_loss"
            )
        return loss

    def _step_weights(self, counts: Tensor) -> Tensor:
        """Returns the weight of an item's loss, for adapters that have `counts` items in the whole step."""
        # The processes' gradients are averaged, and `training_step` may divide by the number of batches.
        is_scaled = getattr(self, "loss_is_scaled_for_ga", None)
        is_divided = not (self.compute_loss_func is not None if is_scaled is None else is_scaled)
        factor = self.args.world_size * (self.current_gradient_accumulation_steps if is_divided else 1)
        return factor / counts.clamp(min=1)

    def _backward(self, model: nn.Module, batch: AdapterBatch) -> Tensor:
        """Runs both passes, and returns the batch's share of the mean of the adapters' losses."""
        counts = self._step_counts if self._step_batches else self._sum_over_processes(self._counts_in(batch))
        # A schedule-free optimiser changes the parameters here, which must come before `use` reads them.
        if callable(switch := getattr(self.optimizer, "train", None)):
            switch()
        with self._running(batch, self._step_weights(counts)):
            loss = super().training_step(model, dict(batch.inputs), None)
        return loss / max(1, int(counts.count_nonzero()))

    def _step_losses(self) -> dict[str, float]:
        """Returns the loss of each adapter that is in this step."""
        means = (self._sum_over_processes(self._loss_sums) / self._step_counts).tolist()
        present = self._step_counts.nonzero().flatten().tolist()
        return {self._names[adapter_id]: means[adapter_id] for adapter_id in present}

    def _examine_step(self) -> tuple[dict[str, float], dict[str, float], list[str]]:
        """Returns the adapters' losses, their gradients' norms, and those with either not finite.

        There are no norms under a loss scaler, which sees to the gradients.
        """
        step_losses, is_scaled = self._step_losses(), self.accelerator.scaler is not None
        norms = {} if is_scaled else updates.norms_of(self._parameters(step_losses))
        failed = [name for name, loss in step_losses.items() if not math.isfinite(loss + norms.get(name, 0))]
        return step_losses, norms, failed

    def _repeat_alone(self, model: nn.Module, name: str) -> None:
        """Runs the step's batches once more, for an adapter that may only have caught a neighbour's NaN."""
        adapter_id = self._names.index(name)
        updates.clear_gradients(self.pool.parameters(name))
        self._loss_sums = self._loss_sums.clone()
        self._loss_sums[adapter_id] = 0
        for inputs in self._step_batches:
            batch = self._batch_of(inputs, is_training=True)
            self._backward(model, batch.keeping(batch.adapter_ids == adapter_id))

    def _give_up(self, name: str, step: int) -> None:
        self.diverged[name] = step
        warnings.warn(f"adapter {name!r} diverged at step {step}, and is no longer trained", stacklevel=1)
        if self.diverged.keys() >= set(self._trainable()):
            self.control.should_training_stop = True

    def _clip_grad_norm(self, model: nn.Module) -> None:
        """Does nothing. `_get_grad_norm` clips, since only that is called in every step."""

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> float:
        """Ends a step: gives up on the adapters that diverged, and clips each of the others' gradients."""
        step_losses, norms, failed = self._examine_step()
        if len(failed) > 1:
            for name in failed:
                self._repeat_alone(model, name)
            step_losses, norms, failed = self._examine_step()
        for name in failed:
            self._give_up(name, self.state.global_step + 1)
        stepped = self._parameters([name for name in step_losses if name not in failed])
        for name, parameters in self._parameters().items():
            if name not in stepped:
                updates.clear_gradients(parameters)
        if self.accelerator.scaler is not None:
            self.accelerator.unscale_gradients()
            norms = updates.norms_of(stepped)
        norms, max_norm = {name: norms[name] for name in stepped}, self.args.max_grad_norm
        for name, norm in norms.items():
            if 0 < max_norm < norm + 1e-6:
                torch.nn.utils.clip_grads_with_norm_(stepped[name], max_norm, torch.tensor(norm))
        self._step_logs.add(
            step_losses, grad_norm=norms, learning_rate=updates.rates_of(self.optimizer, stepped)
        )
        self._step_batches = []
        return math.hypot(*norms.values())

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs |= self._step_logs.take(self.diverged)
        super().log(logs, *args, **kwargs)

    # The optimiser

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        """Returns the adapters' parameters that decay. A module's copy decays if the module would."""
        usual = set(super().get_decay_parameter_names(self._adapted.model))
        decayed = {
            parameter
            for name in self._trainable()
            for key, parameter in self.pool.named_parameters(name)
            if "lora_" in key or keys.TOKEN_ROWS in key or key.removeprefix(keys.PREFIX) in usual
        }
        return [path for path, parameter in model.named_parameters() if parameter in decayed]

    def _optimizer_of_adapters(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the place of `create_optimizer`, and gives each adapter its own groups."""
        is_new = self.optimizer is None
        self._inner_create_optimizer(*args, **kwargs)
        optimizer = self.optimizer
        updates.check_held(optimizer, self._parameters())
        if is_new:
            updates.split_groups(optimizer, self._parameters(), self.learning_rates)
        return optimizer

    # Evaluation

    def prediction_step(self, model: nn.Module, inputs: Inputs, *args: Any, **kwargs: Any) -> Any:
        batch, earlier = self._batch_of(inputs, is_training=False), self._loss_sums
        with self._running(batch):
            result = super().prediction_step(model, dict(batch.inputs), *args, **kwargs)
            # `Seq2SeqTrainer` goes past `compute_loss` when it generates.
            if result[0] is not None and self._loss_sums is earlier:
                with torch.no_grad(), self.compute_loss_context_manager():
                    self.compute_loss(model, self._prepare_inputs(dict(batch.inputs)))
        return result

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        with temporarily(self, _loss_sums=None, _item_counts=None):
            self._start_sums(is_training=False)
            output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
            sums = self._sum_over_processes(self._loss_sums).tolist()
            counts = self._sum_over_processes(self._item_counts).tolist()
        means = {
            name: total / count
            for name, total, count in zip(self._names, sums, counts, strict=False)
            if count
        }
        output.metrics.update(updates.loss_logs(f"{metric_key_prefix}_loss", means, self.diverged))
        return output


@contextmanager
def _frozen_for_trainer(adapted: TrainableModel) -> Iterator[None]:
    """Freezes the base for good, and hides two things from the trainer that is made in the block.

    TRL would round the adapters' parameters to bfloat16, and `Trainer` accepts quantisation only under PEFT.
    """
    model: Any = adapted.model
    trained = [parameter for parameter in adapted.registry.parameters() if parameter.requires_grad]
    hidden = {"is_quantized": vars(model).pop("is_quantized")} if "is_quantized" in vars(model) else {}
    model.requires_grad_(False)
    try:
        yield
    finally:
        vars(model).update(hidden)
        for parameter in trained:
            parameter.requires_grad_()


class Trainer(AdapterTrainerMixin, transformers.Trainer):
    """transformers' `Trainer` with `AdapterTrainerMixin`, which lists the further arguments."""
