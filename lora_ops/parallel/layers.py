"""The sharded layers: the ops of one process, with collectives between them.

Dependent launch never crosses a collective, since it pairs launches only within an op. It must not: an early
kernel waits only for the kernel before it on its own stream, and a collective's result arrives on another.
"""

from collections.abc import Callable, Sequence

import torch.nn.functional as F
from torch import Tensor

from fake_impls import checks
from lora_ops import functional
from lora_ops.arguments import require, require_optional, require_tensors
from lora_ops.autocasting import autocast_dtype
from lora_ops.functional import Adapters, unpack
from lora_ops.parallel.collectives import (
    Group,
    gathered,
    is_trained,
    replicated,
    replicated_slices,
    scattered,
    summed,
)
from lora_ops.parallel.shards import Layout, Shard, require_shard


def _check_operand(name: str, tensor: Tensor, form: str, shape: tuple[int, ...], like: Tensor) -> None:
    dtype = like.dtype
    if tensor.dtype != dtype and tensor.dtype in checks.FLOAT_DTYPES and autocast_dtype(like.device):
        dtype = tensor.dtype
    checks.shaped(name, tensor, form, shape, dtype, like.device)


def _check_factors(shard: Shard, x: Tensor) -> None:
    """The ops would find a fault in B only after the exchange of hidden, and a wrong cut not at all."""
    (a, b, scaling, ranks), layout = unpack(shard.adapters), shard._layout
    checks.activations("x", x)
    checks.dimensions("a", a, "R, K", layout.kind == "experts")
    num_slots = a[0].shape[0]
    for name, factors, shapes in (("a", a, layout.a_shapes), ("b", b, layout.b_shapes)):
        if len(factors) != len(shapes):
            raise ValueError(f"{name} must have {len(shapes)} slices as it was cut, got {len(factors)}")
        for index, factor in enumerate(factors):
            _check_operand(f"{name}[{index}]", factor, "as it was cut", (num_slots, *shapes[index]), x)
    checks.per_slot(scaling, ranks, num_slots, x.device)


def _check_linear(x: Tensor, weight: Tensor, shard: Shard, routing: Tensor, bias: Tensor | None) -> None:
    require_tensors(x=x, weight=weight, routing=routing)
    require_optional("bias", bias)
    if require_shard("shard", shard).kind == "experts":
        raise ValueError("shard must come from shard_columns() or shard_rows(), got one of experts")
    _check_factors(shard, x)
    inputs, width = shard.adapters.a[0].shape[-1], sum(factor.shape[-2] for factor in shard.adapters.b)
    if x.shape[-1] != inputs:
        raise ValueError(f"x must have this process's {int(inputs)} inputs, got {int(x.shape[-1])}")
    _check_operand("weight", weight, "this process's [N, K] from shard_base()", (width, inputs), x)
    if bias is not None:
        _check_operand("bias", bias, "this process's [N] from shard_base()", (width,), x)


def _with_summed_gradients(shard: Shard) -> Adapters:
    (a, b, scaling, ranks), layout = shard.adapters, shard._layout
    a = [replicated(factor, layout.group, n) for factor, n in zip(a, layout.a_copies, strict=True)]
    b = [replicated(factor, layout.group, n) for factor, n in zip(b, layout.b_copies, strict=True)]
    return Adapters(a, b, scaling, ranks)


def _with_own_ranks(adapters: Adapters, capacity: int, group: Group) -> Adapters:
    """For the factor that holds `capacity` of the ranks. The ops clamp what is left above that."""
    a, b, scaling, ranks = adapters
    first = group.process * capacity
    return Adapters(a, b, scaling, None if ranks is None else ranks.clamp(min=first) - first)


def _plus_expanded(y: Tensor, hidden: Tensor, adapters: Adapters, routing: Tensor) -> Tensor:
    if is_trained(y, hidden, *adapters.b):
        return y + functional.expand(hidden, adapters, routing).view(y.shape)
    functional.expand_(y, hidden, adapters, routing)
    return y


def _column_parallel(
    x: Tensor, weight: Tensor, adapters: Adapters, routing: Tensor, bias: Tensor | None, layout: Layout
) -> Tensor:
    group, copies, heights = layout.group, list(layout.b_copies), [shape[0] for shape in layout.b_shapes]
    x, weight = replicated(x, group, group.size), replicated_slices(weight, group, copies, heights)
    if bias is not None:
        bias = replicated_slices(bias, group, copies, heights)
    if not layout.fully_sharded:
        return functional.linear(x, weight, adapters, routing, bias)
    hidden = functional.shrink(x, _with_own_ranks(adapters, adapters.a[0].shape[-2], group), routing)
    hidden = gathered(hidden, group)
    return _plus_expanded(F.linear(x, weight, bias), hidden, adapters, routing)


def _row_parallel(
    x: Tensor, weight: Tensor, adapters: Adapters, routing: Tensor, bias: Tensor | None, layout: Layout
) -> Tensor:
    """The adapters are linear too, so each process's part of their delta joins the base layer's sum."""
    if layout.fully_sharded:
        hidden = scattered(functional.shrink(x, adapters, routing), layout.group)
        own = _with_own_ranks(adapters, adapters.b[0].shape[-1], layout.group)
        part = _plus_expanded(F.linear(x, weight), hidden, own, routing)
    else:
        part = functional.linear(x, weight, adapters, routing)
    y = summed(part, layout.group)
    return y if bias is None else y + bias.to(y.dtype)


def linear(x: Tensor, weight: Tensor, shard: Shard, routing: Tensor, bias: Tensor | None = None) -> Tensor:
    """`lora_ops.linear` across the shard's processes, with `weight` and `bias` from `shard_base`.

    Column-parallel: x is whole, and the result is this process's columns of each slice.
    Row-parallel: x is this process's [..., K / P], and the result is whole.
    Every gradient comes out complete, on every process that holds the tensor.
    """
    _check_linear(x, weight, shard, routing, bias)
    layer = _column_parallel if shard._layout.kind == "columns" else _row_parallel
    return layer(x, weight, _with_summed_gradients(shard), routing, bias, shard._layout)


def sum_experts(
    block: Callable[..., Tensor], x: Tensor, topk_weights: Tensor, shards: Sequence[Shard]
) -> Tensor:
    """The sum over the processes of `block(x, topk_weights, *adapters)`, with each shard's `Adapters`.

    x and topk_weights are the same on every process. `block` returns what this process's experts add.
    The gradients of x, of topk_weights and of factors that the experts share are summed over the processes.
    """
    if not callable(block):
        raise TypeError(f"block must be callable, got {type(block).__name__}")
    require_tensors(x=x, topk_weights=topk_weights)
    require("shards", shards, (list, tuple), "a list or tuple of shards")
    if not shards:
        raise ValueError("shards must have at least one shard, got none")
    group = require_shard("shards[0]", shards[0]).group
    for index, shard in enumerate(shards):
        layout = require_shard(f"shards[{index}]", shard)
        if layout.kind != "experts":
            raise ValueError(f"shards[{index}] must come from shard_experts(), got one of {layout.kind}")
        if layout.group.name != group.name or layout.experts != shards[0]._layout.experts:
            raise ValueError(f"shards[{index}] must have the group and the num_experts of shards[0]")
        _check_factors(shard, x)
    x, topk_weights = replicated(x, group, group.size), replicated(topk_weights, group, group.size)
    adapters = [_with_summed_gradients(shard) for shard in shards]
    part = block(x, topk_weights, *adapters)
    require("the result of block", part, Tensor, "a tensor")
    return summed(part, group, x, topk_weights, *(factor for own in adapters for factor in (*own.a, *own.b)))
