"""Sweeps four learning rates on SmolLM2-135M, in one run of TRL's GRPOTrainer.

    pip install '.[train,plot]'
    python docs/examples/grpo_sweep.py

It downloads the model, rewards it for answering in digits, and saves four adapters and their reward curves in
grpo-sweep/.
"""

import statistics

import matplotlib.pyplot as plt
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig

import lora_ops
from lora_ops.integrations.trl import GRPOTrainer

BASE = "HuggingFaceTB/SmolLM2-135M"
RATES = {f"lr{rate:g}": rate for rate in (3e-5, 1e-4, 3e-4, 1e-3)}
PROMPTS = ["The answer is", "The total comes to", "It was built in", "The crowd was about"]
ROUNDS, COMPLETIONS, TOKENS = 6, 8, 6


def digits(completions: list[str], **_: object) -> list[float]:
    """Rewards each completion with the share of digits among its characters other than spaces."""
    texts = ("".join(completion.split()) for completion in completions)
    return [sum(map(str.isdigit, text)) / max(1, len(text)) for text in texts]


torch.manual_seed(0)
on_gpu = torch.cuda.is_available()
model = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32).to("cuda" if on_gpu else "cpu")
pool = lora_ops.attach(model, num_slots=len(RATES), max_rank=8, targets="all-linear")
for name in RATES:
    pool.create(name, rank=8, alpha=16)

trainer = GRPOTrainer(
    model=model,
    pool=pool,
    learning_rates=RATES,
    reward_funcs=digits,
    processing_class=AutoTokenizer.from_pretrained(BASE),
    train_dataset=Dataset.from_list(
        [{"prompt": prompt, "adapter": name} for prompt in PROMPTS for name in RATES]
    ),
    args=GRPOConfig(
        "grpo-sweep",
        num_train_epochs=ROUNDS,
        num_generations=COMPLETIONS,
        max_completion_length=TOKENS,
        per_device_train_batch_size=COMPLETIONS * len(RATES),
        shuffle_dataset=False,  # so that each step gives all adapters the same prompt
        lr_scheduler_type="constant",
        pad_to_multiple_of=None,
        logging_steps=1,
        save_strategy="no",
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=not on_gpu,
    ),
)
trainer.train()
trainer.save_model()

figure, panel = plt.subplots(figsize=(7, 3.4), layout="constrained")
for name in RATES:
    rewards = [entry[f"reward/{name}"] for entry in trainer.state.log_history if f"reward/{name}" in entry]
    panel.plot(range(1, len(rewards) + 1), rewards, label=name)
    first, last = (statistics.fmean(steps) for steps in (rewards[: len(PROMPTS)], rewards[-len(PROMPTS) :]))
    print(f"{name:10} first round {first:.2f}, last round {last:.2f}")
panel.set(xlabel="step", ylabel="mean reward")
figure.legend(loc="outside right")
figure.savefig("grpo-sweep/curves.png", dpi=110)
