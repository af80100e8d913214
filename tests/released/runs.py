"""The training runs that releases saved checkpoints of, after two of four steps. They must not change."""

import datasets
import tokenizers
import transformers
import trl

import lora_ops
from lora_ops.integrations.transformers import Trainer
from lora_ops.integrations.trl import DPOTrainer, SFTTrainer
from tests.released.model import base_model

CONFIGS = {
    "sql": {"r": 2, "target_modules": ["q_proj", "o_proj", "lm_head"], "modules_to_save": ["model.norm"]},
    "chat": {
        "r": 2,
        "use_rslora": True,
        "rank_pattern": {"v_proj": 1},
        "target_modules": ["k_proj", "v_proj"],
        "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    },
}
LETTERS = "abcdefghijklmnopqrstuvwx"
ARGUMENTS = {
    "per_device_train_batch_size": 4,
    "num_train_epochs": 1,
    "train_sampling_strategy": "sequential",
    "learning_rate": 3e-2,
    "adam_epsilon": 1e-4,  # so that the rounding of a tiny gradient does not become a whole step
    "weight_decay": 0.1,
    "logging_steps": 1,
    "save_steps": 2,
    "bf16": False,
    "use_cpu": True,
    "disable_tqdm": True,
    "report_to": [],
}


def _tokenizer():
    vocabulary = {str(token): token for token in range(24)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "1"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")


def _letters():
    """For DPO, which takes text. Each letter is a token."""
    vocabulary = {letter: token for token, letter in enumerate(LETTERS)}
    letters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=letters, pad_token="a", eos_token="c")


def new_trainer(kind, folder):
    """A "trainer", an "sft" or a "dpo" trainer, with newly created adapters.

    The saved "dpo" run began with random values in "sql", so only its checkpoint has that reference.
    """
    model = base_model()
    pool = lora_ops.attach(model, num_slots=2, max_rank=2)
    for name, config in CONFIGS.items():
        pool.create(name, config=config)
    rows = [[3 + (row * row + 5 * place * (row + 1)) % 21 for place in range(6)] for row in range(16)]
    data = [
        {"input_ids": ids, "labels": ids, "adapter": "chat" if row % 3 else "sql"}
        for row, ids in enumerate(rows)
    ]
    if kind == "dpo":
        texts = [[LETTERS[token] for token in ids] for ids in rows]
        data = [
            {"prompt": a + b, "chosen": c + d, "rejected": f + e, "adapter": example["adapter"]}
            for (a, b, c, d, e, f), example in zip(texts, data, strict=True)
        ]
    options = {
        "pool": pool,
        "train_dataset": datasets.Dataset.from_list(data),
        "learning_rates": {"sql": 1e-2},
    }
    if kind == "trainer":
        return Trainer(model=model, args=transformers.TrainingArguments(folder, **ARGUMENTS), **options)
    if kind == "dpo":
        return DPOTrainer(
            model, args=trl.DPOConfig(folder, **ARGUMENTS), processing_class=_letters(), **options
        )
    return SFTTrainer(
        model=model, args=trl.SFTConfig(folder, **ARGUMENTS), processing_class=_tokenizer(), **options
    )


def outcome(trainer):
    """Every adapter's tensors, in one flat dict."""
    return {
        f"{name}/{key}": tensor for name in CONFIGS for key, tensor in trainer.pool.state_dict(name).items()
    }
