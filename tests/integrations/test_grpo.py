"""Our `GRPOTrainer`, against TRL with PEFT on each adapter alone, given the same completions."""

import datasets
import pytest
import torch
import transformers
import trl

import lora_ops
from lora_ops.integrations.trl import GRPOTrainer
from lora_ops.integrations.trl.vllm_generation import check_same_base, check_servable
from tests.integrations.preferences import GIVEN, GROUP, HEADLESS, POLICIES, SAMPLED, STEPS, examples
from tests.integrations.test_preferences import passes_with_gradients
from tests.integrations.training import RATES, STEP, base_model, logged, pooled, states

pytestmark = pytest.mark.filterwarnings(
    "ignore:::peft", "ignore::FutureWarning", "ignore:You are using `roll"
)

REWARDS = ["reward", "reward_std", "rewards/length/mean", "rewards/parity/std", "completions/mean_length"]
ONE_BATCH = {"per_device_train_batch_size": GROUP * len(STEP), "gradient_accumulation_steps": 1}


def test_three_adapters_end_where_three_runs_of_trl_and_peft_end(tmp_path):
    trainer = GIVEN.trainer(tmp_path)
    assert passes_with_gradients(trainer) == 2 * STEPS
    GIVEN.assert_as_alone(trainer, tmp_path, metrics=REWARDS)


@pytest.mark.parametrize(
    "changes",
    [
        {"scale_rewards": "batch", "loss_type": "grpo", "gradient_checkpointing": True},
        {
            "multi_objective_aggregation": "normalize_then_sum",
            "reward_weights": [1, 3],
            "loss_type": "dr_grpo",
        },
        {"num_iterations": 2, "epsilon": 0.01, "beta": 0.0},
    ],
    ids=["scaled by the batch", "normalised first", "off policy"],
)
def test_statistics_are_each_adapters_own(tmp_path, changes):
    method = GIVEN.but(configs=HEADLESS)
    trainer = method.trainer(tmp_path, **changes)
    trainer.train()
    method.assert_as_alone(trainer, tmp_path, "c", **changes)


def test_losses_that_span_a_batch_see_one_adapters_rows(tmp_path):
    changes = {"loss_type": "bnpo", "top_entropy_quantile": 0.5, "entropy_coef": 0.5}
    trainer = GIVEN.trainer(tmp_path, **ONE_BATCH, **changes)
    trainer.train()
    GIVEN.assert_as_alone(trainer, tmp_path, "c", ["entropy", "kl"], **changes)


class Doubled(trl.GRPOTrainer):
    def _compute_loss(self, model, inputs):
        return 2 * super()._compute_loss(model, inputs)


def test_a_loss_of_ones_own(tmp_path):
    method = GIVEN.but(theirs=Doubled, ours=type("Mine", (GRPOTrainer, Doubled), {}))
    trainer = method.trainer(tmp_path)
    trainer.train()
    method.assert_as_alone(trainer, tmp_path, "c")


def test_one_batch_generates_for_all_with_their_latest_values(tmp_path):
    """Sampling is greedy, and the entropy bonus moves the adapters all the same."""
    seen = []

    def reward(prompts, completion_ids, adapter, **_):
        for prompt, ids, name in zip(prompts, completion_ids, adapter, strict=True):
            inputs = trainer.processing_class(prompt, return_tensors="pt")["input_ids"]
            with trainer.pool.use(name), torch.no_grad():
                logits = trainer.model(torch.cat([inputs, torch.tensor([ids])], 1)).logits
            assert logits[0, inputs.shape[1] - 1 : -1].argmax(-1).tolist() == ids
        seen.append(completion_ids)
        return [0.0] * len(prompts)

    data = [examples()[0] | {"adapter": name} for name in [*STEP[:-1], None] * 2]
    options = {"reward_funcs": reward, "learning_rates": dict.fromkeys(POLICIES, 0.2)}
    trainer = SAMPLED.trainer(tmp_path, data, options, top_k=1, entropy_coef=1.0, warmup_steps=0)
    calls, generate = [], trainer.model.generate
    trainer.model.generate = lambda **inputs: calls.append(1) or generate(**inputs)
    trainer.train()
    assert len(calls) == len(seen) == 2
    assert len(set(map(tuple, seen[1]))) == 4
    assert list(trainer._logs["extra"]["adapter"])[::GROUP] == [*STEP[:-1], None]


def test_an_adapter_that_samples_from_nan_stops_no_other(tmp_path):
    trainer = SAMPLED.trainer(tmp_path, options={"learning_rates": RATES | {"b": 1e30}}, warmup_steps=0)
    with pytest.warns(UserWarning, match="adapter 'b' diverged at step 2"):
        trainer.train()
    assert list(trainer.diverged) == ["b"]
    assert len(logged(trainer, "reward/a")) == STEPS


def test_evaluation_has_each_adapters_rewards_and_loss(tmp_path):
    trainer, data = GIVEN.trainer(tmp_path, per_device_eval_batch_size=16, max_steps=2), examples(STEP)
    trainer.train()
    mixed = trainer.evaluate(datasets.Dataset.from_list(data))
    alone = trainer.evaluate(datasets.Dataset.from_list([row for row in data if row["adapter"] == "b"]))
    for key in ("eval_loss", "eval_reward", "eval_kl"):
        assert mixed[f"{key}/b"] == pytest.approx(alone[key], rel=1e-4)


def test_rewards_weigh_every_completion_alike_in_uneven_batches(tmp_path):
    """Each adapter's one right answer is alone among the other's prompts. One of b's has no score."""

    def right(score, **_):
        return score

    scores = [None, *[0.0] * 6, 1.0, 1.0, *[0.0] * 7]
    data = [row | {"score": score} for row, score in zip(examples("bbbbbbbabaaaaaaa"), scores, strict=True)]
    changes = dict(per_device_eval_batch_size=8 * GROUP, logging_steps=2)
    trainer = SAMPLED.trainer(tmp_path, data, {"reward_funcs": right}, **changes)
    trainer.train()
    assert logged(trainer, "reward/a") + logged(trainer, "reward/b") == pytest.approx([1 / 8, 1 / 7])
    metrics = trainer.evaluate(datasets.Dataset.from_list(data))
    for key in ("eval_reward", "eval_rewards/right/mean"):
        assert [metrics[f"{key}/{name}"] for name in "ab"] == pytest.approx([1 / 8, 1 / 7])


BY_ADAPTER = examples("a" * 8 + "b" * 8 + "c" * 8 + "aaaabbbb")


def test_a_run_resumes_after_an_epoch_whose_last_step_was_short(tmp_path):
    method = GIVEN.but(configs=HEADLESS)
    changes = dict(steps_per_generation=2, gradient_accumulation_steps=3, num_train_epochs=2, warmup_steps=0)
    unbroken = method.trainer(tmp_path, BY_ADAPTER, save_strategy="steps", save_steps=1, **changes)
    unbroken.train()
    for step in (3, 4):  # at the epoch's end, and then within a generation
        resumed = method.trainer(tmp_path / "resumed", BY_ADAPTER, **changes)
        resumed.train(str(tmp_path / f"checkpoint-{step}"))
        torch.testing.assert_close(states(resumed), states(unbroken), atol=0, rtol=0)


@pytest.mark.parametrize("names", ["a" * 16, "aaaabbbbccccaaaa"])
def test_a_run_resumes_with_half_the_batch_and_twice_the_accumulation(tmp_path, names):
    method, data = GIVEN.but(configs=HEADLESS), examples(names)
    sizes = dict(per_device_train_batch_size=4, gradient_accumulation_steps=2, warmup_steps=0)
    unbroken = method.trainer(tmp_path, data, save_strategy="steps", save_steps=1, **sizes)
    unbroken.train()
    halved = sizes | dict(per_device_train_batch_size=2, gradient_accumulation_steps=4)
    resumed = method.trainer(tmp_path / "resumed", data, **halved)
    resumed.train(str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(states(resumed), states(unbroken), atol=1e-5, rtol=0)


class EndsTheEpoch(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step == 5


@pytest.mark.parametrize(
    "changes",
    [{"gradient_accumulation_steps": 3}, {"num_iterations": 2}, {"ignore_data_skip": True}, {}],
    ids=["accumulation", "iterations", "no skip", "epoch ended"],
)
def test_a_step_trains_on_the_completions_of_its_own_prompts(tmp_path, changes):
    """The run resumes within a generation, or ends its epoch within one."""

    class Watched(GRPOTrainer):
        def _prepare_inputs(self, prompts):
            batch = super()._prepare_inputs(prompts)
            (row, *_), asked = batch["prompt_ids"], self.processing_class([p["prompt"] for p in prompts])
            assert row[batch["prompt_mask"][0] == 1].tolist() in asked["input_ids"]
            return batch

    method, data = GIVEN.but(configs=HEADLESS, ours=Watched), examples("aabbccaabbcc")
    sizes = dict(per_device_train_batch_size=2, gradient_accumulation_steps=1, steps_per_generation=2)
    method.trainer(tmp_path, data, save_strategy="steps", save_steps=3, max_steps=3, **sizes).train()
    options = {"callbacks": [] if changes else [EndsTheEpoch]}
    resumed = method.trainer(tmp_path, data, options, num_train_epochs=2, **sizes | changes)
    assert resumed.train(resume_from_checkpoint=True).global_step >= 8


def test_a_run_after_an_interrupted_one_starts_with_its_own_completions(tmp_path):
    class Interrupt(transformers.TrainerCallback):
        def on_substep_end(self, *_, **__):
            raise KeyboardInterrupt

    method = GIVEN.but(configs=HEADLESS)
    again, fresh = (method.trainer(tmp_path, BY_ADAPTER, warmup_steps=0) for _ in range(2))
    again.add_callback(Interrupt)
    with pytest.raises(KeyboardInterrupt):
        again.train()
    again.remove_callback(Interrupt)
    again.train(), fresh.train()
    torch.testing.assert_close(states(again), states(fresh), atol=1e-6, rtol=0)
    for key in ("reward/a", "loss/b"):
        assert logged(again, key) == pytest.approx(logged(fresh, key), abs=1e-6)


def test_completions_of_an_adapter_that_the_generation_lacks_are_refused(tmp_path):
    class Replaying(GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            return vars(self).setdefault("first", super()._generate_and_score_completions(inputs))

    with pytest.raises(ValueError, match=r"completions of \['a'\], whose prompts are not in"):
        GIVEN.but(ours=Replaying).trainer(tmp_path, BY_ADAPTER).train()


def test_an_adapter_is_logged_only_in_the_steps_that_have_its_completions(tmp_path):
    sizes = dict(per_device_train_batch_size=GROUP, gradient_accumulation_steps=1, steps_per_generation=8)
    trainer = GIVEN.but(configs=HEADLESS).trainer(tmp_path, examples("aaaaaaab"), warmup_steps=0, **sizes)
    trainer.train()
    assert 1 <= len(logged(trainer, "loss/b")) == len(logged(trainer, "entropy/b")) <= GROUP


class Reversing(trl.GRPOTrainer):
    def _generate_and_score_completions(self, inputs):
        scored = super()._generate_and_score_completions(inputs)
        return {key: value.flip(0) if value.dim() else value for key, value in scored.items()}


def test_completions_may_be_reordered_only_once_they_have_their_adapters(tmp_path):
    with pytest.raises(ValueError, match="Mine added, dropped or reordered completions"):
        GIVEN.but(ours=type("Mine", (GRPOTrainer, Reversing), {})).trainer(tmp_path).train()
    trainer = GIVEN.but(ours=type("Mine", (Reversing, GRPOTrainer), {})).trainer(tmp_path)
    trainer.train()
    GIVEN.assert_as_alone(trainer, tmp_path, "a")


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"tools": [len]}, "tools"),
        ({}, {"environment_factory": dict}, "environment_factory"),
        ({"use_transformers_continuous_batching": True}, {}, "use_transformers_continuous_batching"),
        ({"use_vllm": True, "vllm_mode": "server"}, {}, "vllm_mode='server'"),
        ({"use_vllm": True, "vllm_enable_sleep_mode": True}, {}, "vllm_enable_sleep_mode"),
        ({"use_vllm": True, "vllm_tensor_parallel_size": 2}, {}, "vllm_tensor_parallel_size"),
        ({"use_adaptive_entropy": True}, {}, "use_adaptive_entropy"),
        ({"cast_lm_head_to_fp32": True}, {}, "cast_lm_head_to_fp32"),
    ],
)
def test_modes_that_are_not_built_are_refused(tmp_path, changes, options, message):
    with pytest.raises(ValueError, match=f"cannot train with {message}"):
        SAMPLED.trainer(tmp_path, options=options, **changes)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"alpha_pattern": {"q_proj": 3}}, "alpha_pattern"),
        ({"target_modules": ["lm_head"]}, "LoRA in lm_head"),
    ],
)
def test_adapters_that_vllm_would_not_run_as_they_are_trained_are_refused(fields, cause):
    with pytest.raises(ValueError, match=f"use_vllm cannot generate for 'a', which has {cause}"):
        check_servable(pooled(base_model(), {"a": POLICIES["a"] | fields})[1], "a")


@pytest.mark.parametrize("change", ["merged", "resized"])
def test_a_base_that_is_not_the_one_in_vllms_files_is_refused(tmp_path, change):
    base_model().save_pretrained(tmp_path, max_shard_size="4KB")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).float()
    check_same_base(model, tmp_path)
    if change == "resized":
        model.resize_token_embeddings(model.config.vocab_size - 1)
    else:
        pool = lora_ops.attach(model, 1, 4)
        pool.create("a", config={"r": 2, "target_modules": ["v_proj"], "init_lora_weights": False})
        pool.merge("a")
    with pytest.raises(ValueError, match=r"the model's \S+weight differs from it: save the base"):
        check_same_base(model, tmp_path)
