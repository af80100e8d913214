"""Data for three adapters, our trainers on it, and PEFT training each adapter alone on its share."""

import copy

import peft
import torch
import transformers

import lora_ops
from lora_ops.integrations.transformers import Trainer
from tests.pool.models import VOCABULARY, tiny

CONFIGS = {
    "a": {"r": 2, "target_modules": ["q_proj", "v_proj"]},
    "b": {"r": 4, "lora_alpha": 16, "target_modules": "all-linear", "use_rslora": True},
    "c": {"r": 3, "target_modules": ["o_proj", "lm_head"], "modules_to_save": ["model.norm"]},
}
RATES = {"a": 2e-2, "b": 3e-3, "c": 1e-2}
# Every step has every adapter, but not every pair or four of its examples.
STEP, STEPS = "aabaccbc", 5
LOGGED = ("loss", "grad_norm", "learning_rate")


def base_model(family="llama", **fields):
    return tiny(family, num_hidden_layers=1, **fields).requires_grad_(False)


def examples(names=STEP * STEPS):
    generator = torch.Generator().manual_seed(2)
    found = []
    for name in names:
        length = int(torch.randint(4, 10, (), generator=generator))
        ids = torch.randint(3, VOCABULARY, (length,), generator=generator).tolist()
        found.append({"input_ids": ids, "labels": [-100, -100, *ids[2:]], "adapter": name})
    return found


def pad(rows):
    def padded(key, value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(own[key]) for own in rows], True, value)

    batch = {"input_ids": padded("input_ids", 0), "attention_mask": (padded("input_ids", 0) != 0).long()}
    labels = [own["labels"] for own in rows]
    return batch | {"labels": padded("labels", -100) if isinstance(labels[0], list) else torch.tensor(labels)}


def arguments(folder, kind=transformers.TrainingArguments, **changes):
    fields = {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "warmup_steps": 1,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "adam_epsilon": 1e-5,  # so that the scale of a gradient shows, and its rounding does not
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": [],
    }
    return kind(folder, **fields | changes)


def pooled(base, configs=CONFIGS, num_slots=3):
    model = copy.deepcopy(base)
    pool = lora_ops.attach(model, num_slots, 4)
    for name, fields in configs.items():
        torch.manual_seed(ord(name))
        pool.create(name, config=fields)
    return model, pool


def trainer_of(base, args, data=None, kind=Trainer, configs=CONFIGS, num_slots=3, **options):
    model, pool = pooled(base, configs, num_slots)
    options = {"data_collator": pad, "learning_rates": {name: RATES[name] for name in configs}} | options
    return kind(
        model=model, pool=pool, args=args, train_dataset=examples() if data is None else data, **options
    )


def states(trainer):
    return {name: trainer.pool.state_dict(name) for name in trainer.pool.names()}


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def peft_alone(base, folder, name, data=None, configs=CONFIGS, kind=transformers.Trainer, **changes):
    """The adapter's last tensors and its logs. Each of its batches is its share of one of our steps."""
    data = examples() if data is None else data
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**configs[name]))
    peft.set_peft_model_state_dict(model, pooled(base, configs)[1].state_dict(name))
    steps = [data[start : start + len(STEP)] for start in range(0, len(data), len(STEP))]
    args = arguments(
        folder,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=1,
        learning_rate=RATES[name],
        remove_unused_columns=False,
        **changes,
    )
    shares = [[own for own in step if own["adapter"] == name] for step in steps]
    trainer = kind(model, args, lambda batch: pad(batch[0]), shares)
    trainer.train()
    tensors = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    return {key: own.cpu() for key, own in tensors.items()}, {key: logged(trainer, key) for key in LOGGED}


def assert_as(trainer, name, tensors, logs):
    torch.testing.assert_close(trainer.pool.state_dict(name), tensors, atol=1e-4, rtol=0)
    found = {key: logged(trainer, f"{key}/{name}") for key in LOGGED}
    torch.testing.assert_close(found, logs, atol=1e-4, rtol=1e-4)


def assert_as_alone(trainer, base, folder, names=None, **options):
    for name in names or options.get("configs", CONFIGS):
        start = pooled(base, options.get("configs", CONFIGS))[1].state_dict(name)
        expected, logs = peft_alone(base, folder, name, **options)
        assert all((expected[key] - value).abs().max() > 1e-3 for key, value in start.items())
        assert_as(trainer, name, expected, logs)
