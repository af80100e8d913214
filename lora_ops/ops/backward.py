"""The backward pass, composed once. A name with `d_` is a gradient.

It has three steps: hidden's gradient, a weight's and x's. `Traced` takes them as ops, for the formulas that
PyTorch traces. `Direct` takes them on a back end, inside one op, which saves most of the host's time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fake_impls.checks import rows_of
from lora_ops import _compat, formats
from lora_ops.core.back_end import BackEnd
from lora_ops.core.operands import Batch, batch_of


class Traced(NamedTuple):
    """Takes the steps as ops."""

    routing: Tensor
    scaling: Tensor | None
    ranks: Tensor | None
    dropout: Tensor | None = None
    seed: Tensor | None = None

    def hidden_gradient(self, d_y: Sequence[Tensor], b: Sequence[Tensor]) -> Tensor:
        parts = [
            torch.ops.lora.shrink.default(columns, [matrix.mT], self.routing, None, self.ranks)
            for columns, matrix in zip(d_y, b, strict=True)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def weight_gradient(self, x: Tensor, hidden: Tensor, a: Sequence[Tensor], transposed: bool) -> Tensor:
        return torch.ops.lora._factor_gradient.default(x, hidden, a, *self[:3], transposed, *self[3:])

    def input_gradient(self, hidden: Tensor, a: Sequence[Tensor]) -> Tensor:
        return torch.ops.lora._input_gradient.default(hidden, a, *self)


class Direct(NamedTuple):
    """Takes the steps on a back end. The tensors may be placeholders: see core/steps.py."""

    back_end: BackEnd
    batch: Batch

    def hidden_gradient(self, d_y: Sequence[Tensor], b: Sequence[Tensor]) -> Tensor:
        d_hidden = self.back_end.empty(d_y[0], (len(b), self.batch.rows, b[0].shape[-1]))
        if self.batch.rows:
            for out, columns, matrix in zip(_split(d_hidden, [1] * len(b), 0), d_y, b, strict=True):
                self.back_end.hidden_gradient(out, columns, matrix, self.batch)
        return d_hidden

    def weight_gradient(self, x: Tensor, hidden: Tensor, a: Sequence[Tensor], transposed: bool) -> Tensor:
        back_end = self.back_end
        if self.batch.rows * a[0].numel() == 0:
            return back_end.zeros(a[0], (len(a), *(a[0].mT if transposed else a[0]).shape))
        x = back_end.as_rows(x) if x.is_floating_point() else back_end.reshape(x, (x.numel(), 1))
        return back_end.weight_gradient(x, self._by_row(hidden), a, self.batch, transposed)

    def input_gradient(self, hidden: Tensor, a: Sequence[Tensor]) -> Tensor:
        shape = (*hidden.shape[1 : 3 if self.batch.top_k else 2], a[0].shape[-1])
        if self.batch.rows * shape[-1] == 0:
            return self.back_end.empty(hidden, shape)
        d_x = self.back_end.input_gradient(self._by_row(hidden), a, self.batch)
        if self.batch.blend > 1:
            d_x = self.back_end.sum(d_x.unflatten(0, (-1, self.batch.blend)), 1)
        return d_x if len(shape) == 2 else d_x.view(shape)

    def _by_row(self, hidden: Tensor) -> Tensor:
        return self.back_end.reshape(hidden, (len(hidden), self.batch.rows, hidden.shape[-1]))


def for_gradient_of_b(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds `shrink`'s result to B's dtype. It includes the scaling, so for float16 it stays in float32."""
    return hidden if dtype == torch.float16 else hidden.to(dtype)


def _split(tensor: Tensor, sizes: list[int], dim: int) -> Sequence[Tensor]:
    """Splits a tensor into slices. Most layers have one, and a view costs microseconds."""
    return (tensor,) if len(sizes) == 1 else tensor.split(sizes, dim)


def through_expand(
    steps: Traced | Direct,
    d_y: Tensor,
    hidden: Tensor | None,
    b: Sequence[Tensor],
    needs_hidden: bool,
    needs_b: Sequence[bool],
) -> tuple[Tensor | None, list[Tensor | None]]:
    """Computes the gradients of hidden and of each slice of B. `steps` have no dropout."""
    columns = _split(d_y, [matrix.shape[-2] for matrix in b], -1)
    d_hidden = steps.hidden_gradient(columns, b) if needs_hidden else None
    if hidden is None:
        return d_hidden, [None] * len(b)
    parts = _split(hidden, [1] * len(b), 0)
    return d_hidden, [
        steps.weight_gradient(d_y_slice, part, [matrix.mT], True)[0] if need else None
        for d_y_slice, part, matrix, need in zip(columns, parts, b, needs_b, strict=True)
    ]


def _factor_gradient(
    back_end: BackEnd,
    x: Tensor,
    hidden: Tensor,
    a: list[Tensor],
    routing: Tensor,
    scaling: Tensor | None,
    ranks: Tensor | None,
    transposed: bool,
    dropout: Tensor | None = None,
    seed: Tensor | None = None,
) -> Tensor:
    batch = batch_of(back_end, routing, hidden.shape[1], a, scaling, ranks, dropout, seed)
    return Direct(back_end, batch).weight_gradient(x, hidden, a, transposed)


def _input_gradient(
    back_end: BackEnd,
    hidden: Tensor,
    a: list[Tensor],
    routing: Tensor,
    scaling: Tensor | None,
    ranks: Tensor | None,
    dropout: Tensor | None = None,
    seed: Tensor | None = None,
) -> Tensor:
    batch = batch_of(back_end, routing, hidden.shape[1], a, scaling, ranks, dropout, seed)
    return Direct(back_end, batch).input_gradient(hidden, a)


def _linear_gradients(
    back_end: BackEnd,
    d_y: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    hidden: Tensor | None,
    a: list[Tensor],
    b: list[Tensor],
    routing: Tensor,
    scaling: Tensor | None,
    ranks: Tensor | None,
    dropout: Tensor | None = None,
    seed: Tensor | None = None,
    weight_scale: Tensor | None = None,
    has_no_base: bool = False,
    weight_format: str = "",
) -> list[Tensor]:
    x_shape, d_y = (*d_y.shape[:-1], a[0].shape[-1]), back_end.as_rows(d_y)
    with_dropout = Direct(
        back_end, batch_of(back_end, routing, rows_of(d_y), a, scaling, ranks, dropout, seed)
    )
    without_dropout = Direct(back_end, with_dropout.batch._replace(dropout=None))
    fused, needs_x = None, weight is not None or has_no_base
    if weight is not None:
        weight = back_end.dequantize(formats.weight_of(weight, weight_scale, weight_format), d_y.dtype)
        if dropout is None:
            fused = back_end.linear_input_gradient(d_y, weight, a, b, without_dropout.batch)
    needs_hidden = fused is None and (x is not None or needs_x)
    d_hidden, d_b = through_expand(without_dropout, d_y, hidden, b, needs_hidden, [True] * len(b))
    (d_x, d_hidden), d_a = fused or (None, d_hidden), None
    if d_hidden is not None and needs_x and d_x is None:
        d_x = with_dropout.input_gradient(d_hidden.unflatten(1, (len(d_y), with_dropout.batch.blend)), a)
        if weight is not None:
            # The base GEMM reads what is there while it computes, which saves a pass over the result.
            back_end.call(Tensor.addmm_, d_x, d_y, weight)
    if d_hidden is not None and x is not None:
        d_a = with_dropout.weight_gradient(x, d_hidden, a, False)
    if d_x is not None and len(x_shape) != 2:
        # Autograd could not add x's other gradients to a view in place.
        d_x = _compat.reshape_without_view(d_x, x_shape)
    return [gradient for gradient in (d_x, d_a, *d_b) if gradient is not None]


def _activation_gradient(
    back_end: BackEnd,
    z: Tensor,
    z_delta: Tensor | None,
    d_inner: Tensor,
    d_inner_delta: Tensor | None,
    topk_weights: Tensor,
    activation: str,
    delta_slices: int,
) -> tuple[Tensor, Tensor, Tensor]:
    if z.numel() == 0:
        d_weights = back_end.zeros(z, topk_weights.shape, torch.float32)
        return back_end.empty(z, d_inner.shape), back_end.empty(z, z.shape), d_weights
    return back_end.activation_gradient(
        (z, z_delta), (d_inner, d_inner_delta), topk_weights, activation, delta_slices
    )
