"""Our subclasses of TRL's trainers on the kernels. On a GPU, TRL's losses have kernels of their own too."""

import math

import pytest
import torch

from tests.integrations.preferences import DPO, GIVEN, HEADLESS, REWARD, SAMPLED, STEPS
from tests.integrations.test_trl import HEADLESS as SFT_CONFIGS
from tests.integrations.test_trl import sft, texts, with_end
from tests.integrations.training import assert_as_alone, base_model, examples, logged, states

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore:::peft", "ignore::FutureWarning", "ignore:You are using `roll"),
]


def on_gpu(method, dtype=torch.float32, **settings):
    return method.but(
        make_base=lambda: method.make_base().to("cuda", dtype),
        settings=method.settings | {"use_cpu": False} | settings,
    )


def test_sft_ends_where_peft_ends(tmp_path):
    base = base_model().cuda()
    trainer = sft(base, tmp_path, texts(examples()), SFT_CONFIGS, use_cpu=False)
    trainer.train()
    assert_as_alone(trainer, base, tmp_path, data=with_end(examples()), configs=SFT_CONFIGS, use_cpu=False)


@pytest.mark.parametrize("method", [DPO, REWARD, GIVEN], ids=["DPO", "reward", "GRPO"])
def test_three_adapters_end_where_three_runs_of_trl_and_peft_end(tmp_path, method):
    method = on_gpu(method)
    trainer = method.trainer(tmp_path)
    trainer.train()
    method.assert_as_alone(trainer, tmp_path)


@pytest.mark.parametrize(
    "method", [DPO, REWARD, SAMPLED.but(configs=HEADLESS)], ids=["DPO", "reward", "GRPO"]
)
def test_a_run_in_bfloat16_with_checkpointing_resumes(tmp_path, method):
    """Those are TRL's default settings."""
    method = on_gpu(method, torch.bfloat16, bf16=True, gradient_checkpointing=True)
    unbroken = method.trainer(tmp_path, save_strategy="steps", save_steps=1)
    unbroken.train()
    norms = [norm for name in method.configs for norm in logged(unbroken, f"grad_norm/{name}")]
    assert len(norms) == 3 * STEPS
    assert all(0 < norm < math.inf for norm in norms)
    resumed = method.trainer(tmp_path / "resumed")
    resumed.train(str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(states(resumed), states(unbroken), atol=1e-4, rtol=0)
