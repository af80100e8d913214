"""The sharded layers: the ops of one process, with collectives between them.

Dependent launch never crosses a collective, since it pairs launches only within an op. It must not: an early
kernel waits only for the kernel before it on its own stream, and a collective's result arrives on another.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fake_impls import checks, weights
from lora_ops import functional
from lora_ops.core.arguments import require, require_optional, require_tensors
from lora_ops.core.grad_mode import is_trained
from lora_ops.functional import Adapters
from lora_ops.packed_weight import PackedWeight, as_arguments
from lora_ops.parallel.collectives import Group, copied, copied_slices, gathered, joined, scattered, summed
from lora_ops.parallel.shards import Shard, Sharding, check_operand, check_shard, require_shard


def _check_linear(
    x: Tensor,
    weight: Tensor | PackedWeight,
    adapters: Adapters,
    routing: Tensor,
    bias: Tensor | None,
    sharding: Sharding,
) -> None:
    require_tensors(x=x, routing=routing)
    codes, scales, packing = as_arguments("weight", weight, None)
    require_optional("bias", bias)
    if sharding.kind not in ("columns", "rows"):
        raise ValueError("shard must come from shard_columns() or shard_rows(), got one of experts")
    checks.activations("x", x)
    check_shard(adapters, sharding, x)
    in_features = adapters.a[0].shape[-1]
    out_features = sum(matrix.shape[-2] for matrix in adapters.b)
    if x.shape[-1] != in_features:
        raise ValueError(f"x must have this process's {int(in_features)} in_features, got {int(x.shape[-1])}")
    form, shape = "this process's [N, K] from shard_base()", (out_features, in_features)
    if packing:
        weights.check("weight", codes, scales, packing, form, shape, x)
    else:
        check_operand("weight", codes, form, shape, x)
    if bias is not None:
        check_operand("bias", bias, "this process's [N] from shard_base()", (out_features,), x)


def with_summed_gradients(adapters: Adapters, sharding: Sharding) -> Adapters:
    """Returns the adapters, so that backward sums the gradient of each tensor that several processes hold."""
    a, b, scaling, ranks = adapters
    a = [copied(matrix, sharding.group, n) for matrix, n in zip(a, sharding.a_copies, strict=True)]
    b = [copied(matrix, sharding.group, n) for matrix, n in zip(b, sharding.b_copies, strict=True)]
    return Adapters(a, b, scaling, ranks)


def _with_local_ranks(adapters: Adapters, capacity: int, group: Group) -> Adapters:
    """Counts `ranks` from the first of this process's `capacity` ranks. The ops clamp them to that many."""
    a, b, scaling, ranks = adapters
    first = group.process * capacity
    return Adapters(a, b, scaling, None if ranks is None else ranks.clamp(min=first) - first)


def _plus_expanded(y: Tensor, hidden: Tensor, adapters: Adapters, routing: Tensor) -> Tensor:
    if is_trained(y, hidden, *adapters.b):
        return y + functional.expand(hidden, adapters, routing).view(y.shape)
    functional.expand_(y, hidden, adapters, routing)
    return y


def _base_alone(
    x: Tensor, weight: Tensor | PackedWeight, routing: Tensor, num_slots: int, bias: Tensor | None = None
) -> Tensor:
    """Runs the base layer without adapters. For a 4-bit weight that is `linear` with every slot off."""
    if isinstance(weight, Tensor):
        return F.linear(x, weight, bias)
    out_features, in_features = weight.shape
    a, b = x.new_empty((num_slots, 1, in_features)), x.new_empty((num_slots, out_features, 1))
    ranks = x.new_zeros(num_slots, dtype=torch.int32)
    return functional.linear(x, weight, Adapters([a], [b], None, ranks), routing, bias)


def _column_parallel(
    x: Tensor,
    weight: Tensor | PackedWeight,
    adapters: Adapters,
    routing: Tensor,
    bias: Tensor | None,
    sharding: Sharding,
) -> Tensor:
    """Computes this process's columns of each slice. Only fully sharded adapters exchange anything."""
    group, copies = sharding.group, list(sharding.b_copies)
    heights = [shape[0] for shape in sharding.b_shapes]
    x = copied(x, group, group.size)
    if isinstance(weight, Tensor):
        weight = copied_slices(weight, group, copies, heights)
    if bias is not None:
        bias = copied_slices(bias, group, copies, heights)
    if not sharding.fully_sharded:
        return functional.linear(x, weight, adapters, routing, bias)
    hidden = functional.shrink(x, _with_local_ranks(adapters, adapters.a[0].shape[-2], group), routing)
    hidden = gathered(hidden, group)
    return _plus_expanded(
        _base_alone(x, weight, routing, len(adapters.a[0]), bias), hidden, adapters, routing
    )


def _row_parallel(
    x: Tensor,
    weight: Tensor | PackedWeight,
    adapters: Adapters,
    routing: Tensor,
    bias: Tensor | None,
    sharding: Sharding,
) -> Tensor:
    """Computes this process's part of the base layer and of the adapters, and all-reduces their sum."""
    if sharding.fully_sharded:
        hidden = scattered(functional.shrink(x, adapters, routing), sharding.group)
        local = _with_local_ranks(adapters, adapters.b[0].shape[-1], sharding.group)
        part = _plus_expanded(_base_alone(x, weight, routing, len(adapters.a[0])), hidden, local, routing)
    else:
        part = functional.linear(x, weight, adapters, routing)
    y = summed(part, sharding.group)
    return y if bias is None else y + bias.to(y.dtype)


def linear(
    x: Tensor, weight: Tensor | PackedWeight, shard: Shard, routing: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`lora_ops.linear` across the shard's processes.

    The gradients of x, weight, bias, A and B are complete, on every process that holds the tensor.

    Args:
        x: Replicated for a column-parallel layer. This process's `[..., K / P]` for a row-parallel one.
        weight: From `shard_base`.
        shard: From `shard_columns` or `shard_rows`.
        routing: The same on every process.
        bias: From `shard_base`.

    Returns:
        This process's columns of each slice for a column-parallel layer, or the replicated result.
    """
    sharding = require_shard("shard", shard)
    _check_linear(x, weight, shard.adapters, routing, bias, sharding)
    layer = _column_parallel if sharding.kind == "columns" else _row_parallel
    return layer(x, weight, with_summed_gradients(shard.adapters, sharding), routing, bias, sharding)


def gather(y: Tensor, shard: Shard) -> Tensor:
    """Gather a column-parallel result into the [..., N] that an unsharded layer gives, on every process.

    Backward takes this process's columns, and exchanges nothing.
    """
    require_tensors(y=y)
    sharding = require_shard("shard", shard)
    if sharding.kind != "columns":
        raise ValueError(f"shard must come from shard_columns(), got one of {sharding.kind}")
    sizes = [shape[0] for shape in sharding.b_shapes]
    if y.dim() == 0 or y.shape[-1] != sum(sizes):
        raise ValueError(f"y must have this process's {int(sum(sizes))} columns, got {checks.shape_of(y)}")
    parts = [part.split(sizes, -1) for part in joined(y, sharding.group)]
    # Only the first copy of a head is used. The others get a gradient of zero, as the layer sums over copies.
    return torch.cat([part[s] for s, copies in enumerate(sharding.b_copies) for part in parts[::copies]], -1)


def replicated(tensor: Tensor, shard: Shard) -> Tensor:
    """Return a tensor that all the shard's processes hold alike, for each to use on its part of the work.

    Backward sums the gradient of that use over the processes. Call it in every forward pass.
    """
    require_tensors(tensor=tensor)
    group = require_shard("shard", shard).group
    return copied(tensor, group, group.size)


def sum_experts(
    block: Callable[..., Tensor], x: Tensor, topk_weights: Tensor, shards: Sequence[Shard]
) -> Tensor:
    """Run each process's experts, and sum their results over the processes.

    The gradients of x, of `topk_weights` and of an A or B that the experts share are summed too.

    Args:
        block: Called as `block(x, topk_weights, *adapters)`, with each shard's `Adapters`. It returns what
            this process's experts add.
        x: Replicated.
        topk_weights: Replicated.
        shards: From `shard_experts`.
    """
    if not callable(block):
        raise TypeError(f"block must be callable, got {type(block).__name__}")
    require_tensors(x=x, topk_weights=topk_weights)
    require("shards", shards, (list, tuple), "a list or tuple of shards")
    if not shards:
        raise ValueError("shards must have at least one shard, got none")
    checks.activations("x", x)
    shardings = [require_shard(f"shards[{index}]", shard) for index, shard in enumerate(shards)]
    group = shardings[0].group
    for index, sharding in enumerate(shardings):
        if sharding.kind != "experts":
            raise ValueError(f"shards[{index}] must come from shard_experts(), got one of {sharding.kind}")
        if sharding.group.name != group.name or sharding.experts != shardings[0].experts:
            raise ValueError(f"shards[{index}] must have the group and the num_experts of shards[0]")
        check_shard(shards[index].adapters, sharding, x)
    x, topk_weights = copied(x, group, group.size), copied(topk_weights, group, group.size)
    adapters = [
        with_summed_gradients(shard.adapters, sharding)
        for shard, sharding in zip(shards, shardings, strict=True)
    ]
    part = block(x, topk_weights, *adapters)
    require("the result of block", part, Tensor, "a tensor")
    matrices = [matrix for a, b, *_ in adapters for matrix in (*a, *b)]
    return summed(part, group, x, topk_weights, *matrices)
