"""`lora_ops.moe` across processes, which share out either the experts or each expert's inner size."""

import functools
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from fake_impls import checks
from lora_ops import formats, functional
from lora_ops.core.arguments import require, require_optional, require_tensors
from lora_ops.core.weights import WHOLE
from lora_ops.functional import Adapters
from lora_ops.packed_weight import PackedWeight, as_arguments
from lora_ops.parallel.collectives import Group, copied, group_of, summed
from lora_ops.parallel.layers import with_summed_gradients
from lora_ops.parallel.shards import (
    Shard,
    check_divides,
    check_shard,
    leaf_copy,
    local_experts,
    part_of,
    part_of_base,
    shard_adapters,
    shard_experts,
)

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@dataclass(frozen=True, eq=False)
class MoeShard:
    """One process's part of a whole expert layer, from `shard_moe`.

    The attributes are its parts of the arguments of `lora_ops.moe`. The adapters are a `Shard` each, or None.
    The constructor is not public. `dataclasses.replace` gives a shard with other tensors.
    """

    w13: Tensor | PackedWeight
    w2: Tensor | PackedWeight
    adapters13: Shard | None
    adapters2: Shard | None
    _: KW_ONLY
    activation: str
    bias13: Tensor | None
    bias2: Tensor | None
    w13_scale: Tensor | None
    w2_scale: Tensor | None
    expert_map: Tensor | None
    _group: Group


def _on_meta(tensor: Any, is_cast: bool = False) -> Any:
    """Makes a meta tensor like this one, for checks.

    `is_cast` says that autocast could change its dtype. All such get bfloat16, since only the real call can
    tell whether they agree.
    """
    if tensor is None:
        return None
    if isinstance(tensor, PackedWeight):
        return tensor.to("meta")
    dtype = torch.bfloat16 if is_cast and tensor.dtype in checks.FLOAT_DTYPES else tensor.dtype
    return torch.empty(tensor.shape, dtype=dtype, device="meta")


def _adapters_on_meta(adapters: Adapters) -> Adapters:
    a, b, scaling, ranks = functional.unpack(adapters)
    a, b = ([_on_meta(matrix, is_cast=True) for matrix in slices] for slices in (a, b))
    return Adapters(a, b, _on_meta(scaling), _on_meta(ranks))


def _check_layer(tensors: dict[str, Any], adapters: list[Adapters | None], activation: str) -> None:
    """Checks a layer's tensors and adapters, by calling `moe` on meta tensors with no tokens."""
    for name in ("w13", "w2", "bias13", "bias2"):
        tensor, is_scaled = tensors[name], tensors.get(f"{name}_scale") is not None
        if isinstance(tensor, Tensor) and tensor.dtype != torch.float8_e4m3fn and not is_scaled:
            checks.activations(name, tensor)
    layer = {name: _on_meta(tensor, is_cast=not name.endswith("scale")) for name, tensor in tensors.items()}
    layer["adapters13"], layer["adapters2"] = (given and _adapters_on_meta(given) for given in adapters)
    x = torch.empty((0, layer["w2"].shape[1]), dtype=torch.bfloat16, device="meta")
    ids = x.new_empty((0, 1), dtype=torch.int32)
    functional.moe(x, slots=ids[:, 0], topk_ids=ids, topk_weights=ids.float(), activation=activation, **layer)


def _copy_of_part(tensors: dict[str, Any], name: str, dim: int, group: Group, runs: int = 1) -> Any:
    take = functools.partial(part_of, dim=dim, group=group, runs=runs)
    return None if tensors[name] is None else part_of_base(tensors[name], take, name)


def _by_experts(
    tensors: dict[str, Any], adapters: list[Adapters | None], group: "ProcessGroup | None"
) -> tuple[dict[str, Any], list[Shard | None], Tensor]:
    """Gives this process a run of the experts. Returns its tensors, its shards and its `expert_map`."""
    members, experts = group_of(group), tensors["w2"].shape[0]
    expert_map, _ = local_experts(experts, members, tensors["w2"].device)
    for name, tensor in tensors.items():
        if tensor is not None and tensor.shape[:1] != (experts,):
            raise ValueError(f"{name} must have the {experts} experts of w2, got {list(tensor.shape)}")
    parts = {name: _copy_of_part(tensors, name, 0, members) for name in tensors}
    return parts, [full and shard_experts(full, experts, group=group) for full in adapters], expert_map


def _by_inner_size(
    tensors: dict[str, Any], adapters: list[Adapters | None], activation: str, group: Group
) -> tuple[dict[str, Any], list[Shard | None]]:
    """Gives this process a run of every expert's inner size. Returns its tensors and its shards."""
    inner = tensors["w2"].shape[2]
    check_divides("the inner size I of w2", inner, group)
    # Interleaved rows are sharded as one run.
    runs = 1 if activation in ("relu2", "swiglu_oai") else 2
    parts = {"w2": _copy_of_part(tensors, "w2", 2, group)}
    parts |= {name: _copy_of_part(tensors, name, 1, group, runs) for name in ("w13", "bias13")}
    for name, dim, scale_runs in (("w13", 1, runs), ("w2", 2, 1)):
        if (scale := tensors[f"{name}_scale"]) is None or scale.numel() == len(scale):
            continue
        if (block := formats.weight_of(tensors[name], scale).format.scale_block[dim - 1]) == WHOLE:
            continue
        if inner // group.size % block:
            raise ValueError(
                f"{name}_scale has blocks of {block}, so the inner size I must be a multiple of that "
                f"for each of the {group.size} processes, got {inner}"
            )
        parts[f"{name}_scale"] = _copy_of_part(tensors, f"{name}_scale", dim, group, scale_runs)
    for name in tensors.keys() - parts.keys():  # replicated
        parts[name] = None if tensors[name] is None else leaf_copy(tensors[name], tensors[name])
    shards: list[Shard | None] = []
    for full, (a_copies, b_copies) in zip(adapters, ((group.size, 1), (1, group.size)), strict=True):
        if full is None:
            shards.append(None)
            continue
        slices = len(full.a)
        a_split, b_split = (-1, [a_copies] * slices), (2, [b_copies] * slices)
        b_runs = runs if slices == b_copies == 1 else 1
        local, sharding = shard_adapters("inner", full, group, False, a_split, b_split, b_runs)
        shards.append(Shard(local, _sharding=sharding))
    return parts, shards


def shard_moe(
    w13: Tensor | PackedWeight,
    w2: Tensor | PackedWeight,
    adapters13: Adapters | None,
    adapters2: Adapters | None,
    *,
    parallelism: Literal["expert", "tensor"] = "expert",
    activation: str = "silu",
    bias13: Tensor | None = None,
    bias2: Tensor | None = None,
    w13_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    group: "ProcessGroup | None" = None,
) -> MoeShard:
    """Copy this process's part of a whole expert layer, given in full as `lora_ops.moe` takes it.

    Args:
        w13: Gate and up.
        w2: Down.
        adapters13: The adapters of w13, or None.
        adapters2: Those of w2, or None.
        parallelism: With "expert", each process holds a run of the experts. With "tensor", it holds a run of
            every expert's inner size I.
        activation: It also says how gate and up are laid out.
        bias13: The bias of w13.
        bias2: That of w2.
        w13_scale: The scale of an FP8 w13.
        w2_scale: That of an FP8 w2.
        group: The processes, or None for the default group.
    """
    members, adapters, expert_map = group_of(group), [adapters13, adapters2], None
    tensors = dict(w13=w13, w2=w2, bias13=bias13, bias2=bias2, w13_scale=w13_scale, w2_scale=w2_scale)
    as_arguments("w13", w13, w13_scale)
    as_arguments("w2", w2, w2_scale)
    require_optional("bias13", bias13)
    require_optional("bias2", bias2)
    for name, given in zip(("adapters13", "adapters2"), adapters, strict=True):
        require(name, given, (Adapters, type(None)), "a lora_ops.Adapters or None")
    if len(w2.shape) != 3:
        raise ValueError(f"w2 must be [E, H, I], got {list(w2.shape)}")
    if parallelism == "tensor":
        _check_layer(tensors, adapters, activation)
        parts, shards = _by_inner_size(tensors, adapters, activation, members)
    elif parallelism == "expert":
        # The limit on experts is for each process.
        parts, shards, expert_map = _by_experts(tensors, adapters, group)
        _check_layer(parts, [None if shard is None else shard.adapters for shard in shards], activation)
    else:
        raise ValueError(f'parallelism must be "expert" or "tensor", got {parallelism!r}')
    return MoeShard(
        adapters13=shards[0],
        adapters2=shards[1],
        activation=activation,
        expert_map=expert_map,
        _group=members,
        **parts,
    )


def moe(
    x: Tensor,
    shard: MoeShard,
    slots: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    slot_weights: Tensor | None = None,
) -> Tensor:
    """`lora_ops.moe` across the shard's processes, with one all-reduce. All gradients are complete.

    Args:
        x: Replicated.
        shard: From `shard_moe`.
        slots: Replicated.
        topk_ids: Replicated, and numbered over all processes' experts.
        topk_weights: Replicated.
        slot_weights: Replicated.

    Returns:
        The replicated result.
    """
    require("shard", shard, MoeShard, "a MoeShard from shard_moe()")
    require_tensors(x=x, topk_weights=topk_weights)
    group, bias2 = shard._group, shard.bias2
    adapters: list[Adapters | None] = []
    for local in (shard.adapters13, shard.adapters2):
        if local is not None:
            check_shard(local.adapters, local._sharding, x)
        adapters.append(None if local is None else with_summed_gradients(local.adapters, local._sharding))
    if bias2 is not None and shard.expert_map is None:
        # One process adds it. The others add zeros, so that they join in the sum of its gradient.
        bias2 = copied(bias2, group, group.size) * (group.process == 0)
    part = functional.moe(
        copied(x, group, group.size), shard.w13, shard.w2, adapters[0], adapters[1], slots, topk_ids,
        copied(topk_weights, group, group.size), activation=shard.activation, bias13=shard.bias13,
        bias2=bias2, w13_scale=shard.w13_scale, w2_scale=shard.w2_scale, expert_map=shard.expert_map,
        slot_weights=slot_weights,
    )  # fmt: skip
    return summed(part, group)
