"""Strengths, and several adapters on a row."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lora_ops
from lora_ops import reference
from tests.ops.test_dropout import check as check_dropout
from tests.support import training
from tests.support.back_ends import DEVICES
from tests.support.layers import (
    CALLS,
    EXPERT_CALLS,
    LAYOUTS,
    cycle,
    expert_options,
    in_fp8,
    layer_options,
    make_layer,
    with_layouts,
)
from tests.support.oracle import assert_right, assert_right_in_fp8, assert_same_bits

# A slot that repeats, a first place that is empty, none at all, a weight of 0, and a slot of rank 0.
SLOTS = [[0, 2, 0], [-1, 3, 2], [-1, 9, -1], [2, 0, -1], [1, -1, 3], [1, 1, -1], [3, 2, 0]]
WEIGHTS = [[0.5, -1, 2], [1, 0.25, 1], [1, 1, 1], [0, 1.5, 7], [1, 1, -3], [1, 2, 3], [0, 0, 0]]
LAYER = {"num_slots": 4, "ranks": [16, 0, 5, 9]}


def blended(device, rows=7, **options):
    return make_layer(device, cycle(rows, *SLOTS), strengths=cycle(rows, *WEIGHTS), **LAYER | options)


@st.composite
def with_blends(draw, layers):
    options = draw(layers)
    rows, size = min(len(options["slots"]), 20), draw(st.sampled_from([2, 0, 1, 3, 8]))
    slots = cycle(rows * (size or 1), *options["slots"][:11])
    weights = cycle(len(slots), 0.75, *draw(st.lists(st.sampled_from([1, 0, -0.5, 3]), max_size=4)))
    shape = (rows, size) if size else (rows,)
    return options | {
        "slots": torch.tensor(slots).view(shape).tolist(),
        "strengths": None if size and draw(st.booleans()) else torch.tensor(weights).view(shape).tolist(),
        "inputs": min(options["inputs"], 64),
    }


@settings(max_examples=settings().max_examples // 2)
@given(options=with_blends(layer_options()), data=st.data())
def test_any_dense_layer(device, options, data):
    layer = with_layouts(make_layer(device, **options), lambda: data.draw(st.sampled_from(LAYOUTS)))
    for call in data.draw(st.permutations(CALLS))[:2]:
        assert_right(layer, call)


@settings(max_examples=settings().max_examples // 3)
@given(options=with_blends(expert_options("plain")), call=st.sampled_from(EXPERT_CALLS))
def test_any_layer_with_experts(device, options, call):
    assert_right(make_layer(device, **options | {"strategy": None}), call)


@pytest.mark.parametrize("call", CALLS)
def test_each_kind_of_row(device, call):
    assert_right(blended(device, biased=True), call)


def test_a_strength_in_the_fused_kernel(device):
    options = {"projection": "w2", "strategy": "FusedShrinkExpand", "weighted": torch.float32}
    assert_right(make_layer(device, strengths=[0.5, 1, -2, 0, 1], **options), "add_lora")


def test_an_fp8_weight(device):
    assert_right_in_fp8(in_fp8(blended(device, inputs=144), "block"))


def test_an_embedding(device):
    layer = blended(device)
    token_ids = training.token_ids_of(layer)
    expected = reference.shrink_embedding(token_ids, layer.adapters, layer.slots, layer.weights)
    torch.testing.assert_close(
        lora_ops.shrink_embedding(token_ids, layer.adapters, layer.routing), expected.float()
    )


@pytest.mark.parametrize("call", ["linear", "add_lora"])
def test_a_row_reads_only_the_adapters_that_it_weighs(device, call):
    layer = blended(device, 14)
    clean, idle = layer.run(call), layer.replace(slots=torch.full_like(layer.slots, -1)).run(call)
    for a, b in zip(*layer.adapters[:2], strict=True):
        a[1:3], b[1:3], a[3, 9:], b[3, :, 9:] = [torch.nan] * 4
    layer.weights[layer.slots < 0] = torch.nan
    y, is_spoilt = layer.run(call), ((layer.slots == 2) & (layer.weights != 0)).any(1)
    assert y[is_spoilt].isnan().all()
    assert_same_bits(y[~is_spoilt], clean[~is_spoilt])
    assert_same_bits(y[~layer.has_adapter()], idle[~layer.has_adapter()])


def test_a_row_has_the_same_bits_in_any_order(device):
    layer, order = blended(device, 20), torch.arange(20, device=device) * 3 % 20
    moved = layer.replace(x=layer.x[order], slots=layer.slots[order], weights=layer.weights[order])
    assert_same_bits(moved.run("linear"), layer.run("linear")[order])


@pytest.mark.parametrize("call", training.CALLS)
def test_gradients(device, call):
    training.assert_right_gradients(blended(device, widths=[16], biased=True), call)


@pytest.mark.parametrize("call", ["linear", "expand"])
def test_gradients_with_one_adapter_on_a_row(device, call):
    training.assert_right_gradients(make_layer(device, widths=[16], strengths=[0.5, 1, -2, 0, 1]), call)


@pytest.mark.parametrize(("call", "projection"), [("shrink", "w13"), ("shrink", "w2"), ("expand", "w2")])
def test_gradients_with_experts(device, call, projection):
    training.assert_right_gradients(blended(device, widths=[16], projection=projection, num_experts=2), call)


def test_a_strength_with_dropout(device):
    check_dropout(
        make_layer(device, widths=[16], dtype=torch.float32, strengths=[0.5, 1, -2, 0, 1]), "linear"
    )


def test_each_adapter_of_a_blend_has_its_own_mask(device):
    """As if it had a row of its own."""
    layer, found = blended(device, widths=[16], dtype=torch.float32), []
    dropout, (rows, size) = torch.full((4,), 0.5, device=device), layer.slots.shape
    apart = lora_ops.route(layer.slots.flatten(), 4, layer.weights.flatten())
    for copies, routing in ((1, layer.routing), (size, apart)):
        torch.manual_seed(0)
        x, a = layer.x.clone().requires_grad_(), layer.adapters.a[0].clone().requires_grad_()
        adapters = layer.adapters._replace(a=[a])
        y = lora_ops.linear(
            x.repeat_interleave(copies, 0), 0 * layer.weight, adapters, routing, dropout=dropout
        )
        y = y.view(rows, copies, -1).sum(1)
        found.append([y, *torch.autograd.grad(y, [x, a], layer.y)])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [(), (2,)])
def test_no_rows(device, size):
    layer, slots = make_layer(device, []), torch.zeros(0, *size, dtype=torch.int64, device=device)
    routing = lora_ops.route(slots, 3, slots.float())
    assert lora_ops.linear(layer.x, layer.weight, layer.adapters, routing).shape == (0, 48)
    assert lora_ops.shrink(layer.x, layer.adapters, routing).shape == (2, 0, *size, 16)


@pytest.mark.parametrize("device", DEVICES)
def test_new_weights_and_sizes_do_not_recompile(device):
    def call(x, slots, weights):
        routing = lora_ops.route(slots, 4, weights)
        hidden = lora_ops.shrink(x, layer.adapters, routing)
        y = lora_ops.linear(x, layer.weight, layer.adapters, routing)
        return y + lora_ops.expand(hidden, layer.adapters, routing)

    layer, compiled = blended(device, 30), torch.compile(call, backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (30, 9):
            x, slots = layer.x[:rows].clone().requires_grad_(), layer.slots[:rows].clone()
            arguments = x, slots, layer.weights[:rows] * rows
            for tensor in arguments:
                torch._dynamo.mark_dynamic(tensor, 0)
            results = [function(*arguments) for function in (compiled, call)]
            assert_same_bits(*results)
            assert_same_bits(*(torch.autograd.grad(y.sum(), x)[0] for y in results))


@pytest.mark.parametrize(
    ("slots", "weights", "error", "message"),
    [
        ((5, 9), None, ValueError, "M from 1 to 8"),
        ((5, 0), None, ValueError, "M from 1 to 8"),
        ((5, 2), torch.ones(5), ValueError, "weights must be the shape of slots"),
        ((5,), torch.ones(5).half(), TypeError, "weights must be .*float32"),
        ((5,), 0.5, TypeError, "weights must be a tensor"),
        ((5,), torch.ones(5, requires_grad=True), ValueError, "weights requires grad"),
    ],
)
def test_bad_arguments_are_refused(slots, weights, error, message):
    slots = torch.zeros(slots, dtype=torch.int64)
    with pytest.raises(error, match=message):
        lora_ops.route(slots, 3, weights)
    with pytest.raises(error, match=message):
        lora_ops.route_moe(slots, torch.zeros(5, 2, dtype=torch.int64), 3, 2, None, weights)


def test_hidden_must_have_the_blends_size():
    layer = blended("cpu")
    with pytest.raises(ValueError, match=r"hidden must be \[S, T, M = 3, R\]"):
        lora_ops.expand(layer.hidden[:, :, 0], layer.adapters, layer.routing)


def test_a_routing_for_other_sizes_says_what_it_was_built_for():
    layer, experts = blended("cpu"), blended("cpu", projection="w13")
    for called, routing, message in [
        (layer, blended("cpu", 5).routing, "got one for 5 rows and 4 slots, with blends of M = 3"),
        (
            layer,
            lora_ops.route(layer.slots[:, 0], 8, layer.weights[:, 0]),
            "got one for 7 rows and 8 slots",
        ),
        (layer, experts.routing, r"from route_moe\(\)"),
        (layer, layer.routing[:0], "got a tensor of shape"),
        (experts, blended("cpu", 5, projection="w13").routing, "got one for 5 tokens .* top_k = 2 .* M = 3"),
        (experts, layer.routing, r"from route\(\)"),
    ]:
        with pytest.raises(ValueError, match=f"routing must come from .*{message}"):
            lora_ops.shrink(called.x, called.adapters, routing)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [0, 2, 3])
def test_real_sizes(size):
    for rows in (32, 2100):
        slots, weights = (torch.tensor(cycle(rows, *own)) for own in (SLOTS, WEIGHTS))
        slots, weights = (own[:, :size].tolist() if size else own[:, 1].tolist() for own in (slots, weights))
        layer = make_layer("cuda", slots, 1024, [3072, 1024], strengths=weights, **LAYER)
        assert_right(layer, "linear")
    training.assert_close_gradients(layer, "linear", training.gradients(layer, "linear"))
