"""On Hopper, no instruction may read the sums of an asynchronous MMA before the wait for it.

The assembler has been seen to order them so, which gives wrong rows only now and then.
"""

import functools
import re
import subprocess

import pytest
import torch

pytest.importorskip("triton")

import triton

from compile_tests.test_gpu_targets import fp8_weight, launch
from fake_impls import layout
from lora_ops.kernels.back_end import run_plan
from lora_ops.kernels.fused_shrink_expand import FusedShrinkExpand
from lora_ops.kernels.shrink_then_expand import ShrinkThenExpand
from lora_ops.kernels.splitk_linear import SplitKLinear
from lora_ops.kernels.strategy import Plan
from lora_ops.ops.operands import Operands, batch_of
from lora_ops.tuning.configs import Config, Op
from tests.support.ahead_of_time import GPUS, compiling_for
from tests.support.back_ends import batch_invariance

INSTRUCTION = re.compile(r"\*/\s+(?:@!?U?P\w+ )?([A-Z]\S*) ?([^;]*);")


def early_reads(listing):
    in_flight, found = set(), []
    for name, operands in INSTRUCTION.findall(listing):
        registers = [int(number) for number in re.findall(r"\bR(\d+)", operands)]
        if name.startswith(("HGMMA", "QGMMA")):
            in_flight.update(range(registers[0], registers[0] + int(name.split("x")[1]) // 2))
        elif name.startswith("WARPGROUP.DEPBAR") and operands.strip().endswith("0x0"):
            in_flight.clear()
        elif in_flight.intersection(registers[1:] if re.match(r"R\d", operands) else registers):
            found.append(f"{name} {operands}")
    return found


def test_the_check_sees_an_early_read():
    product = "/*0*/ HGMMA.64x16x16.F32.BF16 R24, gdesc[UR52], R24, gsb0 ;"
    read, wait = "/*1*/ F2FP.BF16.F32.PACK_AB R34, R31, R30 ;", "/*2*/ WARPGROUP.DEPBAR.LE gsb0, 0x0 ;"
    assert len(early_reads(product + read + wait)) == 1
    assert not early_reads(product + wait + read)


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
        empty(layout.length(256, 8), dtype=torch.int32), 256, a, None, empty(8, dtype=torch.int32)
    )
    tiles = Config(64, 128, 64, 1, warps, stages, 1, 528)
    plan = Plan(
        strategy, tiles._replace(block_size_n=rank), tiles._replace(block_size_k=min(rank, 64)), tiles
    )
    with compiling_for("sm90") as compiled:
        run_plan(plan, Operands(Op.LINEAR, batch, a, b, x, y, weight=empty(2048, inputs)), GPUS["sm90"][1])
    assert_no_early_reads(compiled, tmp_path)


def test_a_fused_kernel_that_keeps_hidden_reads_it_after_the_wait(tmp_path):
    empty = functools.partial(torch.empty, dtype=torch.bfloat16, device="meta")
    y, x, a, b = empty(256, 2048), empty(256, 768), [empty(8, 16, 768)], [empty(8, 2048, 16)]
    batch = batch_of(empty(layout.length(256, 8), dtype=torch.int32), 256, a, None, None)
    with compiling_for("sm90") as compiled:
        plan = Plan(FusedShrinkExpand, own=Config(64, 128, 64, 1, 4, 3, 1, 528))
        run_plan(plan, Operands(Op.ADD, batch, a, b, x, y, keeps_hidden=True), GPUS["sm90"][1])
    assert_no_early_reads(compiled, tmp_path)


def test_the_gradients_read_their_sums_after_the_wait(tmp_path):
    with compiling_for("sm90") as compiled:
        launch("_linear_gradients", 8192, 4096, [4096, 4096], 16)
    assert_no_early_reads(compiled, tmp_path)


@pytest.mark.parametrize("has_blocks", [False, True])
def test_fp8_sums_are_read_after_their_wait(tmp_path, has_blocks):
    bias = torch.empty(6144, dtype=torch.bfloat16, device="meta")
    with compiling_for("sm90") as compiled:
        for rows in (32, 8192):
            launch(
                "linear", rows, 4096, [4096, 1024, 1024], 16, bias=bias, **fp8_weight(6144, 4096, has_blocks)
            )
    assert_no_early_reads([kernel for kernel in compiled if kernel.name != "expand_kernel"], tmp_path)


def test_batch_invariant_sums_are_read_after_their_wait(tmp_path):
    with compiling_for("sm90") as compiled, batch_invariance():
        launch("linear", 32, 4096, [4096], 16)
        launch("linear", 32, 1001, [1000], 16)
    assert_no_early_reads(
        [kernel for kernel in compiled if kernel.name.startswith(("splitk", "tiled"))], tmp_path
    )


def assert_no_early_reads(compiled, tmp_path):
    assert compiled
    for kernel in dict.fromkeys(compiled):
        (tmp_path / "kernel").write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", tmp_path / "kernel"]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert "GMMA" in listing or kernel.name == "quantize_kernel"
        assert not early_reads(listing), kernel.name
