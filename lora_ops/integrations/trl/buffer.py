"""Keeps GRPO's buffer of completions in step with its data loader.

The loader repeats a generation's prompts for each of its batches. TRL generates by a count of its own,
`_step`, and trains on the buffer. The adapters' losses are weighed by the prompts, so the two must agree.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import nn

from lora_ops.integrations.transformers.training.attributes import temporarily
from lora_ops.integrations.transformers.training.trainer import AdapterTrainerMixin


class BufferMixin(AdapterTrainerMixin):
    """For TRL's `GRPOTrainer`. A checkpoint holds the completions that later steps will train on."""

    @contextmanager
    def _training_run(self) -> Iterator[None]:
        self._step: int = 0
        self._buffered_inputs: Any = None
        self._epoch = self._step_at_epoch = 0
        self._saved_place: list[object] | None = None
        with super()._training_run():
            yield

    def _period(self) -> int:
        """Counts the batches from one generation to the next."""
        return self.args.steps_per_generation * self.num_iterations

    def _place(self) -> list[object]:
        """Returns all that tells which prompts the loader gives next, and how their completions are dealt."""
        sizes = self.args.generation_batch_size, self.args.steps_per_generation, self.num_iterations
        return [self._epoch, self._step - self._step_at_epoch, *sizes, *self._names]

    def _run_epoch(self, **run: Any) -> Any:
        """Starts the count where the loader starts. An earlier epoch or run may have ended anywhere."""
        skipped = run["steps_trained_in_current_epoch"] if run["epoch"] == run["epochs_trained"] else 0
        self._step += (skipped - self._step) % self._period()
        self._epoch, self._step_at_epoch = run["epoch"], self._step - skipped
        if self._place() != self._saved_place:
            self._buffered_inputs = None
        # On several processes, the epoch would not reach TRL's sampler once batches are skipped.
        run["train_dataloader"].set_epoch(run["epoch"])
        return super()._run_epoch(**run)

    def _prepare_inputs(self, inputs: Any) -> Any:
        """Keeps TRL from guessing the count, which it gets wrong after an epoch's short last step."""
        with temporarily(self.args, ignore_data_skip=True):
            return super()._prepare_inputs(inputs)

    def _buffer_file(self, folder: str) -> str:
        return os.path.join(folder, f"completions_{self.args.process_index}_of_{self.args.world_size}.pt")

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        super()._save_checkpoint(model, trial)
        buffered = self._buffered_inputs
        is_needed = buffered and self._step % self._period() and not self.args.save_only_model
        kept = buffered if is_needed and "images" not in buffered[0] else None
        state = {"place": self._place(), "step": self._step, "batches": kept}
        torch.save(state, self._buffer_file(self._checkpoint_folder(trial)))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        if os.path.isfile(path := self._buffer_file(resume_from_checkpoint)):
            state = torch.load(path, "cpu", weights_only=True)
            self._step, self._saved_place = state["step"], state["place"]
            self._buffered_inputs = send_to_device(state["batches"], self.args.device)
