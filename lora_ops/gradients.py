"""The ops' gradients, in terms of other ops: every back end has them, and they trace.

The gradient of hidden is a `shrink` of y's gradient with the transpose of B. fake_impls/training.py has
the two ops for the rest. A name with `d_` is a gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fake_impls.training import SCALARS
from lora_ops.autocasting import without_autocast
from lora_ops.views import as_rows

_ops = torch.ops.lora
_Gradients = list[Tensor | None]


class Formula(NamedTuple):
    """As `torch.library.register_autograd` takes them."""

    save: Callable[..., None] | None
    backward: Callable[..., tuple[Any, ...]]


def trained_linear(
    x: Tensor,
    weight: Tensor,
    a: list[Tensor],
    b: list[Tensor],
    routing: Tensor,
    bias: Tensor | None = None,
    scaling: Tensor | None = None,
    ranks: Tensor | None = None,
    **scalars: int,
) -> Tensor:
    """`linear` when a gradient is needed. A formula can save only what its op takes or returns."""
    in_order = [scalars.get(name, 0) for name in SCALARS]
    return _ops._linear_with_hidden.default(x, weight, a, b, routing, bias, scaling, ranks, in_order)[0]


def _refuse_scaling(scaling: Tensor | None) -> None:
    if scaling is not None and scaling.requires_grad:
        raise ValueError("scaling requires grad, and has no gradient: pass scaling.detach()")


def _refuse_graph() -> None:
    """What is saved of hidden has no history, so a second derivative would miss terms."""
    if torch.is_grad_enabled():
        raise NotImplementedError("lora-ops has no second derivatives: leave out create_graph=True")


def _any_trained(factors: Sequence[Tensor]) -> bool:
    return any(factor.requires_grad for factor in factors)


def _padded(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
    """One for each argument that came: the dispatcher drops trailing defaults."""
    return gradients + (None,) * (len(ctx.needs_input_grad) - len(gradients))


def _of_a(
    needs: Sequence[bool],
    x: Tensor,
    d_hidden: Tensor,
    a: list[Tensor],
    routing: Tensor,
    scaling: Tensor | None,
    ranks: Tensor | None,
) -> _Gradients:
    """Each is laid out as its factor is, so that autograd need not copy it."""
    if not any(needs):
        return [None] * len(a)
    if all(needs) and all(factor.shape[1] == a[0].shape[1] for factor in a):
        transposed = bool(a[0].stride(-1) != 1)
        d_a = _ops._factor_gradient.default(x, d_hidden, a, routing, scaling, ranks, transposed)
        return list((d_a.mT if transposed else d_a).unbind())
    return [
        _of_a([need], x, part, [factor], routing, scaling, ranks)[0]
        for need, part, factor in zip(needs, d_hidden.split(1), a, strict=True)
    ]


def _of_b(
    needs: Sequence[bool],
    d_y: Tensor,
    hidden: Tensor,
    b: list[Tensor],
    routing: Tensor,
    scaling: Tensor | None,
    ranks: Tensor | None,
) -> _Gradients:
    if not any(needs):
        return [None] * len(b)
    gradients: _Gradients = []
    slices = zip(needs, _columns(d_y, b), hidden.to(d_y.dtype).split(1), b, strict=True)
    for need, columns, part, factor in slices:
        (d_factor,) = _of_a([need], columns, part, [factor.mT], routing, scaling, ranks)
        gradients.append(None if d_factor is None else d_factor.mT)
    return gradients


def _of_hidden(
    d_y: Tensor, b: list[Tensor], routing: Tensor, scaling: Tensor | None, ranks: Tensor | None
) -> Tensor:
    parts = [
        _ops.shrink.default(columns, [factor.mT], routing, scaling, ranks)
        for columns, factor in zip(_columns(d_y, b), b, strict=True)
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _columns(d_y: Tensor, b: list[Tensor]) -> Sequence[Tensor]:
    return d_y.split([factor.shape[-2] for factor in b], -1)


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    (x, weight, a, b, routing, _, scaling, ranks, _), hidden = inputs, output[1]
    _refuse_scaling(scaling)
    ctx.mark_non_differentiable(hidden)
    ctx.set_materialize_grads(False)
    ctx.x_shape = x.shape
    ctx.save_for_backward(
        x if _any_trained([weight, *a]) else None,
        weight if x.requires_grad else None,
        hidden if _any_trained(b) else None,
        routing, scaling, ranks, *a, *b,
    )  # fmt: skip


def _linear_backward(ctx: Any, d_y: Tensor | None, _: None) -> tuple[Any, ...]:
    _refuse_graph()
    x, weight, hidden, routing, scaling, ranks, *factors = ctx.saved_tensors
    needs_x, needs_weight, needs_a, needs_b, _, needs_bias, *_rest = ctx.needs_input_grad
    a, b = factors[: len(needs_a)], factors[len(needs_a) :]
    d_x = d_weight = d_bias = None
    d_a: _Gradients = [None] * len(a)
    if d_y is None:
        return _padded(ctx, None, None, d_a, d_a)
    d_y = as_rows(d_y)
    with without_autocast(d_y.device):
        d_b = _of_b(needs_b, d_y, hidden, b, routing, scaling, ranks)
        if needs_x or any(needs_a):
            d_hidden = _of_hidden(d_y, b, routing, scaling, ranks).to(d_y.dtype)
            d_a = _of_a(needs_a, x, d_hidden, a, routing, None, ranks)
        if needs_x:
            d_x = _ops._input_gradient.default(d_hidden, a, routing, None, ranks, d_y, weight)
            d_x = d_x.view(ctx.x_shape)
        if needs_weight:
            d_weight = d_y.T @ as_rows(x)
        if needs_bias:
            d_bias = d_y.sum(0)
    return _padded(ctx, d_x, d_weight, d_a, d_b, None, d_bias)


def _save_shrink(ctx: Any, inputs: tuple[Any, ...], output: Tensor, keyword_only_inputs: Any = None) -> None:
    x, a, routing, scaling, ranks = inputs
    _refuse_scaling(scaling)
    ctx.x_shape = x.shape
    ctx.save_for_backward(x if _any_trained(a) else None, routing, scaling, ranks, *a)


def _shrink_backward(ctx: Any, d_hidden: Tensor) -> tuple[Any, ...]:
    """For `shrink_embedding` too, whose x needs none."""
    _refuse_graph()
    x, routing, scaling, ranks, *a = ctx.saved_tensors
    needs_x, needs_a, *_ = ctx.needs_input_grad
    d_hidden, d_x = d_hidden.to(a[0].dtype), None
    if needs_x:
        d_x = _ops._input_gradient.default(d_hidden, a, routing, scaling, ranks, None, None)
        is_fanned_out = routing.dim() == 2 and len(ctx.x_shape) == 2
        with without_autocast(d_x.device):
            d_x = d_x.sum(1) if is_fanned_out else d_x.view(ctx.x_shape)
    return _padded(ctx, d_x, _of_a(needs_a, x, d_hidden, a, routing, scaling, ranks))


def _save_expand(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    hidden, b, routing, ranks = inputs
    ctx.save_for_backward(hidden if _any_trained(b) else None, routing, ranks, *b)


def _expand_backward(ctx: Any, d_y: Tensor) -> tuple[Any, ...]:
    _refuse_graph()
    hidden, routing, ranks, *b = ctx.saved_tensors
    needs_hidden, needs_b, *_ = ctx.needs_input_grad
    d_hidden = _of_hidden(d_y, b, routing, None, ranks) if needs_hidden else None
    return _padded(ctx, d_hidden, _of_b(needs_b, d_y, hidden, b, routing, None, ranks))


def _no_gradient(*_: Any) -> tuple[Any, ...]:
    """Without a formula, autograd would only warn, and leave the gradients out."""
    raise NotImplementedError("lora-ops has no second derivatives")


_FORMULAS = {
    "_linear_with_hidden": Formula(_save_linear, _linear_backward),
    "shrink": Formula(_save_shrink, _shrink_backward),
    "shrink_embedding": Formula(_save_shrink, _shrink_backward),
    "_expanded": Formula(_save_expand, _expand_backward),
}


def formula_of(name: str) -> Formula:
    """The ops without one take only integers, or are gradients themselves."""
    return _FORMULAS.get(name, Formula(None, _no_gradient))
