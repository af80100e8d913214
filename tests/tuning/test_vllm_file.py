import re

import pytest

from lora_ops.core.configs import Config
from lora_ops.core.shapes import Op
from lora_ops.kernels.lora.shrink_then_expand import ShrinkThenExpand
from tests.tuning.tables import H200, QKV, W2, W13, choose, expand_alone, nested, put_vllm, ruled

LEAF = {"block_m": 32}


def around(sizes):
    """At each level, the given key between two wrong ones."""
    if not sizes:
        return LEAF
    wrong = nested([1] * len(sizes[1:]), LEAF)
    return {sizes[0] - 1: wrong, sizes[0]: around(sizes[1:]), sizes[0] + 1: wrong}


@pytest.mark.parametrize(
    ("kind", "op", "shape", "sizes"),
    [
        ("SHRINK", Op.ADD, QKV._replace(rows=5), [9, 3, 5, 4096, 16]),
        ("EXPAND_TRUE", Op.LINEAR, QKV._replace(rows=3000), [9, 3, 3000, 16, 4096]),
        ("EXPAND_FALSE", Op.EXPAND_WRITE, expand_alone(QKV), [9, 3, 16, 16, 4096]),
        ("FUSED_MOE_LORA_W13_SHRINK", Op.ADD, W13, [8, 2, 512, 16, 2048, 768]),
        ("FUSED_MOE_LORA_W13_EXPAND", Op.WRITE, W13, [8, 2, 512, 16, 2048]),
        ("FUSED_MOE_LORA_W2_SHRINK", Op.ADD, W2, [8, 1, 512, 16, 2048, 768]),
        ("FUSED_MOE_LORA_W2_EXPAND", Op.ADD, W2, [8, 1, 512, 16, 2048, 768]),
    ],
)
def test_each_file_and_its_nesting(folder, kind, op, shape, sizes):
    path, choice = put_vllm(folder, kind, around(sizes)), choose(op, shape)
    kernel = "shrink" if "SHRINK" in kind else "expand"
    assert choice.sources[kernel] == ("folder", path, ".".join(map(str, sizes)))
    assert getattr(choice.plan, kernel).block_size_m == 32
    assert choice.plan.strategy is ShrinkThenExpand


@pytest.mark.parametrize(("rows", "key"), [(1, 40), (49, 40), (50, 40), (51, 60), (9000, 60)])
def test_the_nearest_key_to_the_exact_rows(folder, rows, key):
    put_vllm(folder, "SHRINK", nested([1, 3], {own: nested([1, 1], LEAF) for own in (40, 60)}))
    assert choose(Op.ADD, QKV._replace(rows=rows)).sources["shrink"].key == f"1.3.{key}.1.1"


def test_what_a_file_does_not_cover_is_left_to_the_heuristics(folder):
    put_vllm(folder, "SHRINK", nested([1, 2, 1, 1, 1], LEAF))
    put_vllm(folder, "EXPAND_TRUE", {})
    put_vllm(folder, "EXPAND_FALSE", nested([1, 3, 1, 1, 1], LEAF))
    assert choose(Op.ADD, QKV).plan == ruled(Op.ADD, QKV)


def test_a_hyphen_in_the_name_of_the_gpu(folder):
    put_vllm(folder, "SXM4_SHRINK", nested([1, 3, 1, 1, 1], LEAF))
    assert choose(Op.ADD, QKV, H200._replace(name="NVIDIA H200-SXM4")).sources["shrink"].kind == "folder"


@pytest.mark.parametrize("spell", [str, str.upper, lambda key: key.replace("block", "block_size").upper()])
@pytest.mark.parametrize(("in_features", "split"), [(4096, 8), (600, 3)])
def test_values_become_the_nearest_that_we_can_launch(folder, spell, in_features, split):
    leaf = {
        "block_m": 256, "block_n": 8, "block_k": 256, "group_size_m": 8, "num_warps": 32, "num_stages": 0,
        "split_k": 64, "num_ctas": 1, "max_nreg": None,
    }  # fmt: skip
    for kind in ("SHRINK", "EXPAND_TRUE"):
        put_vllm(folder, kind, nested([1, 3, 1, 1, 1], {spell(key): value for key, value in leaf.items()}))
    plan = choose(Op.ADD, QKV._replace(in_features=in_features)).plan
    assert plan.shrink._replace(programs=0) == Config(128, 16, 256, 8, 16, 1, split)
    assert plan.expand[:7] == (128, 16, 256, 8, 16, 1, 1)


@pytest.mark.parametrize(
    ("levels", "complaint"),
    [
        ([], "the top level: Input should be an object"),
        ({"8": {}}, "8: Dictionary should have at least 1"),
        (nested([8, 1, 16], LEAF), "8.1.16.block_m: String should match"),
        (nested([8, 1, 16, 2, 3, 4], LEAF), "8.1.16.2.3 must be a config"),
        (nested([8, 1, 16, 2, 3], {"block_m": "32"}), "8.1.16.2.3.block_m: Input should be a valid integer"),
        (nested([8, 1, 16, 2, 3], {"block_k": 48}), "8.1.16.2.3.block_k must be a power of two"),
        (nested([8, 1, 16, 2, 3], {**LEAF, "BLOCK_SIZE_M": 16}), "8.1.16.2.3.BLOCK_SIZE_M is given twice"),
    ],
)
def test_an_error_names_the_file_and_the_key(folder, levels, complaint):
    path = put_vllm(folder, "SHRINK", levels)
    with pytest.raises(ValueError, match=re.escape(f"{path}: {complaint}")):
        choose(Op.ADD, QKV)
