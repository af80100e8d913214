"""Moves values between whole parameters and FSDP2's shards of them, in a few large collectives."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

Pairs = Sequence[tuple[nn.Parameter, Any]]  # each whole parameter, and its DTensor


def is_shard(tensor: object) -> bool:
    """Whether a tensor is a DTensor, without the slow import of that class."""
    return isinstance(tensor, Tensor) and hasattr(tensor, "device_mesh")


def sharded_like(parameter: Tensor, model_shard: Any) -> nn.Parameter:
    """Returns the first process's values, sharded over the same mesh as one of the model's weights."""
    from torch.distributed.tensor import Shard, distribute_tensor

    placements = [axis if axis.is_replicate() else Shard(0) for axis in model_shard.placements]
    return nn.Parameter(distribute_tensor(parameter.detach(), model_shard.device_mesh, placements))


def _local_part(whole: Tensor, shard: Any) -> Tensor:
    mesh = shard.device_mesh
    for axis, placement in enumerate(shard.placements):
        if placement.is_shard():
            size = whole.shape[placement.dim]
            step = -(-size // mesh.size(axis))
            start = min(size, step * mesh.get_local_rank(axis))
            whole = whole.narrow(placement.dim, start, min(step, size - start))
    return whole


def as_shard(whole: Tensor, like: Any) -> Tensor:
    shard: Any = torch.zeros_like(like, dtype=whole.dtype, requires_grad=False)
    shard.to_local().copy_(_local_part(whole, like))
    return shard


def _zeros(pairs: Pairs) -> tuple[Tensor, list[Tensor]]:
    """Returns one flat tensor of zeros, and a view of it in each parameter's shape."""
    sizes = [whole.numel() for whole, _ in pairs]
    flat = pairs[0][0].new_zeros(sum(sizes))
    return flat, [part.view(whole.shape) for part, (whole, _) in zip(flat.split(sizes), pairs, strict=True)]


def _sum(tensor: Tensor, shard: Any, over_replicas: bool = True) -> None:
    for axis, placement in enumerate(shard.placements):
        if over_replicas or placement.is_shard():
            dist.all_reduce(tensor, group=shard.device_mesh.get_group(axis))


@torch.no_grad()
def gather(pairs: Pairs) -> None:
    """Writes all processes' shards into the whole parameters."""
    flat, parts = _zeros(pairs)
    for part, (_, shard) in zip(parts, pairs, strict=True):
        _local_part(part, shard).copy_(shard.to_local())
    _sum(flat, pairs[0][1], over_replicas=False)
    for part, (whole, _) in zip(parts, pairs, strict=True):
        whole.copy_(part)


@torch.no_grad()
def scatter(pairs: Pairs) -> None:
    """Writes the whole parameters into this process's shards, which needs no collective."""
    for whole, shard in pairs:
        shard.to_local().copy_(_local_part(whole, shard))


@torch.no_grad()
def reduce_gradients(pairs: Pairs) -> None:
    """Moves the mean over the processes into the shards' `.grad`. One that no process has stays None."""
    counts = pairs[0][0].new_tensor([whole.grad is not None for whole, _ in pairs])
    _sum(counts, pairs[0][1])
    if not (pairs := [pair for pair, count in zip(pairs, counts.tolist(), strict=True) if count]):
        return
    flat, parts = _zeros(pairs)
    for part, (whole, _) in zip(parts, pairs, strict=True):
        if whole.grad is not None:
            part.copy_(whole.grad)
        whole.grad = None
    _sum(flat.div_(pairs[0][1].device_mesh.size()), pairs[0][1])
    for part, (_, shard) in zip(parts, pairs, strict=True):
        if shard.grad is None:
            shard.grad = torch.zeros_like(shard)
        local = shard.grad.to_local()
        local.add_(_local_part(part, shard).to(local))
