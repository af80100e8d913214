"""Long runs leave no tensor behind, and `pool.memory()` counts all that the pool holds."""

import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lora_ops
from tests.pool.models import llama, tokens

LENGTHS = [40, pytest.param(1000, marks=pytest.mark.slow)]


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def live_tensors():
    """Their number, and the bytes of their distinct storages."""
    gc.collect()
    tensors = [found for found in gc.get_objects() if type(found) in (torch.Tensor, nn.Parameter)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
    return len(tensors), sum({storage._cdata: storage.nbytes() for storage in storages}.values())


def assert_steady(cycle, length):
    for step in range(6):
        cycle(step)
    before = live_tensors()
    for step in range(length - length % 6):
        cycle(step)
    count, size = live_tensors()
    assert count <= before[0]
    assert size <= before[1]


@pytest.mark.parametrize("steps", LENGTHS)
@pytest.mark.parametrize("num_slots", [2, 8])
def test_training_steps(num_slots, steps):
    model = llama(layers=1).requires_grad_(False).train()
    model.gradient_checkpointing_enable()
    pool = lora_ops.attach(model, num_slots, 4, ["v_proj"])
    for name in "abc":
        pool.create(name, 4)
    optimiser = torch.optim.AdamW([parameter for name in "abc" for parameter in pool.parameters(name)])

    def step(number):
        with pool.use(["abc"[number % 3], "a"]):
            loss = model(tokens(2), labels=tokens(2)).loss
        loss.backward()
        if number % 2:
            optimiser.step()
            optimiser.zero_grad()

    assert_steady(step, steps)


@pytest.mark.parametrize("cycles", LENGTHS)
@pytest.mark.parametrize("is_trained", [False, True])
def test_cycles_of_load_use_and_unload(is_trained, cycles):
    model = Checkpointed(nn.Linear(8, 8), nn.Linear(8, 8)).requires_grad_(False)
    pool = lora_ops.attach(model, 4, 4)
    tensors = {"0.lora_A.weight": torch.ones(4, 8), "0.lora_B.weight": torch.ones(8, 4)}

    def cycle(number):
        pool.load(name := f"a{number}", tensors, config={"r": 4})
        if is_trained:
            pool.parameters(name)
        with pool.use([name, None]):
            model(torch.ones(2, 8, requires_grad=True)).sum().backward()
        pool.unload(name)

    assert_steady(cycle, cycles)


def test_memory_counts_every_tensor_of_the_pool(chat):
    model = llama().requires_grad_(False)
    _, without = live_tensors()

    def assert_counted():
        assert live_tensors()[1] - without == pytest.approx(sum(pool.memory().values()), abs=200)

    pool = lora_ops.attach(model, 8, 8)
    pool.load("chat", chat)
    pool.create("new", 8, modules_to_save=["norm"])
    assert_counted()
    with pool.use(["chat", "new"]):
        model(tokens(2), labels=tokens(2)).loss.backward()
        assert_counted()
    assert_counted()
    pool.unload("new")
    assert_counted()
    assert pool.memory()["parameters"] == pool.memory()["gradients"] == 0
