"""TRL's `DPOTrainer`, for all the trainable adapters of a pool at once."""

from typing import Any

import trl
from torch import Tensor, nn

from lora_ops.integrations.transformers.training.attributes import temporarily
from lora_ops.integrations.transformers.training.batches import AdapterBatch
from lora_ops.integrations.trl.heads import with_adapted_head
from lora_ops.integrations.trl.references import ReferenceMixin


class DPOTrainer(ReferenceMixin, trl.DPOTrainer):
    """TRL's `DPOTrainer` with `AdapterTrainerMixin`, which lists the further arguments.

    An adapter's reference policy is that adapter as it was when training began, which for a new one is the
    base. No second model is loaded. A `ref_model` that is given is the reference of all adapters.
    """

    _served_trainer = trl.DPOTrainer
    _rows_per_example = 2

    def _precompute_ref_logps(self, dataset: Any, *_: object) -> Any:
        """Leaves the data as it is. TRL's cache would not tell one adapter's reference from another's."""
        return dataset

    def _with_head(self, model: Any) -> Any:
        return with_adapted_head(model, self._adapted)

    def _sums_of(self, model: nn.Module, batch: AdapterBatch, *args: Any) -> tuple[Tensor, Any]:
        assert self._batch is not None
        # The references run first, with the policies' block closed, so that the two can share their slots.
        self._open_block.close()
        chosen, rejected = self.compute_ref_log_probs(self.ref_model, batch.inputs)
        self._open_block.enter_context(self._use(self._batch.adapter_ids))
        inputs = batch.inputs | {"ref_chosen_logps": chosen, "ref_rejected_logps": rejected}
        with temporarily(self, precompute_ref_logps=True):
            return super()._sums_of(model, batch._replace(inputs=inputs), *args)
