"""Our `Trainer`, against transformers' own with PEFT on each adapter alone."""

import copy
import math
import shutil
from concurrent.futures import Future
from types import SimpleNamespace
from unittest import mock

import datasets
import pytest
import torch
import torch.nn.functional as F
import transformers

import lora_ops
from lora_ops.integrations.transformers import AdapterTrainerMixin, Trainer
from tests.integrations.training import (
    CONFIGS,
    RATES,
    STEP,
    STEPS,
    arguments,
    assert_as_alone,
    base_model,
    examples,
    logged,
    pad,
    pooled,
    states,
    trainer_of,
)
from tests.pool.layers import test_fp8
from tests.pool.models import logits, tiny, tokens, with_peft

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore:attach left out", "ignore::FutureWarning")

FLAT = {"data_collator": transformers.DataCollatorWithFlattening()}


def forward_passes(trainer):
    passes = []
    trainer.model.register_forward_hook(lambda *_: passes.append(1))
    trainer.train()
    return len(passes)


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({}, {}),
        ({}, FLAT),
        ({"gradient_checkpointing": True}, {"num_slots": 8, "data": datasets.Dataset.from_list(examples())}),
    ],
    ids=["padded", "padding-free", "checkpointed"],
)
def test_three_adapters_end_where_three_peft_runs_end(tmp_path, changes, options):
    base = base_model()
    trainer = trainer_of(base, arguments(tmp_path, **changes), **options)
    assert forward_passes(trainer) == 2 * STEPS
    assert_as_alone(trainer, base, tmp_path)
    means = [sum(own) / 3 for own in zip(*(logged(trainer, f"loss/{name}") for name in CONFIGS), strict=True)]
    assert logged(trainer, "loss") == pytest.approx(means, abs=1e-4)


class SquaredLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        targets = inputs.pop("labels")[:, 1:]
        outputs = model(**inputs)
        losses = F.cross_entropy(outputs.logits[:, :-1].mT, targets, reduction="none")
        loss = losses[targets != -100].square().mean()
        return (loss, outputs) if return_outputs else loss


class MixedSquaredLoss(AdapterTrainerMixin, SquaredLoss):
    pass


@pytest.mark.parametrize("options", [{}, FLAT], ids=["padded", "padding-free"])
def test_a_loss_of_ones_own(tmp_path, options):
    base = base_model()
    trainer = trainer_of(base, arguments(tmp_path), kind=MixedSquaredLoss, **options)
    trainer.train()
    assert_as_alone(trainer, base, tmp_path, "c", kind=SquaredLoss)


def test_label_smoothing(tmp_path):
    base = base_model()
    trainer = trainer_of(base, arguments(tmp_path, label_smoothing_factor=0.2))
    trainer.train()
    assert_as_alone(trainer, base, tmp_path, "a", label_smoothing_factor=0.2)


@pytest.mark.parametrize("labels", [3, 1], ids=["classes", "regression"])
def test_classifiers_train_heads_of_their_own(tmp_path, labels):
    base = base_model("bert", num_labels=labels, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    configs = {name: {"r": 2, "task_type": "SEQ_CLS"} for name in "abc"}
    data = [own | {"labels": own["input_ids"][0] % 3 * (1 if labels > 1 else 0.5)} for own in examples()]
    trainer = trainer_of(base, arguments(tmp_path), data, configs=configs)
    assert (forward_passes(trainer) == 2 * STEPS) == (labels > 1)
    assert_as_alone(trainer, base, tmp_path, "c", data=data, configs=configs)


class Seq2SeqTrainer(AdapterTrainerMixin, transformers.Seq2SeqTrainer):
    pass


def test_the_mixin_on_an_encoder_decoder(tmp_path):
    base = base_model("t5", dropout_rate=0, decoder_start_token_id=0, num_decoder_layers=1)
    configs, data = {name: {"r": 2} for name in "abc"}, examples()
    args = arguments(tmp_path, transformers.Seq2SeqTrainingArguments, predict_with_generate=True)
    trainer = trainer_of(base, args, kind=Seq2SeqTrainer, configs=configs)
    assert forward_passes(trainer) == 2 * STEPS
    assert_as_alone(trainer, base, tmp_path, "c", configs=configs)
    found = trainer.predict(data[:3], max_new_tokens=2)
    inputs = pad(data[:3])
    del inputs["labels"]
    expected = trainer.model.generate(**inputs, adapter_names=list(STEP[:3]), max_new_tokens=2)
    assert found.predictions[:, :3].tolist() == expected.tolist()
    assert {"test_loss/a", "test_loss/b"} < found.metrics.keys()


@pytest.mark.parametrize("options", [{}, FLAT], ids=["padded", "padding-free"])
def test_each_adapter_is_evaluated_on_its_own_examples(tmp_path, options):
    data = examples([*STEP, None, "a", "fixed"])
    trainer = trainer_of(base_model(), arguments(tmp_path, per_device_eval_batch_size=3), **options)
    trainer.train()
    trainer.pool.load("fixed", trainer.pool.state_dict("b"), config=trainer.pool.config("b"))
    metrics = trainer.evaluate(data)
    expected = {}
    for name in (*CONFIGS, "fixed", None):
        with trainer.pool.use(name):
            loss = trainer.model(**pad([own for own in data if own["adapter"] == name])).loss
        expected[f"eval_loss/{name or '__base__'}"] = loss.item()
    expected["eval_loss"] = sum(expected.values()) / len(expected)
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=1e-5)
    assert trainer.evaluate([data[8]])["eval_loss"] == pytest.approx(expected["eval_loss/__base__"], abs=1e-5)


def test_evaluation_in_bfloat16_does_not_round_the_adapters(tmp_path):
    trainer = trainer_of(base_model().bfloat16(), arguments(tmp_path, bf16_full_eval=True))
    start = states(trainer)
    trainer.evaluate(examples(STEP))
    assert {own.dtype for own in trainer.pool.parameters("a")} == {torch.float32}
    torch.testing.assert_close(states(trainer), start, atol=0, rtol=0)


def test_an_absent_adapter_does_not_move_and_one_alone_needs_no_column(tmp_path):
    base, data = base_model(), examples("a" * 16)
    trainer = trainer_of(base, arguments(tmp_path), data)
    start = states(trainer)
    trainer.train()
    torch.testing.assert_close(states(trainer)["b"], start["b"], atol=0, rtol=0)
    plain = [{key: own[key] for key in ("input_ids", "labels")} for own in data]
    alone = trainer_of(base, arguments(tmp_path), plain, configs={"a": CONFIGS["a"]})
    alone.train()
    torch.testing.assert_close(states(alone)["a"], states(trainer)["a"])
    with pytest.raises(ValueError, match="no adapter column, so the pool must have one trainable adapter"):
        trainer_of(base, arguments(tmp_path), plain).train()


@pytest.mark.parametrize("options", [{}, FLAT], ids=["padded", "padding-free"])
def test_one_that_diverges_is_reported_and_harms_no_other(tmp_path, options):
    base, args = base_model(), arguments(tmp_path, save_strategy="steps", save_steps=4)
    trainer = trainer_of(base, args, learning_rates=RATES | {"b": 1e30}, **options)
    with pytest.warns(UserWarning, match="adapter 'b' diverged at step 3"):
        trainer.train()
    assert trainer.diverged == {"b": 3}
    assert math.isnan(logged(trainer, "loss/b")[-1])
    assert logged(trainer, "loss")[2] == (logged(trainer, "loss/a")[2] + logged(trainer, "loss/c")[2]) / 2
    metrics = trainer.evaluate(examples(STEP))
    assert metrics["eval_loss"] == (metrics["eval_loss/a"] + metrics["eval_loss/c"]) / 2
    assert_as_alone(trainer, base, tmp_path, "ac")
    resumed = trainer_of(base, args, **options)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert resumed.diverged == {"b": 3}
    torch.testing.assert_close(states(resumed)["a"], states(trainer)["a"], atol=0, rtol=0)


def test_one_that_is_not_finite_is_saved_neither_before_nor_after_resuming(tmp_path):
    args = arguments(tmp_path, save_strategy="steps", save_steps=1, max_steps=2)
    trainer, resumed = (trainer_of(base_model(), args) for _ in range(2))
    trainer.pool.parameters("b")[0].detach().fill_(math.inf)
    with pytest.warns(UserWarning, match="adapter 'b' diverged at step 1"):
        trainer.train()
    resumed.train(str(tmp_path / "checkpoint-1"))
    assert sorted(own.name for own in (tmp_path / "checkpoint-2").iterdir() if own.is_dir()) == ["a", "c"]


class OwnOptimizer(Trainer):
    def create_optimizer(self, model=None):
        self.optimizer = torch.optim.AdamW(self.groups(), eps=1e-5, weight_decay=0.1)
        return self.optimizer

    def groups(self):
        return [own for own in self.model.parameters() if own.requires_grad]


def test_an_optimiser_that_a_subclass_makes(tmp_path):
    base = base_model()
    trainer = trainer_of(base, arguments(tmp_path), kind=OwnOptimizer)
    trainer.train()
    assert_as_alone(trainer, base, tmp_path, "a")

    trainer = trainer_of(base, arguments(tmp_path), kind=OwnOptimizer)
    first, *rest = trainer.groups()
    trainer.groups = lambda: [{"params": [first], "lr": 1.0}, {"params": rest}]
    with pytest.raises(ValueError, match="would overwrite the different rates"):
        trainer.train()


class Shifting(torch.optim.SGD):
    """As a schedule-free optimiser does, it holds other values for evaluation than for training."""

    shift = 0

    def train(self, shift=0):
        if shift != self.shift:
            for group in self.param_groups:
                for parameter in group["params"]:
                    parameter.detach().add_(shift - self.shift)
        self.shift = shift

    def eval(self):
        self.train(0.5)


def test_an_optimiser_that_changes_the_parameters_for_evaluation(tmp_path):
    found = []
    for strategy in ("no", "steps"):
        args = arguments(tmp_path, max_steps=3, eval_strategy=strategy, eval_steps=1)
        options = {"optimizer_cls_and_kwargs": (Shifting, {}), "eval_dataset": examples(STEP)}
        trainer = trainer_of(base_model(), args, **options)
        trainer.train()
        found.append(logged(trainer, "loss/a"))
    assert found[1] == pytest.approx(found[0], abs=1e-4)


@pytest.mark.parametrize("rows", [16, 20], ids=["whole steps", "a short last step"])
@pytest.mark.parametrize("is_extended", [False, True])
def test_a_stream_resumes_in_any_pass(tmp_path, rows, is_extended):
    """The run is resumed from each step, with the same `max_steps` or from a run that ended there."""

    def trained(folder, steps, checkpoint=None):
        stream = datasets.Dataset.from_list(examples()[:rows]).to_iterable_dataset().shuffle(seed=1)
        saving = dict(save_strategy="steps", save_steps=1, lr_scheduler_type="constant")
        trainer = trainer_of(base_model(), arguments(folder, max_steps=steps, **saving), stream)
        trainer.train(checkpoint)
        return states(trainer)

    expected = trained(tmp_path, 7)
    for step in range(1, 7):
        if is_extended:
            trained(tmp_path, step)
        found = trained(tmp_path / "resumed", 7, str(tmp_path / f"checkpoint-{step}"))
        torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    base, configs = (
        base_model().bfloat16(),
        {name: own | {"lora_dropout": 0.1} for name, own in CONFIGS.items()},
    )
    args = arguments(
        tmp_path, save_strategy="steps", save_steps=2, train_sampling_strategy="random", bf16=True
    )
    unbroken = trainer_of(base, args, configs=configs)
    unbroken.train()
    checkpoint = tmp_path / "checkpoint-2"
    assert sorted(own.name for own in checkpoint.iterdir() if own.is_dir()) == list(CONFIGS)
    assert (checkpoint / "optimizer.pt").exists()
    assert not list(checkpoint.glob("*.safetensors"))
    resumed = trainer_of(base, args, configs=dict(reversed(configs.items())))
    resumed.train(resume_from_checkpoint=str(checkpoint))
    torch.testing.assert_close(states(resumed), states(unbroken), atol=0, rtol=0)
    assert logged(resumed, "loss/c") == logged(unbroken, "loss/c")

    with pytest.raises(ValueError, match=r"from a run of \['a', 'b', 'c'\], but the pool trains \['a'\]"):
        trainer_of(base, args, examples("a"), configs={"a": configs["a"]}).train(str(checkpoint))
    shutil.rmtree(checkpoint / "c")
    with pytest.raises(ValueError, match=r"not a whole checkpoint of adapters: c/.* is missing"):
        resumed.train(str(checkpoint))
    torch.testing.assert_close(states(resumed), states(unbroken), atol=0, rtol=0)


def test_the_best_checkpoint_is_loaded_and_peft_reads_what_is_saved(tmp_path):
    every_step = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss/a", "greater_is_better": False}
    base = base_model()
    args = arguments(tmp_path, **every_step, **best, save_total_limit=1)
    # It climbs its loss, so the last checkpoint is not the best.
    options = {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"maximize": True})}
    trainer = trainer_of(base, args, examples(STEP) * STEPS, eval_dataset=examples(STEP), **options)
    trainer.train()
    assert trainer.state.best_metric == min(logged(trainer, "eval_loss/a"))
    assert [str(own) for own in tmp_path.glob("checkpoint-*")] == [trainer.state.best_model_checkpoint]
    assert not trainer.state.best_model_checkpoint.endswith(str(STEPS))
    assert trainer.evaluate()["eval_loss/a"] == pytest.approx(trainer.state.best_metric)
    trainer.save_model(tmp_path / "last")
    for name in CONFIGS:
        with trainer.pool.use(name):
            ours = logits(trainer.model, tokens(2))
        torch.testing.assert_close(logits(with_peft(base, tmp_path / "last" / name), tokens(2)), ours)


def test_qlora(tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny("llama", hidden_size=64, intermediate_size=128, head_dim=16, num_hidden_layers=1).save_pretrained(
        tmp_path
    )
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=config, device_map="cpu"
    )
    assert base.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8
    trainer = trainer_of(base, arguments(tmp_path))
    trainer.train()
    assert trainer.model.is_quantized
    assert_as_alone(trainer, base, tmp_path, "ab")


def test_an_fp8_base_has_gradients_through_the_layers_that_no_adapter_changes(tmp_path):
    base = tiny("llama", **test_fp8.SIZES, initializer_range=0.05).requires_grad_(False)
    # Where the input needs no gradient, an unadapted layer runs its own forward, which needs a GPU.
    configs = {name: {"r": 2, "target_modules": ["q_proj", "k_proj", "v_proj"]} for name in "abc"}
    narrow = test_fp8.quantised(base, "channel")
    narrow.is_quantized = True
    narrow.hf_quantizer = transformers.quantizers.AutoHfQuantizer.from_config(
        transformers.CompressedTensorsConfig()
    )
    narrow.hf_quantizer.use_fp8_kernel = True
    trainer = trainer_of(narrow, arguments(tmp_path, adam_epsilon=1e-3), configs=configs)
    trainer.train()
    assert_as_alone(trainer, base, tmp_path, "a", configs=configs, adam_epsilon=1e-3)
    pool = lora_ops.attach(narrow, 1, 4, ["q_proj"])
    with pytest.raises(ValueError, match="k_proj is quantised, and has no gradient"):
        Trainer(narrow, arguments(tmp_path), pool=pool)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(examples(["a", "typo"] * 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": examples([*STEP, "typo"])}, "column has 'typo', but the pool's adapters are"),
        ({"data": datasets.Dataset.from_list(examples([*STEP, "typo"]))}, "column has 'typo'"),
        ({"data": Stream()}, "column has 'typo'"),
        ({"eval_dataset": {"held out": examples([3])}}, "column has 3"),
        ({"learning_rates": {"typo": 1.0}}, "learning_rates has 'typo'"),
        ({"learning_rates": {"a": math.nan}}, "learning rate of 'a' must be a finite number"),
        ({"data_collator": lambda rows: pad(rows[:3])}, "made 3 rows of 4 examples"),
        ({"optimizers": (torch.optim.SGD([torch.ones(1)]), None)}, "learning_rates cannot change"),
        (
            {"optimizers": (torch.optim.SGD([torch.ones(1)]), None), "learning_rates": {}},
            "no parameter of 'a'",
        ),
    ],
)
def test_bad_input_is_refused_before_the_first_step(tmp_path, options, message):
    class NoStep(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            pytest.fail("a step began")

    with pytest.raises(ValueError, match=message):
        trainer_of(base_model(), arguments(tmp_path, max_steps=2), callbacks=[NoStep], **options).train()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metric_for_best_model": "loss/a"}, "the highest loss/a would count as the best"),
        ({"metric_for_best_model": "eval_dates_loss/a"}, "set greater_is_better=False"),
        ({"bf16_full_eval": True}, "bf16_full_eval would cast the base"),
        ({"optim": "adalomo"}, "adalomo, which steps inside the backward pass"),
        ({"optim": "galore_adamw_layerwise"}, "steps inside the backward pass"),
        (
            {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 1e-4}},
            "cannot all end at min_lr",
        ),
    ],
)
def test_arguments_that_would_give_another_result_are_refused(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        trainer_of(base_model(), arguments(tmp_path, **changes))


@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list])
def test_evaluation_data_without_the_column_is_refused_before_training(tmp_path, kind):
    plain = kind([{"input_ids": [3, 4], "labels": [3, 4]}])
    trainer = trainer_of(base_model(), arguments(tmp_path, eval_strategy="epoch"), eval_dataset=plain)
    with pytest.raises(ValueError, match="the evaluation data has no adapter column"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_part_of_the_base_that_is_unfrozen_is_refused(tmp_path):
    trainer = trainer_of(base_model(), arguments(tmp_path))
    trainer.model.model.norm.requires_grad_()
    with pytest.raises(ValueError, match="a parameter that is no adapter's"):
        trainer.train()


@pytest.fixture
def uploads(tmp_path, monkeypatch):
    """A stand-in for the Hub, which keeps a copy of each uploaded folder."""
    folders = []

    def upload_folder(folder_path, ignore_patterns, **_):
        folders.append(tmp_path / f"upload {len(folders)}")
        shutil.copytree(folder_path, folders[-1], ignore=shutil.ignore_patterns(*ignore_patterns))
        (job := Future()).set_result(None)
        return job

    hub = SimpleNamespace(create_repo=mock.Mock(), upload_folder=upload_folder)
    monkeypatch.setattr(transformers.trainer, "hf_api", lambda: hub)
    return folders


def test_each_save_pushes_the_adapters(tmp_path, uploads):
    args = arguments(tmp_path / "run", push_to_hub=True, save_strategy="steps", save_steps=1, max_steps=2)
    trainer_of(base_model(), args).train()
    assert len(uploads) == 2
    for step, upload in enumerate(uploads, 1):
        for name in CONFIGS:
            for file in ("adapter_config.json", "adapter_model.safetensors"):
                saved = tmp_path / "run" / f"checkpoint-{step}" / name / file
                assert (upload / name / file).read_bytes() == saved.read_bytes()


@pytest.mark.parametrize(
    ("name", "message"), [("checkpoint-9", "take it for a checkpoint"), ("_a", "leave it out of a push")]
)
def test_a_name_that_transformers_would_lose_is_refused(tmp_path, uploads, name, message):
    model, pool = pooled(base_model(), {})
    pool.create(name, 2)
    with pytest.raises(ValueError, match=message):
        Trainer(model, arguments(tmp_path, push_to_hub=True), pool=pool)


def test_another_model_and_a_name_that_is_no_folder_are_refused(tmp_path):
    model, pool = pooled(base_model())
    with pytest.raises(ValueError, match="the one that the pool is attached to"):
        Trainer(copy.deepcopy(model), arguments(tmp_path), pool=pool)
    pool.create("../up", 2)
    with pytest.raises(ValueError, match=r"a folder of its name, which cannot be '\.\./up'"):
        Trainer(model, arguments(tmp_path), pool=pool)
    pool.unload("../up")
    pool.create("__base__", 2)
    with pytest.raises(ValueError, match="__base__ means no adapter"):
        Trainer(model, arguments(tmp_path), pool=pool)


def test_transformers_own_trainer_warns_until_the_parameters_are_registered(tmp_path):
    base, data = base_model(), [own for own in examples() if own["adapter"] == "a"]
    model, pool = pooled(base)
    args, start = arguments(tmp_path, learning_rate=1e-2, warmup_steps=0), pool.state_dict("a")
    with pool.use("a"), pytest.warns(UserWarning, match="no optimiser has used them"):
        transformers.Trainer(model, args, pad, data).train()
    assert model.state_dict().keys() == base.state_dict().keys()
    pool.register_parameters()
    with pool.use("a"):
        transformers.Trainer(model, args, pad, data).train()
    assert all((own - start[key]).abs().max() > 1e-3 for key, own in pool.state_dict("a").items())
