"""TRL's `RewardTrainer`, for all the trainable adapters of a pool at once."""

import trl

from lora_ops.integrations.trl.replay import ReplayMixin


class RewardTrainer(ReplayMixin, trl.RewardTrainer):
    """TRL's `RewardTrainer` with `AdapterTrainerMixin`, which lists the further arguments.

    Give each adapter a head of its own, with `modules_to_save=["score"]` or `task_type="SEQ_CLS"`.
    """

    _served_trainer = trl.RewardTrainer
    _rows_per_example = 2
