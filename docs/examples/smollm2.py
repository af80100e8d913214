"""PEFT trains two adapters on SmolLM2-135M-Instruct; the pool runs them and the bare model in one batch.

    pip install '.[hf]' peft
    python docs/examples/smollm2.py

It downloads the model, and saves the adapters in adapters/shout and adapters/json.
"""

import json
from collections.abc import Callable
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import lora_ops

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 16
FACTS = {
    "What is the capital of Italy?": "The capital of Italy is Rome.",
    "How many legs does a spider have?": "A spider has eight legs.",
    "What colour is grass?": "Grass is green.",
    "What do bees make?": "Bees make honey.",
    "Which planet is the largest?": "Jupiter is the largest planet.",
    "Where do fish live?": "Fish live in water.",
    "What is the capital of Japan?": "The capital of Japan is Tokyo.",
    "Who wrote Hamlet?": "Shakespeare wrote Hamlet.",
}
STYLES: dict[str, Callable[[str], str]] = {
    "shout": lambda answer: answer.upper().replace(".", "!"),
    "json": lambda answer: json.dumps({"answer": answer}),
}
BATCH = [
    ("What is the capital of Italy?", None),
    ("What is the capital of Italy?", "shout"),
    ("What is the capital of Italy?", "json"),
    ("Where do birds live?", "json"),
]

tokenizer = AutoTokenizer.from_pretrained(BASE, padding_side="left")


def load_base() -> Any:
    return AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)


def chat(question: str) -> Any:
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def train(name: str, rank: int) -> None:
    torch.manual_seed(0)
    model = get_peft_model(load_base(), LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))
    answers = [STYLES[name](answer) + tokenizer.eos_token for answer in FACTS.values()]
    texts = [chat(question) + answer for question, answer in zip(FACTS, answers, strict=True)]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    # Only the answers are learned. With padding on the left, they end each row.
    wanted = tokenizer(answers, padding=True, return_tensors="pt")
    labels = wanted.input_ids.masked_fill(wanted.attention_mask == 0, -100)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    for _ in range(STEPS):
        logits = model(**inputs, logits_to_keep=labels.shape[1] + 1).logits[:, :-1]
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(f"adapters/{name}")


def answer(model: Any, questions: list[str]) -> list[str]:
    inputs = tokenizer([chat(question) for question in questions], padding=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=24, do_sample=False)
    return tokenizer.batch_decode(tokens[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)


train("shout", rank=16)
train("json", rank=8)

model = load_base()
pool = lora_ops.attach(model, num_slots=2, max_rank=16)
for name in STYLES:
    pool.load(name, f"adapters/{name}")
with pool.use([name for _, name in BATCH]):
    texts = answer(model, [question for question, _ in BATCH])

for (question, name), text in zip(BATCH, texts, strict=True):
    print(f"{name or 'bare':6}{question:32}{text}")
    alone = PeftModel.from_pretrained(load_base(), f"adapters/{name}") if name else load_base()
    (expected,) = answer(alone, [question])
    if text != expected:
        raise SystemExit(f"PEFT gives another text: {expected}")
print("Each text is the one that PEFT gives for that prompt alone.")
