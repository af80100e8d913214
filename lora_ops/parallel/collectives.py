"""Every collective of the project, each paired with the one that its gradient needs.

PyTorch's own formulas take the loss to be the sum of the processes' losses. Here every process computes the
same loss, so those would multiply the gradients by the number of processes.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lora_ops import _compat
from lora_ops.core.grad_mode import is_trained

_ops = _compat.functional_collectives


class Group(NamedTuple):
    """A process group, and this process's place in it, as plain values that trace."""

    name: str
    size: int
    process: int


def group_of(group: "dist.ProcessGroup | None") -> Group:
    """Checks and describes a process group. None means the default group."""
    if not dist.is_available():
        raise RuntimeError("lora_ops.parallel needs torch.distributed, which this build of PyTorch lacks")
    if group is None:
        if not dist.is_initialized():
            raise ValueError("group is None, and there is no default group: call init_process_group() first")
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be None or a ProcessGroup with this process, got {type(group).__name__}")
    _compat.register_collectives()
    return Group(group.group_name, group.size(), group.rank())


def _all_reduce(tensor: Tensor, group: Group) -> Tensor:
    return _ops.wait_tensor.default(_ops.all_reduce.default(tensor.contiguous(), "sum", group.name))


def _all_gather(tensor: Tensor, group: Group) -> Tensor:
    """Concatenates the P processes' tensors [..., n] into [..., P * n]."""
    stacked = _ops.all_gather_into_tensor.default(tensor.contiguous(), group.size, group.name)
    return torch.cat(_ops.wait_tensor.default(stacked).chunk(group.size), -1)


def _reduce_scatter(hidden: Tensor, group: Group) -> Tensor:
    """Sums the P processes' hidden [S, T, R], and returns this one's share of the ranks, [S, T, R / P]."""
    stacked = torch.cat(hidden.chunk(group.size, -1))
    share = _ops.reduce_scatter_tensor.default(stacked, "sum", group.size, group.name)
    return _ops.wait_tensor.default(share)


def _sum_over_copies(tensor: Tensor, copies: int, group: Group) -> Tensor:
    """Sums a tensor within each run of `copies` neighbouring processes.

    One all-reduce over a stack with an entry for each run does that, so no subgroups are needed.
    """
    if copies == 1:
        return tensor
    if copies == group.size:
        return _all_reduce(tensor, group)
    runs, this_run, zeros = group.size // copies, group.process // copies, torch.zeros_like(tensor)
    by_run = torch.stack([tensor if run == this_run else zeros for run in range(runs)])
    return _all_reduce(by_run, group)[this_run].clone()


class _Copied(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group, copies: list[int], heights: list[int]) -> Tensor:
        ctx.group, ctx.copies, ctx.heights = group, copies, heights
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        parts = gradient.split(ctx.heights) if ctx.heights else [gradient]
        sums = [_sum_over_copies(part, n, ctx.group) for part, n in zip(parts, ctx.copies, strict=True)]
        return torch.cat(sums) if len(sums) > 1 else sums[0], None, None, None


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group, *sources: Tensor) -> Tensor:
        ctx.sources = len(sources)
        return _all_reduce(tensor, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, *[None] * ctx.sources


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return _all_gather(hidden, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _reduce_scatter(gradient, ctx.group), None


class _Scattered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return _reduce_scatter(hidden, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_gather(gradient, ctx.group), None


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return _all_gather(tensor, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.chunk(ctx.group.size, -1)[ctx.group.process], None


def copied(tensor: Tensor, group: Group, copies: int) -> Tensor:
    """Marks a tensor that each run of `copies` processes holds alike. Backward sums its gradient there."""
    return _Copied.apply(tensor, group, [copies], []) if copies > 1 and is_trained(tensor) else tensor


def copied_slices(tensor: Tensor, group: Group, copies: list[int], heights: list[int]) -> Tensor:
    """Does what `copied` does for a fused weight or bias, slice by slice. `heights` are the slices' rows."""
    if all(n == 1 for n in copies) or not is_trained(tensor):
        return tensor
    return _Copied.apply(tensor, group, copies, heights)


def summed(tensor: Tensor, group: Group, *sources: Tensor) -> Tensor:
    """Sums the processes' parts. Each part's gradient is that of the sum.

    Backward reaches `sources` even where `tensor` does not depend on them, so that a process that had no use
    for a copied tensor still joins in the sum of its gradient.
    """
    return (
        _Summed.apply(tensor, group, *sources) if is_trained(tensor, *sources) else _all_reduce(tensor, group)
    )


def gathered(hidden: Tensor, group: Group) -> Tensor:
    """Gathers hidden along the rank, for a use that differs between processes. Backward reduce-scatters."""
    return _Gathered.apply(hidden, group) if is_trained(hidden) else _all_gather(hidden, group)


def joined(tensor: Tensor, group: Group) -> tuple[Tensor, ...]:
    """Returns every process's tensor, for a use that is the same on all. Backward exchanges nothing."""
    concatenated = _Joined.apply(tensor, group) if is_trained(tensor) else _all_gather(tensor, group)
    return concatenated.chunk(group.size, -1)


def scattered(hidden: Tensor, group: Group) -> Tensor:
    """Sums hidden over the processes, and returns this one's share of the ranks. Backward all-gathers."""
    return _Scattered.apply(hidden, group) if is_trained(hidden) else _reduce_scatter(hidden, group)
