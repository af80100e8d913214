"""The forward ops, once for all back ends: from checked arguments to `Operands`, and back to a result.

Each takes a back end, and then the arguments of its fake. The dispatcher drops trailing arguments that
equal their defaults, so the defaults stand here too.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from fake_impls import checks, dense
from fake_impls.checks import rows_of
from fake_impls.training import SCALARS
from lora_ops.ops import blends
from lora_ops.ops.back_ends import BackEnd
from lora_ops.ops.expert_layer import ExpertLayer, Projection, assignment_of, in_three_dimensions
from lora_ops.ops.operands import Operands, batch_of
from lora_ops.ops.views import as_rows, writable_rows
from lora_ops.tuning.configs import Op


def route(back_end: BackEnd, slots: Tensor, num_slots: int, weights: Tensor | None = None) -> Tensor:
    if weights is not None or slots.dim() == 2:
        return blends.route(back_end, slots, weights, num_slots)
    return back_end.route(slots, num_slots)


def route_moe(
    back_end: BackEnd,
    slots: Tensor,
    topk_ids: Tensor,
    num_slots: int,
    num_experts: int,
    expert_map: Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    if weights is not None or slots.dim() == 2:
        return blends.route_moe(back_end, slots, weights, topk_ids, num_slots, num_experts, expert_map)
    return back_end.route_moe(slots, topk_ids, num_slots, num_experts, expert_map)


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
    batch = batch_of(routing, rows_of(x), a, scaling, ranks).with_dropout(dropout, seed)
    rows = ((x.shape[0], batch.top_k) if batch.top_k else (rows_of(x),)) + checks.blend(routing)
    operands = Operands(Op.SHRINK, batch, a, x=as_rows(x), is_w2=x.dim() == 3)
    hidden, shape = back_end.run(operands, scalars) if batch.rows else None, (len(a), *rows, a[0].shape[-2])
    return x.new_empty(shape, dtype=torch.float32) if hidden is None else hidden.view(shape)


def shrink_embedding(
    back_end: BackEnd,
    token_ids: Tensor,
    a: list[Tensor],
    routing: Tensor,
    scaling: Tensor | None = None,
    ranks: Tensor | None = None,
) -> Tensor:
    batch, (rank, vocabulary) = batch_of(routing, token_ids.numel(), a, scaling, ranks), a[0].shape[1:]
    shape = len(a), token_ids.numel(), *checks.blend(routing), rank
    if batch.rows * vocabulary == 0:
        return token_ids.new_zeros(shape, dtype=torch.float32)
    return back_end.shrink_embedding(token_ids.reshape(-1), a, batch).view(shape)


def _write(back_end: BackEnd, y: Tensor, offset: int, operands: Operands, scalars: Mapping[str, int]) -> None:
    out_features = sum(matrix.shape[-2] for matrix in operands.b)
    if operands.batch.rows * out_features:
        with writable_rows(y, offset, out_features) as matrix:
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
    op, batch = Op.EXPAND if add_inputs else Op.EXPAND_WRITE, batch_of(routing, rows_of(y), b, None, ranks)
    _write(back_end, y, offset, Operands(op, batch, b=b, hidden=hidden.flatten(1, -2)), scalars)


def _expanded(
    back_end: BackEnd, hidden: Tensor, b: list[Tensor], routing: Tensor, ranks: Tensor | None
) -> Tensor:
    delta = dense.new_delta(hidden, b, routing)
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
    batch = batch_of(routing, rows_of(y), [*a, *b], scaling, ranks, topk_weights)
    operands = Operands(Op.ADD if add_inputs else Op.WRITE, batch, a, b, as_rows(x), is_w2=x.dim() == 3)
    _write(back_end, y, offset, operands, scalars)


def linear_operands(
    x: Tensor,
    weight: Tensor,
    a: list[Tensor],
    b: list[Tensor],
    routing: Tensor,
    bias: Tensor | None,
    scaling: Tensor | None,
    ranks: Tensor | None,
    weight_scale: Tensor | None,
    dropout: Tensor | None = None,
    seed: Tensor | None = None,
) -> tuple[Tensor, Operands]:
    y = x.new_empty((*x.shape[:-1], weight.shape[0]))
    batch = batch_of(routing, rows_of(x), a, scaling, ranks).with_dropout(dropout, seed)
    bias = None if bias is None else bias.contiguous()
    return y, Operands(
        Op.LINEAR, batch, a, b, as_rows(x), as_rows(y), None, weight, bias, weight_scale=weight_scale
    )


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
    **scalars: int,
) -> Tensor:
    y, operands = linear_operands(x, weight, a, b, routing, bias, scaling, ranks, weight_scale, dropout, seed)
    if y.numel():
        back_end.run(operands, scalars)
    return y


def _linear_with_hidden(
    back_end: BackEnd,
    x: Tensor,
    weight: Tensor,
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
) -> tuple[Tensor, Tensor]:
    y, operands = linear_operands(x, weight, a, b, routing, bias, scaling, ranks, weight_scale, dropout, seed)
    named, shape = dict(zip(SCALARS, scalars, strict=True)), (len(a), operands.batch.rows, a[0].shape[-2])
    hidden = back_end.run(operands._replace(keeps_hidden=True), named) if y.numel() else None
    return y, x.new_zeros(shape) if hidden is None else hidden.to(x.dtype)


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
    **scalars: int,
) -> Tensor:
    if x.numel() == 0:
        return x.new_empty(x.shape)
    gate_up = Projection(w13, bias13, in_three_dimensions(w13_scale), a13, b13, scaling13, ranks13)
    down = Projection(w2, bias2, in_three_dimensions(w2_scale), a2, b2, scaling2, ranks2, is_w2=True)
    num_slots = len((a13 or a2)[0]) if a13 or a2 else 0
    assignment = assignment_of(slots, topk_ids, expert_map, num_slots, len(w13), slot_weights)
    layer = ExpertLayer(x, gate_up, down, activation, assignment, topk_weights.contiguous())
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
) -> Tensor:
    shape = (*topk_ids.shape, weight.shape[2 if transposed else 1])
    if 0 in shape:
        return x.new_empty(shape)
    projection = Projection(weight, bias, in_three_dimensions(weight_scale))
    assignment = assignment_of(topk_ids[:, 0], topk_ids, expert_map, 0, len(weight))
    return back_end.expert_gemm(as_rows(x), projection, assignment, transposed).view(shape)
