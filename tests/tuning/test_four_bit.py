"""The plans, tables and search of 4-bit layers."""

import itertools

import pytest
import torch

pytest.importorskip("triton")

from lora_ops.core.shapes import Op, Shape
from lora_ops.kernels.gemm.packed.strategy import PackedLinear
from lora_ops.kernels.gemm.splitk import SplitKLinear
from lora_ops.tuning import lookup
from lora_ops.tuning.search import candidates
from lora_ops.tuning.search.expert_trial import trial_of
from lora_ops.tuning.search.fill import problems_of
from lora_ops.tuning.search.trial import Problem
from lora_ops.tuning.table_file import Table, read_table, write_table
from tests.support.back_ends import running_on
from tests.tuning.tables import H200

HOPPER = H200._replace(has_wgmma=True, has_async_copy=True)
DOWN = Shape(16, 2880, (4096,), 16, 2, quantization="fp4")
W13 = Shape(16, 2048, (768, 768), 16, 2, 8, 128, quantization="int4")


def test_each_size_has_its_gemm():
    strategies = [
        lookup.default_plan(Op.LINEAR, DOWN._replace(rows=n), HOPPER).strategy for n in (16, 256, 4096)
    ]
    assert strategies[:2] == [SplitKLinear, PackedLinear]
    assert not strategies[2].has_base_gemm


def test_a_table_keeps_their_plans(tmp_path):
    problems = [(Op.LINEAR, DOWN), (Op.LINEAR, DOWN._replace(rows=256)), (Op.MOE, W13)]
    table = Table(HOPPER.name, {problem: lookup.default_plan(*problem, HOPPER) for problem in problems})
    write_table(path := tmp_path / "NVIDIA_H200.json", table)
    assert read_table(path) == table
    path.write_text(path.read_text().replace('"fp4"', '"fp8"'))
    with pytest.raises(ValueError, match=r"linear\.packed needs a 4-bit quantization"):
        read_table(path)


def test_the_search_keeps_to_whole_steps_of_the_layout():
    for rows, in_features in itertools.product((16, 256), (2880, 256)):
        problem = Problem(Op.LINEAR, DOWN._replace(rows=rows, in_features=in_features))
        seeds = [seed for seed in candidates.seeds(problem, HOPPER) if seed.strategy.has_base_gemm]
        steps = [plan for seed in seeds for plan in candidates.neighbours(seed, problem.shape, HOPPER)]
        sound = [plan for plan in steps if candidates.is_sound(plan, problem.shape, HOPPER)]
        assert sound
        for strategy, _, _, config in sound:
            if strategy is PackedLinear:
                assert config.split <= -(-in_features // 128)
            else:
                assert config.block_size_k == 128 or in_features == 256


def test_experts_that_are_unpacked_first_are_tuned_as_plain_ones():
    problems = problems_of([W13, W13._replace(rows=8192)], HOPPER)
    assert [shape.quantization for op, shape in problems if op is Op.MOE] == ["int4", ""]


@pytest.mark.parametrize(
    "problem",
    [
        Problem(Op.LINEAR, Shape(16, 128, (32,), 16, 2, quantization="nf4")),
        Problem(Op.MOE, Shape(2, 128, (16, 16), 16, 2, 1, 2, quantization="fp4")),
    ],
)
def test_a_trial_checks_a_plan(problem):
    from tests.support.interpreter import TARGET

    with running_on("interpreter") as device:
        assert trial_of(problem, torch.bfloat16, device).is_right(lookup.default_plan(*problem, TARGET))
