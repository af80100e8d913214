"""Our `DPOTrainer` and `RewardTrainer`, against TRL with PEFT on each adapter alone."""

import functools
import math

import datasets
import pytest
import torch
import torch.nn.functional as F
import transformers
import trl

from lora_ops.integrations.trl import DPOTrainer
from tests.integrations.preferences import DPO, GIVEN, HEADLESS, POLICIES, REWARD, SAMPLED, STEPS, examples
from tests.integrations.training import RATES, STEP, base_model, logged, states

pytestmark = pytest.mark.filterwarnings(
    "ignore:::peft", "ignore::FutureWarning", "ignore:You are using `roll"
)


def passes_with_gradients(trainer):
    passes = []
    trainer.model.base_model.register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    trainer.train()
    return sum(passes)


@pytest.mark.parametrize(
    ("configs", "changes"),
    [
        (POLICIES, {"use_weighting": True, "loss_type": ["ipo", "apo_zero"], "ld_alpha": 0.5}),
        (HEADLESS, {"gradient_checkpointing": True}),
    ],
    ids=["adapted head", "fused"],
)
def test_dpo_ends_where_trl_and_peft_end(tmp_path, configs, changes):
    method = DPO.but(configs=configs)
    trainer = method.trainer(tmp_path, **changes)
    assert passes_with_gradients(trainer) == 2 * STEPS
    metrics = ["rewards/chosen", "rewards/margins", "rewards/accuracies", "logps/rejected"]
    method.assert_as_alone(trainer, tmp_path, metrics=metrics, **changes)
    assert trainer.pool.names() == list(configs)


def test_dpo_on_experts_has_each_adapters_router_loss(tmp_path):
    configs = {name: {"r": 2, "target_modules": ["q_proj", "v_proj"]} for name in "abc"}
    method = DPO.but(configs=configs, make_base=functools.partial(base_model, "qwen3_moe"))
    changes = {"router_aux_loss_coef": 1.0}
    trainer = method.trainer(
        tmp_path, per_device_train_batch_size=8, gradient_accumulation_steps=1, **changes
    )
    assert passes_with_gradients(trainer) == STEPS
    metrics = ["aux_loss", "entropy", "logits/chosen", "mean_token_accuracy"]
    method.assert_as_alone(trainer, tmp_path, "b", metrics, **changes)


def test_reward_models_end_where_trl_and_peft_end(tmp_path):
    trainer = REWARD.trainer(tmp_path, center_rewards_coefficient=0.1)
    assert passes_with_gradients(trainer) == 2 * STEPS
    metrics = ["margin", "accuracy", "min_reward", "mean_reward", "max_reward"]
    REWARD.assert_as_alone(trainer, tmp_path, metrics=metrics, center_rewards_coefficient=0.1)
    rows = [row["prompt"] + row[key] + "<end>" for row in examples() for key in ("chosen", "rejected")]
    assert logged(trainer, "num_tokens")[-1] == sum(len(row.split()) for row in rows)


class SquaredMargin(trl.DPOTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        reference = self.compute_ref_log_probs(self.ref_model or self.model, inputs)
        logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
        losses = F.cross_entropy(logits[:, :-1].mT, inputs["input_ids"][:, 1:], reduction="none")
        chosen, rejected = (-losses * inputs["completion_mask"][:, 1:]).sum(1).chunk(2)
        return (chosen - reference[0] - rejected + reference[1] - 1).square().mean()


def test_a_dpo_loss_of_ones_own(tmp_path):
    method = DPO.but(theirs=SquaredMargin, ours=type("Mine", (DPOTrainer, SquaredMargin), {}))
    trainer = method.trainer(tmp_path, num_slots=4)
    trainer.train()
    method.assert_as_alone(trainer, tmp_path, "b")


def test_each_adapter_is_evaluated_against_its_own_reference(tmp_path):
    data = examples([*STEP, None])
    trainer = DPO.trainer(tmp_path, per_device_eval_batch_size=4, precompute_ref_log_probs=True)
    before = trainer.evaluate(datasets.Dataset.from_list(data))
    assert before["eval_loss/b"] == before["eval_loss/__base__"] == pytest.approx(math.log(2))
    trainer.train()
    mixed = trainer.evaluate(datasets.Dataset.from_list(data))
    for name in POLICIES:
        alone = trainer.evaluate(datasets.Dataset.from_list([row for row in data if row["adapter"] == name]))
        assert alone["eval_loss"] < math.log(2)
        for key in ("eval_loss", "eval_rewards/margins"):
            assert mixed[f"{key}/{name}"] == pytest.approx(alone[key], abs=1e-5)
    assert trainer.pool.names() == list(POLICIES)


def test_a_reference_model_that_is_given_serves_all(tmp_path):
    trainer = DPO.trainer(tmp_path, options={"ref_model": base_model()}, max_steps=1)
    trainer.train()
    assert logged(trainer, "loss/a") == pytest.approx([math.log(2)])
    assert logged(trainer, "loss/b") != pytest.approx([math.log(2)], abs=1e-4)


@pytest.mark.parametrize(
    ("method", "changes"),
    [(DPO, {}), (REWARD, {}), (SAMPLED, {"num_iterations": 2, "max_steps": 4})],
    ids=["dpo", "reward", "grpo"],
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, method, changes):
    changes = changes | {"save_strategy": "steps", "save_steps": 1, "warmup_steps": 0}
    unbroken = method.trainer(tmp_path, **changes)
    unbroken.train()
    resumed = method.trainer(tmp_path, **changes)
    # The references must come from the checkpoint, whatever the adapters hold when the run is resumed.
    for name in method.configs:
        resumed.pool.load(name, tmp_path / "checkpoint-2" / name)
    resumed.train(str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(states(resumed), states(unbroken), atol=0, rtol=0)
    assert logged(resumed, "loss/b") == logged(unbroken, "loss/b")


@pytest.mark.parametrize("method", [DPO, REWARD, GIVEN], ids=["dpo", "reward", "grpo"])
def test_an_interrupted_run_leaves_no_metrics_and_no_references(tmp_path, method):
    class Interrupt(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                raise KeyboardInterrupt

    changes = {"save_strategy": "steps", "save_steps": 2, "logging_steps": 2, "max_steps": 4}
    unbroken = method.trainer(tmp_path / "unbroken", **changes)
    unbroken.train()
    trainer = method.trainer(tmp_path / "broken", options={"callbacks": [Interrupt]}, **changes)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.evaluate(datasets.Dataset.from_list(examples("bc")))
    assert sorted(trainer.pool.names()) == ["a", "b", "c"]
    trainer.remove_callback(Interrupt)
    trainer.train(resume_from_checkpoint=True)
    found, expected = (
        {key: value for key, value in run.state.log_history[1].items() if key.endswith("/b")}
        for run in (trainer, unbroken)
    )
    assert len(expected) > 4
    assert found == pytest.approx(expected)


def test_one_that_has_diverged_is_trained_in_the_next_run(tmp_path):
    trainer = DPO.trainer(tmp_path, options={"learning_rates": RATES | {"b": 1e30}}, warmup_steps=0)
    start = trainer.pool.state_dict("b")
    with pytest.warns(UserWarning, match="adapter 'b' diverged"):
        trainer.train()
    trainer.pool.load("b", start, config=trainer.pool.config("b"))
    trainer.learning_rates, trainer.optimizer, trainer.lr_scheduler = RATES, None, None
    trainer.train()
    assert not trainer.diverged
    DPO.assert_as_alone(trainer, tmp_path, "b", warmup_steps=0)


@pytest.mark.parametrize("method", [DPO, GIVEN], ids=["dpo", "grpo"])
def test_one_that_diverges_harms_no_other(tmp_path, method):
    rates = {"learning_rates": RATES | {"b": 1e30}}
    trainer = method.trainer(tmp_path, options=rates, warmup_steps=0)
    with pytest.warns(UserWarning, match="adapter 'b' diverged at step 2"):
        trainer.train()
    method.assert_as_alone(trainer, tmp_path, "c", warmup_steps=0)


@pytest.mark.parametrize("method", [DPO, GIVEN], ids=["dpo", "grpo"])
def test_a_callback_may_load_an_adapter_in_the_middle_of_a_step(tmp_path, method):
    class Loading(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            pool.load(f"snapshot{state.global_step}", pool.state_dict("a"), config=pool.config("a"))

    trainer = method.trainer(tmp_path, options={"callbacks": [Loading]})
    pool = trainer.pool
    trainer.train()
    method.assert_as_alone(trainer, tmp_path, "b")
    assert "eval_loss/snapshot1" in trainer.evaluate(datasets.Dataset.from_list(examples(["snapshot1"])))


@pytest.mark.parametrize("method", [DPO, REWARD], ids=["dpo", "reward"])
def test_a_collator_that_sorts_the_pairs_is_refused(tmp_path, method):
    trainer = method.trainer(tmp_path)
    collate = trainer.data_collator
    trainer.data_collator = lambda pairs: collate(sorted(pairs, key=lambda pair: len(pair["chosen_ids"])))
    with pytest.raises(ValueError, match="the collator reordered the examples"):
        trainer.train()


def test_a_reward_model_is_not_trained_against_a_head_that_is_never_saved(tmp_path):
    def loading(folder):
        return lambda: transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)

    base_model().save_pretrained(tmp_path / "causal")
    REWARD.make_base().save_pretrained(tmp_path / "scorer")
    headless = REWARD.but(configs={"a": POLICIES["a"]})
    with pytest.raises(ValueError, match=r"score is random, and 'a' .* modules_to_save=\['score'\]"):
        headless.but(make_base=loading(tmp_path / "causal")).trainer(tmp_path, examples("a"))
    for method, folder in ((REWARD, "causal"), (headless, "scorer")):
        trainer = method.but(make_base=loading(tmp_path / folder)).trainer(tmp_path, examples("a"))
        assert trainer.train().global_step == 1


def test_a_reference_that_follows_the_policy_is_refused(tmp_path):
    with pytest.raises(ValueError, match="cannot train with sync_ref_model"):
        DPO.trainer(tmp_path, sync_ref_model=True)


@pytest.mark.parametrize("is_disabled", [True, False])
def test_disable_dropout_reaches_the_adapters(tmp_path, is_disabled):
    method = DPO.but(configs=POLICIES | {"b": POLICIES["b"] | {"lora_dropout": 0.5}})
    trainer = method.trainer(tmp_path, max_steps=1, disable_dropout=is_disabled)
    trainer.train()
    assert (logged(trainer, "loss/b") == pytest.approx([math.log(2)], abs=1e-5)) == is_disabled
    assert trainer.pool.config("b")["lora_dropout"] == 0.5
