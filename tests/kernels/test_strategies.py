"""The kernels under configs that the heuristics would not give these small shapes."""

import functools
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fake_impls import layout
from lora_ops.core.configs import Config
from lora_ops.kernels.gemm.splitk import SplitKLinear
from lora_ops.kernels.lora.fused_shrink_expand import FusedShrinkExpand
from lora_ops.kernels.lora.shrink_then_expand import ShrinkThenExpand
from lora_ops.kernels.strategy import Plan
from lora_ops.tuning import lookup
from tests.support.back_ends import patched, prepare_on_triton, running_on, settings_of
from tests.support.layers import EXPERT_KINDS, JOINT_CALLS, KINDS, cycle, make_layer
from tests.support.oracle import assert_right

triton = pytest.importorskip("triton")

SCALARS = {
    "block_size_m": 32,
    "block_size_n": 64,
    "block_size_k": 128,
    "group_size_m": 3,
    "num_warps": 2,
    "num_stages": 5,
}


def tiles(splits, widths=(32, 16, 64)):
    return st.builds(
        Config,
        block_size_m=st.sampled_from([16, 32, 64, 128]),
        block_size_n=st.sampled_from(widths),
        block_size_k=st.sampled_from([64, 16, 32]),
        group_size_m=st.sampled_from([1, 2, 5]),
        num_warps=st.sampled_from([4, 2, 8]),
        num_stages=st.integers(1, 3),
        split=st.sampled_from(splits),
        programs=st.just(1),
        registers=st.sampled_from([0, 168]),
    )


def plan_of(strategy, shrink, expand, main):
    tallest = max(strategy.values["block_size_m"])
    return Plan(strategy, shrink, expand, main._replace(block_size_m=min(main.block_size_m, tallest)))


@pytest.mark.parametrize("strategy", [ShrinkThenExpand, FusedShrinkExpand, SplitKLinear])
@settings(max_examples=settings().max_examples // 2)
@given(shrink=tiles([1, 2, 3]), expand=tiles([1]), main=tiles([1, 2, 3], widths=[64, 128]))
def test_any_plan(device, strategy, shrink, expand, main):
    """More tiles than programs, ragged in every dimension, and some partials with no step of K."""
    slots = [*range(-1, 11), *cycle(17, 4)]
    layer = make_layer(device, slots, 88, [40, 8], 24, 11, ranks=cycle(11, 24, 0, 5, 17), biased=True)
    with patched(lookup, "plan", return_value=plan_of(strategy, shrink, expand, main)):
        assert_right(layer, "linear")


@pytest.mark.parametrize("strategy", [ShrinkThenExpand, FusedShrinkExpand])
@settings(max_examples=settings().max_examples // 2)
@given(
    shrink=tiles([1, 2, 3]),
    expand=tiles([1]),
    main=tiles([1, 2, 3]),
    projection=st.sampled_from(["w13", "w2"]),
    call=st.sampled_from(JOINT_CALLS),
)
def test_any_plan_with_experts(device, strategy, shrink, expand, main, projection, call):
    layer = crowded_layer(device, projection)
    with patched(lookup, "plan", return_value=plan_of(strategy, shrink, expand, main)):
        assert_right(layer, call)


def crowded_layer(device, projection):
    """More tiles than programs, a group that fills several, and pairs with no slot, rank or expert."""
    slots = [*range(-1, 5), *cycle(18, 3)]
    topk_ids = [*([t % 3, (t + 1) % 3] for t in range(6)), *([1, t % 4 - 1] for t in range(18))]
    return make_layer(
        device, slots, 88, [40, 8], 24, 5, ranks=[24, 0, 5, 17, 9],
        projection=projection, num_experts=3, topk_ids=topk_ids, weighted=torch.float32,
    )  # fmt: skip


@pytest.fixture
def launches(device):
    """The keyword arguments of each launch, by the kernel's name."""
    seen, run = {}, triton.JITFunction.run

    def record(kernel, *args, **kwargs):
        seen[kernel.__name__] = settings_of(args, kwargs)
        return run(kernel, *args, **kwargs)

    with mock.patch.object(triton.JITFunction, "run", record):
        yield seen


@pytest.mark.parametrize("stage", ["shrink", "expand"])
@pytest.mark.parametrize(("name", "value"), SCALARS.items())
def test_each_scalar_reaches_its_own_launch(device, launches, stage, name, value):
    layer, other = make_layer(device, inputs=32, widths=[16]), {"shrink": "expand", "expand": "shrink"}[stage]
    for call in ("linear", "add_lora", stage):
        launches.clear()
        assert_right(layer, call, layer.run(call, **{f"{stage}_{name}": value}))
        assert "splitk_linear_kernel" not in launches
        assert launches[f"{stage}_kernel"][name] == value
        assert call == stage or launches[f"{other}_kernel"][name] != value


@pytest.mark.parametrize(("projection", "call"), [("w13", "add_lora"), ("w2", "write")])
def test_all_twelve_scalars_reach_their_own_launch_parameters(device, launches, projection, call):
    """No value is given for two parameters that could be confused, so the tile heights differ too."""
    chosen = {"shrink": SCALARS, "expand": dict(zip(SCALARS, (64, 32, 16, 7, 8, 2), strict=True))}
    scalars = {f"{stage}_{name}": value for stage, fields in chosen.items() for name, value in fields.items()}
    layer = crowded_layer(device, projection)
    assert_right(layer, call, layer.run(call, **scalars))
    for stage, fields in chosen.items():
        assert {name: launches[f"{stage}_kernel"][name] for name in fields} == fields


@pytest.mark.parametrize("stage", ["shrink", "expand"])
@pytest.mark.parametrize(("name", "value"), SCALARS.items())
@pytest.mark.parametrize("tokens", [1, 4096])
def test_one_scalar_selects_the_plain_launches_for_experts(stage, name, value, tokens):
    """At a real layer's size, where the heuristics may prefer the fused kernel. Nothing is launched."""
    empty, seen = functools.partial(torch.empty, dtype=torch.bfloat16, device="meta"), {}
    y, x = empty(tokens, 8, 1536), empty(tokens, 2048)
    a, b = [empty(8, 128, 16, 2048)] * 2, [empty(8, 128, 768, 16)] * 2
    routing = empty(layout.moe_shape(tokens, 8, 8), dtype=torch.int32)

    def record(kernel, *args, **kwargs):
        seen[kernel.__name__] = settings_of(args, kwargs)

    with running_on("interpreter"), mock.patch.object(triton.JITFunction, "run", record):
        prepare_on_triton("fused_moe_lora", y, x, a, b, routing, **{f"{stage}_{name}": value})
    assert list(seen) == ["shrink_kernel", "expand_kernel"]
    assert seen[f"{stage}_kernel"][name] == value


@pytest.mark.parametrize("call", JOINT_CALLS)
@pytest.mark.parametrize(("first", "is_fused"), [(0, False), (479, False), (480, True)])
def test_the_fused_kernel_gives_way_to_two_launches_when_y_overlaps_x(
    device, launches, call, first, is_fused
):
    """y starts on x, on x's last element, or right behind it."""
    layer = make_layer(device, **KINDS["fused"])
    memory = torch.cat([layer.x.flatten(), layer.y.flatten()])
    x, y = memory[:480].view_as(layer.x), memory[first : first + 480].view_as(layer.y)
    before = layer.replace(y=y.clone())
    layer.replace(x=x).run_onto(y, call, layer.routing)
    assert_right(before, call, y)
    assert ("fused_shrink_expand_kernel" in launches) == is_fused


@pytest.mark.gpu
def test_tiles_that_do_not_fit_are_refused_by_name():
    layer = make_layer("cuda", inputs=8192)
    with pytest.raises(ValueError, match=r"shrink_block_size_k=512, shrink_num_stages=8 do not fit"):
        layer.run("add_lora", shrink_block_size_m=32, shrink_block_size_k=512, shrink_num_stages=8)


@pytest.mark.parametrize("kind", EXPERT_KINDS)
def test_slots_that_no_pair_uses_change_no_launch(device, kind):
    run, grids = triton.JITFunction.run, []

    def record(kernel, *args, grid, **kwargs):
        grids[-1] += [(kernel.__name__, grid)] * kwargs["warmup"]
        return run(kernel, *args, grid=grid, **kwargs)

    for num_slots in (8, 64):
        grids.append([])
        with patched(triton.JITFunction, "run", record):
            assert_right(make_layer(device, num_slots=num_slots, **KINDS[kind]), "add_lora")
    assert set(grids[0]) == set(grids[1]) != set()  # a new kernel is asked for twice
