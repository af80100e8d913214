"""The sharded layers: the ops of one process, with collectives between them.

Dependent launch never crosses a collective, since it pairs launches only within an op. It must not: an early
kernel waits only for the kernel before it on its own stream, and a collective's result arrives on another.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fake_impls import checks
from lora_ops import functional
from lora_ops.functional import Adapters
from lora_ops.ops.arguments import require, require_optional, require_tensors
from lora_ops.ops.grad_mode import is_trained
from lora_ops.parallel.collectives import Group, copied, copied_slices, gathered, joined, scattered, summed
from lora_ops.parallel.shards import Cut, Shard, check_as_cut, check_operand, require_shard


def _check_linear(
    x: Tensor, weight: Tensor, adapters: Adapters, routing: Tensor, bias: Tensor | None, cut: Cut
) -> None:
    require_tensors(x=x, weight=weight, routing=routing)
    require_optional("bias", bias)
    if cut.kind == "experts":
        raise ValueError("shard must come from shard_columns() or shard_rows(), got one of experts")
    checks.activations("x", x)
    check_as_cut(adapters, cut, x)
    inputs, width = adapters.a[0].shape[-1], sum(factor.shape[-2] for factor in adapters.b)
    if x.shape[-1] != inputs:
        raise ValueError(f"x must have this process's {int(inputs)} inputs, got {int(x.shape[-1])}")
    check_operand("weight", weight, "this process's [N, K] from shard_base()", (width, inputs), x)
    if bias is not None:
        check_operand("bias", bias, "this process's [N] from shard_base()", (width,), x)


def _with_summed_gradients(adapters: Adapters, cut: Cut) -> Adapters:
    a, b, scaling, ranks = adapters
    a = [copied(factor, cut.group, n) for factor, n in zip(a, cut.a_copies, strict=True)]
    b = [copied(factor, cut.group, n) for factor, n in zip(b, cut.b_copies, strict=True)]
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
    x: Tensor, weight: Tensor, adapters: Adapters, routing: Tensor, bias: Tensor | None, cut: Cut
) -> Tensor:
    group, copies, heights = cut.group, list(cut.b_copies), [shape[0] for shape in cut.b_shapes]
    x, weight = copied(x, group, group.size), copied_slices(weight, group, copies, heights)
    if bias is not None:
        bias = copied_slices(bias, group, copies, heights)
    if not cut.fully_sharded:
        return functional.linear(x, weight, adapters, routing, bias)
    hidden = functional.shrink(x, _with_own_ranks(adapters, adapters.a[0].shape[-2], group), routing)
    hidden = gathered(hidden, group)
    return _plus_expanded(F.linear(x, weight, bias), hidden, adapters, routing)


def _row_parallel(
    x: Tensor, weight: Tensor, adapters: Adapters, routing: Tensor, bias: Tensor | None, cut: Cut
) -> Tensor:
    """The adapters are linear too, so each process's part of their delta joins the base layer's sum."""
    if cut.fully_sharded:
        hidden = scattered(functional.shrink(x, adapters, routing), cut.group)
        own = _with_own_ranks(adapters, adapters.b[0].shape[-1], cut.group)
        part = _plus_expanded(F.linear(x, weight), hidden, own, routing)
    else:
        part = functional.linear(x, weight, adapters, routing)
    y = summed(part, cut.group)
    return y if bias is None else y + bias.to(y.dtype)


def linear(x: Tensor, weight: Tensor, shard: Shard, routing: Tensor, bias: Tensor | None = None) -> Tensor:
    """`lora_ops.linear` across the shard's processes, with `weight` and `bias` from `shard_base`.

    Column-parallel: x is whole, and the result is this process's columns of each slice.
    Row-parallel: x is this process's [..., K / P], and the result is whole.
    The gradients of x, weight, bias and the factors are complete, on every process that holds the tensor.
    """
    cut = require_shard("shard", shard)
    _check_linear(x, weight, shard.adapters, routing, bias, cut)
    layer = _column_parallel if cut.kind == "columns" else _row_parallel
    return layer(x, weight, _with_summed_gradients(shard.adapters, cut), routing, bias, cut)


def gather(y: Tensor, shard: Shard) -> Tensor:
    """The whole [..., N] of a column-parallel result y, in one process's order, on every process.

    Backward takes this process's columns, and exchanges nothing.
    """
    require_tensors(y=y)
    cut = require_shard("shard", shard)
    if cut.kind != "columns":
        raise ValueError(f"shard must come from shard_columns(), got one of {cut.kind}")
    widths = [shape[0] for shape in cut.b_shapes]
    if y.dim() == 0 or y.shape[-1] != sum(widths):
        raise ValueError(f"y must have this process's {int(sum(widths))} columns, got {checks.shape_of(y)}")
    parts = [part.split(widths, -1) for part in joined(y, cut.group)]
    # Only the first copy of a head is used. The others get a gradient of zero, as the layer sums over copies.
    return torch.cat([part[s] for s, copies in enumerate(cut.b_copies) for part in parts[::copies]], -1)


def replicated(tensor: Tensor, shard: Shard) -> Tensor:
    """`tensor`, which all the shard's processes hold alike, for each to use on its own part of the work.

    Backward sums the gradient of that use over the processes. Call it in every forward pass.
    """
    require_tensors(tensor=tensor)
    group = require_shard("shard", shard).group
    return copied(tensor, group, group.size)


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
    checks.activations("x", x)
    cuts = [require_shard(f"shards[{index}]", shard) for index, shard in enumerate(shards)]
    group = cuts[0].group
    for index, cut in enumerate(cuts):
        if cut.kind != "experts":
            raise ValueError(f"shards[{index}] must come from shard_experts(), got one of {cut.kind}")
        if cut.group.name != group.name or cut.experts != cuts[0].experts:
            raise ValueError(f"shards[{index}] must have the group and the num_experts of shards[0]")
        check_as_cut(shards[index].adapters, cut, x)
    x, topk_weights = copied(x, group, group.size), copied(topk_weights, group, group.size)
    adapters = [_with_summed_gradients(shard.adapters, cut) for shard, cut in zip(shards, cuts, strict=True)]
    part = block(x, topk_weights, *adapters)
    require("the result of block", part, Tensor, "a tensor")
    return summed(part, group, x, topk_weights, *(factor for own in adapters for factor in (*own.a, *own.b)))
