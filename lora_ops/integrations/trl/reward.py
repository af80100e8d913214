"""TRL's `RewardTrainer`, for all the trainable adapters of a pool at once."""

from typing import Any

import trl

from lora_ops.integrations.trl.chat_tokens import training_new_tokens
from lora_ops.integrations.trl.replay import ReplayMixin
from lora_ops.pool.pool import Pool


class RewardTrainer(ReplayMixin, trl.RewardTrainer):
    """TRL's `RewardTrainer` with `AdapterTrainerMixin`, which lists the further arguments.

    Give each adapter a head of its own, with `modules_to_save=["score"]` or `task_type="SEQ_CLS"`.
    """

    _served_trainer = trl.RewardTrainer
    _rows_per_example = 2

    def __init__(self, *args: Any, pool: Pool, **kwargs: Any) -> None:
        with training_new_tokens(pool, trl.RewardTrainer):
            super().__init__(*args, pool=pool, **kwargs)
