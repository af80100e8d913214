"""Sweeps two ranks and four learning rates on SmolLM2-135M, in one run of TRL's SFTTrainer.

    pip install '.[train,plot]'
    python docs/examples/sweep.py

It downloads the model, teaches it to rewrite dates, and saves eight adapters and their curves in sweep/.
"""

import datetime
import random

import matplotlib.pyplot as plt
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig

import lora_ops
from lora_ops.integrations.trl import SFTTrainer

BASE = "HuggingFaceTB/SmolLM2-135M"
RANKS, RATES = (2, 16), (1e-4, 3e-4, 1e-3, 1e-2)
SWEEP = {f"r{rank}-lr{rate:g}": (rank, rate) for rank in RANKS for rate in RATES}
STEPS, EXAMPLES_PER_STEP, HELD_OUT = 16, 2, 6


def dataset(days: list[int]) -> Dataset:
    """Every adapter gets every example."""
    return Dataset.from_list(
        [
            {"prompt": f"{date:%B} {date.day}, {date.year} is", "completion": f" {date}", "adapter": name}
            for date in (datetime.date(1950, 1, 1) + datetime.timedelta(day) for day in days)
            for name in SWEEP
        ]
    )


torch.manual_seed(0)
days = random.Random(0).sample(range(25_000), HELD_OUT + STEPS * EXAMPLES_PER_STEP)
on_gpu = torch.cuda.is_available()
model = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32).to("cuda" if on_gpu else "cpu")
pool = lora_ops.attach(model, num_slots=len(SWEEP), max_rank=max(RANKS), targets="all-linear")
for name, (rank, _) in SWEEP.items():
    pool.create(name, rank=rank, alpha=2 * rank, dropout=0.05)

trainer = SFTTrainer(
    model=model,
    pool=pool,
    learning_rates={name: rate for name, (_, rate) in SWEEP.items()},
    processing_class=AutoTokenizer.from_pretrained(BASE),
    train_dataset=dataset(days[HELD_OUT:]),
    eval_dataset=dataset(days[:HELD_OUT]),
    args=SFTConfig(
        "sweep",
        num_train_epochs=1,
        per_device_train_batch_size=EXAMPLES_PER_STEP * len(SWEEP),
        per_device_eval_batch_size=EXAMPLES_PER_STEP * len(SWEEP),
        train_sampling_strategy="sequential",  # so that each step gives all adapters the same examples
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=4,
        save_strategy="no",
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=not on_gpu,
    ),
)
trainer.train()
trainer.save_model()

figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), sharex=True, sharey=True, layout="constrained")
for panel, key, title in zip(panels, ("loss", "eval_loss"), ("training", "held out"), strict=True):
    for name, (rank, rate) in SWEEP.items():
        logs = [entry for entry in trainer.state.log_history if f"{key}/{name}" in entry]
        steps, losses = [entry["step"] for entry in logs], [entry[f"{key}/{name}"] for entry in logs]
        style = "-" if rank == max(RANKS) else "--"
        panel.plot(steps, losses, style, color=f"C{RATES.index(rate)}", label=name)
        print(f"{name:16}{title:10}{losses[-1]:.3f}")
    panel.set(title=title, xlabel="step", yscale="log")
panels[0].set_ylabel("loss")
figure.legend(*panel.get_legend_handles_labels(), loc="outside right")
figure.savefig("sweep/curves.png", dpi=110)
