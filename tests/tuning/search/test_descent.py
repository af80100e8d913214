"""The search over made-up times, and the real trials and compilers that it is given."""

import math
from concurrent.futures import Future
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("triton")

from lora_ops.core.shapes import Op, Shape
from lora_ops.kernels import device as kernel_device
from lora_ops.kernels.lora import heuristics, shrink_then_expand
from lora_ops.kernels.lora.shrink_then_expand import ShrinkThenExpand
from lora_ops.kernels.strategy import Plan
from lora_ops.tuning import lookup
from lora_ops.tuning.search import candidates
from lora_ops.tuning.search.compilers import compilers
from lora_ops.tuning.search.descent import search
from lora_ops.tuning.search.expert_trial import trial_of
from lora_ops.tuning.search.trial import Problem, Trial
from lora_ops.tuning.table_file import Table, read_table, write_table
from tests.support.ahead_of_time import GPUS
from tests.support.back_ends import TRITON_BACK_ENDS, running_on

GPU, TARGET = GPUS["sm90"]
PROBLEM = Problem(Op.ADD, Shape(64, 4096, (4096,), 16, 2))
RULED = candidates.seeds(PROBLEM, TARGET)[0]


def answered(value):
    future = Future()
    (future.set_exception if isinstance(value, Exception) else future.set_result)(value)
    return future


def distance(plan):
    """Least at two steps from the heuristics in one field and one step in another."""
    depth = math.log2(plan.shrink.block_size_k * 4 / RULED.shrink.block_size_k)
    return 10 + abs(depth) + abs(math.log2(plan.expand.block_size_n / 2 / RULED.expand.block_size_n))


def searched(problems=(PROBLEM,), cost=distance, is_right=lambda _: True, fits=lambda _: True):
    trial = SimpleNamespace(is_right=is_right, times=lambda plans: {plan: cost(plan) for plan in plans})
    return list(search(problems, TARGET, lambda _: trial, lambda _, plan: answered(fits(plan))))


def test_descends_in_several_fields():
    (result,) = searched()
    assert (distance(result.plan), result.time, result.default_time) == (10, 10, 13)


def test_noise_does_not_displace_the_heuristics():
    (result,) = searched(cost=lambda plan: 100 if plan == RULED else 99.5)
    assert result.plan == RULED


def is_narrow(plan):
    return plan.expand.block_size_n <= RULED.expand.block_size_n


def test_a_plan_that_does_not_fit_is_left_out():
    assert is_narrow(searched(fits=is_narrow)[0].plan)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"is_right": is_narrow}, "gives wrong rows"),
        ({"fits": lambda plan: is_narrow(plan) or RuntimeError("out of registers")}, "out of registers"),
    ],
)
def test_a_faulty_plan_is_left_out_with_a_warning(fault, message):
    with pytest.warns(UserWarning, match=message):
        assert is_narrow(searched(**fault)[0].plan)


def test_a_fault_in_one_problem_spares_the_others():
    problems = [Problem(Op.ADD, PROBLEM.shape._replace(rows=rows)) for rows in (16, 32, 64)]

    def trial_of(problem):
        if problem.shape.rows == 16:
            raise torch.OutOfMemoryError("out of memory")
        return SimpleNamespace(
            is_right=lambda _: problem == PROBLEM, times=lambda plans: dict.fromkeys(plans, 1)
        )

    short, wrong, fine = search(problems, TARGET, trial_of, lambda *_: answered(True))
    assert short == (problems[0], "out of memory")
    assert wrong.reason.endswith("gives wrong rows")
    assert fine.plan == RULED


@given(
    layer=st.builds(
        dict,
        in_features=st.sampled_from([4096, 8, 768, 28672]),
        out_features=st.sampled_from([(4096,), (8,), (4096, 1024, 1024)]),
        rank=st.sampled_from([16, 1, 24, 128, 512]),
        itemsize=st.sampled_from([2, 4]),
    ),
    experts=st.sampled_from([{}, {"top_k": 8, "experts": 128}, {"top_k": 2, "experts": 8, "is_w2": True}]),
    seed=st.integers(0, 1000),
)
def test_any_outcome_can_be_stored_and_keeps_scratch_small(tmp_path, layer, experts, seed):
    shapes = [Shape(1 << power, **layer, **experts).rounded() for power in range(4, 14)]
    problems = [Problem(Op.ADD, own) for own in shapes]
    if not experts and layer["itemsize"] == 2:
        problems += [Problem(Op.LINEAR, own) for own in shapes[:5]]
    if experts:
        problems += [
            Problem(Op.MOE, own._replace(quantization="fp8_block" * (seed % 2))) for own in shapes[::4]
        ]
    results = searched(problems, cost=lambda plan: 1 + hash((seed, plan[1:])) % 100)
    table = Table("sm90", {result.problem: result.plan for result in results})
    write_table(tmp_path / "table.json", table)
    assert read_table(tmp_path / "table.json") == table
    assert table.plans.keys() == set(problems)
    assert all(
        plan.shrink.split <= heuristics.most_partials(own)
        for (op, own), plan in table.plans.items()
        if op is not Op.MOE
    )


@pytest.mark.parametrize("back_end", TRITON_BACK_ENDS)
@pytest.mark.parametrize(
    "problem",
    [
        Problem(Op.LINEAR, Shape(16, 32, (16,), 16, 2)),
        Problem(Op.ADD, Shape(4, 32, (16,), 16, 2, top_k=2, experts=2, is_w2=True)),
    ],
    ids=["linear", "w2"],
)
def test_a_trial_notices_one_wrong_row(back_end, problem):
    with running_on(back_end) as device:
        target = kernel_device.target_of(torch.empty(0, device=device).device)
        trial = Trial(problem, torch.bfloat16, device)
        plan, launch = (
            ShrinkThenExpand.completed(Plan(ShrinkThenExpand), problem.shape, target),
            shrink_then_expand.prepare_expand,
        )
        assert trial.is_right(plan)

        def spoiling(builder, y, *args, **kwargs):
            launch(builder, y, *args, **kwargs)
            builder.call(lambda y: y[y.norm(dim=1).argmax()].mul_(0.9), y)

        with mock.patch.object(shrink_then_expand, "prepare_expand", spoiling):
            assert not trial.is_right(plan)


@pytest.mark.parametrize("back_end", TRITON_BACK_ENDS)
@pytest.mark.parametrize(("widths", "is_w2"), [((16, 16), False), ((32,), True)], ids=["w13", "w2"])
def test_a_trial_of_moe_tells_right_from_wrong(back_end, widths, is_w2):
    problem = Problem(Op.MOE, Shape(4, 32, widths, 16, 2, 2, 2, is_w2, "fp8" if is_w2 else ""))
    with running_on(back_end) as device:
        target = kernel_device.target_of(torch.empty(0, device=device).device)
        trial, plan = trial_of(problem, torch.bfloat16, device), lookup.default_plan(*problem, target)
        assert trial.is_right(plan)
        with mock.patch("lora_ops.kernels.experts.layer.prepare_shrink", return_value=None):
            assert not trial.is_right(plan)


def test_a_trial_times_each_plan_without_its_stand_in_for_the_base(monkeypatch):
    problem = Problem(Op.ADD, Shape(16, 32, (16,), 16, 2))
    plan = ShrinkThenExpand.completed(Plan(ShrinkThenExpand), problem.shape, TARGET)
    monkeypatch.setattr("lora_ops.tuning.search.trial.capture", lambda step, _: step())
    monkeypatch.setattr(
        "lora_ops.tuning.search.trial.replay_times", lambda *_, rounds: {str(plan): 50, "None": 10}
    )
    with mock.patch("lora_ops.tuning.search.trial.launch_once") as launch:
        assert Trial(problem, torch.bfloat16, "cpu").times([plan]) == {plan: 10}
    assert launch.call_count == 4


def test_other_processes_compile_and_say_what_fits():
    greedy = RULED._replace(shrink=RULED.shrink._replace(block_size_k=512, num_stages=12))
    with compilers(torch.bfloat16, GPU, TARGET) as pool:
        answers = [pool.fits(PROBLEM, plan) for plan in (RULED, greedy)]
        assert [answer.result() for answer in answers] == [True, False]
        assert pool.fits(Problem(Op.ADD, PROBLEM.shape._replace(rows=128)), RULED) is answers[0]
