"""The ops on a GPU: each looks up its plan, and runs it."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources, PTXASError

from fake_impls import dense
from lora_ops.batch import Batch, batch_of
from lora_ops.kernels import device, plans
from lora_ops.kernels.calls import call_of, op_of_linear
from lora_ops.kernels.expanding import launch_expand
from lora_ops.kernels.shrinking import launch_shrink
from lora_ops.tuning import lookup
from lora_ops.tuning.tiles import Call, Op, Plan, Tiles
from lora_ops.views import as_rows, writable_rows

_Result = TypeVar("_Result")
# Both are raised before the kernel starts. The assembler gives up on too few registers.
_MISFITS = (OutOfResources, PTXASError)
_UNFORCED = Tiles()


def _run(
    launch: Callable[[Plan, bool], _Result], call: Call, tensor: Tensor, shrink: Tiles, expand: Tiles
) -> _Result:
    """Gives `launch` the call's plan and whether to use dependent launch, on the tensor's device.

    It can be tried again after a misfit: only its last kernel writes to anything that the caller holds.
    """
    with torch.cuda.device_of(tensor):
        target = device.target_of(tensor.device)
        plan = lookup.plan(call, target, shrink, expand)
        try:
            return launch(plan, target.has_dependent_launch)
        except _MISFITS as error:
            entries, reason = lookup.refuse(plan, call, target, shrink, expand), _reason(error)
            scalars = _spelled(shrink=shrink, expand=expand)
            # Another thread may have refused the same plan first.
            if not entries and lookup.plan(call, target, shrink, expand) == plan:
                if scalars:
                    raise ValueError(f"the tiles of {scalars} do not fit this GPU: {reason}") from error
                raise
    if not scalars:
        lookup.warn_of(entries, reason)
    result = _run(launch, call, tensor, shrink, expand)
    # With scalars, only now is it known that they alone were not to blame.
    lookup.warn_of(entries, f"with {scalars}, {reason}")
    return result


def _spelled(**forced: Tiles) -> str:
    """Triton does not know the names of our scalars."""
    return ", ".join(
        f"{kernel}_{name}={value}"
        for kernel, tiles in forced.items()
        for name, value in tiles._asdict().items()
        if value
    )


def _reason(error: Exception) -> str:
    if isinstance(error, OutOfResources):
        return f"they need {error.required} of {error.name}, and it has {error.limit}"
    return str(error)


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
    call = call_of(Op.ADD if add else Op.WRITE, batch, x, a, b)
    width = sum(call.shape.widths)
    if batch.rows * width == 0:
        return
    x = as_rows(x)
    with writable_rows(y, offset, width) as matrix:
        _run(lambda plan, pdl: plans.run_add(plan, matrix, x, a, b, batch, pdl, add), call, x, shrink, expand)


def _linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    a: list[Tensor],
    b: list[Tensor],
    batch: Batch,
    shrink: Tiles,
    expand: Tiles,
    kept: bool,
) -> tuple[Tensor, Tensor | None]:
    result = x.new_empty((*x.shape[:-1], weight.shape[0]))
    if result.numel() == 0:
        return result, None
    x, y = as_rows(x), as_rows(result)
    bias = None if bias is None else bias.contiguous()
    return result, _run(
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
    forced = Tiles(
        shrink_block_size_m, shrink_block_size_n, shrink_block_size_k,
        shrink_group_size_m, shrink_num_warps, shrink_num_stages,
    )  # fmt: skip
    batch = batch_of(routing, a, scaling, ranks)
    rows = (x.shape[0], batch.top_k) if batch.top_k else (batch.rows,)
    shape = (len(a), *rows, a[0].shape[-2])
    if batch.rows == 0:
        return x.new_empty(shape, dtype=torch.float32)
    planes = _run(
        lambda plan, _: launch_shrink(as_rows(x), a, batch, plan.shrink, pdl=False, standalone=True),
        call_of(Op.SHRINK, batch, x, a, []), x, forced, _UNFORCED,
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
    forced = Tiles(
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
        _run(
            lambda plan, _: launch_expand(matrix, planes, b, batch, plan.expand, pdl=False, add=add_inputs),
            call, y, _UNFORCED, forced,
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
    y, planes = _linear(x, weight, bias, a, b, batch, Tiles(*scalars[:6]), Tiles(*scalars[6:]), kept=True)
    shape = len(a), batch.rows, a[0].shape[-2]
    if planes is None:
        return y, x.new_zeros(shape)
    return y, (planes if len(planes) == 1 else planes.sum(0).to(x.dtype)).view(shape)


def _expanded(hidden: Tensor, b: list[Tensor], routing: Tensor, ranks: Tensor | None) -> Tensor:
    delta = dense.new_delta(hidden, b)
    expand(delta, hidden, b, routing, ranks, add_inputs=False)
    return delta
