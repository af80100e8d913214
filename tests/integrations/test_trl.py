"""Our `SFTTrainer`, against PEFT on each adapter alone."""

import datasets
import pytest
import tokenizers
import torch
import transformers
import trl

from lora_ops.integrations.transformers import AdapterTrainerMixin
from lora_ops.integrations.trl import SFTTrainer
from tests.integrations.training import (
    CONFIGS,
    STEPS,
    arguments,
    assert_as_alone,
    base_model,
    examples,
    logged,
    pad,
    pooled,
    trainer_of,
)
from tests.pool.models import VOCABULARY

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore::FutureWarning")

HEADLESS = CONFIGS | {"c": {"r": 3, "target_modules": ["o_proj"], "modules_to_save": ["norm"]}}
END = 2


def tokenizer():
    """A token is its number."""
    vocabulary = {"<pad>": 0, "?": 1, "<end>": END} | {str(own): own for own in range(3, VOCABULARY)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def texts(data):
    def spelled(ids):
        return "".join(f"{own} " for own in ids)

    rows = [
        {
            "prompt": spelled(own["input_ids"][:2]),
            "completion": spelled(own["input_ids"][2:]),
            "adapter": own["adapter"],
        }
        for own in data
    ]
    return datasets.Dataset.from_list(rows)


def sft(base, folder, data, configs=CONFIGS, **changes):
    args = arguments(folder, trl.SFTConfig, **{"bf16": False, "pad_to_multiple_of": 4} | changes)
    return trainer_of(base, args, data, SFTTrainer, configs, data_collator=None, processing_class=tokenizer())


def with_end(data):
    return [own | {key: [*own[key], END] for key in ("input_ids", "labels")} for own in data]


@pytest.mark.parametrize(
    ("configs", "changes"),
    [(HEADLESS, {}), (CONFIGS, {}), (HEADLESS, {"padding_free": True, "max_length": None})],
    ids=["fused", "adapted head", "padding-free"],
)
def test_adapters_end_where_peft_ends(tmp_path, configs, changes):
    base, calls = base_model(), []
    trainer = sft(base, tmp_path, texts(examples()), configs, **changes)
    trainer.model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    trainer.train()
    assert len(calls) == 2 * STEPS * (configs is CONFIGS)
    assert 0 < trainer.state.log_history[0]["entropy"] < 5
    assert_as_alone(trainer, base, tmp_path, "ac", data=with_end(examples()), configs=configs)


@pytest.mark.parametrize(("is_stream", "is_flat"), [(False, False), (True, True)])
def test_packing_keeps_each_examples_adapter(tmp_path, is_stream, is_flat):
    """All the data makes one batch, so its losses are those of the examples unpacked."""
    data, size = texts(examples()), {"per_device_train_batch_size": 20, "per_device_eval_batch_size": 3}
    packing = {"packing": True, "max_length": 32, "padding_free": is_flat, "max_steps": 1, "warmup_steps": 0}
    trainer = sft(
        base_model(), tmp_path, data.to_iterable_dataset() if is_stream else data, **size, **packing
    )
    assert sum(1 for _ in trainer.train_dataset) < 20

    def losses():
        for name in CONFIGS:
            with trainer.pool.use(name):
                rows = [own for own in with_end(examples()) if own["adapter"] == name]
                yield name, trainer.model(**pad(rows)).loss.item()

    before = dict(losses())
    trainer.train()
    metrics = trainer.evaluate(data)
    for name, after in losses():
        assert trainer.state.log_history[0][f"loss/{name}"] == pytest.approx(before[name], abs=1e-4)
        assert metrics[f"eval_loss/{name}"] == pytest.approx(after, abs=1e-4)
        assert after < before[name] - 1e-3


def test_a_routers_loss_keeps_its_weight_under_accumulation(tmp_path):
    base = base_model("qwen3_moe", router_aux_loss_coef=1.0)
    configs, data = {"a": {"r": 2, "target_modules": ["q_proj"]}}, examples("a") * 8
    trainer = sft(base, tmp_path, texts(data), configs, pad_to_multiple_of=None)
    expected = base(**pad(with_end(data)), output_router_logits=True).loss.item()
    assert trainer.evaluate(texts(data))["eval_loss/a"] == pytest.approx(expected, abs=1e-4)
    trainer.train()
    assert trainer.state.log_history[0]["loss/a"] == pytest.approx(expected, abs=1e-4)


def test_trls_own_fused_loss_refuses_an_adapted_head_by_name(tmp_path):
    model, pool = pooled(base_model())
    pool.register_parameters()
    args = arguments(tmp_path, trl.SFTConfig, bf16=False, max_steps=1)
    trainer = trl.SFTTrainer(model, args, train_dataset=texts(examples()), processing_class=tokenizer())
    with pool.use("a"):
        assert trainer.train().global_step == 1
    with pool.use("c"), pytest.raises(ValueError, match="without calling lm_head, as a fused loss"):
        trainer.train()


@pytest.mark.parametrize("kind", [SFTTrainer, type("Mine", (AdapterTrainerMixin, trl.SFTTrainer), {})])
def test_a_routers_loss_does_not_tie_the_adapters_of_one_row_together(tmp_path, kind):
    base = base_model("qwen3_moe", router_aux_loss_coef=1.0)
    configs = {name: {"r": 2, "target_modules": ["q_proj", "v_proj"]} for name in "ab"}
    flat = {"padding_free": True, "max_length": None, "pad_to_multiple_of": None, "warmup_steps": 0}
    found = []
    for names in ("aaa", "aaabb"):
        args = arguments(tmp_path, trl.SFTConfig, bf16=False, per_device_train_batch_size=5, **flat)
        options = {"data_collator": None, "processing_class": tokenizer()}
        trainer = trainer_of(base, args, texts(examples(names)), kind, configs, **options)
        trainer.train()
        found.append(
            (trainer.pool.state_dict("a"), logged(trainer, "loss/a"), logged(trainer, "grad_norm/a"))
        )
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)
