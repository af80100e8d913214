"""Our `Trainer` on the kernels."""

import pytest

from tests.integrations.training import arguments, assert_as_alone, base_model, trainer_of

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:::peft", "ignore::FutureWarning")]


def test_three_adapters_end_where_three_peft_runs_end(tmp_path):
    base = base_model().cuda()
    trainer = trainer_of(base, arguments(tmp_path, use_cpu=False))
    trainer.train()
    assert_as_alone(trainer, base, tmp_path, use_cpu=False)
