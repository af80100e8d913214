"""In float16, no call overflows where PEFT's order, (x @ A.T) @ B.T * scaling, stays in range."""

import pytest
import torch
import torch.nn.functional as F

import lora_ops
from lora_ops import reference
from tests.support.expert_layers import make_experts
from tests.support.layers import cycle, make_layer


def near_the_limit(adapters):
    """Moves a factor from B to A, so that hidden is some thousands, and overflows once it is scaled."""
    for a, b in zip(adapters.a, adapters.b, strict=True):
        a.mul_(2048), b.div_(2048)
    adapters.scaling.copy_(torch.tensor([100, 0.01, -64]))


def assert_near(actual, expected):
    assert (actual.double() - expected).norm() <= 0.01 * expected.norm()


def with_lora(layer):
    return lora_ops.with_lora(lambda x: F.linear(x, 0 * layer.weight), layer.x, layer.adapters, layer.routing)


def shrink_and_expand(layer):
    return lora_ops.expand(
        lora_ops.shrink(layer.x, layer.adapters, layer.routing), layer.adapters, layer.routing
    )


def linear(layer):
    return lora_ops.linear(layer.x, 0 * layer.weight, layer.adapters, layer.routing)


@pytest.mark.parametrize("call", [with_lora, shrink_and_expand, linear])
@pytest.mark.parametrize("is_trained", [False, True])
def test_a_scaled_hidden_may_exceed_float16(device, call, is_trained):
    layer = make_layer(device, cycle(6, 0, 1, 2), 32, [16], dtype=torch.float16)
    near_the_limit(layer.adapters)
    hidden = reference.shrink(layer.x, layer.adapters, layer.slots)[0]
    assert hidden.abs().max() > torch.finfo(torch.float16).max
    expected, (b,) = reference.delta(layer.x, layer.adapters, layer.slots), layer.adapters.b
    b.requires_grad_(is_trained)
    assert_near(y := call(layer), expected)
    if is_trained:
        d_y = torch.randn_like(y) / 256
        by_slot = F.one_hot(layer.slots).double()
        assert_near(
            torch.autograd.grad(y, b, d_y)[0], torch.einsum("tl,tn,tr->lnr", by_slot, d_y.double(), hidden)
        )


def test_so_may_that_of_an_expert_layer(device):
    given = make_experts(device, cycle(6, 0, 1, 2), ranks=[16] * 3, dtype=torch.float16) | {
        "adapters13": None
    }
    near_the_limit(given["adapters2"])
    given["x"] *= 2
    expected, (b,) = reference.moe(**given), given["adapters2"].b
    b.requires_grad_()
    assert_near(y := lora_ops.moe(**given), expected)
    assert torch.autograd.grad(y, b, torch.randn_like(y) / 256)[0].isfinite().all()
