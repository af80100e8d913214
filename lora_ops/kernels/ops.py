"""The ops on a GPU: each looks up its plan, and runs it."""

import torch
from torch import Tensor

from fake_impls import dense
from lora_ops.kernels import plans
from lora_ops.kernels.calls import call_of, op_of_linear
from lora_ops.kernels.expand import launch_expand
from lora_ops.kernels.running import run_planned
from lora_ops.kernels.shrink import launch_shrink
from lora_ops.ops.batch import Batch, batch_of
from lora_ops.ops.views import as_rows, writable_rows
from lora_ops.tuning.configs import Config, Op


def _add(
    y: Tensor,
    x: Tensor,
    a: list[Tensor],
    b: list[Tensor],
    batch: Batch,
    offset: int,
    add: bool,
    shrink: Config,
    expand: Config,
) -> None:
    call = call_of(Op.ADD if add else Op.WRITE, batch, x, a, b)
    width = sum(call.shape.widths)
    if batch.rows * width == 0:
        return
    x = as_rows(x)
    with writable_rows(y, offset, width) as matrix:
        run_planned(
            lambda plan, pdl: plans.run_add(plan, matrix, x, a, b, batch, pdl, add), call, x, shrink, expand
        )


def _linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    a: list[Tensor],
    b: list[Tensor],
    batch: Batch,
    shrink: Config,
    expand: Config,
    kept: bool,
) -> tuple[Tensor, Tensor | None]:
    result = x.new_empty((*x.shape[:-1], weight.shape[0]))
    if result.numel() == 0:
        return result, None
    x, y = as_rows(x), as_rows(result)
    bias = None if bias is None else bias.contiguous()
    return result, run_planned(
        lambda plan, pdl: plans.run_linear(plan, y, x, weight, bias, a, b, batch, pdl, kept),
        call_of(op_of_linear(x, weight), batch, x, a, b), x, shrink, expand,
    )  # fmt: skip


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
    forced = Config(
        shrink_block_size_m, shrink_block_size_n, shrink_block_size_k,
        shrink_group_size_m, shrink_num_warps, shrink_num_stages,
    )  # fmt: skip
    batch = batch_of(routing, a, scaling, ranks)
    rows = (x.shape[0], batch.top_k) if batch.top_k else (batch.rows,)
    shape = (len(a), *rows, a[0].shape[-2])
    if batch.rows == 0:
        return x.new_empty(shape, dtype=torch.float32)
    planes = run_planned(
        lambda plan, _: launch_shrink(as_rows(x), a, batch, plan.shrink, pdl=False, standalone=True),
        call_of(Op.SHRINK, batch, x, a, []), x, shrink=forced,
    )  # fmt: skip
    return (planes if planes.shape[0] == 1 else planes.sum(0)).view(shape)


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
    forced = Config(
        expand_block_size_m, expand_block_size_n, expand_block_size_k,
        expand_group_size_m, expand_num_warps, expand_num_stages,
    )  # fmt: skip
    batch = batch_of(routing, b, None, ranks)
    call = call_of(Op.EXPAND if add_inputs else Op.EXPAND_WRITE, batch, None, [], b)
    width = sum(call.shape.widths)
    if batch.rows * width == 0:
        return
    planes = hidden.contiguous().flatten(1, -2)[None]
    with writable_rows(y, offset, width) as matrix:
        run_planned(
            lambda plan, _: launch_expand(matrix, planes, b, batch, plan.expand, pdl=False, add=add_inputs),
            call, y, expand=forced,
        )  # fmt: skip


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
    forced_shrink = Config(
        shrink_block_size_m, shrink_block_size_n, shrink_block_size_k,
        shrink_group_size_m, shrink_num_warps, shrink_num_stages,
    )  # fmt: skip
    forced_expand = Config(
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
    forced_shrink = Config(
        shrink_block_size_m, shrink_block_size_n, shrink_block_size_k,
        shrink_group_size_m, shrink_num_warps, shrink_num_stages,
    )  # fmt: skip
    forced_expand = Config(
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
    forced_shrink = Config(
        shrink_block_size_m, shrink_block_size_n, shrink_block_size_k,
        shrink_group_size_m, shrink_num_warps, shrink_num_stages,
    )  # fmt: skip
    forced_expand = Config(
        expand_block_size_m, expand_block_size_n, expand_block_size_k,
        expand_group_size_m, expand_num_warps, expand_num_stages,
    )  # fmt: skip
    batch = batch_of(routing, a, scaling, ranks)
    return _linear(x, weight, bias, a, b, batch, forced_shrink, forced_expand, kept=False)[0]


def _linear_with_hidden(
    x: Tensor,
    weight: Tensor,
    a: list[Tensor],
    b: list[Tensor],
    routing: Tensor,
    bias: Tensor | None,
    scaling: Tensor | None,
    ranks: Tensor | None,
    scalars: list[int],
) -> tuple[Tensor, Tensor]:
    batch = batch_of(routing, a, scaling, ranks)
    y, planes = _linear(x, weight, bias, a, b, batch, Config(*scalars[:6]), Config(*scalars[6:]), kept=True)
    shape = len(a), batch.rows, a[0].shape[-2]
    if planes is None:
        return y, x.new_zeros(shape)
    return y, (planes if len(planes) == 1 else planes.sum(0).to(x.dtype)).view(shape)


def _expanded(hidden: Tensor, b: list[Tensor], routing: Tensor, ranks: Tensor | None) -> Tensor:
    delta = dense.new_delta(hidden, b)
    expand(delta, hidden, b, routing, ranks, add_inputs=False)
    return delta
