"""`linear` over an FP8 weight."""

import pytest
import torch

import lora_ops
from lora_ops import reference
from tests.support.layers import cycle, in_fp8, make_layer, relaid
from tests.support.oracle import assert_right_in_fp8, assert_same_bits
from tests.support.training import assert_close_gradients, gradients

SCALES = ["tensor", "channel", "block"]


def linear(layer, **changes):
    layer = layer.replace(**changes)
    return lora_ops.linear(
        layer.x, layer.weight, layer.adapters, layer.routing, layer.bias, layer.weight_scale
    )


@pytest.mark.parametrize("scales", SCALES)
def test_ragged_sizes(device, scales):
    for rows in (1, 19) if device == "cpu" else (1, 19, 100, 200, 257, 4500):
        layer = in_fp8(
            make_layer(device, cycle(rows, 0, -1, 2), 272, [104, 40], ranks=[16, 0, 5], biased=True), scales
        )
        assert_right_in_fp8(layer, linear(layer))


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [("transposed", torch.float16), ("unaligned", torch.bfloat16), ("packed", torch.float32)],
)
def test_any_strides_and_dtype(device, layout, dtype):
    layer = in_fp8(make_layer(device, inputs=144, widths=[136], dtype=dtype), "block")
    assert_right_in_fp8(
        layer, linear(layer, x=relaid(layer.x, layout), weight_scale=relaid(layer.weight_scale, layout))
    )
    assert_right_in_fp8(layer, linear(layer, weight=relaid(layer.weight, layout)))


def test_the_adapters_see_x_unquantised(device):
    layer = in_fp8(make_layer(device), "channel")
    expected = reference.delta(layer.x, layer.adapters, layer.slots)
    error = (linear(layer, weight=torch.zeros_like(layer.weight)) - expected).norm(dim=1)
    assert (error <= torch.finfo(layer.x.dtype).eps * expected.norm(dim=1)).all()


@pytest.mark.parametrize("scales", ["channel", "block"])
def test_a_rows_size_or_nan_reaches_no_other(device, scales):
    layer = in_fp8(make_layer(device, inputs=144, widths=[136]), scales)
    before = linear(layer)
    layer.x[0], layer.x[1, 3], layer.x[2] = 0, torch.nan, layer.x[2] * 2.0**40
    y = linear(layer)
    assert not y[0].any()
    assert y[1].isnan().all()
    assert_same_bits(y[2:], torch.cat([before[2:3] * 2.0**40, before[3:]]))


@pytest.mark.parametrize("scales", SCALES)
def test_gradients_reach_x_a_and_b(device, scales):
    layer = in_fp8(make_layer(device, inputs=144, widths=[136], biased=True), scales)
    found = gradients(layer, "linear", only=["x", "a0", "b0", "bias"])
    plain = layer.replace(weight=reference.base_weight(layer.weight, layer.weight_scale), weight_scale=None)
    assert_close_gradients(plain, "linear", found)


def test_it_compiles_and_follows_autocast():
    layer = in_fp8(make_layer("cpu", inputs=144, widths=[136], dtype=torch.float32), "block")
    arguments = (
        layer.x.requires_grad_(),
        layer.weight,
        layer.adapters,
        layer.routing,
        None,
        layer.weight_scale,
    )
    with torch.autocast("cpu"):
        eager, compiled = (
            call(*arguments)
            for call in (lora_ops.linear, torch.compile(lora_ops.linear, fullgraph=True, backend="aot_eager"))
        )
    assert eager.dtype == torch.bfloat16
    assert_same_bits(compiled, eager)
    assert_same_bits(*(torch.autograd.grad(y.sum(), layer.x)[0] for y in (eager, compiled)))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"weight_scale": None}, TypeError, "needs a weight_scale"),
        ({"weight_scale": 0.5}, TypeError, "weight_scale must be a tensor"),
        ({"weight_scale": torch.ones(48)}, ValueError, r"weight_scale must .* \[48, 1\].* got \[48\]"),
        ({"weight_scale": torch.ones(1, 48)}, ValueError, "weight_scale must have one element"),
        ({"weight_scale": torch.ones(48, 1).half()}, TypeError, "weight_scale must be torch.float32"),
        ({"weight_scale": torch.ones(1, device="meta")}, ValueError, "weight_scale must be on cpu"),
        ({"weight_scale": torch.ones(1, requires_grad=True)}, ValueError, "weight_scale requires grad"),
        ({"weight": torch.ones(48, 48).bfloat16()}, TypeError, "weight must be torch.float8_e4m3fn"),
        ({"weight": torch.ones(48, 48).to(torch.float8_e5m2)}, TypeError, "got torch.float8_e5m2"),
    ],
)
def test_bad_arguments_are_refused_by_name(changes, error, message):
    with pytest.raises(error, match=message):
        linear(in_fp8(make_layer("cpu"), "channel"), **changes)
