"""Where the configs of `moe` come from."""

import json

import pytest
import torch

import lora_ops
from lora_ops.core.configs import Config
from lora_ops.core.shapes import Op
from lora_ops.tuning.table_file import read_table, write_table
from tests.support.back_ends import TRITON_BACK_ENDS, running_on
from tests.support.expert_layers import assert_right, make_experts, op_arguments
from tests.tuning.tables import H200, W2, W13, choose, layer_of, put, ruled


def put_moe(folder, *layers):
    path = put(folder, *layers)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_ops_table": 2}))
    return path


def test_scalars_go_over_a_table_and_that_over_the_heuristics(folder):
    entries = {"w13_gemm": {"block_size_n": 32, "num_stages": 2}, "w2_shrink": {"split": 3}}
    path = put_moe(folder, layer_of(W13, moe=entries, w13_shrink={"split": 7}))
    plan, sources = choose(Op.MOE, W13._replace(rows=300), expand=Config(num_stages=5))
    assert (plan.main.block_size_n, plan.main.num_stages) == (32, 5)
    assert plan.shrink == ruled(Op.MOE, W13).shrink
    assert sources == {
        "shrink": ("rules", None, ""),
        "gemm": ("scalars", path, "layers[0].rows.512.moe.w13_gemm"),
    }
    for other in (W2, W13._replace(quantization="fp8")):
        assert choose(Op.MOE, other).plan == ruled(Op.MOE, other)
    table = read_table(path)
    write_table(path, table)
    assert read_table(path) == table


def test_a_step_keeps_to_one_block_of_scales(shipped):
    for target in (H200, H200._replace(has_tma=False)):
        plan, _ = choose(
            Op.MOE, W2._replace(quantization="fp8_block"), target, expand=Config(block_size_k=256)
        )
        assert plan.main.block_size_k == 128


@pytest.mark.parametrize("back_end", TRITON_BACK_ENDS)
def test_explain_lists_both_gemms_and_their_shrinks(back_end):
    with running_on(back_end) as device:
        given = make_experts(device) | {"adapters2": None}
        steps = lora_ops.explain(torch.ops.lora.moe, **op_arguments(given), shrink_num_warps=2)
        assert [(own["projection"], own["kernel"], own["source"]) for own in steps] == [
            ("w13", "shrink", "scalars"),
            ("w13", "gemm", "rules"),
            ("w2", "gemm", "rules"),
        ]
        assert steps[0]["tiles"]["num_warps"] == 2
    assert [own["kernel"] for own in lora_ops.explain(lora_ops.moe, **make_experts("cpu"))] == ["pytorch"]


@pytest.mark.parametrize("back_end", TRITON_BACK_ENDS)
@pytest.mark.parametrize(("height", "scales"), [(32, "block"), (64, "channel"), (128, None)])
def test_any_scalars_give_the_right_rows(back_end, height, scales):
    """One expert fills more than half of the tallest tile, and the other less."""
    with running_on(back_end) as device:
        slots, ids = [0, 1, -1, 2] * 10, [0, 0] * 35 + [1, 1] * 5
        # Among fewer units, one that FP8 rounds badly can take a row past the tolerance.
        given = make_experts(
            device, slots, 32, 64, 2, topk_ids=ids, scales=scales, rank=24, ranks=[24, 3, 17]
        )
        sizes = {"block_size_m": height, "block_size_n": 64, "block_size_k": 16, "group_size_m": 2}
        scalars = {f"{stage}_{name}": size for stage in ("shrink", "expand") for name, size in sizes.items()}
        assert_right(given, torch.ops.lora.moe(**op_arguments(given), **scalars))


def test_a_shipped_table_serves_it():
    for shape in (W13, W2, W13._replace(quantization="fp8_block")):
        _, sources = choose(Op.MOE, shape)
        assert {source.kind for source in sources.values()} == {"shipped"}
