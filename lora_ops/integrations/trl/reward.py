"""TRL's `RewardTrainer`, for all the trainable adapters of a pool at once."""

from collections.abc import Iterable
from typing import Any

import trl
from torch import Tensor, nn
from trl.trainer import reward_trainer

from lora_ops.integrations.trl.chat_tokens import ChatTokensMixin
from lora_ops.integrations.trl.replay import ReplayMixin
from lora_ops.pool.peft import keys


class RewardTrainer(ChatTokensMixin, ReplayMixin, trl.RewardTrainer):
    """TRL's `RewardTrainer` with `AdapterTrainerMixin`, which lists the further arguments.

    Give each adapter a head of its own, with `modules_to_save=["score"]` or `task_type="SEQ_CLS"`. Only a
    base that was saved with a head can do without.
    """

    _served_trainer = trl.RewardTrainer
    _rows_per_example = 2
    _trl_module = reward_trainer

    def _find_adapters(self) -> None:
        super()._find_adapters()
        for name in self._trainable():
            _check_head(self._adapted.model, name, self.pool.named_parameters(name))


def _check_head(model: Any, name: str, parameters: Iterable[tuple[str, Tensor]]) -> None:
    """Refuses an adapter that would be trained against a random head, which is lost with the process."""
    saved_as = model.config.architectures
    if not saved_as or any(kind.endswith("ForSequenceClassification") for kind in saved_as):
        return
    backbone, trained = set(model.base_model.modules()), dict(parameters)
    last = [
        path
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear) and module not in backbone
    ][-1:]
    if last and f"{keys.PREFIX}{last[0]}.weight" not in trained:
        raise ValueError(
            f"the base was saved as a {saved_as[0]}, so its {last[0]} is random, and {name!r} would not save "
            f"it: create the adapter with modules_to_save=[{last[0].partition('.')[0]!r}]"
        )
