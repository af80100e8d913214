"""The kernels that decode a 4-bit or FP8 weight, and the GEMM for few rows on a GPU without TMA."""

import functools
import os
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

import lora_ops
from lora_ops import formats, reference
from lora_ops.core.configs import Config
from lora_ops.kernels import device as devices
from lora_ops.kernels.bundles import constant
from lora_ops.kernels.experts import layer as expert_layer
from lora_ops.kernels.gemm import unpack
from lora_ops.kernels.gemm.dequantize import prepare_dequantize
from lora_ops.kernels.gemm.packed import tiles
from lora_ops.kernels.gemm.packed.strategy import PackedLinear
from lora_ops.kernels.gemm.splitk import SplitKLinear
from lora_ops.kernels.launcher import launch_once
from lora_ops.kernels.strategy import Plan
from lora_ops.tuning import lookup
from tests.support.back_ends import patched, running_on
from tests.support.expert_layers import assert_right, make_experts, op_arguments
from tests.support.four_bit import KINDS, assert_close_rows, random_packed, with_packed_experts
from tests.support.layers import cycle, in_fp8, make_layer


def like_ampere(where):
    target = devices.like_ampere(devices.target_of(torch.empty(0, device=where).device))
    stack = ExitStack()
    stack.enter_context(mock.patch.dict(os.environ, DISABLE_MMA_V3="1"))
    stack.enter_context(patched(devices, "target_of", return_value=target))
    return stack


def like_amd(where):
    """With no PTX, and no GEMM that needs it."""
    stack, target = ExitStack(), devices.target_of(torch.device(where))
    stack.enter_context(mock.patch.object(unpack, "is_hip", return_value=True))
    stack.enter_context(patched(devices, "target_of", return_value=target._replace(has_async_copy=False)))
    return stack


def taking(strategy, config):
    def plan(query):
        return strategy.completed(Plan(strategy, main=config), query.call.shape.rounded(), query.target)

    return patched(lookup, "plan", plan)


def assert_right_linear(layer, kernel):
    arguments = layer.x, layer.weight, layer.adapters, layer.routing, layer.bias, layer.weight_scale
    assert lora_ops.explain(lora_ops.linear, *arguments)[0]["kernel"] == kernel
    expected = reference.linear(*arguments[:3], layer.slots, *arguments[4:])
    assert_close_rows(lora_ops.linear(*arguments), expected, layer.x.dtype)


def layer_in(kind, where, rows, inputs, outputs, **options):
    layer = make_layer(where, cycle(rows, 0, -1, 2), inputs, [outputs], biased=True, **options)
    if kind in KINDS:
        return layer.replace(weight=random_packed(kind, (outputs, inputs), where))
    return in_fp8(layer, kind) if kind else layer


def unpacked(weight, dtype):
    return launch_once(prepare_dequantize, formats.weight_of(*vars(weight).values()), dtype)


@pytest.mark.parametrize("kind", KINDS)
def test_the_unpacking_kernel_gives_the_bits_of_dequantize(device, kind):
    weight = random_packed(kind, (19, 256 + (KINDS[kind][1] or 3)), device)
    for dtype in (torch.float32, torch.bfloat16):
        assert torch.equal(unpacked(weight, dtype), weight.dequantize(dtype))


@pytest.mark.parametrize("dtype", [torch.float8_e8m0fnu, torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_scale_of_one_byte_is_read(device, dtype):
    scales = torch.arange(256, dtype=torch.uint8, device=device).view(16, 16).view(dtype)
    weight = lora_ops.pack_weight(
        torch.full((16, 256), 2, dtype=torch.uint8, device=device), scales, format="fp4"
    )
    found = unpacked(weight, torch.float32)[:, ::16]
    torch.testing.assert_close(found, scales.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", ["awq", "bnb_fp4"])
def test_unpacking_without_ptx(kind):
    with running_on("interpreter") as where, like_amd(where):
        weight = random_packed(kind, (5, 128))
        assert torch.equal(unpacked(weight, torch.float32), weight.dequantize(torch.float32))
        assert_right(with_packed_experts(make_experts(where, [0, -1], 128, 16, 2, 1), kind, None))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_fp8_code_is_widened(device, dtype):
    layer = make_layer(device, [-1], 16, [256], dtype=dtype)
    codes = torch.zeros(256, 16, dtype=torch.uint8, device=device)
    codes[:, 5] = torch.arange(256)
    weight, x = codes.view(torch.float8_e4m3fn), torch.ones_like(layer.x)
    with like_ampere(device):
        y = lora_ops.linear(x, weight, layer.adapters, layer.routing, None, torch.ones(1, device=device))
    torch.testing.assert_close(y[0], weight[:, 5].to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", ["", "channel", "block", "awq"])
def test_without_tma_the_gemm_serves_few_rows_and_no_more(device, kind):
    few = functools.partial(layer_in, kind, device)
    with like_ampere(device):
        for rows in (3,) if device == "cpu" else (1, 19, 64):
            assert_right_linear(few(rows, 288, 72), "base")
        with taking(SplitKLinear, Config(16, 64, 128, 1, 4, 2, 2)):
            assert_right_linear(few(19, 288, 72, dtype=torch.float16), "base")
        many = few(129, 32, 8)
        arguments = many.x, many.weight, many.adapters, many.routing, None, many.weight_scale
        assert "pytorch" in [step["kernel"] for step in lora_ops.explain(lora_ops.linear, *arguments)]


@pytest.mark.parametrize(("kind", "inputs"), [("gptq", 512), ("nvfp4", 400), ("nf4", 320)])
def test_deep_steps_and_partials_of_a_packed_weight(device, kind, inputs):
    with taking(SplitKLinear, Config(32, 64, 256, 1, 4, 2, 2)):
        assert_right_linear(layer_in(kind, device, 19, inputs, 40), "base")


@pytest.mark.parametrize(("major", "variable"), [(9, "1"), (9, "0"), (8, "0")])
def test_hopper_takes_amperes_limits_when_asked(major, variable):
    properties = SimpleNamespace(major=major, minor=0, multi_processor_count=132, name="NVIDIA H200")
    with (
        mock.patch.dict(os.environ, LORA_OPS_LIKE_AMPERE=variable, DISABLE_MMA_V3="0"),
        mock.patch.object(torch.cuda, "get_device_properties", return_value=properties),
        mock.patch.object(devices._compat, "shared_memory_of", return_value=227 * 1024),
    ):
        target = devices.target_of.__wrapped__(torch.device("cuda"))
        assert os.environ["DISABLE_MMA_V3"] == variable
    assert target.has_async_copy
    assert target.has_tma == target.has_wgmma == target.has_fp8_mma == (major == 9 and variable == "0")
    assert (target.shared_memory == 99 * 1024) == (target.name != properties.name) == (variable == "1")


@pytest.mark.parametrize("kind", ["awq", "mxfp4"])
def test_experts_in_tall_tiles_sum_in_place(device, kind):
    given = with_packed_experts(make_experts(device, [0, -1, 2], 160, 32, experts=1, top_k=1), kind, None)
    arguments = op_arguments(given) | dict(
        zip(("w13", "w13_scale", "w13_format"), vars(given["w13"]).values(), strict=True)
    )
    assert_right(given, torch.ops.lora.moe(**arguments, expand_block_size_m=64))


def test_many_rows_are_unpacked_first(device):
    layer = layer_in("mxfp4", device, 2049, 32, 8)
    steps = lora_ops.explain(lora_ops.linear, layer.x, layer.weight, layer.adapters, layer.routing)
    assert steps[0]["kernel"] == "unpack"
    plain = layer.weight.dequantize(layer.x.dtype)
    assert steps[1:] == lora_ops.explain(lora_ops.linear, layer.x, plain, layer.adapters, layer.routing)


def test_experts_that_are_unpacked_first_share_their_scratch(device):
    given = with_packed_experts(make_experts(device, [0, -1, 2], 160, 32, experts=2), "awq", "nvfp4")
    with (
        patched(expert_layer, "is_unpacked_first", return_value=True),
        mock.patch.object(expert_layer, "prepare_unpack", wraps=expert_layer.prepare_unpack) as unpacking,
    ):
        assert_right(given)
    first, second = (call.args[2] for call in unpacking.call_args_list)
    assert first is second


@triton.jit
def _count_steps(counts, rows, problem):
    tile = tl.program_id(0)
    if tile < tiles.count_tiles(rows, problem):
        row_tile, first_column, _partial, first, last = tiles.open_tile(tile, rows, problem)
        for half in tl.static_range(2):
            row = tiles.first_row_of(row_tile, half, rows, problem) + tl.arange(0, problem.block_size_m // 2)
            for step in range(first, last):
                place = (first_column // problem.block_size_n * problem.steps + step) * rows + row
                tl.store(counts + place, 1, mask=row < rows)


@pytest.mark.parametrize("rows", [5, 32, 33, 90])
def test_the_warp_specialised_gemms_tiles_cover_every_row_output_and_step(device, rows):
    counts = torch.zeros(2, 5, rows, dtype=torch.int32, device=device)
    _count_steps[(20,)](counts, rows, tiles.Problem(*map(constant, (5, 200, 32, 192, 3, 3))))
    assert counts.all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "rows", "config"),
    [
        ("gptq", 300, Config(256, 128, split=1)),
        ("awq", 65, Config(128, 192, split=2)),
        ("nvfp4", 1000, Config(64, 256, split=3)),
        ("nf4", 70, Config(16, 128, split=8)),
    ],
)
def test_the_warp_specialised_gemm(kind, rows, config):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")
    with taking(PackedLinear, config):
        assert_right_linear(layer_in(kind, "cuda", rows, 1024 + KINDS[kind][1], 9001), "packed")
