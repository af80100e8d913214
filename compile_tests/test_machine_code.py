"""On Hopper, an asynchronous MMA must get its own descriptors, and no instruction may read its sums early.

The assembler has been seen to break both, which gives wrong rows only for some shapes or now and then.
"""

import functools

import pytest
import torch

pytest.importorskip("triton")

from compile_tests.machine_code import early_reads, listing_of, predicated_reductions, stray_descriptors
from compile_tests.test_gpu_targets import (
    FOR_PACKED,
    assert_fit,
    fp8_weight,
    launch,
    launch_moe,
    launch_transposed_gemm,
    packed_weight,
)
from fake_impls import layout
from lora_ops import formats
from lora_ops.core.configs import Config
from lora_ops.core.operands import Operands, batch_of
from lora_ops.core.shapes import Op
from lora_ops.core.steps import Steps
from lora_ops.kernels.gemm.splitk import SplitKLinear
from lora_ops.kernels.launcher import launch_once
from lora_ops.kernels.lora.fused_shrink_expand import FusedShrinkExpand
from lora_ops.kernels.lora.shrink_then_expand import ShrinkThenExpand
from lora_ops.kernels.strategy import Plan, prepare_plan
from tests.support.ahead_of_time import compiling_for
from tests.support.back_ends import batch_invariance, prepare_on_triton
from tests.support.expert_layers import make_experts, op_arguments


def test_the_check_sees_an_early_read():
    product = "/*0*/ HGMMA.64x16x16.F32.BF16 R24, gdesc[UR52], R24, gsb0 ;"
    read, wait = "/*1*/ F2FP.BF16.F32.PACK_AB R34, R31, R30 ;", "/*2*/ WARPGROUP.DEPBAR.LE gsb0, 0x0 ;"
    assert len(early_reads(product + read + wait)) == 1
    assert not early_reads(product + wait + read)


def test_the_check_sees_a_descriptor_that_a_branch_leaves_unset():
    lines = [
        "/*0*/ UMOV UR5, 0x40000040 ;",
        "/*1*/ @P0 BRA `(.L_x_1) ;",
        "/*2*/ UMOV UR7, 0x40000040 ;",
        ".L_x_1:",
        "/*3*/ HGMMA.64x16x16.F32.BF16 R24, gdesc[UR4], R24, gsb0 ;",
    ]
    assert stray_descriptors("\n".join(lines))
    assert not stray_descriptors("\n".join(lines[:1] + lines[2:]))


@pytest.mark.parametrize(("register", "is_stray"), [("UR6", False), ("UR7", True)])
def test_the_check_follows_a_swap(register, is_stray):
    lines = [
        f"UMOV {register}, 0x40000040",
        *(f"ULOP3.LUT {own}, UR7, UR6, URZ, 0x3c, !UPT" for own in ("UR7", "UR6", "UR7")),
        "HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0",
    ]
    assert bool(stray_descriptors("\n".join(f"/*0*/ {line} ;" for line in lines))) == is_stray


@pytest.mark.parametrize(
    ("strategy", "inputs", "rank", "warps", "stages"),
    [
        (ShrinkThenExpand, 1024, 16, 4, 2),
        (ShrinkThenExpand, 512, 32, 8, 2),
        (ShrinkThenExpand, 256, 128, 4, 3),
        (FusedShrinkExpand, 768, 16, 8, 4),
        (SplitKLinear, 512, 16, 4, 3),
    ],
)
def test_sums_are_read_after_their_wait(tmp_path, strategy, inputs, rank, warps, stages):
    empty = functools.partial(torch.empty, dtype=torch.bfloat16, device="meta")
    y, x, a, b = empty(256, 2048), empty(256, inputs), [empty(8, rank, inputs)], [empty(8, 2048, rank)]
    batch = batch_of(
        Steps(), empty(layout.length(256, 8), dtype=torch.int32), 256, a, None, empty(8, dtype=torch.int32)
    )
    tiles = Config(64, 128, 64, 1, warps, stages, 1, 528)
    plan = Plan(
        strategy, tiles._replace(block_size_n=rank), tiles._replace(block_size_k=min(rank, 64)), tiles
    )
    with compiling_for("sm90") as compiled:
        launch_once(
            prepare_plan,
            plan,
            Operands(Op.LINEAR, batch, a, b, x, y, weight=formats.weight_of(empty(2048, inputs), None)),
        )
    assert_sound(compiled, tmp_path)


def test_a_fused_kernel_that_keeps_hidden_reads_it_after_the_wait(tmp_path):
    empty = functools.partial(torch.empty, dtype=torch.bfloat16, device="meta")
    y, x, a, b = empty(256, 2048), empty(256, 768), [empty(8, 16, 768)], [empty(8, 2048, 16)]
    batch = batch_of(Steps(), empty(layout.length(256, 8), dtype=torch.int32), 256, a, None, None)
    with compiling_for("sm90") as compiled:
        plan = Plan(FusedShrinkExpand, main=Config(64, 128, 64, 1, 4, 3, 1, 528))
        launch_once(prepare_plan, plan, Operands(Op.ADD, batch, a, b, x, y, keeps_hidden=True))
    assert_sound(compiled, tmp_path)


def test_the_gradients_read_their_sums_after_the_wait(tmp_path):
    with compiling_for("sm90") as compiled:
        launch("_linear_gradients", 8192, 4096, [4096, 4096], 16)
    assert_sound(compiled, tmp_path)


def test_the_experts_transposed_gemm_reads_its_sums_after_the_wait(tmp_path):
    with compiling_for("sm90") as compiled:
        launch_transposed_gemm(8192, 2048, 768)
    (gemm,) = (kernel for kernel in compiled if kernel.name == "moe_gemm_kernel")
    assert "cp.async.bulk.tensor" in gemm.asm["ptx"]
    assert_sound([gemm], tmp_path)


def test_the_input_gradient_reads_its_sums_after_the_wait(tmp_path):
    dropout = {"dropout": torch.empty(8, device="meta"), "seed": torch.empty(2, device="meta").int()}
    with compiling_for("sm90") as compiled:
        launch("_input_gradient", 8192, 4096, [0, 0, 0], 16, **dropout)
        launch("_input_gradient", 8192, 4096, [0, 0, 0], 64, **dropout)
        launch("_input_gradient", 8192, 4096, [0], 64)
    assert_sound(compiled, tmp_path)


@pytest.mark.parametrize("has_blocks", [False, True])
def test_fp8_sums_are_read_after_their_wait(tmp_path, has_blocks):
    bias = torch.empty(6144, dtype=torch.bfloat16, device="meta")
    with compiling_for("sm90") as compiled:
        for rows in (32, 8192):
            launch(
                "linear", rows, 4096, [4096, 1024, 1024], 16, bias=bias, **fp8_weight(6144, 4096, has_blocks)
            )
    assert_sound([kernel for kernel in compiled if kernel.name != "expand_kernel"], tmp_path)


def test_batch_invariant_sums_are_read_after_their_wait(tmp_path):
    with compiling_for("sm90") as compiled, batch_invariance():
        launch("linear", 32, 4096, [4096], 16)
        launch("linear", 32, 1001, [1000], 16)
    assert_sound([kernel for kernel in compiled if kernel.name.startswith(("splitk", "tiled"))], tmp_path)


@pytest.mark.slow
def test_four_bit_gemms_are_sound_and_their_mmas_run_back_to_back(tmp_path):
    with compiling_for("sm90") as compiled:
        launch("linear", 32, 4096, [4096], 16, **packed_weight(4096, 4096, "fp4"))
        launch("linear", 256, 4096, [4096], 16, **packed_weight(4096, 4096, "int4"))
        launch_moe("GPT-OSS-120B", 4096, packed="fp4")
    assert {kernel.name for kernel in compiled} >= FOR_PACKED
    assert_fit(compiled, "sm90")
    gemms = [kernel for kernel in compiled if kernel.name.startswith(("splitk", "packed", "moe_gemm"))]
    assert_sound(gemms, tmp_path)
    for kernel in gemms:
        listing = listing_of(kernel, tmp_path)
        assert listing.count("HGMMA") > 2 * listing.count("WARPGROUP.DEPBAR"), kernel.name


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "width"), [(300, 6144), (360, 4096), (20000, 4096)])
def test_two_tails_and_the_tallest_shrink_are_sound(tmp_path, rows, width):
    with compiling_for("sm90") as compiled:
        launch("linear", rows, 4096, [width], 16)
    assert_fit(compiled, "sm90")
    assert_sound([kernel for kernel in compiled if kernel.name != "expand_kernel"], tmp_path)


def assert_sound(compiled, tmp_path):
    assert compiled
    for kernel in dict.fromkeys(compiled):
        listing = listing_of(kernel, tmp_path)
        assert "GMMA" in listing or kernel.name == "quantize_kernel"
        assert not early_reads(listing), kernel.name
        assert not stray_descriptors(listing), kernel.name
        assert not predicated_reductions(listing), kernel.name


def test_the_experts_gemms_are_sound_where_k_is_one_step(tmp_path):
    layer = make_experts("meta", [0] * 700, hidden=48, inner=24, biased=True, ranks=[16] * 3)
    with compiling_for("sm90") as compiled:
        prepare_on_triton("moe", **op_arguments(layer))
    for kernel in compiled:
        listing = listing_of(kernel, tmp_path)
        assert not early_reads(listing) + stray_descriptors(listing), kernel.name


def test_no_reduction_in_the_experts_kernels_has_a_predicate(tmp_path):
    """Under a limit of 128 registers, w2's GEMM lost adapters by one."""
    assert predicated_reductions("/*0*/ @!P0 REDUX.MIN.S32 UR8, R60 ;")
    layer = make_experts("meta", [0] * 512, hidden=256, inner=128, experts=4, rank=32)
    with compiling_for("sm90") as compiled:
        prepare_on_triton("moe", **op_arguments(layer), expand_block_size_m=32)
    for kernel in compiled:
        assert not predicated_reductions(listing_of(kernel, tmp_path)), kernel.name
