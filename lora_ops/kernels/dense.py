"""The dense ops on a GPU: each chooses its tiles, then strings launches together."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from lora_ops.kernels import device
from lora_ops.kernels.expanding import launch_expand
from lora_ops.kernels.operands import Factors
from lora_ops.kernels.projecting import launch_project, suits_tma
from lora_ops.kernels.shrinking import launch_shrink
from lora_ops.tuning import rules
from lora_ops.tuning.tiles import Method, Shape, Target, Tiles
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


def _shape(rows: int, inputs: int, widths: Sequence[int], rank: int, like: Tensor) -> Shape:
    return Shape(max(16, 1 << (rows - 1).bit_length()), inputs, tuple(widths), rank, like.itemsize)


def _layer(
    x: Tensor, a: list[Tensor], b: list[Tensor], routing: Tensor, scaling: Tensor | None, ranks: Tensor | None
) -> tuple[Shape, Factors, Factors]:
    """Expand applies the scale, so hidden is rounded, and overflows, exactly where PyTorch's would."""
    shape = _shape(x.shape[0], x.shape[1], [factor.shape[1] for factor in b], a[0].shape[1], x)
    routing = routing.contiguous()
    return shape, Factors(tuple(a), routing, None, ranks), Factors(tuple(b), routing, scaling, ranks)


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
    x = as_rows(x)
    (rows, inputs), rank = x.shape, a[0].shape[1]
    if rows == 0:
        return x.new_empty((len(a), 0, rank), dtype=torch.float32)
    with _launching(x, shrink=forced) as target:
        tiles = rules.shrink_tiles(_shape(rows, inputs, [inputs] * len(a), rank, x), target, forced)
        factors = Factors(tuple(a), routing.contiguous(), scaling, ranks)
        planes = launch_shrink(x, factors, tiles, target.has_dependent_launch, standalone=True)
    return planes[0] if tiles.split == 1 else planes.sum(0)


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
    (_, rows, rank), widths = hidden.shape, [factor.shape[1] for factor in b]
    if rows * sum(widths) == 0:
        return
    with _launching(y, expand=forced) as target, writable_rows(y, offset, sum(widths)) as matrix:
        tiles = rules.expand_tiles(_shape(rows, 0, widths, rank, y), target, forced)
        factors = Factors(tuple(b), routing.contiguous(), None, ranks)
        launch_expand(matrix, hidden.contiguous()[None], factors, tiles, pdl=False, add=add_inputs)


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
    x = as_rows(x)
    shape, a_factors, b_factors = _layer(x, a, b, routing, scaling, ranks)
    width = sum(shape.widths)
    if x.shape[0] * width == 0:
        return
    with (
        _launching(x, shrink=forced_shrink, expand=forced_expand) as target,
        writable_rows(y, offset, width) as matrix,
    ):
        plan, pdl = rules.add_plan(shape, target, forced_shrink, forced_expand), target.has_dependent_launch
        hidden = launch_shrink(x, a_factors, plan.shrink, pdl)
        launch_expand(matrix, hidden, b_factors, plan.expand, pdl, add=True)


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
    x, y = as_rows(x), as_rows(result)
    shape, a_factors, b_factors = _layer(x, a, b, routing, scaling, ranks)
    bias = None if bias is None else bias.contiguous()
    with _launching(x, shrink=forced_shrink, expand=forced_expand) as target:
        plan = rules.linear_plan(
            shape, target, forced_shrink, forced_expand, suits_tma(x) and suits_tma(weight)
        )
        pdl = target.has_dependent_launch
        # The BLAS calls write to a given tensor, which also keeps autocast out of them.
        if plan.method is Method.FUSED:
            hidden, partials = launch_project(y, x, weight, bias, a_factors, plan, pdl)
            launch_expand(y, hidden, b_factors, plan.expand, pdl, add=partials is None, partials=partials)
        elif plan.method is Method.DELTA_FIRST:
            hidden = launch_shrink(x, a_factors, plan.shrink, pdl)
            launch_expand(y, hidden, b_factors, plan.expand, pdl, add=False, bias=bias)
            y.addmm_(x, weight.T)
        else:
            if bias is None:
                torch.mm(x, weight.T, out=y)
            else:
                torch.addmm(bias, x, weight.T, out=y)
            hidden = launch_shrink(x, a_factors, plan.shrink, pdl)
            launch_expand(y, hidden, b_factors, plan.expand, pdl, add=True)
    return result
