"""TRL's `SFTTrainer`, for all the trainable adapters of a pool at once."""

import copy
from collections import defaultdict
from typing import Any

import datasets
import torch
import trl
from torch import Tensor, nn
from trl.data_utils import get_dataset_column_names, pack_dataset
from trl.trainer.utils import FusedCausalLMOutput

from lora_ops.integrations.transformers.training.batches import COLUMN, IGNORED, Inputs
from lora_ops.integrations.transformers.training.trainer import AdapterTrainerMixin

_TOKEN_COLUMNS = ["input_ids", "labels"]
# TRL packs so many examples at a time.
_PACKED_TOGETHER = 1000


class SFTTrainer(AdapterTrainerMixin, trl.SFTTrainer):
    """TRL's `SFTTrainer` with `AdapterTrainerMixin`, which lists the further arguments.

    Packing joins only examples of the same adapter. If an adapter changes the head, the loss is computed from
    the logits, in place of TRL's fused loss.
    """

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, packing: bool, *rest: Any
    ) -> Any:
        """TRL's packing drops all columns but the tokens."""
        if not packing or args.max_length is None or COLUMN not in get_dataset_column_names(dataset):
            return super()._prepare_dataset(dataset, processing_class, args, packing, *rest)
        uncut = copy.copy(args)
        uncut.max_length = None
        dataset = super()._prepare_dataset(dataset, processing_class, uncut, False, *rest)
        with args.main_process_first():
            dataset = dataset.select_columns([*_TOKEN_COLUMNS, COLUMN]).map(
                _packed,
                batched=True,
                batch_size=_PACKED_TOGETHER * max(1, len(self._adapted.registry.adapters)),
                fn_kwargs={"length": args.max_length, "strategy": args.packing_strategy},
            )
        return dataset.shuffle(seed=args.seed) if args.shuffle_dataset else dataset

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return super().compute_loss(self._with_head(model), inputs, *args, **kwargs)

    def _with_head(self, model: Any) -> Any:
        """The head is called for all adapters or for none, since FSDP needs all processes to agree."""
        head = self._adapted.layers.get(self._adapted.model.get_output_embeddings())  # type: ignore[operator]
        if head is not None and not self._adapted.selection.pager.used.isdisjoint(head.buffers.values()):
            return _Unfused(model)
        return model

    def _has_item_losses(self, inputs: Inputs) -> bool:
        is_plain = (
            self.compute_loss_func is None and self.label_smoother is None and not self.aux_loss_enabled
        )
        return is_plain and self._own_loss.__func__ is SFTTrainer.compute_loss

    def _item_losses(self, model: nn.Module, inputs: Inputs, return_outputs: bool) -> tuple[Tensor, Any]:
        """TRL's own call also gathers its metrics."""
        recorded = _Recorded(self._with_head(model))
        result = super().compute_loss(recorded, dict(inputs), return_outputs=return_outputs)
        log_probs = recorded.log_probs
        weights = log_probs.exp().detach() if self.args.loss_type == "dft" else 1
        return -log_probs * weights, result[1] if return_outputs else None


def _packed(examples: dict[str, list[Any]], length: int, strategy: str) -> dict[str, list[Any]]:
    rows: dict[str, list[int]] = defaultdict(list)
    packed: dict[str, list[Any]] = defaultdict(list)
    for row, name in enumerate(examples[COLUMN]):
        rows[name].append(row)
    for name, own in rows.items():
        tokens = {column: [examples[column][row] for row in own] for column in _TOKEN_COLUMNS}
        found = pack_dataset(datasets.Dataset.from_dict(tokens), length, strategy)
        for column, values in (found.to_dict() | {COLUMN: [name] * len(found)}).items():
            packed[column] += values
    return dict(packed)


class _Recorded:
    """A model that keeps the log-probabilities which TRL reduces to one loss."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __call__(self, **inputs: Any) -> Any:
        outputs = self._model(**inputs)
        if inputs.get("fused_lm_head"):
            self.log_probs = outputs.log_probs
        return outputs


class _Unfused:
    """A model that answers TRL's request for a fused head from its logits."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __call__(self, fused_lm_head: bool = False, **inputs: Any) -> Any:
        if not fused_lm_head:
            return self._model(**inputs)
        labels, targets = inputs.pop("labels", None), inputs.pop("shift_labels", None)
        outputs = self._model(**inputs)
        targets = (labels[:, 1:] if targets is None else targets).to(outputs.logits.device)
        scores, is_labelled = (
            outputs.logits[:, : targets.shape[1]].log_softmax(-1, torch.float32),
            targets != IGNORED,
        )
        with torch.no_grad():
            entropy, is_top1 = torch.special.entr(scores.exp()).sum(-1), scores.argmax(-1) == targets
        return FusedCausalLMOutput(
            log_probs=scores.gather(-1, targets.clamp(min=0)[..., None])[..., 0].where(is_labelled, 0),
            entropy=entropy.where(is_labelled, 0),
            is_top1=is_top1,
            label_mask=is_labelled,
            aux_loss=outputs.get("aux_loss"),
        )
