"""The forward ops, once for all back ends: from checked arguments to `Operands`, and back to a result.

Each takes a back end, and then the arguments of its fake. The dispatcher drops trailing arguments that
equal their defaults, so the defaults stand here too. The tensors may be placeholders: see core/steps.py.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fake_impls import checks, weights
from fake_impls.checks import rows_of
from fake_impls.training import SCALARS
from lora_ops import formats
from lora_ops.core.back_end import BackEnd
from lora_ops.core.expert_layer import Assignment, ExpertLayer, Projection
from lora_ops.core.operands import Operands, batch_of
from lora_ops.core.shapes import Op


def shrink(
    back_end: BackEnd,
    x: Tensor,
    a: list[Tensor],
    routing: Tensor,
    scaling: Tensor | None = None,
    ranks: Tensor | None = None,
    dropout: Tensor | None = None,
    seed: Tensor | None = None,
    **scalars: int,
) -> Tensor:
    batch = batch_of(back_end, routing, rows_of(x), a, scaling, ranks, dropout, seed)
    rows = ((x.shape[0], batch.top_k) if batch.top_k else (rows_of(x),)) + checks.blend(routing)
    operands = Operands(Op.SHRINK, batch, a, x=back_end.as_rows(x), is_w2=x.dim() == 3)
    hidden, shape = back_end.run(operands, scalars) if batch.rows else None, (len(a), *rows, a[0].shape[-2])
    return back_end.empty(x, shape, torch.float32) if hidden is None else hidden.view(shape)


def shrink_embedding(
    back_end: BackEnd,
    token_ids: Tensor,
    a: list[Tensor],
    routing: Tensor,
    scaling: Tensor | None = None,
    ranks: Tensor | None = None,
) -> Tensor:
    batch = batch_of(back_end, routing, token_ids.numel(), a, scaling, ranks)
    _, rank, vocabulary = a[0].shape
    shape = len(a), token_ids.numel(), *checks.blend(routing), rank
    if batch.rows * vocabulary == 0:
        return back_end.zeros(token_ids, shape, torch.float32)
    return back_end.shrink_embedding(back_end.reshape(token_ids, (token_ids.numel(),)), a, batch).view(shape)


def _write(back_end: BackEnd, y: Tensor, offset: int, operands: Operands, scalars: Mapping[str, int]) -> None:
    out_features = sum(matrix.shape[-2] for matrix in operands.b)
    if operands.batch.rows * out_features:
        with back_end.writable_rows(y, offset, out_features) as matrix:
            back_end.run(operands._replace(y=matrix), scalars)


def expand(
    back_end: BackEnd,
    y: Tensor,
    hidden: Tensor,
    b: list[Tensor],
    routing: Tensor,
    ranks: Tensor | None = None,
    offset: int = 0,
    add_inputs: bool = True,
    **scalars: int,
) -> None:
    op = Op.EXPAND if add_inputs else Op.EXPAND_WRITE
    batch = batch_of(back_end, routing, rows_of(y), b, None, ranks)
    hidden = back_end.reshape(hidden, (len(b), batch.rows, hidden.shape[-1]))
    _write(back_end, y, offset, Operands(op, batch, b=b, hidden=hidden), scalars)


def _expanded(
    back_end: BackEnd, hidden: Tensor, b: list[Tensor], routing: Tensor, ranks: Tensor | None
) -> Tensor:
    rows = hidden.shape[1 : 2 + checks.has_experts(b)]
    delta = back_end.empty(b[0], (*rows, sum(matrix.shape[-2] for matrix in b)))
    expand(back_end, delta, hidden, b, routing, ranks, add_inputs=False)
    return delta


def add_lora(
    back_end: BackEnd,
    y: Tensor,
    x: Tensor,
    a: list[Tensor],
    b: list[Tensor],
    routing: Tensor,
    scaling: Tensor | None = None,
    ranks: Tensor | None = None,
    offset: int = 0,
    **scalars: int,
) -> None:
    fused_moe_lora(back_end, y, x, a, b, routing, None, scaling, ranks, offset, True, **scalars)


def fused_moe_lora(
    back_end: BackEnd,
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
    **scalars: int,
) -> None:
    op = Op.ADD if add_inputs else Op.WRITE
    batch = batch_of(back_end, routing, rows_of(y), [*a, *b], scaling, ranks, topk_weights=topk_weights)
    operands = Operands(op, batch, a, b, back_end.as_rows(x), is_w2=x.dim() == 3)
    _write(back_end, y, offset, operands, scalars)


def linear_operands(
    back_end: BackEnd,
    x: Tensor,
    weight: Tensor | None,
    a: list[Tensor],
    b: list[Tensor],
    routing: Tensor,
    bias: Tensor | None,
    scaling: Tensor | None,
    ranks: Tensor | None,
    weight_scale: Tensor | None,
    dropout: Tensor | None = None,
    seed: Tensor | None = None,
    weight_format: str = "",
) -> tuple[Tensor, Operands]:
    """Allocates y, and returns it with the call's operands.

    With no weight, y gets the adapters' part alone.
    """
    y = back_end.empty(x, (*x.shape[:-1], sum(matrix.shape[-2] for matrix in b)))
    batch = batch_of(back_end, routing, rows_of(x), a, scaling, ranks, dropout, seed)
    operands = Operands(Op.WRITE, batch, a, b, back_end.as_rows(x), back_end.as_rows(y))
    if weight is None:
        return y, operands
    base = formats.weight_of(weight, weight_scale, weight_format)
    return y, operands._replace(op=Op.LINEAR, weight=base, bias=back_end.contiguous(bias))


def linear(
    back_end: BackEnd,
    x: Tensor,
    weight: Tensor,
    a: list[Tensor],
    b: list[Tensor],
    routing: Tensor,
    bias: Tensor | None = None,
    scaling: Tensor | None = None,
    ranks: Tensor | None = None,
    weight_scale: Tensor | None = None,
    dropout: Tensor | None = None,
    seed: Tensor | None = None,
    weight_format: str = "",
    **scalars: int,
) -> Tensor:
    y, operands = linear_operands(
        back_end, x, weight, a, b, routing, bias, scaling, ranks, weight_scale, dropout, seed, weight_format
    )
    if y.numel():
        back_end.run(operands, scalars)
    return y


def _delta(
    back_end: BackEnd,
    x: Tensor,
    a: list[Tensor],
    b: list[Tensor],
    routing: Tensor,
    scaling: Tensor | None,
    ranks: Tensor | None,
    dropout: Tensor | None = None,
    seed: Tensor | None = None,
) -> Tensor:
    y, operands = linear_operands(back_end, x, None, a, b, routing, None, scaling, ranks, None, dropout, seed)
    if y.numel():
        back_end.run(operands, {})
    return y


def _linear_with_hidden(
    back_end: BackEnd,
    x: Tensor,
    weight: Tensor | None,
    a: list[Tensor],
    b: list[Tensor],
    routing: Tensor,
    bias: Tensor | None,
    scaling: Tensor | None,
    ranks: Tensor | None,
    scalars: list[int],
    weight_scale: Tensor | None = None,
    dropout: Tensor | None = None,
    seed: Tensor | None = None,
    weight_format: str = "",
) -> tuple[Tensor, Tensor]:
    return linear_keeping_hidden(
        back_end, x, weight, a, b, routing, bias, scaling, ranks, scalars, weight_scale, dropout, seed,
        weight_format, zeroes_hidden=True,
    )  # fmt: skip


def linear_keeping_hidden(back_end: BackEnd, *arguments: Any, zeroes_hidden: bool) -> tuple[Tensor, Tensor]:
    """Takes all the arguments of `_linear_with_hidden`, in order.

    Without `zeroes_hidden`, hidden is undefined where no gradient reads it, as no op's result may be.
    """
    x, weight, a, b, routing, bias, scaling, ranks, scalars, *options = arguments
    y, operands = linear_operands(back_end, x, weight, a, b, routing, bias, scaling, ranks, *options)
    named, shape = dict(zip(SCALARS, scalars, strict=False)), (len(a), operands.batch.rows, a[0].shape[-2])
    operands = operands._replace(keeps_hidden=True, zeroes_hidden=zeroes_hidden)
    hidden = back_end.run(operands, named) if y.numel() else None
    return y, back_end.zeros(x, shape) if hidden is None else back_end.cast(hidden, x.dtype)


def moe(
    back_end: BackEnd,
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    a13: list[Tensor],
    b13: list[Tensor],
    a2: list[Tensor],
    b2: list[Tensor],
    slots: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    activation: str = "silu",
    bias13: Tensor | None = None,
    bias2: Tensor | None = None,
    w13_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    expert_map: Tensor | None = None,
    scaling13: Tensor | None = None,
    ranks13: Tensor | None = None,
    scaling2: Tensor | None = None,
    ranks2: Tensor | None = None,
    slot_weights: Tensor | None = None,
    w13_format: str = "",
    w2_format: str = "",
    **scalars: int,
) -> Tensor:
    if x.numel() == 0:
        return back_end.empty(x, x.shape)
    gate_up = Projection(formats.weight_of(w13, w13_scale, w13_format), bias13, a13, b13, scaling13, ranks13)
    down = Projection(formats.weight_of(w2, w2_scale, w2_format), bias2, a2, b2, scaling2, ranks2, is_w2=True)
    num_slots = len((a13 or a2)[0]) if a13 or a2 else 0
    ids = back_end.contiguous(topk_ids), back_end.contiguous(expert_map)
    assignment = Assignment(slots, *ids, num_slots, len(w13), slot_weights)
    layer = ExpertLayer(x, gate_up, down, activation, assignment, back_end.contiguous(topk_weights))
    return back_end.moe(layer, scalars)


def _expert_gemm(
    back_end: BackEnd,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weight_scale: Tensor | None,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    transposed: bool,
    weight_format: str = "",
) -> Tensor:
    shape = (*topk_ids.shape, weights.shape_of(weight, weight_format)[2 if transposed else 1])
    if 0 in shape:
        return back_end.empty(x, shape)
    projection = Projection(formats.weight_of(weight, weight_scale, weight_format), bias)
    ids = back_end.contiguous(topk_ids), back_end.contiguous(expert_map)
    assignment = Assignment(topk_ids[:, 0], *ids, 0, len(weight))
    return back_end.expert_gemm(back_end.as_rows(x), projection, assignment, transposed).view(shape)
