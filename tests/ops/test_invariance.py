"""With the mode on, a row's bits depend on its input and its adapter alone."""

import functools
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lora_ops
from tests.ops.test_blends import blended
from tests.support import training
from tests.support.back_ends import batch_invariance, needs_triton, patched, running_on
from tests.support.layers import CALLS, cycle, in_fp8, make_layer, relaid
from tests.support.oracle import assert_right, assert_right_in_fp8, assert_same_bits

# Each side of every size at which a strategy or a config changes, with the mode off or on.
SIZES = [
    1,
    2,
    *(rows + more for rows in (16, 32, 64, 128, 256, 512, 1024, 2048, 4096) for more in (0, 1)),
    8193,
]


@pytest.fixture(autouse=True)
def mode():
    with batch_invariance():
        yield


@pytest.fixture(params=["one plan", "Hopper's plans"])
def interpreted(request):
    from lora_ops.kernels import device
    from tests.support.interpreter import TARGET

    target = TARGET._replace(has_wgmma=request.param != "one plan")
    with running_on("interpreter"), patched(device, "target_of", return_value=target):
        yield


def part(layer, index):
    rows = {
        name: own[index]
        for name in ("slots", "weights", "x", "y")
        if (own := getattr(layer, name)) is not None
    }
    return layer.replace(hidden=layer.hidden[:, index], **rows)


def renumbered(layer):
    """The adapters in reverse order, behind as many others."""
    a, b, *by_slot = layer.adapters

    def moved(stack):
        return None if stack is None else torch.cat([stack, stack.flip(0)])

    adapters = lora_ops.Adapters(list(map(moved, a)), list(map(moved, b)), *map(moved, by_slot))
    is_slot = (layer.slots >= 0) & (layer.slots < len(a[0]))
    return layer.replace(adapters=adapters, slots=torch.where(is_slot, 2 * len(a[0]) - 1 - layer.slots, -1))


def trained(layer, call):
    x = layer.x.clone().requires_grad_()
    if call == "linear":
        return layer.replace(x=x).run(call).detach()
    return lora_ops.with_lora(lambda _: layer.y.clone(), x, layer.adapters, layer.routing).detach()


@needs_triton
@pytest.mark.parametrize("call", CALLS)
def test_a_row_alone_and_among_others(interpreted, call):
    layer = make_layer("cpu", cycle(70, 0, 1, 2, -1), 1304, rank=24, ranks=[24, 5, 16], biased=True)
    assert_right(part(layer, slice(5)), call)
    whole = layer.run(call)
    assert_same_bits(part(layer, [68]).run(call), whole[68:69])
    assert_same_bits(renumbered(part(layer, slice(3, 20))).run(call), whole[3:20])
    if call in ("linear", "add_lora"):
        assert_same_bits(trained(part(layer, slice(5)), call), whole[:5])


@needs_triton
def test_a_blend_in_any_strides(interpreted):
    layer = blended("cpu", 17, inputs=136, biased=True)
    assert_right(layer, "linear")
    few = renumbered(part(layer, slice(7)))
    assert_same_bits(few.replace(x=relaid(few.x, "unaligned")).run("linear"), layer.run("linear")[:7])


@needs_triton
def test_fp8_and_float32_are_right(interpreted):
    assert_right_in_fp8(in_fp8(make_layer("cpu", inputs=144, biased=True), "channel"))
    assert_right(make_layer("cpu", dtype=torch.float32, biased=True), "linear")


@needs_triton
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_with_lora_keeps_its_gradients(backend):
    layer, found = make_layer("cpu", dtype=torch.float32), []

    def call(x):
        return lora_ops.with_lora(lambda x: x @ layer.weight.T, x, layer.adapters, layer.routing)

    with running_on("interpreter"):
        for is_on in (True, False):
            lora_ops.set_batch_invariant(is_on)
            x = layer.x.clone().requires_grad_()
            y = (torch.compile(call, backend=backend, fullgraph=True) if backend != "eager" else call)(x)
            found.append([y, *torch.autograd.grad(y, x, layer.y)])
    torch.testing.assert_close(*found)


@needs_triton
def test_gradients(interpreted):
    training.assert_right_gradients(make_layer("cpu", widths=[16], biased=True), "linear")


@needs_triton
def test_scalars_and_dropout_are_refused():
    layer = make_layer("cpu")
    with running_on("interpreter"):
        with pytest.raises(ValueError, match=r"batch invariance .* shrink_block_size_k=32"):
            layer.run("linear", shrink_block_size_k=32)
        with pytest.raises(ValueError, match=r"batch invariance .* dropout"):
            lora_ops.linear(layer.x, layer.weight, layer.adapters, layer.routing, dropout=torch.zeros(3))


@pytest.mark.parametrize("call", CALLS)
def test_the_pytorch_back_end_refuses(call):
    with pytest.raises(NotImplementedError, match=r"batch invariance .* PyTorch back end.* cpu"):
        make_layer("cpu").run(call)


def test_explain_refuses_what_the_call_would():
    layer = make_layer("cpu")
    with pytest.raises(NotImplementedError, match=r"batch invariance .* PyTorch back end"):
        lora_ops.explain(lora_ops.linear, layer.x, layer.weight, layer.adapters, layer.routing)


def test_the_switch_takes_only_a_bool():
    with pytest.raises(TypeError, match="enabled must be a bool, got str"):
        lora_ops.set_batch_invariant("0")


@pytest.mark.parametrize(
    ("value", "message"), [("1", "cannot be kept"), ("yes", "must be 0 or 1, got 'yes'")]
)
def test_the_variable_sets_the_default(value, message):
    program = "from tests.support.layers import make_layer; make_layer('cpu').run('linear')"
    environment = os.environ | {"LORA_OPS_BATCH_INVARIANT": value}
    ran = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert message in ran.stderr


def real_layer(kind):
    make = functools.partial(make_layer, "cuda", inputs=2048, widths=[2048, 512], num_slots=4, biased=True)
    slots = cycle(SIZES[-1], 0, 1, 2, -1, 3, 3, 0)
    if kind == "blend":
        return blended("cuda", SIZES[-1], inputs=2048, widths=[2048, 512])
    if kind in ("channel", "block"):
        return in_fp8(make(slots), kind)
    options = {
        "bfloat16": {"ranks": [16, 5, 0, 9]},
        "float16 of rank 64": {"dtype": torch.float16, "rank": 64, "ranks": [64, 5, 40, 16], "biased": False},
        "float32": {"dtype": torch.float32},
        "odd sizes": {"inputs": 1001, "widths": [333]},
    }
    return make(slots, **options[kind])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "call"),
    [(kind, "linear") for kind in ("channel", "block", "odd sizes")]
    + [
        (kind, call)
        for kind in ("bfloat16", "float16 of rank 64", "float32", "blend")
        for call in ("linear", "add_lora")
    ],
)
def test_any_rows_at_every_size(kind, call):
    layer = real_layer(kind)
    layer.x[3], layer.weight[5] = 0, (-layer.weight[5].float().abs()).to(layer.weight.dtype)  # a sum of -0
    whole = layer.run(call)

    @settings(max_examples=3, deadline=None)
    @given(seed=st.integers(0, 1 << 30))
    def check(seed):
        order = torch.randperm(SIZES[-1], generator=torch.Generator().manual_seed(seed)).cuda()
        for rows in SIZES:
            index = order[:rows] if seed else order.sort().values[:rows]
            assert_same_bits(part(layer, index).run(call), whole[index])

    check()
    assert_same_bits(renumbered(layer).run(call), whole)
    assert_same_bits(trained(layer, call), whole)
    few = part(layer, slice(9))
    assert_same_bits(trained(few, call), whole[:9])
    assert_same_bits(few.replace(x=relaid(few.x, "unaligned")).run(call), whole[:9])
    assert_right_in_fp8(few) if layer.weight_scale is not None else assert_right(few, call)
