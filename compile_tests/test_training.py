"""Forward and backward together, under `torch.compile(fullgraph=True)` and in a CUDA graph.

Inductor's C++ is slow to build, so without a GPU most cases stop after tracing and partitioning.
"""

import pytest
import torch
import torch._functorch.config
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import lora_ops
from tests.support.layers import cycle, make_layer
from tests.support.oracle import assert_same_bits
from tests.support.training import token_ids_of

ASSIGNMENTS = [(0, -1, 2, 1), (-1,), (2,), (1, 1, 7, 0)]
ON_GPU = pytest.param("cuda", "inductor", marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def traced_anew():
    """The cache on disk knows nothing of our formulas, and would hide a change in them."""
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def dense(x, weight, bias, adapters, slots):
    return lora_ops.linear(x, weight, adapters, lora_ops.route(slots, 3), bias)


def embedding(token_ids, adapters, slots):
    routing = lora_ops.route(slots, 3)
    return lora_ops.expand(lora_ops.shrink_embedding(token_ids, adapters, routing), adapters, routing)


def experts(x, topk_ids, adapters, slots):
    routing = lora_ops.route_moe(slots, topk_ids, 3, 4)
    return lora_ops.expand(lora_ops.shrink(x, adapters, routing), adapters, routing)


def checkpointed_in_autocast(x, weight, bias, adapters, slots):
    with torch.autocast(x.device.type, torch.bfloat16):
        return checkpoint(dense, x, weight, bias, adapters, slots, use_reentrant=False)


def batch_for(model, device, rows, turn):
    """The model's arguments, and a gradient for its result."""
    options = {"projection": "w13", "shared": "a"} if model is experts else {}
    slots, ranks = cycle(rows, *ASSIGNMENTS[turn % 4]), cycle(9, 16, 5, 0, 9)[turn % 4 :][:3]
    layer = make_layer(device, slots, inputs=40, ranks=ranks, biased=True, seed=turn, **options)
    is_mixed = model is checkpointed_in_autocast
    a, b = tree_map(lambda part: (part.float() if is_mixed else part).requires_grad_(), layer.adapters[:2])
    x = layer.x.requires_grad_()
    if model in (embedding, experts):
        first = (token_ids_of(layer),) if model is embedding else (x, layer.topk_ids)
    else:
        first = x, layer.weight.requires_grad_(not is_mixed), layer.bias.requires_grad_(not is_mixed)
    # Whole numbers have the same sum in any order, so that the bias's gradient can be compared in bits.
    return (*first, layer.adapters._replace(a=a, b=b), layer.slots), layer.y.round()


def step(model, arguments, d_y):
    y = model(*arguments)
    return y.detach(), *torch.autograd.grad(y, [t for t in tree_leaves(arguments) if t.requires_grad], d_y)


def assert_all_the_same(actual, expected):
    for own, other in zip(actual, expected, strict=True):
        assert own.dtype == other.dtype
        assert_same_bits(own, other)


@pytest.mark.parametrize("model", [dense, embedding, experts, checkpointed_in_autocast])
@pytest.mark.parametrize(("device", "backend"), [("cpu", "aot_eager_decomp_partition"), ON_GPU])
def test_one_graph_trains_all_sizes_and_assignments(device, backend, model):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for turn, rows in enumerate([64, 64, 64, 2, 17, 129, 1500]):
        arguments, d_y = batch_for(model, device, rows, turn)
        if turn == 0:
            for tensor in tree_leaves(arguments):
                if len(tensor) == rows:
                    torch._dynamo.mark_dynamic(tensor, 0)
        actual, expected = step(compiled, arguments, d_y), step(model, arguments, d_y)
        if backend == "inductor" and model is not embedding:
            # It has sums of its own over the experts and the rows, and may leave out a rounding.
            torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.02 * rows**0.5)
        else:
            assert_all_the_same(actual, expected)
    assert counter.frame_count == 1


def test_inductor_trains_a_linear_layer():
    """In float32, with one slice and a frozen base, there is nothing but our ops for it to build."""
    layer = make_layer("cpu", widths=[8], dtype=torch.float32)
    for tensor in (layer.x, *layer.adapters.a, *layer.adapters.b):
        tensor.requires_grad_()
    arguments = (
        layer.x,
        layer.weight,
        layer.adapters._replace(ranks=torch.tensor([16, 5, 9]).int()),
        layer.routing,
    )
    compiled = torch.compile(lora_ops.linear, fullgraph=True)
    assert_all_the_same(step(compiled, arguments, layer.y), step(lora_ops.linear, arguments, layer.y))


@pytest.mark.gpu
@pytest.mark.parametrize("model", [dense, embedding, experts])
@pytest.mark.parametrize("rows", [20, 3000])
def test_one_capture_trains_every_assignment(model, rows):
    # Autograd runs each backward on the stream of its forward, so the leaves stay off the default one.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        static = batch_for(model, "cuda", rows, 1)  # no row has an adapter
        step(model, *static)
        with torch.cuda.graph(graph, stream=stream):
            results = step(model, *static)
        for turn in (0, 2, 3):
            fresh = batch_for(model, "cuda", rows, turn)
            for old, new in zip(tree_leaves(static), tree_leaves(fresh), strict=True):
                old.detach().copy_(new.detach())
            graph.replay()
            assert_all_the_same(results, step(model, *fresh))
