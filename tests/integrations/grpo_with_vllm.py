"""GRPO with the real vLLM, on a CPU or a GPU: `python -m tests.integrations.grpo_with_vllm EMPTY_FOLDER`.

It needs a process of its own, since the engine starts a process group and the test worker patches PyTorch.
"""

import itertools
import os
import sys
from pathlib import Path

import datasets
import torch
import transformers
import trl

import lora_ops
from lora_ops.integrations.trl import GRPOTrainer
from tests.integrations.preferences import COMMON
from tests.integrations.test_trl import tokenizer
from tests.integrations.training import arguments, base_model, logged
from tests.integrations.vllm_engines import SETTINGS

STEPS = 4
NAMES = ["a", "b", "c", None]
# Longer than two of vLLM's blocks, and the same for all adapters and steps, so that its prefix is cached.
PROMPT = "".join(f"{3 + number} " for number in range(36))
TOLERANCE = 0.03  # of a log-probability: the engine computes in float16


def main(folder):
    is_cpu = not torch.cuda.is_available()
    base_model(head_dim=32, eos_token_id=2, max_position_embeddings=96).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    # On a GPU, transformers would fetch kernels from the Hub.
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)
    model.to("cpu" if is_cpu else "cuda")
    pool = lora_ops.attach(model, 3, 4)
    pool.create("a", 2, 8, "all-linear")
    pool.create("b", config={"r": 4, "target_modules": ["v_proj", "up_proj"], "use_rslora": True})
    pool.create("c", 3, 8, ["o_proj", "down_proj"])
    settings = {
        "num_generations": 2,
        "max_completion_length": 2,
        "shuffle_dataset": False,
        "warmup_steps": 0,
        "lr_scheduler_type": "constant",
    }
    args = arguments(
        folder / "run",
        trl.GRPOConfig,
        use_vllm=True,
        use_cpu=is_cpu,
        learning_rate=0.1,
        max_steps=STEPS,
        **settings,
        **COMMON,
    )
    data = datasets.Dataset.from_list([{"prompt": PROMPT, "adapter": name} for name in NAMES * STEPS])
    # The trainer's own number of slots and rank must reach the engine.
    engine_options = {key: value for key, value in SETTINGS.items() if "lora" not in key}
    if not is_cpu:
        del engine_options["worker_cls"]
    trainer = GRPOTrainer(
        model,
        lambda completions, **_: [row % 2 for row in range(len(completions))],
        args,
        data,
        processing_class=tokenizer(),
        pool=pool,
        vllm_kwargs=engine_options | {"enforce_eager": is_cpu},
    )
    llm = trainer.vllm_generation.llm
    generate, history, cached = llm.generate, [], []

    def first_tokens(name):
        ids = torch.tensor([tokenizer()(PROMPT)["input_ids"]], device=model.device)
        with pool.use(name), torch.no_grad():
            return model(ids).logits[0, -1].log_softmax(-1)

    def checked_generate(prompts, **options):
        """Each answer has the log-probability of its adapter as that is now."""
        outputs = generate(prompts, **options)
        history.append({name: first_tokens(name) for name in NAMES})
        # The order of an evaluation's prompts is shuffled, so their adapters are read from the requests.
        names = [request and request.lora_name.partition("@")[0] for request in options["lora_request"]]
        assert names == [name for name in NAMES for _ in range(2)] or not model.training
        for name, output in zip(names, outputs, strict=True):
            token, logprobs = output.outputs[0].token_ids[0], output.outputs[0].logprobs[0]
            assert abs(logprobs[token].logprob - history[-1][name][token]) < TOLERANCE
        cached.append(sum(output.num_cached_tokens for output in outputs))
        return outputs

    llm.generate = checked_generate
    trainer.train()
    assert len(history) == STEPS
    assert all(cached)
    for name in pool.names():
        assert max(logged(trainer, f"sampling/sampling_logp_difference/max/{name}")) < TOLERANCE
        # The version before would have failed that.
        moves = [float((new[name] - old[name]).abs().median()) for old, new in itertools.pairwise(history)]
        assert min(moves) > 2 * TOLERANCE, (name, moves)
    assert len(llm.llm_engine.list_loras()) == len(os.listdir(trainer.vllm_generation._folder.name)) == 3

    # A load changes an adapter with no step.
    trainer.evaluate(data.take(4))
    pool.load(
        "a", {key: -2 * tensor for key, tensor in pool.state_dict("a").items()}, config=pool.config("a")
    )
    trainer.evaluate(data.take(4))
    print("passed")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
