"""Layers that every process builds alike, and a record of what they exchange."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import lora_ops
from lora_ops import Adapters, parallel

FORMS = [(kind, fully_sharded) for kind in ("columns", "rows") for fully_sharded in (False, True)]
# The last slot is off, and no row uses the one before it. The others end in different processes' ranks.
RANKS, CAPACITY, IN_FEATURES = [8, 16, 3, 13, 16, 0], 16, 24
SLOTS = [0, -1, 1, 3, 2, 5, 1, 99, 0, 3]
WITHOUT_ADAPTER = [1, 5, 7]


class Exchanges(TorchDispatchMode):
    """`seen` has each collective's name, and the bytes of the larger of its input and result."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if "c10d" in op.namespace and "wait" not in op.name():
            name = op.name().split("::")[1].removesuffix("_tensor").removesuffix("_into")
            self.seen.append((name, max(args[0].nbytes, result.nbytes)))
        return result


def make_adapters(out_features, in_features, a_experts=(), b_experts=(), dtype=torch.float32):
    """With NaN past each slot's rank, and in the slot that no row uses."""
    a = [torch.randn(len(RANKS), *a_experts, CAPACITY, in_features, dtype=dtype) / 4 for _ in out_features]
    b = [torch.randn(len(RANKS), *b_experts, size, CAPACITY, dtype=dtype) / 4 for size in out_features]
    for by_rank in (*a, *(matrix.mT for matrix in b)):
        by_rank[4] = torch.nan
        for slot, rank in enumerate(RANKS):
            by_rank[slot, ..., rank:, :] = torch.nan
    for matrix in (*a, *b):
        matrix.requires_grad_()
    return Adapters(a, b, torch.rand(len(RANKS)) + 0.5, torch.tensor(RANKS, dtype=torch.int32))


class Layer(NamedTuple):
    """The arguments of `linear`. `adapters` is a Shard in a process's part."""

    x: Tensor
    weight: Tensor
    adapters: Adapters | parallel.Shard
    routing: Tensor
    bias: Tensor | None


def route(slots):
    return lora_ops.route(torch.tensor(slots, dtype=torch.int64), len(RANKS))


def make_layer(out_features=(8, 12), slots=SLOTS, dtype=torch.float32):
    shapes = (len(slots), IN_FEATURES), (sum(out_features), IN_FEATURES), (sum(out_features),)
    x, weight, bias = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes)
    return Layer(x, weight, make_adapters(out_features, IN_FEATURES, dtype=dtype), route(slots), bias)


def own_range(size, parts=None, group=None):
    """The indices that this process should hold, of `size` split into `parts`."""
    process, processes = dist.get_rank(group), dist.get_world_size(group)
    parts = min(parts or processes, processes)
    return torch.arange(size).view(parts, -1)[process * parts // processes]


def shard_layer(full, kind, fully_sharded, group=None, **options):
    shard = getattr(parallel, f"shard_{kind}")(
        full.adapters, fully_sharded=fully_sharded, group=group, **options
    )
    x = full.x if kind == "columns" else full.x[..., own_range(IN_FEATURES, group=group)]
    x = x.detach().clone().requires_grad_(full.x.requires_grad)
    bias = None if full.bias is None else parallel.shard_base(full.bias, shard)
    return Layer(x, parallel.shard_base(full.weight, shard), shard, full.routing, bias)


def assert_close(actual, expected, name, tolerance=1e-4):
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance, msg=lambda message: f"{name}: {message}"
    )


def assert_same_gradient(part, full, name, dim=0, indices=None, tolerance=1e-4):
    if not full.requires_grad:
        assert part.grad is None, name
        return
    expected = full.grad if indices is None else full.grad.index_select(dim, indices)
    assert_close(part.grad, expected, f"the gradient of {name}", tolerance)
