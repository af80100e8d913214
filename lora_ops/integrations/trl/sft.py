"""TRL's `SFTTrainer`, for all the trainable adapters of a pool at once."""

import copy
from collections import defaultdict
from typing import Any

import datasets
import torch
import trl
from torch import Tensor, nn
from trl.data_utils import get_dataset_column_names, pack_dataset
from trl.trainer import sft_trainer

from lora_ops.integrations.transformers.training import losses
from lora_ops.integrations.transformers.training.batches import AdapterBatch
from lora_ops.integrations.transformers.training.collation import COLUMN, Inputs
from lora_ops.integrations.trl.chat_tokens import ChatTokensMixin
from lora_ops.integrations.trl.heads import with_adapted_head
from lora_ops.integrations.trl.recording import RecordedModel

_TOKEN_COLUMNS = ["input_ids", "labels"]
# The number of examples that TRL packs at a time.
_PACKED_TOGETHER = 1000


class SFTTrainer(ChatTokensMixin, trl.SFTTrainer):
    """TRL's `SFTTrainer` with `AdapterTrainerMixin`, which lists the further arguments.

    Packing joins only examples of the same adapter. If an adapter changes the head, the loss is computed from
    the logits, in place of TRL's fused loss. Every adapter trains the tokens that `chat_template_path` adds.
    """

    _trl_module = sft_trainer

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, packing: bool, *rest: Any
    ) -> Any:
        """Packs each adapter's examples apart. TRL's packing drops all columns but the tokens."""
        if not packing or args.max_length is None or COLUMN not in get_dataset_column_names(dataset):
            return super()._prepare_dataset(dataset, processing_class, args, packing, *rest)
        uncut = copy.copy(args)
        uncut.max_length = None
        dataset = super()._prepare_dataset(dataset, processing_class, uncut, False, *rest)
        with args.main_process_first():
            dataset = dataset.select_columns([*_TOKEN_COLUMNS, COLUMN]).map(
                _packed,
                batched=True,
                batch_size=_PACKED_TOGETHER * max(1, len(self._trainable())),
                fn_kwargs={"length": args.max_length, "strategy": args.packing_strategy},
            )
        return dataset.shuffle(seed=args.seed) if args.shuffle_dataset else dataset

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return super().compute_loss(with_adapted_head(model, self._adapted), inputs, *args, **kwargs)

    def _has_known_loss(self, inputs: Inputs) -> bool:
        # Compiled code would not run the hook that keeps the routers' logits.
        if self.args.torch_compile and self.aux_loss_enabled:
            return False
        is_plain = self.compute_loss_func is None and self.label_smoother is None
        return is_plain and self._inner_compute_loss.__func__ is SFTTrainer.compute_loss

    def _sums_in_one_pass(
        self, model: nn.Module, batch: AdapterBatch, counts: Tensor, return_outputs: bool
    ) -> tuple[Tensor, Any]:
        recorded = RecordedModel(with_adapted_head(model, self._adapted), self._adapted.model)
        # TRL's own call makes the forward pass, and gathers its metrics.
        result = super().compute_loss(recorded, dict(batch.inputs), return_outputs=return_outputs)
        log_probs = recorded.outputs.log_probs
        weights = log_probs.exp().detach() if self.args.loss_type == "dft" else 1
        sums = losses.sums_by_adapter(-log_probs * weights, batch.adapter_ids, len(counts))
        if self.aux_loss_enabled and (present := batch.adapters()):
            router_losses = [recorded.router_loss(batch.adapter_ids == adapter_id) for adapter_id in present]
            by_adapter = losses.sums_by_adapter(
                torch.stack(router_losses), torch.tensor(present), len(counts)
            )
            sums = sums + self.router_aux_loss_coef * by_adapter.to(sums) * counts.to(sums)
        return sums, result[1] if return_outputs else None


def _packed(examples: dict[str, list[Any]], length: int, strategy: str) -> dict[str, list[Any]]:
    """Returns the columns of a dataset's batch, with each adapter's examples packed by TRL."""
    rows_by_name: dict[str, list[int]] = defaultdict(list)
    packed: dict[str, list[Any]] = defaultdict(list)
    for row, name in enumerate(examples[COLUMN]):
        rows_by_name[name].append(row)
    for name, rows in rows_by_name.items():
        tokens = {column: [examples[column][row] for row in rows] for column in _TOKEN_COLUMNS}
        found = pack_dataset(datasets.Dataset.from_dict(tokens), length, strategy)
        for column, values in (found.to_dict() | {COLUMN: [name] * len(found)}).items():
            packed[column] += values
    return dict(packed)
