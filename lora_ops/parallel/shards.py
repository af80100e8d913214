"""Cuts a layer's adapters and base into one process's part. Nothing here communicates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from torch import Tensor

from fake_impls import checks, experts
from lora_ops.arguments import require, require_tensors
from lora_ops.functional import Adapters, unpack
from lora_ops.parallel.collectives import Group, group_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Layout(NamedTuple):
    """How a shard was cut. The sizes are the whole layer's."""

    kind: Literal["columns", "rows", "experts"]
    group: Group
    fully_sharded: bool
    inputs: int
    widths: tuple[int, ...]
    # For each slice, how many neighbouring processes hold the same part of the factor.
    a_copies: tuple[int, ...]
    b_copies: tuple[int, ...]
    # For each slice, the shard's own sizes after L.
    a_shapes: tuple[tuple[int, ...], ...]
    b_shapes: tuple[tuple[int, ...], ...]
    experts: int = 0


@dataclass(frozen=True, eq=False)
class Shard:
    """One process's part of a layer's adapters, from `shard_columns`, `shard_rows` or `shard_experts`.

    It remembers how it was cut, so that the layer cannot be run in another form or miss a gradient's sum.

    adapters: this process's tensors. `scaling` and `ranks` are whole.
    num_experts, expert_map: the local experts, as `route_moe` takes them. None for a dense layer.
    """

    adapters: Adapters
    _layout: Layout
    num_experts: int | None = None
    expert_map: Tensor | None = None


def _own(part: Tensor, whole: Tensor) -> Tensor:
    """A leaf with memory of its own, so that the whole can be freed and an optimiser takes the part."""
    part = part.detach().clone(memory_format=torch.contiguous_format)
    if isinstance(whole, torch.nn.Parameter):
        return torch.nn.Parameter(part, whole.requires_grad)
    return part.requires_grad_(whole.requires_grad)


def _part(tensor: Tensor, dim: int, group: Group, copies: int = 1) -> Tensor:
    """This process's view, where each run of `copies` processes has the same one."""
    return tensor.tensor_split(group.size // copies, dim)[group.process // copies]


def _check_whole(adapters: Adapters, has_experts: bool) -> None:
    a, b, scaling, ranks = unpack(adapters)
    checks.dimensions("a", a, "R, K", has_experts)
    checks.activations("a[0]", a[0])
    num_slots, rank = checks.factors_a(a, a[0], has_experts)
    checks.factors_b(b, "a", len(a), num_slots, rank, a[0], has_experts)
    checks.per_slot(scaling, ranks, num_slots, a[0].device)


def _check_divides(name: str, size: int, group: Group, advice: str = "") -> None:
    if size % group.size:
        raise ValueError(f"{name} must be a multiple of the {group.size} processes, got {size}{advice}")


def _copies_of_rank(adapters: Adapters, fully_sharded: bool, group: Group) -> list[int]:
    """For the factor that the base layer's cut leaves whole."""
    require("fully_sharded", fully_sharded, bool, "a bool")
    if fully_sharded:
        advice = ": pad the factors, and give the true ranks in `ranks`"
        _check_divides("the rank R of fully sharded adapters", adapters.a[0].shape[-2], group, advice)
    return [1 if fully_sharded else group.size] * len(adapters.a)


def _copies_of_heads(b: Sequence[Tensor], heads: Sequence[int] | None, group: Group) -> list[int]:
    if heads is None:
        for index, factor in enumerate(b):
            _check_divides(f"the width N_s of b[{index}]", factor.shape[-2], group)
        return [1] * len(b)
    require("heads", heads, (list, tuple), "a list or tuple with an int for each slice, or None")
    if len(heads) != len(b):
        raise ValueError(f"heads must have {len(b)} entries, one for each slice, got {len(heads)}")
    for index, (count, factor) in enumerate(zip(heads, b, strict=True)):
        name, width = f"heads[{index}]", factor.shape[-2]
        require(name, count, int, "an int")
        if count < 1 or width % count:
            raise ValueError(f"{name} must be a divisor of the width {width} of b[{index}], got {count}")
        if count % group.size and group.size % count:
            raise ValueError(
                f"{name} must be a multiple or a divisor of the {group.size} processes, got {count}"
            )
    return [max(group.size // count, 1) for count in heads]


def _cut(
    kind: Literal["columns", "rows", "experts"],
    whole: Adapters,
    group: Group,
    fully_sharded: bool,
    a_cut: tuple[int, list[int]],
    b_cut: tuple[int, list[int]],
) -> tuple[Adapters, Layout]:
    """A cut is a dimension, and the number of copies of each slice."""
    a, b = (
        [_own(_part(factor, dim, group, n), factor) for factor, n in zip(factors, copies, strict=True)]
        for factors, (dim, copies) in ((whole.a, a_cut), (whole.b, b_cut))
    )
    scaling, ranks = (None if tensor is None else _own(tensor, tensor) for tensor in whole[2:])
    layout = Layout(
        kind,
        group,
        fully_sharded,
        inputs=whole.a[0].shape[-1],
        widths=tuple(factor.shape[-2] for factor in whole.b),
        a_copies=tuple(a_cut[1]),
        b_copies=tuple(b_cut[1]),
        a_shapes=tuple(tuple(factor.shape[1:]) for factor in a),
        b_shapes=tuple(tuple(factor.shape[1:]) for factor in b),
    )
    return Adapters(a, b, scaling, ranks), layout


def shard_columns(
    adapters: Adapters,
    *,
    heads: Sequence[int] | None = None,
    fully_sharded: bool = False,
    group: "ProcessGroup | None" = None,
) -> Shard:
    """This process's copy of its part of a column-parallel layer: of each slice's outputs, in B.

    heads: each slice's number of heads, which are never split. With fewer heads than processes, neighbours
        hold the same head.
    fully_sharded: cut A along the rank, instead of keeping it whole.
    """
    members = group_of(group)
    _check_whole(adapters, has_experts=False)
    a_cut = -2, _copies_of_rank(adapters, fully_sharded, members)
    b_cut = -2, _copies_of_heads(adapters.b, heads, members)
    return Shard(*_cut("columns", adapters, members, fully_sharded, a_cut, b_cut))


def shard_rows(
    adapters: Adapters, *, fully_sharded: bool = False, group: "ProcessGroup | None" = None
) -> Shard:
    """This process's copy of its part of a row-parallel layer: of the inputs, in A.

    fully_sharded: cut B along the rank, instead of keeping it whole.
    """
    members = group_of(group)
    _check_whole(adapters, has_experts=False)
    _check_divides("the inputs K of a", adapters.a[0].shape[-1], members)
    a_cut = -1, [1] * len(adapters.a)
    b_cut = -1, _copies_of_rank(adapters, fully_sharded, members)
    return Shard(*_cut("rows", adapters, members, fully_sharded, a_cut, b_cut))


def shard_experts(adapters: Adapters, num_experts: int, *, group: "ProcessGroup | None" = None) -> Shard:
    """This process's copy of a run of the `num_experts` experts. A factor that they all share stays whole.

    Where the experts do not divide, the first processes have one more.
    """
    members = group_of(group)
    _check_whole(adapters, has_experts=True)
    require("num_experts", num_experts, int, "an int")
    if num_experts < members.size:
        raise ValueError(f"num_experts must be at least the {members.size} processes, got {num_experts}")
    experts.check_counts(a=adapters.a, b=adapters.b)
    count = max(factor.shape[1] for factor in (*adapters.a, *adapters.b))
    if count not in (1, num_experts):
        raise ValueError(f"num_experts must be the {count} experts of the factors, got {num_experts}")
    a_cut, b_cut = (
        (1, [members.size if factor.shape[1] == 1 else 1 for factor in factors]) for factors in adapters[:2]
    )
    own, layout = _cut("experts", adapters, members, False, a_cut, b_cut)
    expert_map = torch.full((num_experts,), -1, dtype=torch.int32, device=adapters.a[0].device)
    local = _part(expert_map, 0, members)
    local.copy_(torch.arange(len(local)))
    return Shard(own, layout._replace(experts=num_experts), len(local), expert_map)


def require_shard(name: str, shard: Shard) -> Layout:
    require(name, shard, Shard, "a Shard from shard_columns(), shard_rows() or shard_experts()")
    return shard._layout


def shard_base(tensor: Tensor, shard: Shard) -> Tensor:
    """This process's copy of the part of a base weight [N, K] or bias [N] that goes with `shard`.

    For experts it takes any tensor [E, ...]. The bias of a row-parallel layer stays whole.
    """
    require_tensors(tensor=tensor)
    layout, shape = require_shard("shard", shard), checks.shape_of(tensor)
    group, width = layout.group, sum(layout.widths)
    if layout.kind == "experts":
        if shape[:1] != [layout.experts]:
            raise ValueError(f"tensor must be [E, ...] = [{layout.experts}, ...], got {shape}")
        return _own(_part(tensor, 0, group), tensor)
    if shape not in ([width, layout.inputs], [width]):
        raise ValueError(
            f"tensor must be the whole weight [N, K] = {[width, layout.inputs]} or bias [N], got {shape}"
        )
    if layout.kind == "rows":
        return _own(_part(tensor, 1, group) if len(shape) == 2 else tensor, tensor)
    slices = zip(tensor.detach().split(layout.widths), layout.b_copies, strict=True)
    return _own(torch.cat([_part(rows, 0, group, copies) for rows, copies in slices]), tensor)
