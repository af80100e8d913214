"""Experts in parallel. Every process of a group runs each `case_`."""

import functools

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F

import lora_ops
from fake_impls import checks
from lora_ops import parallel
from tests.parallel.support import RANKS, SLOTS, Exchanges, assert_close, assert_same_gradient, make_adapters

HIDDEN, INNER, TOP_K = 6, 5, 2


def project(x, weight, adapters, routing, local_ids):
    y = torch.einsum("tjnk,tjk->tjn", weight[local_ids], x if x.dim() == 3 else x[:, None])
    if torch.is_grad_enabled():
        return y + lora_ops.expand(lora_ops.shrink(x, adapters, routing), adapters, routing)
    lora_ops.add_moe_lora_(y, x, adapters, routing)
    return y


def block(weights, routing, local_ids, x, topk_weights, w13, w2):
    gate, up = project(x, weights[0], w13, routing, local_ids).chunk(2, -1)
    y = project(F.silu(gate) * up, weights[1], w2, routing, local_ids)
    return torch.where(local_ids[..., None] >= 0, y * topk_weights[..., None], 0).sum(1)


def sharded_block(x, topk_weights, topk_ids, slots, weights, shards):
    expert_map = shards[0].expert_map
    routing = lora_ops.route_moe(slots, topk_ids, len(RANKS), shards[0].num_experts, expert_map)
    own = functools.partial(block, weights, routing, expert_map[topk_ids])
    return parallel.sum_experts(own, x, topk_weights, shards)


def assert_like_one_process(experts, shared=False, run=sharded_block, topk_ids=None):
    """Returns the arguments of `sharded_block`."""
    slots, outer = torch.tensor(SLOTS), [1 if shared else experts]
    if topk_ids is None:
        topk_ids = torch.rand(len(slots), experts).topk(TOP_K).indices
    x, topk_weights = (torch.randn(len(slots), size, requires_grad=True) for size in (HIDDEN, TOP_K))
    weights = [
        (torch.randn(experts, *shape) / 2).requires_grad_()
        for shape in ((2 * INNER, HIDDEN), (HIDDEN, INNER))
    ]
    unsharded = (
        make_adapters([INNER] * 2, HIDDEN, outer, [experts]),
        make_adapters([HIDDEN], INNER, [experts], outer),
    )
    routing = lora_ops.route_moe(slots, topk_ids, len(RANKS), experts)
    expected, d_y = block(weights, routing, topk_ids, x, topk_weights, *unsharded), torch.randn_like(x)
    expected.backward(d_y)

    shards = [parallel.shard_experts(full, experts) for full in unsharded]
    own_weights = [parallel.shard_base(weight, shards[0]) for weight in weights]
    own_x, own_topk_weights = (tensor.detach().requires_grad_() for tensor in (x, topk_weights))
    arguments = own_x, own_topk_weights, topk_ids, slots, own_weights, shards
    y = run(*arguments)
    y.backward(d_y)
    assert_close(y, expected, "y")
    assert_same_gradient(own_x, x, "x")
    assert_same_gradient(own_topk_weights, topk_weights, "topk_weights")
    local = (shards[0].expert_map >= 0).nonzero().squeeze(1)
    is_idle = own_weights[0].grad is None
    for part, weight in zip(own_weights, weights, strict=True):
        if not is_idle:
            assert_same_gradient(part, weight, "weight", 0, local)
    for shard, full in zip(shards, unsharded, strict=True):
        for part, matrix in zip((*shard.adapters.a, *shard.adapters.b), (*full.a, *full.b), strict=True):
            if matrix.shape[1] == 1:
                assert_same_gradient(part, matrix, "a shared matrix")
            elif not is_idle:
                assert_same_gradient(part, matrix, "a matrix", 1, local)
    with torch.no_grad():
        assert_close(sharded_block(*arguments), expected, "y in place")
    return arguments


def case_experts_equal_one_process():
    """With one expert for each process, a local E of 1 must not be taken for a shared matrix."""
    processes = dist.get_world_size()
    for experts in (processes, 2 * processes, 2 * processes + 1):
        for shared in (False, True):
            assert_like_one_process(experts, shared)


def case_every_expert_has_one_process():
    experts = 2 * dist.get_world_size() + 1
    shard = parallel.shard_experts(make_adapters([4], 4, [1], [1]), experts)
    is_local = shard.expert_map >= 0
    assert shard.num_experts == (3 if dist.get_rank() == 0 else 2)
    assert shard.expert_map[is_local].tolist() == list(range(shard.num_experts))
    owners = is_local.int()
    dist.all_reduce(owners)
    assert owners.tolist() == [1] * experts


def case_the_limit_is_on_local_experts():
    experts = checks.MAX_EXPERTS * dist.get_world_size()
    a, x = torch.randn(1, experts, 1, 1), torch.ones(2, 1)
    shard = parallel.shard_experts(lora_ops.Adapters([a], [torch.ones(1, 1, 1, 1)]), np.int64(experts))
    topk_ids = torch.tensor([[0], [experts - 1]])
    routing = lora_ops.route_moe(torch.tensor([0, 0]), topk_ids, 1, shard.num_experts, shard.expert_map)

    def delta(x, _, adapters):
        return lora_ops.expand(lora_ops.shrink(x, adapters, routing), adapters, routing)

    assert_close(parallel.sum_experts(delta, x, x, [shard]), a[0, [0, -1]], "the first and the last")


def case_an_idle_process_joins_in_backward():
    def skipping(x, topk_weights, topk_ids, slots, weights, shards):
        if (shards[0].expert_map[topk_ids] >= 0).any():
            return sharded_block(x, topk_weights, topk_ids, slots, weights, shards)
        return parallel.sum_experts(lambda x, *_: torch.zeros_like(x), x, topk_weights, shards)

    first_two = torch.tensor([[0, 1]] * len(SLOTS))
    assert_like_one_process(2 * dist.get_world_size(), True, skipping, first_two)


def case_experts_exchange_only_what_is_replicated():
    arguments = assert_like_one_process(dist.get_world_size(), shared=True)
    x, topk_weights, *_, (w13, w2) = arguments
    with Exchanges() as forward:
        y = sharded_block(*arguments)
    with Exchanges() as backward:
        y.sum().backward()
    assert forward.seen == [("all_reduce", y.nbytes)], forward.seen
    full = x, topk_weights, *w13.adapters.a, *w2.adapters.b
    assert sorted(backward.seen) == sorted(("all_reduce", tensor.nbytes) for tensor in full), backward.seen


def case_experts_trace():
    if dist.get_world_size() == 2:
        assert_like_one_process(4, True, torch.compile(sharded_block, backend="aot_eager", fullgraph=True))
