"""An eager `linear` repeats an earlier call's launches, with its own tensors."""

from unittest import mock

import pytest
import torch

import lora_ops
from lora_ops.kernels import back_end, replay
from tests.support.layers import cycle, in_fp8, make_layer, relaid
from tests.support.oracle import assert_right, assert_right_in_fp8, assert_same_bits

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def forgotten():
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")
    replay.known.clear()


@pytest.mark.parametrize("rows", [5, 2048])
@pytest.mark.parametrize("scales", [None, "block"])
def test_a_later_call_uses_its_own_tensors_and_no_lookup(rows, scales):
    layers = [
        make_layer(
            "cuda",
            cycle(rows, seed, -1, 2),
            1024,
            [2048, 2048],
            ranks=[16, 9 - seed, 5],
            biased=True,
            seed=seed,
        )
        for seed in range(2)
    ]
    first, second = (in_fp8(layer, scales) if scales else layer for layer in layers)
    results = [first.run("linear")]
    with mock.patch.object(back_end, "run", side_effect=AssertionError("looked up")):
        results.append(second.run("linear"))
    for layer, y in zip((first, second), results, strict=True):
        assert_right_in_fp8(layer, y) if scales else assert_right(layer, "linear", y)


@pytest.mark.parametrize("widths", [[2048], [2048, 1024]], ids=["one", "two"])
@pytest.mark.parametrize("p", [None, 0.25])
def test_both_passes_of_training_are_repeated(widths, p):
    dropout = p and torch.full((3,), p, device="cuda")

    def step(seed):
        layer = make_layer("cuda", cycle(8192, seed, -1, 2), 2048, widths, ranks=[16, 9, 5], seed=seed)
        leaves = [own.requires_grad_() for own in (layer.x, *layer.adapters.a, *layer.adapters.b)]
        torch.manual_seed(seed)
        y = lora_ops.linear(layer.x, layer.weight, layer.adapters, layer.routing, dropout=dropout)
        return y.detach(), *torch.autograd.grad(y, leaves, torch.randn_like(y))

    expected = step(1)
    replay.known.clear()
    step(0)
    assert [own is not None for own in replay.known.values()] == [True, True]
    with mock.patch.object(replay, "_record", side_effect=AssertionError("recorded")):
        for found, wanted in zip(step(1), expected, strict=True):
            assert_same_bits(found, wanted)


def test_a_first_call_with_one_tensor_in_two_places_misleads_no_later_one():
    layer = make_layer("cuda", widths=[32, 32])
    a, b, *_ = layer.adapters
    for adapters in (layer.adapters._replace(a=a[:1] * 2, b=b[:1] * 2), layer.adapters):
        assert_right(layer.replace(adapters=adapters), "linear")


def test_a_call_that_copies_is_not_repeated():
    for seed in range(2):
        layer = make_layer("cuda", biased=True, seed=seed)
        assert_right(layer.replace(bias=relaid(layer.bias, "stepped")), "linear")
    assert list(replay.known.values()) == [None]


@pytest.mark.parametrize("biased", [False, True])
def test_pytorchs_gemm_is_repeated_too(biased):
    for seed in range(2):
        layer = make_layer("cuda", biased=biased, seed=seed)
        assert_right(layer.replace(x=relaid(layer.x, "unaligned")), "linear")
    (recording,) = replay.known.values()
    assert len(recording.launches) == 3


def test_a_bad_argument_is_still_refused():
    layer = make_layer("cuda")
    layer.run("linear")
    with pytest.raises(ValueError, match="weight must be on cuda"):
        lora_ops.linear(layer.x, layer.weight.cpu(), layer.adapters, layer.routing)
