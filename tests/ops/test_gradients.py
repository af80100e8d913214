"""Gradients against the oracle's in float64, and the guarantees in the backward pass."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import lora_ops
from lora_ops.core.configs import Config
from lora_ops.kernels.backward import heuristics as backward_heuristics
from tests.support.back_ends import DEVICES, needs_triton, running_on
from tests.support.layers import LAYOUTS, cycle, expert_options, layer_options, make_layer, with_layouts
from tests.support.oracle import assert_same_bits
from tests.support.training import (
    CALLS,
    EXPERT_CALLS,
    assert_right_gradients,
    forward,
    gradients,
    leaves_of,
    with_leaves,
)

EXPERTS = {"projection": "w13", "num_experts": 2}
CASES = [
    *(pytest.param(call, {}, id=call) for call in CALLS),
    pytest.param("shrink", EXPERTS | {"shared": "a"}, id="shrink-shared"),
    pytest.param("expand", EXPERTS, id="expand-experts"),
]

# The interpreter takes a second or more for an example.
FEW = settings(max_examples=max(3, settings().max_examples // 4))


def trained(layer, call):
    return with_leaves(
        layer, {name: leaf.clone().requires_grad_() for name, leaf in leaves_of(layer, call).items()}
    )


def in_any_layouts(device, options, data):
    return with_layouts(make_layer(device, **options), lambda: data.draw(st.sampled_from(LAYOUTS)))


@needs_triton
@pytest.mark.parametrize("call", CALLS)
@FEW
@given(options=layer_options(), data=st.data())
def test_a_small_dense_layer_in_the_interpreter(call, options, data):
    small = {"inputs": min(options["inputs"], 72), "widths": [min(n, 40) for n in options["widths"][:2]]}
    small |= {"rank": min(options["rank"], 40), "slots": options["slots"][:20]}
    with running_on("interpreter") as device:
        assert_right_gradients(in_any_layouts(device, options | small, data), call)


@needs_triton
@pytest.mark.parametrize("call", EXPERT_CALLS)
@FEW
@given(options=expert_options("plain"), data=st.data())
def test_a_small_layer_with_experts_in_the_interpreter(call, options, data):
    small = {"inputs": min(options["inputs"], 40), "widths": [min(n, 24) for n in options["widths"][:2]]}
    small |= {"rank": min(options["rank"], 24), "slots": options["slots"][:9]}
    with running_on("interpreter") as device:
        assert_right_gradients(in_any_layouts(device, options | small, data), call)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("call", CALLS)
@given(options=layer_options(), data=st.data())
def test_any_dense_layer(device, call, options, data):
    assert_right_gradients(in_any_layouts(device, options, data), call)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("call", EXPERT_CALLS)
@given(options=expert_options("plain"), data=st.data())
def test_any_layer_with_experts(device, call, options, data):
    assert_right_gradients(in_any_layouts(device, options, data), call)


@pytest.mark.parametrize("split", [1, 2])
def test_what_is_left_unwritten_in_scratch_reaches_no_gradient(device, split):
    def poisoned(tensor, *sizes, new_empty=torch.Tensor.new_empty, **options):
        result = new_empty(tensor, *sizes, **options)
        return result.fill_(torch.nan) if result.is_floating_point() else result

    layer = make_layer(device, inputs=24, widths=[40, 8], ranks=[16, 5, 0])
    with (
        mock.patch.object(backward_heuristics, "hidden", return_value=Config(16, 16, 16, 1, 4, 2, split, 64)),
        mock.patch.object(torch.Tensor, "new_empty", poisoned),
    ):
        found = gradients(layer, "linear")
    assert_right_gradients(layer, "linear", found)


@pytest.mark.parametrize("call", EXPERT_CALLS)
def test_slices_that_differ_in_sharing(device, call):
    layer = make_layer(device, **EXPERTS)
    a, b, _, _ = layer.adapters
    assert_right_gradients(with_leaves(layer, {"a0": a[0][:, :1], "b1": b[1][:, :1]}), call)


@pytest.mark.parametrize("split", [1, 3])
def test_groups_of_many_tiles_lose_no_row(device, split):
    """In float32, where the limits are far below one row's part."""
    layer = make_layer(device, cycle(420, 2, 2, -1, 2, 0), inputs=136, widths=[16], dtype=torch.float32)
    with mock.patch.object(backward_heuristics, "weight", return_value=Config(64, 16, 64, 1, 4, 3, split)):
        assert_right_gradients(layer, "shrink", only=["a0"])


def test_groups_are_found_in_a_long_table(device):
    """With 300 pairs, the search takes a second round."""
    layer = make_layer(device, cycle(100, 2, -1, 0), 8, [8], 8, dtype=torch.float32, projection="w2", top_k=3)
    assert_right_gradients(layer, "shrink", only=["a0"])


def test_a_vocabulary_of_several_blocks_with_adjacent_ranks(device):
    layer = make_layer(device, cycle(150, 1, 1, -1, 0), inputs=300, widths=[8], ranks=[16, 5, 9])
    layer = with_leaves(layer, {"a0": layer.adapters.a[0].mT.contiguous().mT})
    found = gradients(layer, "shrink_embedding")
    assert found["a0"].mT.is_contiguous()
    assert_right_gradients(layer, "shrink_embedding", found)


@pytest.mark.parametrize("only", [["x"], ["weight"], ["bias"], ["a1"], ["b0"]], ids="".join)
def test_each_argument_alone(device, only):
    assert_right_gradients(make_layer(device, biased=True), "linear", only=only)


@pytest.mark.parametrize("options", [{"slots": []}, {"slots": [-1, 7]}, {"inputs": 0}, {"widths": [0, 8]}])
def test_nothing_to_sum(device, options):
    for call in CALLS:
        assert_right_gradients(make_layer(device, **options), call)


@pytest.mark.parametrize(("call", "options"), CASES)
def test_a_diverged_adapter_is_confined(device, call, options):
    """Slot 1 and its rows are NaN, as is all that nobody uses. The others keep their bits."""
    slots = [0, 1, 2, -1, 1, 0, 4, 2]
    layer = make_layer(device, slots, 24, [16, 8], num_slots=5, ranks=[16, 16, 5, 16, 0], **options)
    only = [name for name in leaves_of(layer, call) if name != "weight"]
    clean = gradients(layer, call, only)
    a, b, scaling, _ = layer.adapters
    for factor in [*a, *(part.mT for part in b)]:
        factor[1] = factor[3:] = factor[2, ..., 5:, :] = torch.nan
    scaling[1] = scaling[3:] = torch.nan
    diverged, spoilt = layer.slots == 1, (layer.slots != 0) & (layer.slots != 2)
    layer.x[spoilt] = layer.hidden[:, spoilt] = layer.hidden[:, layer.slots == 2, ..., 5:] = torch.nan
    layer.y[diverged if call == "linear" else spoilt] = torch.nan
    for name, gradient in gradients(layer, call, only).items():
        others = {"x": ~diverged, "hidden": (slice(None), ~diverged)}.get(name, [0, 2, 3, 4])
        assert_same_bits(gradient[others], clean[name][others])


def test_an_adapters_gradient_does_not_depend_on_its_neighbours(device):
    layer = make_layer(device, cycle(60, 0, 1, 2), dtype=torch.float32, widths=[16])
    alone = layer.replace(slots=torch.where(layer.slots == 1, 1, -1))
    mixed, single = (gradients(own, "linear", ["a0", "b0"]) for own in (layer, alone))
    for name in mixed:
        assert_same_bits(mixed[name][1], single[name][1])


@pytest.mark.parametrize("strategy", [None, "ShrinkThenExpand", "FusedShrinkExpand"])
def test_training_has_the_bits_of_serving(device, strategy):
    layer = make_layer(device, inputs=520, widths=[24, 8], ranks=[16, 5, 0], biased=True, strategy=strategy)
    assert_same_bits(forward(trained(layer, "linear"), "linear").detach(), forward(layer, "linear"))
    assert_right_gradients(layer, "linear", only=["b0", "b1"])


def test_only_x_and_hidden_are_saved(device):
    layer, saved = trained(make_layer(device, widths=[64]), "linear"), []
    routing, (a, b, scaling, _) = layer.routing, layer.adapters
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        lora_ops.linear(layer.x, layer.weight, layer.adapters, routing)
    given = {tensor.data_ptr() for tensor in (layer.x, layer.weight, routing, scaling, *a, *b)}
    assert [tensor.untyped_storage().nbytes() for tensor in saved if tensor.data_ptr() not in given] == [
        5 * 16 * 2
    ]


@pytest.mark.parametrize(("call", "options"), CASES)
def test_a_result_can_be_changed_in_place(device, call, options):
    layer = trained(make_layer(device, widths=[8], **options), call)
    leaves = list(leaves_of(layer, call).values())
    expected = torch.autograd.grad((forward(layer, call) * 2).sum(), leaves)
    torch.testing.assert_close(torch.autograd.grad(forward(layer, call).mul_(2).sum(), leaves), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("x_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("call", ["linear", "shrink", "expand"])
def test_autocast_with_float32_adapters(device, call, x_dtype):
    layer = make_layer(device, biased=True)
    leaves = {name: leaf.float() for name, leaf in leaves_of(layer, call).items() if name != "weight"}
    mixed = with_leaves(layer, leaves | {"x": layer.x.to(x_dtype)})
    with torch.autocast(device, torch.bfloat16):
        result, found = forward(mixed, call), gradients(mixed, call)
    assert_same_bits(result, forward(layer, call))
    for name, expected in gradients(layer, call).items():
        assert_same_bits(found[name], expected.to(leaves_of(mixed, call)[name].dtype))


@pytest.mark.parametrize("device", DEVICES)
def test_under_autocast_the_in_place_calls_take_the_dtype_of_y(device):
    def results(layer):
        add = lora_ops.add_lora_ if layer.topk_ids is None else lora_ops.add_moe_lora_
        y = layer.y.clone()
        add(y, layer.x, layer.adapters, layer.routing)
        lora_ops.expand_(y, layer.hidden, layer.adapters, layer.routing)
        return y

    for layer in (make_layer(device), make_layer(device, **EXPERTS)):
        wide = with_leaves(layer, {name: leaf.float() for name, leaf in leaves_of(layer, "linear").items()})
        with torch.autocast(device, torch.bfloat16):
            actual = results(wide)
        assert_same_bits(actual, results(layer))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_a_batch_dimension(device, reentrant):
    plain = make_layer(device, cycle(6, 0, -1, 2))
    layer = trained(plain, "linear")
    arguments = layer.x.view(2, 3, -1), layer.weight, layer.adapters, layer.routing
    checkpoint(lora_ops.linear, *arguments, use_reentrant=reentrant).backward(layer.y.view(2, 3, -1))
    for name, expected in gradients(plain, "linear").items():
        assert_same_bits(leaves_of(layer, "linear")[name].grad, expected)


@pytest.mark.parametrize("call", ["linear", "shrink", "shrink_embedding"])
def test_a_gradient_for_scaling_is_refused(call):
    layer = make_layer("cpu")
    layer.adapters.scaling.requires_grad_()
    with pytest.raises(ValueError, match="scaling requires grad"):
        forward(layer, call)


@pytest.mark.parametrize("call", CALLS)
def test_what_would_be_wrong_is_refused(call):
    layer = trained(make_layer("cpu", ranks=[16, 5, 9]), call)
    loss, leaves = forward(layer, call).sum(), list(leaves_of(layer, call).values())
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        torch.autograd.grad(loss, leaves, create_graph=True)
    layer.adapters.ranks.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("call", ["linear", "shrink", "add_lora_", "expand_"])
def test_function_transforms_lose_no_derivative(call):
    layer = make_layer("cpu", dtype=torch.float32)

    def function(x):
        y = x @ layer.weight.T
        if call == "add_lora_":
            lora_ops.add_lora_(y, x, layer.adapters, layer.routing)
        elif call == "expand_":
            lora_ops.expand_(layer.y, layer.hidden * x.sum(), layer.adapters, layer.routing)
        else:
            y = forward(layer.replace(x=x), call)
        return y.sum()

    with pytest.raises((ValueError, RuntimeError), match=r"would be lost|functorch"):
        torch.func.grad(function)(layer.x)
    with pytest.raises(NotImplementedError, match="no forward-mode"):
        torch.func.jvp(function, (layer.x,), (layer.x,))
