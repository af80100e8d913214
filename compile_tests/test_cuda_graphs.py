"""One capture serves every assignment and every content of the slots."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import lora_ops
from compile_tests.ops import CASES, INTERNAL_CASES, Call, eager_result, sample
from tests.support.layers import EXPERT_KINDS, KINDS, cycle, make_layer
from tests.support.oracle import assert_right, assert_same_bits

pytestmark = pytest.mark.gpu


def capture(step, pool=None):
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        result = step()
    return graph, result


@pytest.mark.parametrize("case", CASES + INTERNAL_CASES)
@pytest.mark.parametrize("rows", [20, 300, 3000])
def test_replay_with_other_slots_ranks_and_weights(case, rows):
    static = sample(case, "cuda", rows, seed=1)  # no row has an adapter
    graph, result = capture(lambda: Call(case)(static))
    for seed in (0, 2, 4):
        fresh = sample(case, "cuda", rows, seed)
        for old, new in zip(tree_leaves(static), tree_leaves(fresh), strict=True):
            if isinstance(old, torch.Tensor):
                old.copy_(new)
        graph.replay()
        for actual, expected in zip(tree_leaves(result), tree_leaves(eager_result(case, fresh)), strict=True):
            assert_same_bits(actual, expected)


@pytest.mark.parametrize(("captured", "replayed"), [([0, 0, 0, 0], [0, 1, 2, -1]), ([-1, -1], [0, 1])])
def test_the_routing_is_part_of_the_graph(captured, replayed):
    layer = make_layer("cuda", captured)
    graph, result = capture(lambda: layer.run("linear"))
    layer.slots.copy_(torch.tensor(replayed))
    graph.replay()
    assert_right(layer, "linear", result)


@pytest.mark.parametrize("kind", EXPERT_KINDS)
@pytest.mark.parametrize("tokens", [5, 600])
def test_the_routing_of_experts_is_part_of_the_graph(kind, tokens):
    layer = make_layer("cuda", [-1] * tokens, topk_ids=[[0, 0]] * tokens, **KINDS[kind])
    graph, result = capture(lambda: layer.run("add_lora"))
    for slots in ((0, 1, 2, -1), (2,), (-1,), (-1, 0)):
        layer.slots.copy_(torch.tensor(cycle(tokens, *slots)))
        layer.topk_ids.copy_(torch.randint(-1, 5, (tokens, 2)))
        graph.replay()
        assert_right(layer, "add_lora", result)


def test_two_graphs_that_share_a_memory_pool():
    pool = torch.cuda.graph_pool_handle()
    layers = [make_layer("cuda", cycle(rows, 2, -1, 0), inputs=1024) for rows in (300, 20)]
    graphs = [capture(lambda layer=layer: layer.run("linear"), pool) for layer in layers]
    for layer, (graph, result) in list(zip(layers, graphs, strict=True)) * 3:
        layer.x.normal_()
        graph.replay()
        assert_right(layer, "linear", result)


def test_reduce_overhead_neither_recompiles_nor_skips_the_graph():
    layer = make_layer("cuda", ranks=[16, 5, 9])

    @torch.compile(fullgraph=True, mode="reduce-overhead")
    def step(x, slots):
        return lora_ops.linear(x, layer.weight, layer.adapters, lora_ops.route(slots, 3))

    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for turn in range(6):
        layer.slots = layer.slots.roll(1)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            assert_right(layer, "linear", step(layer.x, layer.slots))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
