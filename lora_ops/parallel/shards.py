"""Cuts a layer's adapters and base into one process's part, and back. Only `unshard` communicates."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fake_impls import checks
from lora_ops.functional import Adapters, unpack
from lora_ops.ops.arguments import require, require_int, require_tensors
from lora_ops.ops.autocast import autocast_dtype
from lora_ops.parallel.collectives import Group, group_of, joined

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Cut(NamedTuple):
    """How a shard was cut. The sizes are the whole layer's."""

    kind: Literal["columns", "rows", "experts"]
    group: Group
    fully_sharded: bool
    inputs: int
    widths: tuple[int, ...]
    # The dimension along which each factor is cut.
    a_dim: int
    b_dim: int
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
    The constructor is not public. `dataclasses.replace` gives a shard with other tensors.

    adapters: this process's tensors. `scaling` and `ranks` are whole.
    num_experts, expert_map: the local experts, as `route_moe` takes them. None for a dense layer.
    """

    adapters: Adapters
    _: KW_ONLY
    num_experts: int | None = None
    expert_map: Tensor | None = None
    _cut: Cut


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
        require_int(name, count)
        count = int(count)
        if count < 1 or width % count:
            raise ValueError(f"{name} must be a divisor of the width {width} of b[{index}], got {count}")
        if count % group.size and group.size % count:
            raise ValueError(
                f"{name} must be a multiple or a divisor of the {group.size} processes, got {count}"
            )
    return [max(group.size // int(count), 1) for count in heads]


def _check_experts(adapters: Adapters, num_experts: int, group: Group) -> None:
    """The ops' limit is on a process's own experts. Every process refuses if any would have too many."""
    if num_experts < group.size:
        raise ValueError(f"num_experts must be at least the {group.size} processes, got {num_experts}")
    if num_experts > checks.MAX_EXPERTS * group.size:
        raise ValueError(
            f"num_experts must be at most {checks.MAX_EXPERTS} for each of the {group.size} processes, "
            f"got {num_experts}"
        )
    for name, factors in (("a", adapters.a), ("b", adapters.b)):
        for index, factor in enumerate(factors):
            if (count := factor.shape[1]) not in (1, num_experts):
                raise ValueError(
                    f"num_experts must be the {count} experts of {name}[{index}], got {num_experts}"
                )


def _cut_adapters(
    kind: Literal["columns", "rows", "experts"],
    whole: Adapters,
    group: Group,
    fully_sharded: bool,
    a_cut: tuple[int, list[int]],
    b_cut: tuple[int, list[int]],
) -> tuple[Adapters, Cut]:
    """`a_cut` and `b_cut` are a dimension, and the number of copies of each slice."""
    a, b = (
        [_own(_part(factor, dim, group, n), factor) for factor, n in zip(factors, copies, strict=True)]
        for factors, (dim, copies) in ((whole.a, a_cut), (whole.b, b_cut))
    )
    scaling, ranks = (None if tensor is None else _own(tensor, tensor) for tensor in whole[2:])
    cut = Cut(
        kind,
        group,
        fully_sharded,
        inputs=whole.a[0].shape[-1],
        widths=tuple(factor.shape[-2] for factor in whole.b),
        a_dim=a_cut[0],
        b_dim=b_cut[0],
        a_copies=tuple(a_cut[1]),
        b_copies=tuple(b_cut[1]),
        a_shapes=tuple(tuple(factor.shape[1:]) for factor in a),
        b_shapes=tuple(tuple(factor.shape[1:]) for factor in b),
    )
    return Adapters(a, b, scaling, ranks), cut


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
    own, cut = _cut_adapters("columns", adapters, members, fully_sharded, a_cut, b_cut)
    return Shard(own, _cut=cut)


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
    own, cut = _cut_adapters("rows", adapters, members, fully_sharded, a_cut, b_cut)
    return Shard(own, _cut=cut)


def shard_experts(adapters: Adapters, num_experts: int, *, group: "ProcessGroup | None" = None) -> Shard:
    """This process's copy of a run of the `num_experts` experts. A factor that they all share stays whole.

    Where the experts do not divide, the first processes have one more.
    """
    members = group_of(group)
    _check_whole(adapters, has_experts=True)
    require_int("num_experts", num_experts)
    num_experts = int(num_experts)
    _check_experts(adapters, num_experts, members)
    a_cut, b_cut = (
        (1, [members.size if factor.shape[1] == 1 else 1 for factor in factors]) for factors in adapters[:2]
    )
    own, cut = _cut_adapters("experts", adapters, members, False, a_cut, b_cut)
    expert_map = torch.full((num_experts,), -1, dtype=torch.int32, device=adapters.a[0].device)
    local = _part(expert_map, 0, members)
    local.copy_(torch.arange(len(local)))
    return Shard(own, num_experts=len(local), expert_map=expert_map, _cut=cut._replace(experts=num_experts))


def require_shard(name: str, shard: Shard) -> Cut:
    require(name, shard, Shard, "a Shard from shard_columns(), shard_rows() or shard_experts()")
    return shard._cut


def check_operand(name: str, tensor: Tensor, form: str, shape: tuple[int, ...], like: Tensor) -> None:
    dtype = like.dtype
    if tensor.dtype != dtype and tensor.dtype in checks.FLOAT_DTYPES and autocast_dtype(like.device):
        dtype = tensor.dtype
    checks.shaped(name, tensor, form, shape, dtype, like.device)


def check_as_cut(adapters: Adapters, cut: Cut, x: Tensor | None = None) -> None:
    """The ops would find a fault in B only after the exchange of hidden, and a wrong cut not at all."""
    a, b, scaling, ranks = unpack(adapters)
    checks.dimensions("a", a, "R, K", cut.kind == "experts")
    num_slots, like = a[0].shape[0], a[0] if x is None else x
    for name, factors, shapes in (("a", a, cut.a_shapes), ("b", b, cut.b_shapes)):
        if len(factors) != len(shapes):
            raise ValueError(f"{name} must have {len(shapes)} slices as it was cut, got {len(factors)}")
        for index, factor in enumerate(factors):
            check_operand(f"{name}[{index}]", factor, "as it was cut", (num_slots, *shapes[index]), like)
    checks.per_slot(scaling, ranks, num_slots, like.device)


def shard_base(tensor: Tensor, shard: Shard) -> Tensor:
    """This process's copy of the part of a base weight [N, K] or bias [N] that goes with `shard`.

    For experts it takes any tensor [E, ...]. The bias of a row-parallel layer stays whole.
    """
    require_tensors(tensor=tensor)
    cut, shape = require_shard("shard", shard), checks.shape_of(tensor)
    group, width = cut.group, sum(cut.widths)
    if cut.kind == "experts":
        if shape[:1] != [cut.experts]:
            raise ValueError(f"tensor must be [E, ...] = [{cut.experts}, ...], got {shape}")
        return _own(_part(tensor, 0, group), tensor)
    if shape not in ([width, cut.inputs], [width]):
        raise ValueError(
            f"tensor must be the whole weight [N, K] = {[width, cut.inputs]} or bias [N], got {shape}"
        )
    if cut.kind == "rows":
        return _own(_part(tensor, 1, group) if len(shape) == 2 else tensor, tensor)
    slices = zip(tensor.detach().split(cut.widths), cut.b_copies, strict=True)
    return _own(torch.cat([_part(rows, 0, group, copies) for rows, copies in slices]), tensor)


def _whole(part: Tensor, dim: int, copies: int, cut: Cut) -> Tensor:
    """The inverse of `_part`. Only experts can be cut unevenly, and they are padded for the exchange."""
    part, runs = part.detach(), cut.group.size // copies
    if runs == 1:
        return part.clone(memory_format=torch.contiguous_format)
    size = cut.experts or runs * part.shape[dim]
    sizes = [size // runs + (run < size % runs) for run in range(runs)]
    padded = F.pad(part.movedim(dim, -1), (0, sizes[0] - part.shape[dim]))
    parts = zip(joined(padded, cut.group)[::copies], sizes, strict=True)
    return torch.cat([each[..., :n] for each, n in parts], -1).movedim(-1, dim).contiguous()


def unshard(shard: Shard) -> Adapters:
    """A copy of the whole adapters as they are now, with no gradient. Every process must call it."""
    cut = require_shard("shard", shard)
    check_as_cut(shard.adapters, cut)
    a, b, scaling, ranks = shard.adapters
    a = [_whole(factor, cut.a_dim, n, cut) for factor, n in zip(a, cut.a_copies, strict=True)]
    b = [_whole(factor, cut.b_dim, n, cut) for factor, n in zip(b, cut.b_copies, strict=True)]
    scaling, ranks = (None if tensor is None else tensor.detach().clone() for tensor in (scaling, ranks))
    return Adapters(a, b, scaling, ranks)
