"""`torch.compile(fullgraph=True)` under Inductor."""

import re

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code

import lora_ops
from compile_tests.ops import CASES, Call, eager_result, mutates, op_of, overload, row_dimensions, sample
from tests.support.back_ends import DEVICES
from tests.support.layers import cycle, make_layer
from tests.support.oracle import assert_right, assert_same_bits

pytestmark = pytest.mark.parametrize("device", DEVICES)


@pytest.mark.parametrize("case", CASES)
def test_one_graph_serves_all_sizes_and_assignments(device, case):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(Call(case), fullgraph=True, backend=counter)
    for seed, rows in enumerate([64, 64, 64, 2, 17, 129, 3000]):
        arguments = sample(case, device, rows, seed)
        expected = eager_result(case, arguments)
        if seed == 0:
            for tensor, dimension, _ in row_dimensions(case, arguments, rows):
                torch._dynamo.mark_dynamic(tensor, dimension)
        assert_same_bits(compiled(arguments), expected)
    assert counter.frame_count == 1


@pytest.mark.parametrize("case", [case for case in CASES if mutates(case) and "w2" not in case])
@pytest.mark.parametrize("target", ["graph input", "product", "columns of a product"])
def test_the_output_is_mutated_without_a_clone(device, case, target):
    def step(y, matrix, rest):
        y = y if target == "graph input" else y @ matrix
        overload(case)(y[..., :48] if target == "columns of a product" else y, *rest)
        return y

    y, *rest = sample(case, device).values()
    matrix = torch.randn(48, 64).to(y)
    expected = step(y.clone(), matrix, rest)
    result, (code,) = run_and_get_code(torch.compile(step, fullgraph=True), y, matrix, rest)
    assert_same_bits(result, expected)
    # A clone or a copy back would be a generated kernel, or a call of its own.
    assert f"torch.ops.lora.{op_of(case)}.default(" in code
    assert not re.search(r"(cpp|triton_poi)_fused|\.(clone|copy_)\(", code)


def test_the_wrappers_trace_with_their_routing(device):
    def step(x, weight, adapters, slots):
        routing = lora_ops.route(slots.repeat_interleave(x.shape[1]), 3)
        y = lora_ops.linear(x, weight, adapters, routing)
        lora_ops.add_lora_(y, x, adapters, routing)
        hidden = lora_ops.shrink(x, adapters, routing)
        lora_ops.expand_(y, hidden, adapters, routing)
        return y, lora_ops.expand(hidden, adapters, routing)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(step, fullgraph=True, backend=counter, dynamic=True)
    for batch, length in ((5, 7), (4, 90), (2, 2)):
        layer = make_layer(device, cycle(batch * length, 1, -1, 0, 2), inputs=40, ranks=[16, 5, 9])
        arguments = (
            layer.x.view(batch, length, -1).clone(),
            layer.weight,
            layer.adapters,
            layer.slots[:batch].clone(),
        )
        for actual, expected in zip(compiled(*arguments), step(*arguments), strict=True):
            assert_same_bits(actual, expected)
    assert counter.frame_count == 1


def test_the_wrappers_for_experts_trace_with_their_routing(device):
    def step(x, adapters, slots, topk_ids, topk_weights):
        routing = lora_ops.route_moe(slots, topk_ids, 3, 4)
        hidden = lora_ops.shrink(x, adapters, routing)
        y = lora_ops.expand(hidden, adapters, routing)
        lora_ops.add_moe_lora_(y, x, adapters, routing)
        z = torch.empty_like(y)
        lora_ops.add_moe_lora_(z, y, adapters, routing, topk_weights, add_inputs=False)
        return z

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(step, fullgraph=True, backend=counter, dynamic=True)
    for tokens in (17, 2, 3000):
        slots = cycle(tokens, 1, -1, 0, 2)
        layer = make_layer(device, slots, ranks=[16, 5, 9], projection="w13", weighted=torch.float32)
        arguments = layer.x, layer.adapters, layer.slots, layer.topk_ids, layer.topk_weights
        assert_same_bits(compiled(*arguments), step(*arguments))
    assert counter.frame_count == 1


def test_tuning_scalars_trace(device):
    layer = make_layer(device)
    a, b, scaling, _ = layer.adapters

    @torch.compile(fullgraph=True)
    def step(x, routing):
        tiles = {"shrink_block_size_m": 32, "expand_num_warps": 2}
        return torch.ops.lora.linear(x, layer.weight, a, b, routing, None, scaling, **tiles)

    assert_right(layer, "linear", step(layer.x, layer.routing))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_bad_argument_has_the_same_message_while_tracing(device, dynamic):
    layer = make_layer(device)
    compiled = torch.compile(lora_ops.linear, fullgraph=True, dynamic=dynamic)
    with pytest.raises(RuntimeError, match="for 2 rows and 3 slots, got one for 5 rows"):
        compiled(layer.x[:2], layer.weight, layer.adapters, layer.routing)
    layer = make_layer(device, projection="w13")
    compiled = torch.compile(lora_ops.shrink, fullgraph=True, dynamic=dynamic)
    with pytest.raises(RuntimeError, match=r"for 2 tokens and 3 slots, with .* got one for 5 tokens"):
        compiled(layer.x[:2], layer.adapters, layer.routing)


def test_tracing_refuses_to_lose_a_gradient(device):
    layer = make_layer(device)
    with pytest.raises(RuntimeError, match="x requires grad"):
        torch.compile(lora_ops.add_lora_, fullgraph=True)(
            layer.y, layer.x.requires_grad_(), layer.adapters, layer.routing
        )
