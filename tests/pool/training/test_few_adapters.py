"""A batch with few adapters, in a pool with many slots."""

import pytest
import torch
from torch import nn

import lora_ops
from lora_ops import _compat
from lora_ops.pool.training import gradients
from tests.pool.models import tokens
from tests.pool.training.test_gradients import frozen, loss_of
from tests.support.back_ends import DEVICES


class Allocations(_compat.DispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for output in () if func.is_view else result if isinstance(result, (list, tuple)) else [result]:
            self.elements += output.numel() if isinstance(output, torch.Tensor) else 0
        return result


def gradients_and_work(family, num_slots, device):
    model = frozen(family, num_hidden_layers=1).to(device)
    pool = lora_ops.attach(model, num_slots, 4)
    for name in "abc":
        pool.create(name, 4)
        for parameter in pool.parameters(name):
            nn.init.normal_(parameter, std=0.05)
    pool.load("fixed", pool.state_dict("b"), config=pool.config("b"))
    with pool.use(["c", None, "fixed", "a"]):
        loss = loss_of(model, tokens(4).to(device))
    with Allocations() as work:
        loss.backward()
    return [[parameter.grad for parameter in pool.parameters(name)] for name in "abc"], work.elements


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_backward_pass_does_not_grow_with_the_slots(family, device):
    (expected, least), (found, work) = (gradients_and_work(family, slots, device) for slots in (3, 256))
    torch.testing.assert_close(found, expected)
    assert work <= least


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_large_gradients_are_cut_out_one_by_one_to_the_same_values(family, monkeypatch):
    expected, _ = gradients_and_work(family, 3, "cpu")
    monkeypatch.setattr(gradients, "_LARGE", 1)
    torch.testing.assert_close(gradients_and_work(family, 3, "cpu")[0], expected, rtol=0, atol=0)
