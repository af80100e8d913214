"""Our `Trainer` on the kernels."""

import math

import pytest

from tests.integrations.training import CONFIGS, arguments, assert_as_alone, base_model, logged, trainer_of

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:::peft", "ignore::FutureWarning")]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_three_adapters_end_where_three_peft_runs_end(tmp_path, checkpointed):
    base = base_model().cuda()
    trainer = trainer_of(base, arguments(tmp_path, use_cpu=False, gradient_checkpointing=checkpointed))
    trainer.train()
    assert_as_alone(trainer, base, tmp_path, use_cpu=False)


def test_a_loss_scale_is_taken_out_of_each_adapters_gradient(tmp_path):
    """Nothing is learned, so a step that the scaler skips changes no later one."""
    still = {"learning_rates": dict.fromkeys(CONFIGS, 0)}
    exact = trainer_of(base_model(), arguments(tmp_path), **still)
    exact.train()
    scaled = trainer_of(base_model().cuda(), arguments(tmp_path, use_cpu=False, fp16=True), **still)
    for name in CONFIGS:
        scaled.pool.load(name, exact.pool.state_dict(name), config=exact.pool.config(name))
    scaled.train()
    assert not scaled.diverged
    for key in (f"{kind}/{name}" for kind in ("loss", "grad_norm") for name in CONFIGS):
        pairs = zip(logged(scaled, key), logged(exact, key), strict=True)
        found, expected = zip(*(pair for pair in pairs if math.isfinite(pair[0])), strict=True)
        assert found == pytest.approx(expected, rel=0.03)
