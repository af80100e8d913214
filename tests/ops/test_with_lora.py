"""`with_lora`, around a base layer that is the caller's."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import lora_ops
from lora_ops.ops import overlap
from tests.support.back_ends import running_on, without_streams
from tests.support.layers import cycle, make_layer
from tests.support.oracle import assert_same_bits
from tests.support.training import assert_close_gradients, gradients


def around(layer, _call=None):
    return lora_ops.with_lora(
        lambda x: F.linear(x, layer.weight, layer.bias), layer.x, layer.adapters, layer.routing
    )


def added(layer):
    y = F.linear(layer.x, layer.weight, layer.bias)
    lora_ops.add_lora_(y, layer.x, layer.adapters, layer.routing)
    return y


def test_it_equals_the_base_and_an_add(device):
    layer = make_layer(device, cycle(6, 0, -1, 2), biased=True)
    layer = layer.replace(x=layer.x.view(2, 3, -1))
    assert_same_bits(around(layer), added(layer))


@pytest.mark.parametrize("only", [None, ["weight"], ["b0"], ["x"]])
def test_gradients_reach_the_base_too(device, only):
    layer = make_layer(device, ranks=[16, 0, 5], biased=True)
    assert_close_gradients(layer, "linear", gradients(layer, "linear", only, run=around))


@pytest.mark.parametrize("is_trained", [False, True])
def test_it_compiles_as_one_graph(is_trained):
    layer = make_layer("cpu")
    base, routing = torch.nn.Linear(48, 48, dtype=torch.bfloat16).requires_grad_(is_trained), layer.routing
    compiled = torch.compile(lora_ops.with_lora, fullgraph=True, backend="aot_eager")
    assert_same_bits(
        *(call(base, layer.x, layer.adapters, routing) for call in (compiled, lora_ops.with_lora))
    )


@pytest.mark.parametrize("base", [torch.nn.Identity(), lambda x: x[:, :48], torch.Tensor.detach])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_base_that_returns_the_memory_of_x_leaves_x_as_it_was(base, mode, is_compiled):
    layer = make_layer("cpu")
    call = torch.compile(lora_ops.with_lora, fullgraph=True, backend="aot_eager", disable=not is_compiled)
    with mode():
        x, expected = layer.x.clone(), layer.x.clone()
        lora_ops.add_lora_(expected, x, layer.adapters, layer.routing)
        assert_same_bits(call(base, x, layer.adapters, layer.routing), expected)
    assert_same_bits(x, layer.x)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_base_that_changes_x_is_refused(device, mode):
    layer = make_layer(device)
    with mode(), pytest.raises(ValueError, match="base must not change x"):
        lora_ops.with_lora(
            lambda x: x[None].relu_()[0] @ layer.weight.T, layer.x.clone(), layer.adapters, layer.routing
        )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_when_compiled_the_adapters_read_x_as_it_was_before_the_base(mode):
    layer = make_layer("cpu")
    expected = F.linear(layer.x.relu(), layer.weight)
    lora_ops.add_lora_(expected, layer.x, layer.adapters, routing := layer.routing)
    compiled = torch.compile(lora_ops.with_lora, fullgraph=True, backend="aot_eager")
    with mode():
        y = compiled(lambda x: F.linear(x.relu_(), layer.weight), layer.x.clone(), layer.adapters, routing)
    assert_same_bits(y, expected)


@pytest.mark.parametrize(
    ("base", "error", "message"),
    [
        (torch.ones(48, 48), TypeError, "base must be a module or a function"),
        (lambda x: (x, None), TypeError, "the result of base must be a tensor, got tuple"),
        (lambda x: F.pad(x, (0, 1)), ValueError, r"the result of base must be .* \[5, 48\], got \[5, 49\]"),
        (lambda x: x.float(), TypeError, "the result of base must be torch.bfloat16, got torch.float32"),
        (lambda x: x.int(), TypeError, "the result of base must be float16, bfloat16 or float32"),
        (lambda x: x.to("meta"), ValueError, "the result of base must be on cpu"),
    ],
)
@pytest.mark.parametrize("is_trained", [False, True])
def test_a_bad_base_is_refused_by_name(base, error, message, is_trained):
    layer = make_layer("cpu")
    with pytest.raises(error, match=message):
        lora_ops.with_lora(base, layer.x.requires_grad_(is_trained), layer.adapters, layer.routing)


@pytest.mark.parametrize("is_trained", [False, True])
def test_under_autocast_the_result_has_the_bases_dtype(is_trained):
    layer = make_layer("cpu", dtype=torch.float32)
    expected = added(layer)
    with torch.autocast("cpu"):
        y = around(layer.replace(x=layer.x.requires_grad_(is_trained)))
    assert y.dtype == torch.bfloat16
    torch.testing.assert_close(y.float(), expected, rtol=0.03, atol=0.05)


@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_delta_made_beside_the_base_is_added_with_the_same_bits(is_scaled):
    pytest.importorskip("triton")
    layer = make_layer("cpu", cycle(7, 0, -1, 2, 1), 48, [1030, 16], ranks=[16, 0, 5], scaled=is_scaled)
    a, b, scaling, ranks = layer.adapters
    with running_on("interpreter"), without_streams():
        y = overlap.add_beside(
            lambda: F.linear(layer.x, layer.weight), layer.x, a, b, layer.routing, scaling, ranks
        )
        assert_same_bits(y, added(layer))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [3, 200])
@torch.no_grad()
def test_in_a_graph_the_adapters_overlap_and_the_bits_stay(rows):
    layer = make_layer("cuda", cycle(rows, 0, -1, 2), 2048, [1032, 1016], ranks=[16, 0, 5])

    def chain(call):
        x = layer.x
        for _ in range(4):
            x = call(layer.replace(x=x))
        return x

    chain(around)
    with (
        mock.patch.object(overlap, "add_beside", wraps=overlap.add_beside) as beside,
        torch.cuda.graph(graph := torch.cuda.CUDAGraph()),
    ):
        y = chain(around)
    assert beside.call_count == 4
    for _ in range(20):
        layer.slots.random_(-1, 3), layer.x.normal_()
        graph.replay()
        assert_same_bits(y, chain(added))


@pytest.mark.gpu
@torch.no_grad()
def test_in_a_graph_a_lazily_negated_x_keeps_its_sign():
    layer = make_layer("cuda", cycle(5, 0, -1, 2))
    negated = layer.replace(x=torch._neg_view(-layer.x))
    expected = around(negated)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = around(negated)
    graph.replay()
    assert_same_bits(y, expected)
    assert_same_bits(y, around(layer))
