"""Shards a layer's adapters and base weights, and joins the shards again. Only `unshard` communicates."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fake_impls import checks
from lora_ops.core.arguments import require, require_int
from lora_ops.core.autocast import autocast_dtype
from lora_ops.functional import Adapters, unpack
from lora_ops.packed_weight import PackedWeight, pack_weight
from lora_ops.parallel.collectives import Group, group_of, joined

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# The last two have experts: each process has some of them, or a part of the inner size of each.
Kind = Literal["columns", "rows", "experts", "inner"]
Base = TypeVar("Base", Tensor, PackedWeight)


class Sharding(NamedTuple):
    """How a layer was sharded. The sizes are the full layer's."""

    kind: Kind
    group: Group
    fully_sharded: bool
    in_features: int
    out_features: tuple[int, ...]
    # The dimension along which A and B are each sharded.
    a_dim: int
    b_dim: int
    # For each slice, how many neighbouring processes hold the same part of A, or of B.
    a_copies: tuple[int, ...]
    b_copies: tuple[int, ...]
    # For each slice, the shape of this process's A, or B, without L.
    a_shapes: tuple[tuple[int, ...], ...]
    b_shapes: tuple[tuple[int, ...], ...]
    experts: int = 0
    b_runs: int = 1  # 2 where one slice of B holds gate and up, which are each sharded


@dataclass(frozen=True, eq=False)
class Shard:
    """One process's part of a layer's adapters, from `shard_columns`, `shard_rows` or `shard_experts`.

    It remembers how it was sharded, so that the layer cannot be run in another form or miss a gradient's sum.
    The constructor is not public. `dataclasses.replace` gives a shard with other tensors.

    Attributes:
        adapters: This process's tensors. `scaling` and `ranks` are replicated.
        num_experts: The number of local experts, for `route_moe`. None for a dense layer.
        expert_map: The local expert, or -1, of each global one, for `route_moe`. None for a dense layer.
    """

    adapters: Adapters
    _: KW_ONLY
    num_experts: int | None = None
    expert_map: Tensor | None = None
    _sharding: Sharding


def leaf_copy(part: Tensor, full: Tensor) -> Tensor:
    """Copies a part into a new leaf, so that an optimiser takes it and the full tensor can be freed."""
    part = part.detach().clone(memory_format=torch.contiguous_format)
    if isinstance(full, torch.nn.Parameter):
        return torch.nn.Parameter(part, full.requires_grad)
    return part.requires_grad_(full.requires_grad)


def part_of(tensor: Tensor, dim: int, group: Group, copies: int = 1, runs: int = 1) -> Tensor:
    """Returns this process's part of a tensor along `dim`. Each `copies` neighbours get the same part.

    With `runs` above 1, the tensor is that many equal pieces, such as gate and up, and each is shared out.
    """
    parts = [
        run.tensor_split(group.size // copies, dim)[group.process // copies]
        for run in tensor.tensor_split(runs, dim)
    ]
    return parts[0] if runs == 1 else torch.cat(parts, dim)


def part_of_base(base: Base, take: Callable[[Tensor], Tensor], name: str) -> Base:
    """Copies what `take` picks from a base weight or bias. A 4-bit weight is unpacked for that."""
    if isinstance(base, Tensor):
        return leaf_copy(take(base.detach()), base)
    codes, scales, zeros = base.unpack()
    codes = take(codes)
    if base.group_size < base.shape[-1] and codes.shape[-1] % base.group_size:
        raise ValueError(
            f"{name} has groups of {base.group_size} inputs, so each process's inputs must be a multiple of "
            f"that, got {codes.shape[-1]}"
        )
    # Where one scale covers all inputs, the processes that share them out each keep it.
    if scales.shape[-1] > 1 or codes.shape[-1] == base.shape[-1]:
        scales, zeros = take(scales), None if zeros is None else take(zeros)
    return pack_weight(codes, scales, zeros, format=base.format)


def _check_full(adapters: Adapters, has_experts: bool) -> None:
    a, b, scaling, ranks = unpack(adapters)
    checks.dimensions("a", a, "R, K", has_experts)
    checks.activations("a[0]", a[0])
    num_slots, rank = checks.lora_a(a, a[0], has_experts)
    checks.lora_b(b, "a", len(a), num_slots, rank, a[0], has_experts)
    checks.per_slot(scaling, ranks, num_slots, a[0].device)


def check_divides(name: str, size: int, group: Group, advice: str = "") -> None:
    if size % group.size:
        raise ValueError(f"{name} must be a multiple of the {group.size} processes, got {size}{advice}")


def _copies_of_rank(adapters: Adapters, fully_sharded: bool, group: Group) -> list[int]:
    """Counts each slice's copies of the factor, A or B, that can only be sharded along the rank."""
    require("fully_sharded", fully_sharded, bool, "a bool")
    if fully_sharded:
        advice = ": pad A and B, and give the true ranks in `ranks`"
        check_divides("the rank R of fully sharded adapters", adapters.a[0].shape[-2], group, advice)
    return [1 if fully_sharded else group.size] * len(adapters.a)


def _copies_of_heads(b: Sequence[Tensor], heads: Sequence[int] | None, group: Group) -> list[int]:
    """Counts the processes that share each head of each slice, which is 1 unless heads are too few."""
    if heads is None:
        for index, matrix in enumerate(b):
            check_divides(f"the out_features N_s of b[{index}]", matrix.shape[-2], group)
        return [1] * len(b)
    require("heads", heads, (list, tuple), "a list or tuple with an int for each slice, or None")
    if len(heads) != len(b):
        raise ValueError(f"heads must have {len(b)} entries, one for each slice, got {len(heads)}")
    for index, (count, matrix) in enumerate(zip(heads, b, strict=True)):
        name, size = f"heads[{index}]", matrix.shape[-2]
        require_int(name, count)
        count = int(count)
        if count < 1 or size % count:
            raise ValueError(f"{name} must be a divisor of b[{index}]'s {size} out_features, got {count}")
        if count % group.size and group.size % count:
            raise ValueError(
                f"{name} must be a multiple or a divisor of the {group.size} processes, got {count}"
            )
    return [max(group.size // int(count), 1) for count in heads]


def local_experts(num_experts: int, group: Group, device: torch.device) -> tuple[Tensor, int]:
    """Returns this process's `expert_map`, and how many experts it has.

    The ops' limit is on the experts of one process. Every process refuses if any would have too many.
    """
    if num_experts < group.size:
        raise ValueError(f"num_experts must be at least the {group.size} processes, got {num_experts}")
    if num_experts > checks.MAX_EXPERTS * group.size:
        raise ValueError(
            f"num_experts must be at most {checks.MAX_EXPERTS} for each of the {group.size} processes, "
            f"got {num_experts}"
        )
    expert_map = torch.full((num_experts,), -1, dtype=torch.int32, device=device)
    local = part_of(expert_map, 0, group)
    local.copy_(torch.arange(len(local)))
    return expert_map, len(local)


def _check_experts(adapters: Adapters, num_experts: int) -> None:
    for name, matrices in (("a", adapters.a), ("b", adapters.b)):
        for index, matrix in enumerate(matrices):
            if (count := matrix.shape[1]) not in (1, num_experts):
                raise ValueError(
                    f"num_experts must be the {count} experts of {name}[{index}], got {num_experts}"
                )


def shard_adapters(
    kind: Kind,
    full: Adapters,
    group: Group,
    fully_sharded: bool,
    a_split: tuple[int, list[int]],
    b_split: tuple[int, list[int]],
    b_runs: int = 1,
) -> tuple[Adapters, Sharding]:
    """Copies this process's part of the full adapters, and records how they were sharded.

    `a_split` and `b_split` are each the dimension to shard, and how many processes share each slice's part.
    """
    a, b = (
        [
            leaf_copy(part_of(matrix, dim, group, n, runs), matrix)
            for matrix, n in zip(matrices, copies, strict=True)
        ]
        for matrices, (dim, copies), runs in ((full.a, a_split, 1), (full.b, b_split, b_runs))
    )
    scaling, ranks = (None if tensor is None else leaf_copy(tensor, tensor) for tensor in full[2:])
    sharding = Sharding(
        kind,
        group,
        fully_sharded,
        in_features=full.a[0].shape[-1],
        out_features=tuple(matrix.shape[-2] for matrix in full.b),
        a_dim=a_split[0],
        b_dim=b_split[0],
        a_copies=tuple(a_split[1]),
        b_copies=tuple(b_split[1]),
        a_shapes=tuple(tuple(matrix.shape[1:]) for matrix in a),
        b_shapes=tuple(tuple(matrix.shape[1:]) for matrix in b),
        b_runs=b_runs,
    )
    return Adapters(a, b, scaling, ranks), sharding


def shard_columns(
    adapters: Adapters,
    *,
    heads: Sequence[int] | None = None,
    fully_sharded: bool = False,
    group: "ProcessGroup | None" = None,
) -> Shard:
    """Copy this process's part of a column-parallel layer's adapters: B is sharded along `out_features`.

    Args:
        adapters: The full adapters, the same on every process.
        heads: Each slice's number of heads, which are never split. With fewer heads than processes,
            neighbours hold the same head.
        fully_sharded: Shard A along the rank, instead of replicating it.
        group: The processes, or None for the default group.
    """
    members = group_of(group)
    _check_full(adapters, has_experts=False)
    a_split = -2, _copies_of_rank(adapters, fully_sharded, members)
    b_split = -2, _copies_of_heads(adapters.b, heads, members)
    local, sharding = shard_adapters("columns", adapters, members, fully_sharded, a_split, b_split)
    return Shard(local, _sharding=sharding)


def shard_rows(
    adapters: Adapters, *, fully_sharded: bool = False, group: "ProcessGroup | None" = None
) -> Shard:
    """Copy this process's part of a row-parallel layer's adapters: A is sharded along `in_features`.

    Args:
        adapters: The full adapters, the same on every process.
        fully_sharded: Shard B along the rank, instead of replicating it.
        group: The processes, or None for the default group.
    """
    members = group_of(group)
    _check_full(adapters, has_experts=False)
    check_divides("the in_features K of a", adapters.a[0].shape[-1], members)
    a_split = -1, [1] * len(adapters.a)
    b_split = -1, _copies_of_rank(adapters, fully_sharded, members)
    local, sharding = shard_adapters("rows", adapters, members, fully_sharded, a_split, b_split)
    return Shard(local, _sharding=sharding)


def shard_experts(adapters: Adapters, num_experts: int, *, group: "ProcessGroup | None" = None) -> Shard:
    """Copy the adapters of this process's run of experts. An A or B that all experts share is replicated.

    Args:
        adapters: The full adapters, the same on every process.
        num_experts: The number over all processes. If it does not divide, the first processes have one more.
        group: The processes, or None for the default group.
    """
    members = group_of(group)
    _check_full(adapters, has_experts=True)
    require_int("num_experts", num_experts)
    num_experts = int(num_experts)
    expert_map, count = local_experts(num_experts, members, adapters.a[0].device)
    _check_experts(adapters, num_experts)
    a_split, b_split = (
        (1, [members.size if matrix.shape[1] == 1 else 1 for matrix in matrices]) for matrices in adapters[:2]
    )
    local, sharding = shard_adapters("experts", adapters, members, False, a_split, b_split)
    return Shard(
        local, num_experts=count, expert_map=expert_map, _sharding=sharding._replace(experts=num_experts)
    )


def require_shard(name: str, shard: Shard) -> Sharding:
    require(name, shard, Shard, "a Shard from shard_columns(), shard_rows() or shard_experts()")
    return shard._sharding


def check_operand(name: str, tensor: Tensor, form: str, shape: tuple[int, ...], like: Tensor) -> None:
    """Checks a shape, and the dtype and device against `like`. Under autocast, any float dtype will do."""
    dtype = like.dtype
    if tensor.dtype != dtype and tensor.dtype in checks.FLOAT_DTYPES and autocast_dtype(like.device):
        dtype = tensor.dtype
    checks.shaped(name, tensor, form, shape, dtype, like.device)


def check_shard(adapters: Adapters, sharding: Sharding, x: Tensor | None = None) -> None:
    """Checks that a shard's tensors are still as they were sharded, and suit x.

    The ops would find a fault in B only after the exchange of hidden, and a wrong sharding not at all.
    """
    a, b, scaling, ranks = unpack(adapters)
    checks.dimensions("a", a, "R, K", sharding.kind in ("experts", "inner"))
    num_slots, like = a[0].shape[0], a[0] if x is None else x
    for name, matrices, shapes in (("a", a, sharding.a_shapes), ("b", b, sharding.b_shapes)):
        if len(matrices) != len(shapes):
            raise ValueError(f"{name} must have {len(shapes)} slices as it was sharded, got {len(matrices)}")
        for index, matrix in enumerate(matrices):
            check_operand(f"{name}[{index}]", matrix, "as it was sharded", (num_slots, *shapes[index]), like)
    checks.per_slot(scaling, ranks, num_slots, like.device)


def shard_base(tensor: Base, shard: Shard) -> Base:
    """Copy this process's part of a base weight or bias. The bias of a row-parallel layer is replicated.

    Args:
        tensor: The full weight `[N, K]` or bias `[N]`. For experts, any tensor `[E, ...]`. A weight may be
            a `PackedWeight`.
        shard: The adapters of the same layer.
    """
    require("tensor", tensor, (Tensor, PackedWeight), "a tensor or a PackedWeight")
    sharding, shape = require_shard("shard", shard), list(tensor.shape)
    group, rows = sharding.group, sum(sharding.out_features)
    if sharding.kind == "inner":
        raise ValueError("shard is of a tensor-parallel expert layer, whose weights shard_moe() has sharded")
    if sharding.kind == "experts":
        if shape[:1] != [sharding.experts]:
            raise ValueError(f"tensor must be [E, ...] = [{sharding.experts}, ...], got {shape}")
        return part_of_base(tensor, lambda full: part_of(full, 0, group), "tensor")
    if shape not in ([rows, sharding.in_features], [rows]):
        raise ValueError(
            f"tensor must be the full weight [N, K] = {[rows, sharding.in_features]} or bias [N], got {shape}"
        )
    if sharding.kind == "rows":
        return part_of_base(
            tensor, lambda full: part_of(full, 1, group) if len(shape) == 2 else full, "tensor"
        )

    def columns(full: Tensor) -> Tensor:
        slices = zip(full.split(sharding.out_features), sharding.b_copies, strict=True)
        return torch.cat([part_of(outputs, 0, group, copies) for outputs, copies in slices])

    return part_of_base(tensor, columns, "tensor")


def _unsharded(part: Tensor, dim: int, copies: int, sharding: Sharding) -> Tensor:
    """Gathers what `part_of` shared out. Only experts can be uneven, and are padded for the exchange."""
    part, runs = part.detach(), sharding.group.size // copies
    if runs == 1:
        return part.clone(memory_format=torch.contiguous_format)
    size = sharding.experts or runs * part.shape[dim]
    sizes = [size // runs + (run < size % runs) for run in range(runs)]
    padded = F.pad(part.movedim(dim, -1), (0, sizes[0] - part.shape[dim]))
    parts = zip(joined(padded, sharding.group)[::copies], sizes, strict=True)
    return torch.cat([received[..., :length] for received, length in parts], -1).movedim(-1, dim).contiguous()


def unshard(shard: Shard) -> Adapters:
    """Gather a copy of the full adapters as they are now, with no gradient. Every process must call it."""
    sharding = require_shard("shard", shard)
    check_shard(shard.adapters, sharding)
    (a, b, scaling, ranks), dim = shard.adapters, sharding.b_dim
    a = [
        _unsharded(matrix, sharding.a_dim, n, sharding)
        for matrix, n in zip(a, sharding.a_copies, strict=True)
    ]
    b = [
        torch.cat(
            [_unsharded(run, dim, n, sharding) for run in matrix.tensor_split(sharding.b_runs, dim)], dim
        )
        for matrix, n in zip(b, sharding.b_copies, strict=True)
    ]
    scaling, ranks = (None if tensor is None else tensor.detach().clone() for tensor in (scaling, ranks))
    return Adapters(a, b, scaling, ranks)
