"""The methods of transformers' `Trainer` that change when a batch trains many adapters."""

import math
import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from accelerate.data_loader import DataLoaderDispatcher
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINING_ARGS_NAME

from lora_ops.integrations.transformers.training import batches, checkpoints, losses, settings, updates
from lora_ops.integrations.transformers.training.batches import Batch, Inputs, Numbering
from lora_ops.pool.peft import keys
from lora_ops.pool.pool import Pool, adapted_model
from lora_ops.pool.training import shards
from lora_ops.pool.training.model import TrainableModel

_Base: Any = object  # the trainer that follows among the bases


@contextmanager
def _setting(owner: object, name: str, value: object) -> Iterator[None]:
    earlier = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, earlier)


class AdapterTrainerMixin(_Base):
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
            adapter is no longer trained.
    """

    def __init__(
        self,
        model: Any = None,
        *args: Any,
        pool: Pool,
        learning_rates: Mapping[str, float] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(pool, Pool):
            raise TypeError(f"pool must come from lora_ops.attach, got {type(pool).__name__}")
        adapted = adapted_model(pool)
        if model is not adapted.model or kwargs.get("peft_config") is not None:
            raise ValueError(
                "model must be the one that the pool is attached to, with no model_init or peft_config"
            )
        self.pool, self.learning_rates = pool, dict(learning_rates or {})
        self.diverged: dict[str, int] = {}
        self._adapted, self._causal, self._logs = adapted, losses.is_causal(model), updates.Logs()
        self._names = [batches.BASE]  # it only grows, since batches hold places in it
        self._batch: Batch | None = None  # that is running
        self._step: list[Inputs] = []  # the batches of this step
        self.current_gradient_accumulation_steps = 1  # `Trainer` has none until its first step
        self._weights: Tensor | None = None  # of each adapter's items, while a training batch runs
        self._sums = self._counts = self._step_counts = torch.zeros(0)
        settings.check_differentiable(adapted)
        with _frozen_for_trainer(adapted):
            super().__init__(model, *args, **kwargs)
        settings.check(self, adapted)
        self._find_adapters()
        pool.register_parameters()
        # On the instance, so that they are outside any subclass's own methods.
        self._own_loss: Any = self.compute_loss
        self.compute_loss: Any = self._loss_of_adapters
        self._own_optimizer: Any = self.create_optimizer
        self.create_optimizer: Any = self._optimizer_of_adapters

    def _find_adapters(self) -> None:
        names = self.pool.names()
        named = list(batches.names_in(self.train_dataset))
        for known in names:
            if known in named:
                self.pool.parameters(known)
        numbering = self._numbering()
        for dataset in (self.train_dataset, *self._evaluated()):
            for entry in batches.names_in(dataset):
                numbering.of(entry, is_training=False)
        for name in numbering.trainable:
            checkpoints.check_name(name, self.args.push_to_hub)
        if batches.BASE in names:
            raise ValueError(f"{batches.BASE} means no adapter in the data, so no adapter can have that name")
        settings.check_rates(self.learning_rates, numbering.trainable)

    def _evaluated(self) -> Iterable[Any]:
        return self.eval_dataset.values() if isinstance(self.eval_dataset, Mapping) else [self.eval_dataset]

    def _numbering(self) -> Numbering:
        known = set(self._names)
        self._names += sorted(name for name in self.pool.names() if name not in known)
        return Numbering(tuple(self._names), sorted(self._adapted.registry.adapters))

    def _parameters(self, names: Collection[str] | None = None) -> updates.Parameters:
        chosen = sorted(self._adapted.registry.adapters) if names is None else names
        return {name: self.pool.parameters(name) for name in chosen}

    def _total(self, values: Tensor) -> Tensor:
        """Over all processes, on the host."""
        return self.accelerator.reduce(values.to(self.args.device), "sum").cpu()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._find_adapters()
        if not self._adapted.registry.adapters:
            raise ValueError("the pool has no adapter to train: call pool.create")
        if self.args.eval_strategy != "no" and any(map(batches.lacks_column, self._evaluated())):
            self._numbering().only("the evaluation data")
        if self.args.world_size > 1 and not self.is_fsdp_enabled:
            self._allow_ddp()
        return super().train(*args, **kwargs)

    def _allow_ddp(self) -> None:
        """accelerate does not wrap a model that it has prepared for an evaluation, so nothing is reduced."""
        if not any(isinstance(own, DistributedDataParallel) for own in self.model_wrapped.modules()):
            self.model_wrapped: nn.Module = self.model
            self.model_wrapped.__dict__.pop("_is_accelerate_prepared", None)

    # Data

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        if batches.COLUMN not in self._signature_columns:
            self._signature_columns.append(batches.COLUMN)

    def _get_dataloader(self, *args: Any, is_training: bool = False, **kwargs: Any) -> Any:
        with _setting(
            self, "data_collator", batches.Collator(self.data_collator, self._numbering(), is_training)
        ):
            return super()._get_dataloader(*args, is_training=is_training, **kwargs)

    def _batch_of(self, inputs: Inputs, is_training: bool) -> Batch:
        batch = Batch.of(inputs, self._numbering(), is_training)
        # Attention would carry a NaN along a row that sequences share.
        if is_training or batch.numbers.dim() > 1:
            return batch.without([self._names.index(name) for name in self.diverged])
        return batch

    def _counts_in(self, batch: Batch) -> Tensor:
        return losses.counts_by_adapter(batch, self._causal, len(self._names))

    @contextmanager
    def _running(self, batch: Batch, weights: Tensor | None = None) -> Iterator[None]:
        with (
            _setting(self, "_batch", batch),
            _setting(self, "_weights", weights),
            batch.use(self.pool, self._names),
        ):
            yield

    # Losses

    def _has_item_losses(self, inputs: Inputs) -> bool:
        """Whether `_item_losses` gives the loss that `compute_loss` would."""
        is_own = self._own_loss.__func__ is transformers.Trainer.compute_loss
        is_plain = is_own and self.compute_loss_func is None and self.label_smoother is None
        return is_plain and losses.is_cross_entropy(self._adapted.model, inputs)

    def _item_losses(self, model: nn.Module, inputs: Inputs, return_outputs: bool) -> tuple[Tensor, Any]:
        """Each row's or token's loss from one forward pass, and the outputs."""
        return losses.cross_entropy(model, inputs, self._causal)

    def _loss_of_adapters(
        self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if self._batch is None:
            with self._running(batch := self._batch_of(inputs, is_training=False)):
                return self._loss_of_adapters(model, batch.inputs, return_outputs)
        batch = self._batch._replace(inputs=dict(inputs))
        counted = batch if self._weights is not None else self._without_repeats(batch)
        counts = self._counts_in(counted)
        if self._has_item_losses(inputs):
            found, outputs = self._item_losses(model, batch.inputs, return_outputs)
            sums = losses.sums_by_adapter(found, counted.numbers, len(counts))
        else:
            sums, outputs = self._sums_apart(model, counted, counts), None
            if return_outputs:
                outputs = self._own_loss(model, batch.inputs, return_outputs=True)[1]
        if len(self._sums) == len(counts):
            self._sums, self._counts = self._sums.to(sums.device) + sums.detach(), self._counts + counts
        weights = 1 / counts.sum().clamp(min=1) if self._weights is None else self._weights
        loss = (sums * weights.to(sums.device)).sum()
        return (loss, outputs) if return_outputs else loss

    def _sums_apart(self, model: nn.Module, batch: Batch, counts: Tensor) -> Tensor:
        """For any other loss, which is taken to be a mean: a forward pass on each adapter's rows."""
        parts = [(number, batch.part(number)) for number in batch.adapters() if counts[number]]
        passes = int(self.accelerator.gather(torch.tensor([len(parts)], device=self.args.device)).max())
        # A forward pass has collectives, so every process must make as many.
        idle = batch.keeping(torch.tensor(False))
        parts += [(batches.NO_ADAPTER, idle)] * (max(1, passes) - len(parts))
        found = []
        # Each loss is a plain mean: `_backward` weighs it among the processes and the step's batches.
        with (
            _setting(self.args, "average_tokens_across_devices", False),
            _setting(self, "current_gradient_accumulation_steps", 1),
        ):
            for number, part in parts:
                count = counts[number].clamp(min=1).to(self.args.device)
                with part.use(self.pool, self._names):
                    found.append(
                        self._own_loss(model, dict(part.inputs), num_items_in_batch=count).float() * count
                    )
        return losses.sums_by_adapter(
            torch.stack(found), torch.tensor([own for own, _ in parts]), len(counts)
        )

    def _without_repeats(self, batch: Batch) -> Batch:
        """The last batch of an evaluation is filled up with repeated examples, in the last processes."""
        state, places = self.accelerator.gradient_state, batch.examples
        if self.args.world_size == 1 or not state.end_of_dataloader or state.remainder <= 0:
            return batch
        # A stream's batches are dealt out by rows, after the collator.
        if isinstance(state.active_dataloader, DataLoaderDispatcher) and places.dim() > 1:
            places = torch.zeros_like(places)
        return batch.keeping(self.args.process_index * (places.max() + 1) + places < state.remainder)

    def _start_sums(self) -> None:
        self._sums = self._counts = torch.zeros(len(self._numbering().names))

    # Steps

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._step, count = super().get_batch_samples(*args, **kwargs)
        self._start_sums()
        counts = (self._counts_in(self._batch_of(own, is_training=True)) for own in self._step)
        self._step_counts = self._total(sum(counts, self._counts))
        return self._step, count

    def training_step(self, model: nn.Module, inputs: Inputs, num_items_in_batch: Any = None) -> Tensor:
        return self._backward(model, self._batch_of(inputs, is_training=True))

    def _backward(self, model: nn.Module, batch: Batch) -> Tensor:
        """Returns the batch's share of the mean of the adapters' losses."""
        counts = self._step_counts if self._step else self._total(self._counts_in(batch))
        # The processes' gradients are averaged, and `training_step` may divide by the number of batches.
        is_scaled = getattr(self, "loss_is_scaled_for_ga", None)
        is_divided = not (self.compute_loss_func is not None if is_scaled is None else is_scaled)
        factor = self.args.world_size * (self.current_gradient_accumulation_steps if is_divided else 1)
        # A schedule-free optimiser changes the parameters here, which must come before `use` reads them.
        if callable(switch := getattr(self.optimizer, "train", None)):
            switch()
        with self._running(batch, factor / counts.clamp(min=1)):
            loss = super().training_step(model, batch.inputs, None)
        return loss / max(1, int(counts.count_nonzero()))

    def _step_losses(self) -> dict[str, float]:
        means = (self._total(self._sums) / self._step_counts).tolist()
        return {
            self._names[number]: means[number] for number in self._step_counts.nonzero().flatten().tolist()
        }

    def _not_finite(self, step_losses: Mapping[str, float]) -> list[str]:
        """Under a loss scale, a gradient that overflows is the scaler's business."""
        is_scaled = self.accelerator.scaler is not None
        norms = {} if is_scaled else updates.as_floats(updates.norms_of(self._parameters(step_losses)))
        return [name for name, loss in step_losses.items() if not math.isfinite(loss + norms.get(name, 0))]

    def _repeat_alone(self, model: nn.Module, name: str) -> None:
        """The step's batches once more, for an adapter that may only have caught a neighbour's NaN."""
        number = self._names.index(name)
        updates.clear(self.pool.parameters(name))
        self._sums = self._sums.index_fill(0, torch.tensor(number, device=self._sums.device), 0)
        for inputs in self._step:
            batch = self._batch_of(inputs, is_training=True)
            self._backward(model, batch.keeping(batch.numbers == number))

    def _give_up(self, name: str, step: int) -> None:
        self.diverged[name] = step
        warnings.warn(f"adapter {name!r} diverged at step {step}, and is no longer trained", stacklevel=1)
        if self.diverged.keys() >= self._adapted.registry.adapters.keys():
            self.control.should_training_stop = True

    def _clip_grad_norm(self, model: nn.Module) -> None:
        """`_get_grad_norm` clips, since only that is called in every step."""

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> float:
        step_losses = self._step_losses()
        if len(failed := self._not_finite(step_losses)) > 1:
            for name in failed:
                self._repeat_alone(model, name)
            step_losses = self._step_losses()
            failed = self._not_finite(step_losses)
        for name in failed:
            self._give_up(name, self.state.global_step + 1)
        parameters = self._parameters([name for name in step_losses if name not in failed])
        for name, own in self._parameters().items():
            if name not in parameters:
                updates.clear(own)
        self.accelerator.unscale_gradients()
        norms = updates.norms_of(parameters)
        sizes = updates.as_floats(norms)
        for name, size in sizes.items():
            if 0 < self.args.max_grad_norm < size + 1e-6:
                torch.nn.utils.clip_grads_with_norm_(parameters[name], self.args.max_grad_norm, norms[name])
        self._logs.add(
            step_losses, grad_norm=sizes, learning_rate=updates.rates_of(self.optimizer, parameters)
        )
        self._step = []
        return math.hypot(*sizes.values())

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs |= self._logs.take(self.diverged)
        super().log(logs, *args, **kwargs)

    # The optimiser

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        """A copy of a module decays if the module would."""
        usual = set(super().get_decay_parameter_names(self._adapted.model))
        decayed = {
            parameter
            for name in self._adapted.registry.adapters
            for key, parameter in self.pool.named_parameters(name)
            if "lora_" in key or key.removeprefix(keys.PREFIX) in usual
        }
        return [path for path, parameter in model.named_parameters() if parameter in decayed]

    def _optimizer_of_adapters(self, *args: Any, **kwargs: Any) -> Any:
        is_new = self.optimizer is None
        self._own_optimizer(*args, **kwargs)
        optimizer = self.optimizer
        updates.check_held(optimizer, self._parameters())
        if is_new:
            updates.split_groups(optimizer, self._parameters(), self.learning_rates)
        return optimizer

    # Evaluation

    def prediction_step(self, model: nn.Module, inputs: Inputs, *args: Any, **kwargs: Any) -> Any:
        batch, earlier = self._batch_of(inputs, is_training=False), self._sums
        with self._running(batch):
            result = super().prediction_step(model, dict(batch.inputs), *args, **kwargs)
            # `Seq2SeqTrainer` goes past `compute_loss` when it generates.
            if result[0] is not None and self._sums is earlier:
                with torch.no_grad(), self.compute_loss_context_manager():
                    self.compute_loss(model, self._prepare_inputs(batch.inputs))
        return result

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        with _setting(self, "_sums", None), _setting(self, "_counts", None):
            self._start_sums()
            output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
            sums, counts = self._total(self._sums).tolist(), self._total(self._counts).tolist()
        means = {
            name: own / count for name, own, count in zip(self._names, sums, counts, strict=False) if count
        }
        output.metrics.update(updates.loss_logs(f"{metric_key_prefix}_loss", means, self.diverged))
        return output

    # Checkpoints

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write a PEFT folder for each trained adapter, named after it, and not the base."""
        folder, trained = output_dir or self.args.output_dir, self._adapted.registry.adapters
        finite = [
            name
            for name, own in trained.items()
            if all(whole.isfinite().all() for whole in own.whole.values())
        ]
        for name in trained:
            if name not in finite and name not in self.diverged:
                self._give_up(name, self.state.global_step)
        if self.args.should_save:
            checkpoints.save(self.pool, folder, trained, finite, self.diverged)
            if self.processing_class is not None:
                self.processing_class.save_pretrained(folder)
            torch.save(self.args, os.path.join(folder, TRAINING_ARGS_NAME))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """transformers uploads the output folder, and copies only a single model's files there."""
        if not self.is_world_process_zero() or self.args.hub_strategy == "end":
            return
        if self.args.hub_always_push or self.push_in_progress is None or self.push_in_progress.is_done():
            checkpoints.copy(checkpoint_folder, self.args.output_dir)
            super()._push_from_checkpoint(checkpoint_folder)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self._adapted.registry.gather()
        self.diverged = checkpoints.load(self.pool, resume_from_checkpoint, self._adapted.registry.adapters)

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        checkpoints.load(self.pool, self.state.best_model_checkpoint, self._adapted.registry.adapters)

    def _is_sharded(self) -> bool:
        return any(shards.is_shard(own[0]) for own in self._parameters().values())

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """Under FSDP, transformers would save the base too."""
        if not self._is_sharded():
            return super()._save_optimizer_and_scheduler(output_dir)
        state = checkpoints.whole_state(self.optimizer)
        if self.args.should_save:
            torch.save(state, os.path.join(output_dir, OPTIMIZER_NAME))
            torch.save(self.lr_scheduler.state_dict(), os.path.join(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if not self._is_sharded():
            return super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None and os.path.isfile(path := os.path.join(checkpoint, OPTIMIZER_NAME)):
            checkpoints.load_whole_state(self.optimizer, torch.load(path, "cpu", weights_only=True))
            self.lr_scheduler.load_state_dict(
                torch.load(os.path.join(checkpoint, SCHEDULER_NAME), weights_only=True)
            )


@contextmanager
def _frozen_for_trainer(adapted: TrainableModel) -> Iterator[None]:
    """Freezes the base for good. While a trainer is made, it hides the adapters' parameters, which TRL would
    round to bfloat16, and the quantisation, which `Trainer` accepts only under PEFT."""
    model: Any = adapted.model
    trained = [own for own in adapted.registry.parameters() if own.requires_grad]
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
