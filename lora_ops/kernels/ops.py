"""The ops on a GPU: each looks up its plan, and runs it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from lora_ops.batch import Batch, batch_of
from lora_ops.kernels import device, plans
from lora_ops.kernels.expanding import launch_expand
from lora_ops.kernels.projecting import suits_tma
from lora_ops.kernels.shrinking import launch_shrink
from lora_ops.tuning import lookup
from lora_ops.tuning.tiles import Call, Op, Shape, Target, Tiles
from lora_ops.views import as_rows, writable_rows


@contextmanager
def _launching(tensor: Tensor, **forced: Tiles) -> Iterator[Target]:
    """Triton launches on the current device, and does not know the names of our scalars."""
    try:
        with torch.cuda.device_of(tensor):
            yield device.target_of(tensor.device)
    except OutOfResources as error:
        scalars = [
            f"{stage}_{name}={value}"
            for stage, tiles in forced.items()
            for name, value in tiles._asdict().items()
            if value
        ]
        if not scalars:
            raise
        raise ValueError(
            f"the tiles of {', '.join(scalars)} do not fit this GPU: "
            f"they need {error.required} of {error.name}, and it has {error.limit}"
        ) from error


def _call(op: Op, batch: Batch, x: Tensor | None, a: list[Tensor], b: list[Tensor]) -> Call:
    shape = Shape(
        rows=batch.rows // (batch.top_k or 1),
        inputs=0 if x is None else x.shape[-1],
        widths=tuple(factor.shape[-2] for factor in b) or (0,) * len(a),
        rank=a[0].shape[-2] if a else b[0].shape[-1],
        itemsize=(a or b)[0].itemsize,
        top_k=batch.top_k,
        experts=batch.experts,
        is_w2=batch.top_k > 0 and (len(b) == 1 if x is None else x.dim() == 3),
    )
    return Call(op, shape, batch.num_slots)


def _add(
    y: Tensor,
    x: Tensor,
    a: list[Tensor],
    b: list[Tensor],
    batch: Batch,
    offset: int,
    add: bool,
    shrink: Tiles,
    expand: Tiles,
) -> None:
    call = _call(Op.ADD if add else Op.WRITE, batch, x, a, b)
    width = sum(call.shape.widths)
    if batch.rows * width == 0:
        return
    with _launching(x, shrink=shrink, expand=expand) as target, writable_rows(y, offset, width) as matrix:
        plan = lookup.plan(call, target, shrink, expand)
        plans.run_add(plan, matrix, as_rows(x), a, b, batch, target.has_dependent_launch, add)


def shrink(
    x: Tensor,
    a: list[Tensor],
    routing: Tensor,
    scaling: Tensor | None = None,
    ranks: Tensor | None = None,
    *,
    shrink_block_size_m: int = 0,
    shrink_block_size_n: int = 0,
    shrink_block_size_k: int = 0,
    shrink_group_size_m: int = 0,
    shrink_num_warps: int = 0,
    shrink_num_stages: int = 0,
) -> Tensor:
    forced = Tiles(
        shrink_block_size_m, shrink_block_size_n, shrink_block_size_k,
        shrink_group_size_m, shrink_num_warps, shrink_num_stages,
    )  # fmt: skip
    batch = batch_of(routing, a, scaling, ranks)
    rows = (x.shape[0], batch.top_k) if batch.top_k else (batch.rows,)
    shape = (len(a), *rows, a[0].shape[-2])
    if batch.rows == 0:
        return x.new_empty(shape, dtype=torch.float32)
    with _launching(x, shrink=forced) as target:
        tiles = lookup.plan(_call(Op.SHRINK, batch, x, a, []), target, forced, Tiles()).shrink
        planes = launch_shrink(as_rows(x), a, batch, tiles, pdl=False, standalone=True)
    return (planes if tiles.split == 1 else planes.sum(0)).view(shape)


def expand(
    y: Tensor,
    hidden: Tensor,
    b: list[Tensor],
    routing: Tensor,
    ranks: Tensor | None = None,
    offset: int = 0,
    add_inputs: bool = True,
    *,
    expand_block_size_m: int = 0,
    expand_block_size_n: int = 0,
    expand_block_size_k: int = 0,
    expand_group_size_m: int = 0,
    expand_num_warps: int = 0,
    expand_num_stages: int = 0,
) -> None:
    forced = Tiles(
        expand_block_size_m, expand_block_size_n, expand_block_size_k,
        expand_group_size_m, expand_num_warps, expand_num_stages,
    )  # fmt: skip
    batch = batch_of(routing, b, None, ranks)
    call = _call(Op.EXPAND if add_inputs else Op.EXPAND_WRITE, batch, None, [], b)
    width = sum(call.shape.widths)
    if batch.rows * width == 0:
        return
    with _launching(y, expand=forced) as target, writable_rows(y, offset, width) as matrix:
        tiles = lookup.plan(call, target, Tiles(), forced).expand
        planes = hidden.contiguous().flatten(1, -2)[None]
        launch_expand(matrix, planes, b, batch, tiles, pdl=False, add=add_inputs)


def add_lora(
    y: Tensor,
    x: Tensor,
    a: list[Tensor],
    b: list[Tensor],
    routing: Tensor,
    scaling: Tensor | None = None,
    ranks: Tensor | None = None,
    offset: int = 0,
    *,
    shrink_block_size_m: int = 0,
    shrink_block_size_n: int = 0,
    shrink_block_size_k: int = 0,
    shrink_group_size_m: int = 0,
    shrink_num_warps: int = 0,
    shrink_num_stages: int = 0,
    expand_block_size_m: int = 0,
    expand_block_size_n: int = 0,
    expand_block_size_k: int = 0,
    expand_group_size_m: int = 0,
    expand_num_warps: int = 0,
    expand_num_stages: int = 0,
) -> None:
    forced_shrink = Tiles(
        shrink_block_size_m, shrink_block_size_n, shrink_block_size_k,
        shrink_group_size_m, shrink_num_warps, shrink_num_stages,
    )  # fmt: skip
    forced_expand = Tiles(
        expand_block_size_m, expand_block_size_n, expand_block_size_k,
        expand_group_size_m, expand_num_warps, expand_num_stages,
    )  # fmt: skip
    _add(y, x, a, b, batch_of(routing, a, scaling, ranks), offset, True, forced_shrink, forced_expand)


def fused_moe_lora(
    y: Tensor,
    x: Tensor,
    a: list[Tensor],
    b: list[Tensor],
    routing: Tensor,
    topk_weights: Tensor | None = None,
    scaling: Tensor | None = None,
    ranks: Tensor | None = None,
    offset: int = 0,
    add_inputs: bool = True,
    *,
    shrink_block_size_m: int = 0,
    shrink_block_size_n: int = 0,
    shrink_block_size_k: int = 0,
    shrink_group_size_m: int = 0,
    shrink_num_warps: int = 0,
    shrink_num_stages: int = 0,
    expand_block_size_m: int = 0,
    expand_block_size_n: int = 0,
    expand_block_size_k: int = 0,
    expand_group_size_m: int = 0,
    expand_num_warps: int = 0,
    expand_num_stages: int = 0,
) -> None:
    forced_shrink = Tiles(
        shrink_block_size_m, shrink_block_size_n, shrink_block_size_k,
        shrink_group_size_m, shrink_num_warps, shrink_num_stages,
    )  # fmt: skip
    forced_expand = Tiles(
        expand_block_size_m, expand_block_size_n, expand_block_size_k,
        expand_group_size_m, expand_num_warps, expand_num_stages,
    )  # fmt: skip
    batch = batch_of(routing, [*a, *b], scaling, ranks, topk_weights)
    _add(y, x, a, b, batch, offset, add_inputs, forced_shrink, forced_expand)


def linear(
    x: Tensor,
    weight: Tensor,
    a: list[Tensor],
    b: list[Tensor],
    routing: Tensor,
    bias: Tensor | None = None,
    scaling: Tensor | None = None,
    ranks: Tensor | None = None,
    *,
    shrink_block_size_m: int = 0,
    shrink_block_size_n: int = 0,
    shrink_block_size_k: int = 0,
    shrink_group_size_m: int = 0,
    shrink_num_warps: int = 0,
    shrink_num_stages: int = 0,
    expand_block_size_m: int = 0,
    expand_block_size_n: int = 0,
    expand_block_size_k: int = 0,
    expand_group_size_m: int = 0,
    expand_num_warps: int = 0,
    expand_num_stages: int = 0,
) -> Tensor:
    forced_shrink = Tiles(
        shrink_block_size_m, shrink_block_size_n, shrink_block_size_k,
        shrink_group_size_m, shrink_num_warps, shrink_num_stages,
    )  # fmt: skip
    forced_expand = Tiles(
        expand_block_size_m, expand_block_size_n, expand_block_size_k,
        expand_group_size_m, expand_num_warps, expand_num_stages,
    )  # fmt: skip
    result = x.new_empty((*x.shape[:-1], weight.shape[0]))
    if result.numel() == 0:
        return result
    x, y, batch = as_rows(x), as_rows(result), batch_of(routing, a, scaling, ranks)
    bias = None if bias is None else bias.contiguous()
    with _launching(x, shrink=forced_shrink, expand=forced_expand) as target:
        op = Op.LINEAR if suits_tma(x) and suits_tma(weight) else Op.ADD
        plan = lookup.plan(_call(op, batch, x, a, b), target, forced_shrink, forced_expand)
        plans.run_linear(plan, y, x, weight, bias, a, b, batch, target.has_dependent_launch)
    return result
