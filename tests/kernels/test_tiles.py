"""The kernels under tiles that the rules would not give these small shapes."""

from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lora_ops.tuning import rules
from lora_ops.tuning.tiles import Method, Plan, Tiles
from tests.support.layers import cycle, make_layer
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
        Tiles,
        block_size_m=st.sampled_from([16, 32, 64, 128]),
        block_size_n=st.sampled_from(widths),
        block_size_k=st.sampled_from([64, 16, 32]),
        group_size_m=st.sampled_from([1, 2, 5]),
        num_warps=st.sampled_from([4, 2, 8]),
        num_stages=st.integers(1, 3),
        split=st.sampled_from(splits),
        programs=st.just(1),
    )


@pytest.mark.parametrize("method", Method, ids=lambda method: method.name)
@settings(max_examples=settings().max_examples // 2)
@given(shrink=tiles([1, 2, 3]), expand=tiles([1]), base=tiles([1, 2, 3], widths=[64, 128]))
def test_any_plan(device, method, shrink, expand, base):
    """More tiles than lanes, ragged in every dimension, and some planes with no step of K."""
    slots = [*range(-1, 11), *cycle(17, 4)]
    layer = make_layer(device, slots, 88, [40, 8], 24, 11, ranks=cycle(11, 24, 0, 5, 17), biased=True)
    with mock.patch.object(rules, "linear_plan", lambda *_: Plan(method, shrink, expand, base)):
        assert_right(layer, "linear")


@pytest.fixture
def launches(device):
    """The keyword arguments of each launch, by the kernel's name."""
    seen, run = {}, triton.JITFunction.run

    def record(kernel, *args, **kwargs):
        seen[kernel.__name__] = {name.lower(): value for name, value in kwargs.items()}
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
        assert "project_kernel" not in launches
        assert launches[f"{stage}_kernel"][name] == value
        assert call == stage or launches[f"{other}_kernel"][name] != value


@pytest.mark.gpu
def test_tiles_that_do_not_fit_are_refused_by_name():
    layer = make_layer("cuda", inputs=8192)
    with pytest.raises(ValueError, match=r"shrink_block_size_k=512, shrink_num_stages=8 do not fit"):
        layer.run("add_lora", shrink_block_size_m=32, shrink_block_size_k=512, shrink_num_stages=8)
