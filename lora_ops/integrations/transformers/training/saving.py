"""The methods of transformers' `Trainer` that save and resume, changed to hold adapters and not the base."""

import math
import os
import sys
from typing import Any

import torch
from torch import nn
from transformers import TrainerState
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, rotate_checkpoints

from lora_ops.integrations.transformers.training import checkpoints
from lora_ops.integrations.transformers.training.attributes import temporarily
from lora_ops.pool.training import shards

NextTrainer: Any = object  # stands for the trainer that follows a mixin among the bases


class SavingMixin(NextTrainer):
    """The part of `AdapterTrainerMixin` that writes and reads checkpoints."""

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write a PEFT folder for each trained adapter, named after it, and not the base."""
        folder, finite = output_dir or self.args.output_dir, self._finite_adapters()
        if self.args.should_save:
            checkpoints.save_adapters(self.pool, folder, self._trainable(), finite, self.diverged)
            if self.processing_class is not None:
                self.processing_class.save_pretrained(folder)
            torch.save(self.args, os.path.join(folder, TRAINING_ARGS_NAME))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _finite_adapters(self) -> list[str]:
        """Returns the trainable adapters whose values are finite, and counts the others as diverged."""
        finite = []
        for name, held in self._adapted.registry.adapters.items():
            if torch.nn.utils.get_total_norm(held.whole.values(), torch.inf).isfinite():
                finite.append(name)
            elif name not in self.diverged:
                self._give_up(name, self.state.global_step)
        return finite

    def _checkpoint_folder(self, trial: Any) -> str:
        return os.path.join(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")

    def _save_whole_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """Runs the trainer's `_save_checkpoint`. Nothing is pushed or deleted before the new one is whole."""
        args, folder = self.args, self._checkpoint_folder(trial)
        if args.should_save:
            checkpoints.begin(folder)
        self.accelerator.wait_for_everyone()
        with temporarily(args, save_total_limit=None, push_to_hub=False):
            self._inner_save_checkpoint(model, trial)
        self.accelerator.wait_for_everyone()
        if args.should_save:
            torch.save(args, os.path.join(folder, TRAINING_ARGS_NAME))
            checkpoints.finish(folder)
        if args.push_to_hub:
            self._push_from_checkpoint(folder)
        if args.should_save and args.save_total_limit:
            checkpoints.drop_unfinished(os.path.dirname(folder))
            best = self.state.best_model_checkpoint
            rotate_checkpoints(os.path.dirname(folder), args.save_total_limit, best, use_mtime=True)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Copies the adapters to the output folder first, which is what transformers uploads."""
        if not self.is_world_process_zero() or self.args.hub_strategy == "end":
            return
        if self.args.hub_always_push or self.push_in_progress is None or self.push_in_progress.is_done():
            checkpoints.copy_adapters(checkpoint_folder, self.args.output_dir)
            super()._push_from_checkpoint(checkpoint_folder)

    def _whole_checkpoint(self, resume_from_checkpoint: Any) -> str | None:
        """Returns the folder that `train` should resume from, if any. True asks for the last whole one."""
        if not resume_from_checkpoint:
            return None
        if self.args.should_save:
            checkpoints.restore_replaced(self.args.output_dir)
        self.accelerator.wait_for_everyone()
        if resume_from_checkpoint is True:
            return checkpoints.last_whole(self.args.output_dir)
        checkpoints.check_whole(folder := os.fspath(resume_from_checkpoint))
        return folder

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self._adapted.registry.gather()
        self.diverged = checkpoints.load_adapters(self.pool, resume_from_checkpoint, self._trainable())

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        """Returns the epoch to start with, and the batches to skip in it.

        A stream has endless epochs, and `Trainer` would take all its earlier steps to be of the first.
        """
        start = super()._init_training_state(max_steps, steps_per_epoch, epochs, checkpoint, trial)
        if checkpoint is None or epochs != sys.maxsize or self.args.ignore_data_skip:
            return start
        # The saved epoch's fraction is the steps in that pass over the stream, as a share of `max_steps`.
        saved = TrainerState.load_from_json(os.path.join(checkpoint, TRAINER_STATE_NAME))
        epoch = math.ceil(saved.epoch) - 1
        steps = math.ceil(round((saved.epoch - epoch) * saved.max_steps, 4))
        return epoch, steps * self.args.gradient_accumulation_steps

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        checkpoints.load_adapters(self.pool, self.state.best_model_checkpoint, self._trainable())

    def _is_sharded(self) -> bool:
        return any(shards.is_shard(parameters[0]) for parameters in self._parameters().values())

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """Saves a sharded optimiser's state whole. transformers would save the base with it."""
        if not self._is_sharded():
            return super()._save_optimizer_and_scheduler(output_dir)
        state = checkpoints.gathered_state(self.optimizer)
        if self.args.should_save:
            torch.save(state, os.path.join(output_dir, OPTIMIZER_NAME))
            torch.save(self.lr_scheduler.state_dict(), os.path.join(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if not self._is_sharded():
            return super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None and os.path.isfile(path := os.path.join(checkpoint, OPTIMIZER_NAME)):
            checkpoints.load_gathered_state(self.optimizer, torch.load(path, "cpu", weights_only=True))
            self.lr_scheduler.load_state_dict(
                torch.load(os.path.join(checkpoint, SCHEDULER_NAME), weights_only=True)
            )
