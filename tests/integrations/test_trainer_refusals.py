"""The subclasses and collators under which the mixin could not tell a row's adapter, and those that work."""

import subprocess
import sys

import pytest
import torch
import transformers
import trl

from lora_ops.integrations.transformers import AdapterTrainerMixin, Trainer
from lora_ops.integrations.trl import DPOTrainer, SFTTrainer
from tests.integrations.training import arguments, base_model, examples, logged, pad, pooled, trainer_of

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore::FutureWarning", "ignore:::trl")


def mixed(*bases):
    return type("Mine", bases, {})


@pytest.mark.parametrize("name", ["KTO", "RLOO", "Distillation", "DPO", "GRPO", "Reward"])
def test_the_mixin_refuses_trls_trainers_by_name(name):
    model, pool = pooled(base_model())
    advice = f": derive from lora_ops.integrations.trl.{name}" if name in ("DPO", "GRPO", "Reward") else "$"
    with pytest.raises(ValueError, match=f"in trl's {name}Trainer{advice}"):
        mixed(AdapterTrainerMixin, getattr(trl, f"{name}Trainer"))(model, pool=pool)


def test_trls_variants_of_the_trainers_that_are_served_are_refused(monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    from trl.experimental import bema_for_ref_model, gkd

    model, pool = pooled(base_model())
    with pytest.raises(ValueError, match="in trl's GKDTrainer"):
        mixed(SFTTrainer, gkd.GKDTrainer)(model, pool=pool)
    with pytest.raises(ValueError, match=r"in trl's DPOTrainer$"):
        mixed(DPOTrainer, bema_for_ref_model.DPOTrainer)(model, pool=pool)


def test_sentence_transformers_trainer_is_refused():
    library = pytest.importorskip("sentence_transformers")
    model, pool = pooled(base_model())
    with pytest.raises(ValueError, match="in sentence_transformers's SentenceTransformerTrainer"):
        mixed(AdapterTrainerMixin, library.SentenceTransformerTrainer)(model, pool=pool)


def preparing(change):
    class Mine(Trainer):
        def _prepare_inputs(self, inputs):
            return {key: change(key, value) for key, value in super()._prepare_inputs(inputs).items()}

    return Mine


@pytest.mark.parametrize(
    "change",
    [lambda _, rows: rows.flip(0), lambda _, rows: rows[1:], lambda _, rows: rows.roll(1, 0)[:, :-1]],
    ids=["reversed", "dropped", "moved and trimmed"],
)
def test_rows_that_move_after_the_collator_are_refused(tmp_path, change):
    trainer = trainer_of(base_model(), arguments(tmp_path), kind=preparing(change))
    with pytest.raises(ValueError, match="Mine added, dropped or reordered rows"):
        trainer.train()


def test_rows_may_change_where_they_are(tmp_path):
    def corrupted(key, rows):
        return rows.index_fill(1, torch.tensor([1]), 1) if key == "input_ids" else rows.clone()

    data = [row | {"input_ids": [row["input_ids"][0], 1, *row["input_ids"][2:]]} for row in examples()]
    trainers = [
        trainer_of(base_model(), arguments(tmp_path), kind=preparing(corrupted)),
        trainer_of(base_model(), arguments(tmp_path), data),
    ]
    for trainer in trainers:
        trainer.train()
    assert logged(trainers[0], "loss/a") == logged(trainers[1], "loss/a")


@pytest.mark.parametrize(
    ("collator", "message"),
    [
        (lambda rows: pad(sorted(rows, key=lambda row: len(row["labels"]))), "reordered the examples"),
        (list, "must return a dict of tensors, got list"),
    ],
)
def test_a_collator_that_loses_the_examples_order_is_refused(tmp_path, collator, message):
    with pytest.raises(ValueError, match=message):
        trainer_of(base_model(), arguments(tmp_path), data_collator=collator).train()


class OwnStep(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        (loss := model(**inputs).loss).backward()
        return loss.detach()


def test_a_step_that_goes_past_compute_loss_is_refused(tmp_path):
    trainer = trainer_of(base_model(), arguments(tmp_path), kind=mixed(AdapterTrainerMixin, OwnStep))
    with pytest.raises(ValueError, match="training_step does not call compute_loss"):
        trainer.train()


def test_a_routers_loss_on_a_batch_that_cannot_be_split_is_refused(tmp_path):
    base = base_model("qwen3_moe", output_router_logits=True)
    options = {
        "configs": {name: {"r": 2, "target_modules": ["q_proj"]} for name in "abc"},
        "data_collator": lambda rows: pad(rows) | {"patches": torch.zeros(7, 2)},
    }
    with pytest.raises(ValueError, match="auxiliary loss would tie the adapters together"):
        trainer_of(base, arguments(tmp_path), **options).train()


def test_serving_imports_no_trainer():
    code = (
        "import sys, lora_ops.integrations.transformers; assert not {'accelerate', 'trl'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
