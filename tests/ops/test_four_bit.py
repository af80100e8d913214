"""`pack_weight`, and `linear` and `moe` over what it makes."""

import copy
import io
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lora_ops
from lora_ops import formats, reference
from lora_ops.formats import _four_bit
from tests.support.back_ends import TRITON_BACK_ENDS, batch_invariance, running_on
from tests.support.expert_layers import assert_right, make_experts
from tests.support.four_bit import (
    KINDS,
    assert_close_rows,
    random_packed,
    random_parts,
    values_of,
    with_packed_experts,
)
from tests.support.layers import cycle, make_layer, relaid
from tests.support.memory import LargestTensor
from tests.support.oracle import assert_same_bits
from tests.support.training import assert_close_gradients


def packed_layer(device, kind, slots=(0, -1, 1, 0, 2), inputs=None, widths=(56, 17), **options):
    """K is no whole number of steps, where the group allows."""
    layer = make_layer(device, slots, inputs or 128 + (KINDS[kind][1] or 9), widths, **options)
    return layer.replace(weight=random_packed(kind, layer.weight.shape, device))


def linear(layer, **changes):
    layer = layer.replace(**changes)
    return lora_ops.linear(layer.x, layer.weight, layer.adapters, layer.routing, layer.bias)


def assert_right_linear(layer, y):
    assert_close_rows(
        y, reference.linear(layer.x, layer.weight, layer.adapters, layer.slots, layer.bias), y.dtype
    )


@pytest.mark.parametrize("kind", KINDS)
@given(
    rows=st.sampled_from([(5,), (1,), (3, 7), (0,), (2, 1)]),
    groups=st.integers(1, 19),
    band=st.integers(1, 3000),
)
def test_packing_keeps_every_bit_and_value(kind, rows, groups, band):
    name, group, *_ = KINDS[kind]
    parts = random_parts(kind, (*rows, groups * (group or 13)))
    with mock.patch.object(_four_bit, "_BAND_ELEMENTS", band):
        weight = lora_ops.pack_weight(*(relaid(part, "transposed") for part in parts), format=name)
        assert (weight.shape, weight.format) == (parts[0].shape, name)
        for found, expected in zip(weight.unpack(), parts, strict=True):
            assert found is expected is None or found.dtype == expected.dtype
            assert found is None or torch.equal(found.double(), expected.double())
        assert torch.equal(weight.dequantize(torch.float64), values_of(*parts, name))


@pytest.mark.parametrize(("name", "theirs"), [("nf4", "nf4"), ("bnb_fp4", "fp4")])
def test_the_tables_are_those_of_bitsandbytes(name, theirs):
    table = pytest.importorskip("bitsandbytes.functional").get_4bit_type(theirs, "cpu")
    weight = lora_ops.pack_weight(torch.arange(16, dtype=torch.uint8)[None], torch.ones(1, 1), format=name)
    assert torch.equal(weight.dequantize(torch.float32)[0], table)


@pytest.mark.parametrize("name", ["int4", "fp4", "nf4", "bnb_fp4"])
def test_a_format_quantises_for_the_tuner(name):
    values = torch.randn(2, 9, 256, generator=torch.Generator().manual_seed(0))
    assert (formats.named(name).pack(values).dequantize(torch.float32) - values).norm() < 0.2 * values.norm()


def test_a_weight_takes_its_four_bits_and_its_scales():
    weight = random_packed("mxfp4", (64, 512))
    assert weight.nbytes * 8 == 4.25 * 64 * 512
    assert repr(copy.deepcopy(weight).to("meta")) == (
        "PackedWeight(shape=[64, 512], format='fp4', group_size=32, device='meta')"
    )


@pytest.mark.parametrize("kind", KINDS)
def test_linear(device, kind):
    dtypes = [torch.bfloat16, torch.float16]
    for rows in (5,) if device == "cpu" else (1, 19, 100, 200, 257, 4500):
        for dtype in dtypes + [torch.float32] * (kind == "nf4"):
            layer = packed_layer(
                device, kind, cycle(rows, 0, -1, 2), dtype=dtype, ranks=[16, 0, 5], biased=True
            )
            assert_right_linear(layer, linear(layer))


def test_any_strides(device):
    layer = packed_layer(device, "awq")
    words, scales = (relaid(tensor, "stepped") for tensor in (layer.weight.words, layer.weight.scales))
    weight = lora_ops.PackedWeight(words, scales, layer.weight.packing)
    assert_right_linear(layer, linear(layer, x=relaid(layer.x, "unaligned"), weight=weight))


def test_no_rows_or_no_outputs(device):
    assert linear(packed_layer(device, "nf4", slots=[])).shape == (0, 73)
    assert linear(packed_layer(device, "nf4", widths=[0])).shape == (5, 0)


def test_a_nan_stays_in_its_row_and_its_adapter(device):
    layer = packed_layer(device, "mxfp4")
    before = linear(layer)
    layer.x[1, -1], layer.adapters.b[0][2] = torch.nan, torch.nan
    y = linear(layer)
    assert y[1].isnan().all()
    assert_same_bits(y[[0, 2, 3]], before[[0, 2, 3]])


@pytest.mark.parametrize("kind", ["awq", "nf4"])
def test_gradients_reach_x_a_b_and_the_bias(device, kind):
    layer = packed_layer(device, kind, widths=[40], biased=True)
    leaves = {"x": layer.x, "a0": layer.adapters.a[0], "b0": layer.adapters.b[0], "bias": layer.bias}
    trained = [leaf.requires_grad_() for leaf in leaves.values()]
    found = dict(zip(leaves, torch.autograd.grad(linear(layer), trained, layer.y), strict=True))
    assert_close_gradients(layer.replace(weight=layer.weight.dequantize(torch.float64)), "linear", found)


@pytest.mark.parametrize(
    ("kinds", "options"),
    [
        (("gptq", "channel"), {"hidden": 256, "inner": 24}),
        (("mxfp4", "mxfp4"), {"hidden": 160, "inner": 96, "activation": "swiglu_oai", "biased": True}),
        ((None, "awq"), {"inner": 32, "activation": "relu2", "dtype": torch.float16}),
        (("nf4", None), {"hidden": 64, "expert_map": [1, -1, 3, 0], "dtype": torch.float32}),
    ],
)
def test_moe(device, kinds, options):
    for tokens in (3,) if device == "cpu" else (3, 40, 700):
        assert_right(with_packed_experts(make_experts(device, cycle(tokens, 0, -1, 2), **options), *kinds))


def test_moe_has_gradients(device):
    layer = with_packed_experts(make_experts(device, [0, -1, 2], 160, 32, experts=2), "awq", "nvfp4")
    adapters = [matrix for name in ("adapters13", "adapters2") for side in layer[name][:2] for matrix in side]
    leaves = [leaf.requires_grad_() for leaf in (layer["x"], layer["topk_weights"], *adapters)]
    plain = layer | {name: layer[name].dequantize(torch.bfloat16) for name in ("w13", "w2")}
    d_y = torch.randn_like(layer["x"])
    found, expected = (torch.autograd.grad(lora_ops.moe(**given), leaves, d_y) for given in (layer, plain))
    for gradient, wanted in zip(found, expected, strict=True):
        assert (gradient - wanted).float().norm() <= 0.02 * wanted.float().norm()


@pytest.mark.parametrize("back_end", TRITON_BACK_ENDS)
def test_batch_invariance(back_end):
    with running_on(back_end) as device, batch_invariance():
        rows = 20 if device == "cpu" else 1100
        layer = packed_layer(device, "nf4", cycle(rows, 0, -1), widths=[40])
        assert_same_bits(linear(layer, x=layer.x[:2], slots=layer.slots[:2]), linear(layer)[:2])
        given = with_packed_experts(make_experts(device, cycle(rows, 0, -1), 128, 32, 2, 1), "gptq", "mxfp4")
        few = {name: given[name][:2] for name in ("x", "slots", "topk_ids", "topk_weights")}
        assert_same_bits(lora_ops.moe(**given | few), lora_ops.moe(**given)[:2])


def test_pytorch_never_holds_a_whole_weight_in_float32():
    weight = random_packed("nf4", (64, 256))

    class LargestFloat32(LargestTensor):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if getattr(result, "dtype", None) == torch.float32:
                self.elements = max(self.elements, result.numel())
            return result

    with mock.patch.object(_four_bit, "_BAND_ELEMENTS", 1024), LargestFloat32() as largest:
        weight.dequantize(torch.bfloat16)
    assert largest.elements == 1024


def test_it_compiles_and_follows_autocast():
    layer = packed_layer("cpu", "awq", dtype=torch.float32)
    arguments = layer.x.requires_grad_(), layer.weight, layer.adapters, layer.routing
    with torch.autocast("cpu"):
        eager = lora_ops.linear(*arguments)
        compiled = torch.compile(lora_ops.linear, fullgraph=True, backend="aot_eager", dynamic=True)(
            *arguments
        )
    assert eager.dtype == torch.bfloat16
    assert_same_bits(compiled, eager)
    assert_same_bits(*(torch.autograd.grad(y.sum(), layer.x)[0] for y in (eager, compiled)))


def test_moe_compiles():
    given = with_packed_experts(make_experts("cpu", hidden=128, inner=32), "gptq", "mxfp4")
    x, compiled = (
        given["x"].requires_grad_(),
        torch.compile(lora_ops.moe, fullgraph=True, backend="aot_eager"),
    )
    assert_same_bits(*(torch.autograd.grad(call(**given).sum(), x)[0] for call in (lora_ops.moe, compiled)))


def test_an_exported_program_takes_a_packed_weight():
    class Linear(torch.nn.Module):
        def forward(self, *arguments):
            return lora_ops.linear(*arguments)

    layer, file = packed_layer("cpu", "nf4"), io.BytesIO()
    arguments = layer.x, layer.weight, layer.adapters, layer.routing
    torch.export.save(torch.export.export(Linear(), arguments), file)
    assert_same_bits(torch.export.load(file).module()(*arguments), linear(layer))


def _uint8(*shape, value=0):
    return torch.full(shape, value, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"codes": [[1]]}, TypeError, "codes must be a tensor"),
        ({"codes": _uint8(4, 64).int()}, TypeError, "codes must be torch.uint8"),
        ({"codes": _uint8(64)}, ValueError, r"codes must be \[N, K\]"),
        ({"codes": _uint8(4, 0)}, ValueError, "K above 0"),
        ({"codes": _uint8(4, 64, value=16)}, ValueError, "codes must be from 0 to 15.* got 16"),
        ({"codes": _uint8(4, 96)}, ValueError, "scales must have one for each group of 16, 32"),
        ({"scales": torch.ones(4, 8)}, ValueError, "K = 64 inputs, got 8"),
        ({"scales": torch.ones(4)}, ValueError, r"scales must be \[4, K / group\]"),
        ({"scales": torch.ones(2, 4)}, ValueError, r"scales must be \[4, K / group\]"),
        ({"scales": _uint8(4, 2)}, TypeError, "scales must be one of float32"),
        ({"scales": torch.ones(4, 2, device="meta")}, ValueError, "scales must be on cpu"),
        ({"scales": torch.ones(4, 2, requires_grad=True)}, ValueError, "scales requires grad"),
        ({"zeros": torch.ones(4, 2)}, TypeError, "zeros must be torch.uint8"),
        ({"zeros": _uint8(4, 1)}, ValueError, "zeros must be the shape of scales"),
        ({"zeros": _uint8(4, 2, value=17)}, ValueError, "zeros must be from 0 to 15"),
        ({"zeros": _uint8(4, 2), "format": "nf4"}, ValueError, "zeros must be None"),
        ({"format": "fp8"}, ValueError, r"format must be one of \['bnb_fp4', 'fp4', 'int4', 'nf4'\]"),
        ({"format": None}, TypeError, "format must be a string"),
    ],
)
def test_bad_parts_are_refused_by_name(changes, error, message):
    with pytest.raises(error, match=message):
        lora_ops.pack_weight(**{"codes": _uint8(4, 64), "scales": torch.ones(4, 2)} | changes)


def test_a_weight_that_does_not_suit_the_call_is_refused_by_name():
    layer = packed_layer("cpu", "awq")
    words, scales, packing = vars(layer.weight).values()
    for weight, error, message in [
        (random_packed("awq", (73, 192)), ValueError, r"weight must be .* \[73, 160\], got \[73, 192\]"),
        (random_packed("awq", (1, 73, 160)), ValueError, r"weight must be .* got \[1, 73, 160\]"),
        (layer.weight.to("meta"), ValueError, "weight must be on cpu"),
        (lora_ops.PackedWeight(words[:1], scales, packing), ValueError, "weight must be the words"),
        (lora_ops.PackedWeight(words, scales[:1], packing), ValueError, "weight_scale must be the scales"),
        (lora_ops.PackedWeight(words, scales, "int4"), ValueError, "format must be empty, or the `packing`"),
        ((words, scales), TypeError, "weight must be a tensor or a PackedWeight"),
    ]:
        with pytest.raises(error, match=message):
            linear(layer, weight=weight)
    with pytest.raises(ValueError, match="weight_scale must be None"):
        lora_ops.linear(layer.x, layer.weight, layer.adapters, layer.routing, None, torch.ones(1))
    with pytest.raises(ValueError, match=r"w2 must be \[E, H, I\]"):
        lora_ops.moe(**make_experts("cpu") | {"w2": layer.weight})
