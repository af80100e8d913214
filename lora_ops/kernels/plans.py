"""Strings launches together as a plan says. x and y are matrices here, and neither is empty.

With `kept`, the same launches also return the planes of hidden, unscaled, and zero where no adapter wrote.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lora_ops.kernels.expand import launch_expand
from lora_ops.kernels.fused_shrink_expand import launch_chain
from lora_ops.kernels.shrink import launch_shrink
from lora_ops.kernels.splitk_linear import launch_project
from lora_ops.ops.batch import Batch
from lora_ops.tuning.configs import Method, Plan


def run_add(
    plan: Plan,
    y: Tensor,
    x: Tensor,
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    batch: Batch,
    pdl: bool,
    add: bool = True,
    kept: bool = False,
) -> Tensor | None:
    if plan.method is Method.CHAINED and not may_overlap(x, y):
        return launch_chain(y, x, a, b, batch, plan.joint, add, kept)
    hidden = launch_shrink(x, a, batch, plan.shrink, pdl, kept=kept)
    launch_expand(y, hidden, b, batch, plan.expand, pdl, add)
    return hidden


def run_linear(
    plan: Plan,
    y: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    batch: Batch,
    pdl: bool,
    kept: bool = False,
) -> Tensor | None:
    if plan.method is Method.PROJECTED:
        hidden, partials = launch_project(y, x, weight, bias, a, batch, plan, pdl, kept)
        launch_expand(y, hidden, b, batch, plan.expand, pdl, add=partials is None, partials=partials)
        return hidden
    # Writing to a given tensor also keeps autocast out of these.
    if bias is None:
        torch.mm(x, weight.T, out=y)
    else:
        torch.addmm(bias, x, weight.T, out=y)
    return run_add(plan, y, x, a, b, batch, pdl, kept=kept)


def may_overlap(x: Tensor, y: Tensor) -> bool:
    """In one launch, some programs write y while others still read x. Meta tensors have no address."""
    return not x.is_meta and x.data_ptr() < _end(y) and y.data_ptr() < _end(x)


def _end(matrix: Tensor) -> int:
    (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.stride()
    return matrix.data_ptr() + ((rows - 1) * row_stride + (columns - 1) * column_stride + 1) * matrix.itemsize
