"""Our DPO, reward and GRPO trainers on three adapters, and TRL with PEFT training each adapter alone."""

import copy
import itertools

import datasets
import peft
import torch
import transformers
import trl

from lora_ops.integrations import trl as ours
from tests.integrations.test_trl import END, tokenizer
from tests.integrations.training import RATES, STEP, arguments, base_model, logged, pooled
from tests.pool.models import VOCABULARY

STEPS = 3
# "b" starts with an effect, so its reference is not the base. "c" changes the head.
POLICIES = {
    "a": {"r": 2, "target_modules": ["q_proj", "v_proj"]},
    "b": {"r": 4, "lora_alpha": 4, "target_modules": ["o_proj", "up_proj"], "init_lora_weights": False},
    "c": {"r": 3, "target_modules": ["o_proj"], "modules_to_save": ["lm_head"]},
}
HEADLESS = POLICIES | {"c": {"r": 3, "target_modules": ["o_proj"]}}
SCORERS = {name: fields | {"task_type": "SEQ_CLS"} for name, fields in HEADLESS.items()}
COMMON = {"bf16": False, "gradient_checkpointing": False, "pad_to_multiple_of": None}
GROUP = 2
GRPO = {
    "num_generations": GROUP,
    "per_device_train_batch_size": len(STEP),
    "max_completion_length": 6,
    "shuffle_dataset": False,
    "temperature": 0.8,
    "beta": 0.1,
}


def examples(names=STEP * STEPS):
    """Prompts with a pair of answers. Each example has its number, which rewards can depend on."""
    generator = torch.Generator().manual_seed(3)

    def words():
        length = int(torch.randint(2, 6, (), generator=generator))
        return "".join(f"{word} " for word in torch.randint(3, VOCABULARY, (length,), generator=generator))

    return [
        {"prompt": words(), "chosen": words(), "rejected": words(), "margin": number % 3 / 4, "adapter": name}
        for number, name in enumerate(names)
    ]


def scorer():
    config = copy.deepcopy(base_model().config)
    config.num_labels = 1
    torch.manual_seed(0)
    return transformers.AutoModelForSequenceClassification.from_config(config).requires_grad_(False)


def parity(completion_ids, adapter, **_):
    """The adapters' rewards have very different scales, so that a shared statistic would show."""
    scales = {"a": 1, "b": 100, "c": 0.1}
    return [scales.get(name, 1) * (sum(ids) % 7) for ids, name in zip(completion_ids, adapter, strict=True)]


def length(completion_ids, **_):
    return [None if ids[0] % 5 == 0 else len(ids) for ids in completion_ids]


def fixed_completions(prompts, trainer):
    """A `rollout_func` whose completions depend only on the prompt and on the position in its group."""
    prompt_ids = trainer.processing_class(prompts)["input_ids"]
    completions = []
    for ids, member in zip(prompt_ids, itertools.cycle(range(GROUP))):
        generator = torch.Generator().manual_seed(sum(ids) * GROUP + member)
        count = int(torch.randint(1, 6, (), generator=generator))
        completions.append([*torch.randint(3, VOCABULARY, (count,), generator=generator).tolist(), END])
    return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": None}


class Method:
    """One of TRL's trainers, with what it needs in these tests."""

    def __init__(self, name, configs, make_base=base_model, settings=None, **options):
        self.theirs, self.ours = getattr(trl, f"{name}Trainer"), getattr(ours, f"{name}Trainer")
        self.config_class, self.configs, self.make_base = getattr(trl, f"{name}Config"), configs, make_base
        self.settings, self.options = COMMON | (settings or {}), options
        self.rows_per_example = self.settings.get("num_generations", 1)

    def but(self, **changes):
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def arguments(self, folder, **changes):
        return arguments(folder, self.config_class, **self.settings | changes)

    def trainer(self, folder, data=None, options=None, num_slots=3, args=None, **changes):
        model, pool = pooled(self.make_base(), self.configs, num_slots)
        rates = {name: RATES[name] for name in self.configs}
        return self.ours(
            model,
            pool=pool,
            args=args or self.arguments(folder, **changes),
            train_dataset=datasets.Dataset.from_list(data or examples()),
            processing_class=tokenizer(),
            **{"learning_rates": rates} | self.options | (options or {}),
        )

    def alone(self, folder, name, **changes):
        """Returns the adapter's last tensors and TRL's logs. Each batch is its share of one of our steps."""
        base = self.make_base()
        model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**self.configs[name]))
        start = pooled(base, self.configs)[1].state_dict(name)
        peft.set_peft_model_state_dict(model, dict(start))
        size = STEP.count(name) * self.rows_per_example
        one_batch = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 1}
        trainer = self.theirs(
            model,
            args=self.arguments(folder, learning_rate=RATES[name], **changes | one_batch),
            train_dataset=datasets.Dataset.from_list([row for row in examples() if row["adapter"] == name]),
            processing_class=tokenizer(),
            **self.options,
        )
        trainer.train()
        tensors = peft.get_peft_model_state_dict(model.cpu(), save_embedding_layers=False)
        assert all((tensors[key] - value).abs().max() > 1e-3 for key, value in start.items())
        return tensors, trainer.state.log_history

    def assert_as_alone(self, trainer, folder, names=None, metrics=(), **changes):
        for name in names or self.configs:
            assert_as(trainer, name, *self.alone(folder, name, **changes), metrics)


def assert_as(trainer, name, tensors, history, metrics=()):
    torch.testing.assert_close(trainer.pool.state_dict(name), tensors, atol=1e-4, rtol=0)
    keys = ("loss", "grad_norm", *metrics)
    expected = {key: [entry[key] for entry in history if key in entry] for key in keys}
    assert all(expected.values())
    found = {key: logged(trainer, f"{key}/{name}") for key in keys}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


DPO = Method("DPO", POLICIES)
REWARD = Method("Reward", SCORERS, scorer)
SAMPLED = Method("GRPO", POLICIES, settings=GRPO, reward_funcs=[parity, length])
GIVEN = SAMPLED.but(options=SAMPLED.options | {"rollout_func": fixed_completions})
