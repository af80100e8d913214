"""Training on two processes over gloo: `python -m tests.integrations.trainer_processes EMPTY_FOLDER`.

PEFT's runs are made first, in a process that belongs to no group. All are forked, so imports load once.
"""

import copy
import gc
import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import accelerate
import datasets
import pytest
import torch
import torch.distributed as dist
import trl
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from lora_ops.integrations.trl import SFTTrainer
from tests.integrations import preferences
from tests.integrations.test_trl import HEADLESS, texts, tokenizer
from tests.integrations.training import (
    CONFIGS,
    RATES,
    arguments,
    assert_as,
    base_model,
    examples,
    logged,
    pad,
    peft_alone,
    pooled,
    states,
    trainer_of,
)
from tests.pool.models import VOCABULARY

PROCESSES = 2
# Each process takes two examples at a time, so it often lacks an adapter that the other has.
HALVED = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}


def sharded(model):
    mesh = init_device_mesh("cpu", (PROCESSES,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def assert_same_everywhere(value):
    found = [None] * PROCESSES
    dist.all_gather_object(found, value)
    torch.testing.assert_close(*found, atol=0, rtol=0)


def by_hand(wrap, is_registered_first=True):
    """`c` is in no batch of the last step, and one process's batch in it has no adapter at all."""
    steps = [("ab", "ac"), ("cc", "ba"), (["a", "b"], [None, None])]
    (model, pool), (whole, whole_pool) = pooled(base := base_model()), pooled(base)
    if is_registered_first:
        pool.register_parameters()
    wrapped = wrap(model)
    pool.register_parameters()
    optimizer, whole_optimizer = (
        torch.optim.AdamW(parameters, 1e-2, eps=1e-5, weight_decay=0.1)
        for parameters in (
            [own for own in wrapped.parameters() if own.requires_grad],
            [own for name in CONFIGS for own in whole_pool.parameters(name)],
        )
    )
    for step in steps:
        before, data = pool.state_dict("c"), examples("aaaa")
        batches = [(list(names), pad(data[2 * at : 2 * at + 2])) for at, names in enumerate(step)]
        names, batch = batches[dist.get_rank()]
        with pool.use(names):
            wrapped(**batch).loss.backward()
        for names, batch in batches:
            if any(names):
                with whole_pool.use(names):
                    (whole(**batch).loss / PROCESSES).backward()
        for own in (optimizer, whole_optimizer):
            own.step()
            own.zero_grad()
    found = {name: pool.state_dict(name) for name in CONFIGS}
    assert_same_everywhere(found)
    torch.testing.assert_close(found["c"], before, atol=0, rtol=0)
    expected = {name: whole_pool.state_dict(name) for name in CONFIGS}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def case_ddp(folder, alone):
    by_hand(torch.nn.parallel.DistributedDataParallel)


def case_accelerate(folder, alone):
    by_hand(accelerate.Accelerator(cpu=True).prepare)


def case_fsdp(folder, alone):
    by_hand(sharded)


def case_fsdp_before_the_parameters_are_registered(folder, alone):
    by_hand(sharded, is_registered_first=False)


def saving(folder, **changes):
    """The first process alone saves, right after an evaluation has left some weights unsharded."""
    steps = {"save_strategy": "steps", "save_steps": 3, "eval_strategy": "steps", "eval_steps": 3}
    return arguments(folder, **steps | HALVED | changes)


def check_trainer(folder, alone, args):
    data = examples("abcaa")
    trainer = trainer_of(base_model(), args, eval_dataset=data)
    trainer.evaluate()  # which must not keep the model from being wrapped for training
    trainer.train()
    assert_same_everywhere(states(trainer))
    for name in CONFIGS:
        assert_as(trainer, name, *alone[name])

    # The last batch is filled up with repeated examples, which must not count.
    model, pool = pooled(base_model(), {})
    metrics = trainer.evaluate(data)
    for name in CONFIGS:
        pool.load(name, trainer.pool.state_dict(name), config=trainer.pool.config(name))
        with pool.use(name):
            expected = model(**pad([own for own in data if own["adapter"] == name])).loss
        assert metrics[f"eval_loss/{name}"] == pytest.approx(expected.item(), abs=1e-5)

    dist.barrier()
    assert not [own for own in folder.glob("checkpoint-3/*") if "model" in own.name]
    resumed = trainer_of(base_model(), copy.copy(args), eval_dataset=data)
    resumed.train(resume_from_checkpoint=str(folder / "checkpoint-3"))
    torch.testing.assert_close(states(resumed), states(trainer), atol=0, rtol=0)
    assert logged(resumed, "loss/b") == logged(trainer, "loss/b")
    return trainer


def case_trainer(folder, alone):
    check_trainer(folder, alone, saving(folder))


def case_a_stream_is_evaluated_as_a_list_is(folder, alone):
    data = [own | {key: own[key][:4] for key in ("input_ids", "labels")} for own in examples("abcaabc")]
    trainer = trainer_of(base_model(), arguments(folder, **HALVED))
    for size in (5, 7):
        stream = datasets.Dataset.from_list(data[:size]).to_iterable_dataset()
        found, expected = trainer.evaluate(stream), trainer.evaluate(data[:size])
        for name in CONFIGS:
            assert found[f"eval_loss/{name}"] == pytest.approx(expected[f"eval_loss/{name}"], abs=1e-5)


def case_one_diverges(folder, alone):
    args = arguments(folder, gradient_checkpointing=True, **HALVED)
    trainer = trainer_of(base_model(), args, learning_rates=RATES | {"b": 1e30})
    with pytest.warns(UserWarning, match="adapter 'b' diverged at step 3"):
        trainer.train()
    for name in "ac":
        assert_as(trainer, name, *alone[name])


def case_a_loss_that_takes_a_pass_for_each_adapter(folder, alone):
    def loss(outputs, labels, num_items_in_batch):
        return trainer.model.loss_function(outputs.logits, labels, VOCABULARY, num_items_in_batch)

    trainer = trainer_of(base_model(), arguments(folder, **HALVED), compute_loss_func=loss)
    trainer.train()
    for name in CONFIGS:
        assert_as(trainer, name, *alone[name])


def with_fsdp(**config):
    return {"fsdp": True, "fsdp_config": {"version": 2, **config}}


def as_if_on_gpus(args):
    """accelerate shards only on accelerators, so it is told that these processes have them."""
    args.distributed_state.distributed_type = accelerate.DistributedType.MULTI_GPU
    return args


def case_trainer_with_fsdp(folder, alone):
    args = as_if_on_gpus(saving(folder, **with_fsdp(activation_checkpointing=True)))
    trainer = check_trainer(folder, alone, args)
    assert hasattr(trainer.pool.parameters("a")[0], "device_mesh")


def check_sft_with_fsdp(folder, base, configs, tolerance, bf16=False, **config):
    """DDP is the reference."""
    found = []
    for changes in ({}, with_fsdp(**config)):
        args = arguments(folder, trl.SFTConfig, bf16=bf16, max_steps=3, **HALVED | changes)
        options = {"data_collator": None, "processing_class": tokenizer()}
        args = as_if_on_gpus(args) if changes else args
        trainer = trainer_of(base, args, texts(examples()), SFTTrainer, configs, **options)
        trainer.train()
        assert_same_everywhere(states(trainer))
        found.append(
            {key: logged(trainer, key) for name in configs for key in (f"loss/{name}", f"grad_norm/{name}")}
        )
    torch.testing.assert_close(*found, atol=0, rtol=tolerance)


def case_sft_with_a_fused_loss(folder, alone):
    check_sft_with_fsdp(folder, base_model(), HEADLESS, 1e-4, cpu_ram_efficient_loading=True)


def case_sft_with_a_tied_head_in_bfloat16(folder, alone):
    check_sft_with_fsdp(folder, base_model(tie_word_embeddings=True).bfloat16(), CONFIGS, 0.05, bf16=True)


METHODS = {"dpo": preferences.DPO, "reward": preferences.REWARD, "grpo": preferences.GIVEN}


def check_method(folder, alone, kind, is_sharded):
    """Two of the adapters against TRL with PEFT, then an evaluation, then a resumed run."""
    method = METHODS[kind]
    size = 2 * method.rows_per_example
    changes = {"per_device_train_batch_size": size, "save_strategy": "steps", "save_steps": 2}

    def trainer_of_method():
        args = method.arguments(folder, **changes | (with_fsdp() if is_sharded else {}))
        return method.trainer(folder, args=as_if_on_gpus(args) if is_sharded else args)

    trainer = trainer_of_method()
    trainer.train()
    assert hasattr(trainer.pool.parameters("a")[0], "device_mesh") == is_sharded
    for name in "bc":
        preferences.assert_as(trainer, name, *alone[kind, name])
    metrics = trainer.evaluate(datasets.Dataset.from_list(preferences.examples("aabca")))
    assert_same_everywhere([metrics[f"eval_loss/{name}"] for name in "abc"])
    resumed = trainer_of_method()
    resumed.train(str(folder / "checkpoint-2"))
    torch.testing.assert_close(states(resumed), states(trainer), atol=0, rtol=0)


def case_preferences(folder, alone):
    for kind in METHODS:
        check_method(folder / kind, alone, kind, is_sharded=False)


def case_shuffled_grpo_resumes_within_a_generation_of_a_later_epoch(folder, alone):
    sizes = dict(per_device_train_batch_size=2, gradient_accumulation_steps=3, steps_per_generation=4)
    changes = sizes | dict(shuffle_dataset=True, max_steps=6, save_strategy="steps", save_steps=4)
    data, method = preferences.examples("aaaabbbbccabbbba"), preferences.GIVEN
    unbroken, resumed = (method.trainer(folder, data, **changes) for _ in range(2))
    unbroken.train()
    resumed.train(str(folder / "checkpoint-4"))
    torch.testing.assert_close(states(resumed), states(unbroken), atol=0, rtol=0)


def case_grpo_rewards_leave_out_the_prompts_that_fill_an_evaluation(folder, alone):
    options = {"reward_funcs": lambda score, **_: score}
    trainer = preferences.SAMPLED.trainer(folder, options=options, per_device_eval_batch_size=2)
    data = datasets.Dataset.from_list(preferences.examples("aab")).add_column("score", [1.0, 0.0, 0.0])
    assert trainer.evaluate(data)["eval_reward/a"] == 0.5
    assert trainer.evaluate(data.to_iterable_dataset())["eval_reward/a"] == 0.5


def case_grpo_losses_leave_out_the_prompts_that_fill_an_evaluation(folder, alone):
    """A fourth prompt, for the base, takes the place of the repeated one."""
    trainer = preferences.GIVEN.trainer(folder, per_device_eval_batch_size=2, max_steps=2, loss_type="grpo")
    trainer.train()
    data = datasets.Dataset.from_list(preferences.examples(["a", "a", "a", None]))
    found, expected = trainer.evaluate(data.select(range(3))), trainer.evaluate(data)
    for key in ("eval_loss/a", "eval_kl/a"):
        assert found[key] == pytest.approx(expected[key], rel=1e-4)


def case_grpo_refuses_a_quantile_over_processes(folder, alone):
    with pytest.raises(ValueError, match="top_entropy_quantile on several processes"):
        preferences.SAMPLED.trainer(folder, top_entropy_quantile=0.5)


def case_preferences_with_fsdp(folder, alone):
    for kind in METHODS:
        check_method(folder / kind, alone, kind, is_sharded=True)


def case_grpo_generates_with_fsdp(folder, alone):
    """DDP is the reference. Each process samples from its own seed."""
    found = []
    for changes in ({}, with_fsdp()):
        args = preferences.SAMPLED.arguments(folder, per_device_train_batch_size=4, **changes)
        trainer = preferences.SAMPLED.trainer(folder, args=as_if_on_gpus(args) if changes else args)
        trainer.train()
        found.append(states(trainer))
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)


def case_what_cannot_work_is_refused(folder, alone):
    reentrant = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
    with pytest.raises(ValueError, match="reentrant checkpoints under DDP"):
        trainer_of(base_model(), arguments(folder, **reentrant))
    with pytest.raises(ValueError, match=r"load the model in torch\.bfloat16"):
        trainer_of(base_model(), as_if_on_gpus(arguments(folder, bf16=True, **with_fsdp())))
    narrow = base_model()
    narrow.is_loaded_in_8bit = True
    with pytest.raises(ValueError, match="FSDP on an 8-bit bitsandbytes base"):
        trainer_of(narrow, as_if_on_gpus(arguments(folder, **with_fsdp())))


CASES = {name: case for name, case in vars().items() if name.startswith("case_")}


def run_peft(_, folder):
    alone = {name: peft_alone(base_model(), folder, name) for name in CONFIGS}
    alone |= {(kind, name): method.alone(folder, name) for kind, method in METHODS.items() for name in "bc"}
    torch.save(alone, folder / "alone.pt")


def run_cases(process, folder, names):
    os.environ.update(
        dict.fromkeys(["RANK", "LOCAL_RANK"], str(process)),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(PROCESSES)),
        MASTER_ADDR="127.0.0.1",
    )
    store = dist.FileStore(str(folder / "store"), PROCESSES)
    dist.init_process_group(
        "gloo", store=store, rank=process, world_size=PROCESSES, timeout=timedelta(minutes=2)
    )
    for name in names or CASES:
        with mock.patch.dict(os.environ):  # where accelerate notes that it has used FSDP
            CASES[name](folder / name, torch.load(folder / "alone.pt"))
        print(f"{name} passed", flush=True)
    dist.barrier()
    dist.destroy_process_group()
    print(f"all cases passed on process {process}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    base_model()
    gc.freeze()
    start, folder = torch.multiprocessing.start_processes, Path(sys.argv[1])
    start(run_peft, (folder,), 1, start_method="fork")
    start(run_cases, (folder, sys.argv[2:]), PROCESSES, start_method="fork")
