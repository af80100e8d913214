"""The backward pass of `moe`, from ops that PyTorch traces. A name with `d_` is a gradient.

Only the arguments are saved, so the first GEMM is run again. The second is not: a pair's weight has the
gradient d_y . (W2 @ inner), which is (d_y @ W2) . inner, and d_y @ W2 is needed anyway.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fake_impls import checks
from lora_ops.core import activations
from lora_ops.core.autocast import without_autocast
from lora_ops.ops.backward import Traced, for_gradient_of_b
from lora_ops.ops.refusals import refuse_gradients, refuse_second_derivative

_ops = torch.ops.lora
_WITHOUT_GRADIENT = ("w13_scale", "w2_scale", "adapters13.scaling", "adapters2.scaling", "slot_weights")


def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor, keyword_only_inputs: Any = None) -> None:
    x, w13, w2, a13, b13, a2, b2, slots, topk_ids, topk_weights, activation, *optional = inputs[:-2]
    ctx.formats = inputs[-2:]
    _, _, w13_scale, w2_scale, _, scaling13, _, scaling2, _, slot_weights = optional
    fixed = w13_scale, w2_scale, scaling13, scaling2, slot_weights
    refuse_gradients(**dict(zip(_WITHOUT_GRADIENT, fixed, strict=True)))
    refuse_gradients(w13=None if w13_scale is None else w13, w2=None if w2_scale is None else w2)
    ctx.activation, ctx.slices = activation, [len(slices) for slices in (a13, b13, a2, b2)]
    ctx.save_for_backward(x, w13, w2, slots, topk_ids, topk_weights, *optional, *a13, *b13, *a2, *b2)


def backward(ctx: Any, d_y: Tensor) -> tuple[Any, ...]:
    refuse_second_derivative()
    # The dispatcher drops trailing defaults.
    needs = (*ctx.needs_input_grad, False, False, False)
    with without_autocast(d_y.device):
        found = _gradients(d_y, ctx.saved_tensors, ctx.slices, ctx.activation, ctx.formats, needs)
    return (*found, *[None] * len(needs))[: len(ctx.needs_input_grad)]


def _gradients(
    d_y: Tensor,
    saved: Sequence[Any],
    slices: list[int],
    activation: str,
    formats: Sequence[str],
    needs: Sequence[Any],
) -> tuple[Any, ...]:
    x, w13, w2, slots, topk_ids, topk_weights, bias13, bias2, w13_scale, w2_scale, expert_map = saved[:11]
    scaling13, ranks13, scaling2, ranks2, slot_weights = saved[11:16]
    matrices = iter(saved[16:])
    a13, b13, a2, b2 = (list(itertools.islice(matrices, count)) for count in slices)
    needs_x, needs_w13, needs_w2, needs_a13, needs_b13, needs_a2, needs_b2 = needs[:7]
    needs_weights, _, needs_bias13, needs_bias2 = needs[9:13]
    dtype, experts, weights = x.dtype, w13.shape[0], topk_weights.float()[..., None]

    def gemm(
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: Tensor | None,
        transposed: bool,
        packing: str = "",
    ) -> Tensor:
        return _ops._expert_gemm.default(rows, weight, bias, scale, topk_ids, expert_map, transposed, packing)

    if a13 or a2:
        num_slots = (a13 or a2)[0].shape[0]
        routing = _ops.route_moe.default(slots, topk_ids, num_slots, experts, expert_map, slot_weights)
    z_delta = d_inner_delta = None
    if a13:
        hidden13 = _ops.shrink.default(x, a13, routing, scaling13, ranks13)
        z_delta = _ops._expanded.default(hidden13, b13, routing, ranks13)
    if a2:
        scaled, plain = Traced(routing, scaling2, ranks2), Traced(routing, None, ranks2)
        d_hidden = plain.hidden_gradient([d_y], b2)
        d_inner_delta = scaled.input_gradient(d_hidden.to(dtype), a2)
    inner, d_z, d_weights = _ops._activation_gradient.default(
        gemm(x, w13, bias13, w13_scale, False, formats[0]), z_delta,
        gemm(d_y, w2, None, w2_scale, True, formats[1]), d_inner_delta, topk_weights, activation,
        max(1, len(b13)),
    )  # fmt: skip
    del z_delta, d_inner_delta  # the tensors that follow can have their memory

    d_a2, d_b2 = list[Any](), list[Any]()
    if a2:
        by_row = weights if slots.dim() == 1 else weights[..., None]
        d_a2 = _gradients_of_a(scaled, needs_a2, inner, d_hidden * by_row, a2)
        hidden = _ops.shrink.default(inner, a2, routing, scaling2, ranks2) * by_row if any(needs_b2) else None
        d_b2 = [None] if hidden is None else _gradients_of_b(plain, needs_b2, [d_y], hidden, b2)
    if needs_weights and bias2 is not None:
        d_weights += gemm(d_y, bias2[:, None], None, None, False)[..., 0]
    d_weights = d_weights.to(topk_weights.dtype) if needs_weights else None

    d_x, d_a13, d_b13 = gemm(d_z, w13, None, w13_scale, True, formats[0]).sum(1) if needs_x else None, [], []
    if a13:
        scaled, plain = Traced(routing, scaling13, ranks13), Traced(routing, None, ranks13)
        columns = activations.split(d_z, activation, len(b13))
        d_hidden = plain.hidden_gradient(columns, b13)
        d_a13, d_b13 = (
            _gradients_of_a(scaled, needs_a13, x, d_hidden, a13),
            _gradients_of_b(plain, needs_b13, columns, hidden13, b13),
        )
        if d_x is not None:
            d_x += scaled.input_gradient(d_hidden.to(dtype), a13).sum(1)

    d_w13 = d_w2 = d_bias13 = d_bias2 = None
    if needs_w13 or needs_w2 or needs_bias13 or needs_bias2:
        steps = _by_expert_alone(topk_ids, experts, expert_map)
        d_pairs, ones = (d_y[:, None] * weights).to(dtype), d_z.new_ones((*topk_ids.shape, 1))
        d_w13 = _by_expert(steps, d_z, x, experts) if needs_w13 else None
        d_w2 = _by_expert(steps, d_pairs, inner, experts) if needs_w2 else None
        d_bias13 = _by_expert(steps, ones, d_z, experts)[:, 0] if needs_bias13 else None
        d_bias2 = _by_expert(steps, ones, d_pairs, experts)[:, 0] if needs_bias2 else None
    return d_x, d_w13, d_w2, d_a13, d_b13, d_a2, d_b2, None, None, d_weights, None, d_bias13, d_bias2


def _gradients_of_a(
    steps: Traced, needs: Sequence[bool], x: Tensor, d_hidden: Tensor, a: list[Tensor]
) -> list[Any]:
    return [
        steps.weight_gradient(x, part.to(x.dtype), [matrix], False)[0] if need else None
        for need, part, matrix in zip(needs, d_hidden.split(1), a, strict=True)
    ]


def _gradients_of_b(
    steps: Traced, needs: Sequence[bool], d_y: Sequence[Tensor], hidden: Tensor, b: list[Tensor]
) -> list[Any]:
    return [
        steps.weight_gradient(columns, for_gradient_of_b(part, matrix.dtype), [matrix.mT], True)[0]
        if need
        else None
        for need, columns, part, matrix in zip(needs, d_y, hidden.split(1), b, strict=True)
    ]


def save_gemm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, scale, topk_ids, expert_map, ctx.transposed, ctx.weight_format = inputs
    ctx.x_dim = x.dim()
    ctx.save_for_backward(x if weight.requires_grad else None, weight, scale, topk_ids, expert_map)


def gemm_backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
    """Computes the gradients of `_expert_gemm`, the GEMM around an activation that `moe` lacks."""
    refuse_second_derivative()
    x, weight, scale, topk_ids, expert_map = ctx.saved_tensors
    (needs_x, needs_weight, needs_bias, *_), experts = ctx.needs_input_grad, weight.shape[0]
    d_x = d_weight = d_bias = None
    with without_autocast(d_y.device):
        if needs_x:
            d_x = _ops._expert_gemm.default(
                d_y, weight, None, scale, topk_ids, expert_map, not ctx.transposed, ctx.weight_format
            )
            d_x = d_x if ctx.x_dim == 3 else d_x.sum(1)
        if needs_weight or needs_bias:
            steps = _by_expert_alone(topk_ids, experts, expert_map)
        if needs_weight:
            d_weight = _by_expert(steps, d_y, x, experts)
            d_weight = d_weight.mT if ctx.transposed else d_weight
        if needs_bias:
            d_bias = _by_expert(steps, d_y.new_ones((*topk_ids.shape, 1)), d_y, experts)[:, 0]
    return (d_x, d_weight, d_bias, *[None] * 5)[: len(ctx.needs_input_grad)]


def _by_expert_alone(topk_ids: Tensor, experts: int, expert_map: Tensor | None) -> Traced:
    """Routes every token to one slot, so that the groups are the experts."""
    slots = topk_ids.new_zeros(topk_ids.shape[0])
    return Traced(_ops.route_moe.default(slots, topk_ids, 1, experts, expert_map), None, None)


def _by_expert(steps: Traced, left: Tensor, right: Tensor, experts: int) -> Tensor:
    """Sums outer(left, right) over each expert's pairs. That is A's gradient, at a rank of left's width."""
    if not left.numel() or not right.numel():
        return right.new_zeros((experts, left.shape[-1], right.shape[-1]))
    parts = []
    for part in left.split(checks.MAX_RANK, -1):
        shape = (1, experts, part.shape[-1], right.shape[-1])
        parts.append(
            steps.weight_gradient(right, part[None], [right.new_empty(()).expand(shape)], False)[0, 0]
        )
    return torch.cat(parts, 1)
