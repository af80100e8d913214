"""What autograd saves for each op, and which steps of backward.py it then takes. `d_` marks a gradient."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fake_impls import layout
from fake_impls.training import SCALARS
from lora_ops import _compat
from lora_ops.core.autocast import without_autocast
from lora_ops.core.steps import Steps
from lora_ops.ops import dispatch, expert_gradients
from lora_ops.ops.backward import Traced, for_gradient_of_b, through_expand
from lora_ops.ops.refusals import refuse_gradients, refuse_second_derivative
from lora_ops.torch_backend import blends

_Gradients = list[Tensor | None]
_linear_with_hidden = dispatch.shortcut_to("_linear_with_hidden")
linear_gradients = dispatch.shortcut_to("_linear_gradients")
_as_rows = Steps().as_rows


class Formula(NamedTuple):
    """An op's two functions for `torch.library.register_autograd`."""

    save: Callable[..., None] | None
    backward: Callable[..., tuple[Any, ...]]


def trained_linear(
    x: Tensor,
    weight: Tensor | None,
    a: Sequence[Tensor],
    b: Sequence[Tensor],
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
    """Computes `linear` with a node for autograd. With no weight, it gives the adapters' part alone."""
    refuse_gradients(scaling=scaling, dropout=dropout)
    if weight_scale is not None:
        refuse_gradients("a quantised weight has", weight=weight, weight_scale=weight_scale)
    in_order = [scalars.get(name, 0) for name in SCALARS] if scalars else []
    return _Linear.apply(
        x, weight, bias, routing, scaling, ranks, weight_scale, dropout, seed, weight_format, in_order,
        len(a), *a, *b,
    )  # fmt: skip


def _trained_delta(x: Tensor, a: list[Tensor], b: list[Tensor], routing: Tensor, *others: Any) -> Tensor:
    scaling, ranks, *dropout = others
    return trained_linear(x, None, a, b, routing, None, scaling, ranks, None, *dropout)


# These ops have no formula. When they need a gradient, a function that also keeps hidden runs in their place.
TRAINED: dict[str, Callable[..., Tensor]] = {"linear": trained_linear, "_delta": _trained_delta}


def _any_trained(weights: Sequence[Tensor]) -> bool:
    return _compat.any_requires_grad(*weights)


def _padded(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
    """Pads the gradients with None, up to one for each argument that the dispatcher has passed."""
    return gradients + (None,) * (len(ctx.needs_input_grad) - len(gradients))


def _shaped(d_x: Tensor, shape: torch.Size) -> Tensor:
    """Reshapes x's gradient without a view, to which autograd could not add x's other gradients in place."""
    return d_x if d_x.dim() == len(shape) else _compat.reshape_without_view(d_x, shape)


def _gradients_of_a(
    steps: Traced, needs: Sequence[bool], x: Tensor, d_hidden: Tensor, a: list[Tensor]
) -> _Gradients:
    """Computes each slice's gradient in that slice's layout, so that autograd need not copy it."""
    if not any(needs):
        return [None] * len(a)
    if all(needs) and all(matrix.shape[1] == a[0].shape[1] for matrix in a):
        transposed = bool(a[0].stride(-1) != 1)
        d_a = steps.weight_gradient(x, d_hidden, a, transposed)
        return list((d_a.mT if transposed else d_a).unbind())
    return [
        _gradients_of_a(steps, [need], x, part, [matrix])[0]
        for need, part, matrix in zip(needs, d_hidden.split(1), a, strict=True)
    ]


class _Linear(torch.autograd.Function):
    """`linear`'s node. A registered formula could not save hidden, and is slow with lists of tensors."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        routing: Tensor,
        scaling: Tensor | None,
        ranks: Tensor | None,
        weight_scale: Tensor | None,
        dropout: Tensor | None,
        seed: Tensor | None,
        weight_format: str,
        scalars: list[int],
        slices: int,
        *weights: Tensor,
    ) -> Tensor:
        a, b = weights[:slices], weights[slices:]
        y, hidden = _linear_with_hidden(
            x, weight, a, b, routing, bias, scaling, ranks, scalars, weight_scale, dropout, seed,
            weight_format,
        )  # fmt: skip
        ctx.trains_a, ctx.has_base, ctx.weight_format = _any_trained(a), weight is not None, weight_format
        ctx.save_for_backward(
            x if ctx.trains_a or (weight is not None and weight.requires_grad) else None,
            weight if x.requires_grad else None,
            hidden if _any_trained(b) else None,
            routing, scaling, ranks, weight_scale, dropout, seed, *weights,
        )  # fmt: skip
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        x, weight, hidden, routing, scaling, ranks, weight_scale, dropout, seed, *weights = ctx.saved_tensors
        slices, (needs_x, needs_weight, needs_bias) = len(weights) // 2, ctx.needs_input_grad[:3]
        found = linear_gradients(
            d_y, x if ctx.trains_a else None, weight, hidden, weights[:slices], weights[slices:],
            routing, scaling, ranks, dropout, seed, weight_scale, needs_x and not ctx.has_base,
            ctx.weight_format,
        )  # fmt: skip
        d_x = found.pop(0) if needs_x else None
        d_a = found.pop(0).unbind() if ctx.trains_a else [None] * slices
        d_b = [None] * slices if hidden is None else found
        d_weight = d_bias = None
        if needs_weight or needs_bias:
            with without_autocast(d_y.device):
                d_weight = _as_rows(d_y).T @ _as_rows(x) if needs_weight else None
                d_bias = _as_rows(d_y).sum(0) if needs_bias else None
        return d_x, d_weight, d_bias, *[None] * 9, *d_a, *d_b


def _save_shrink(ctx: Any, inputs: tuple[Any, ...], output: Tensor, keyword_only_inputs: Any = None) -> None:
    x, a, routing, scaling, ranks, dropout, seed = inputs + (None,) * (7 - len(inputs))
    refuse_gradients(scaling=scaling, dropout=dropout)
    ctx.x_shape = x.shape
    ctx.save_for_backward(x if _any_trained(a) else None, routing, scaling, ranks, dropout, seed, *a)


def _shrink_backward(ctx: Any, d_hidden: Tensor) -> tuple[Any, ...]:
    """Serves `shrink_embedding` too, whose token ids need no gradient."""
    refuse_second_derivative()
    x, routing, scaling, ranks, dropout, seed, *a = ctx.saved_tensors
    needs_x, needs_a, *_ = ctx.needs_input_grad
    if layout.is_weighted(routing):
        d_hidden = d_hidden * layout.weights_of(routing, a[0].shape[0]).view(*d_hidden.shape[1:-1], 1)
    steps, d_hidden, d_x = Traced(routing, scaling, ranks, dropout, seed), d_hidden.to(a[0].dtype), None
    if needs_x:
        d_x = steps.input_gradient(d_hidden, a)
        is_fanned_out = layout.top_k_of(routing) > 0 and len(ctx.x_shape) == 2
        with without_autocast(d_x.device):
            d_x = d_x.sum(1) if is_fanned_out else _shaped(d_x, ctx.x_shape)
    return _padded(ctx, d_x, _gradients_of_a(steps, needs_a, x, d_hidden, a))


def _save_expand(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    hidden, b, routing, ranks = inputs
    ctx.save_for_backward(hidden if _any_trained(b) else None, routing, ranks, *b)


def _expand_backward(ctx: Any, d_y: Tensor) -> tuple[Any, ...]:
    refuse_second_derivative()
    hidden, routing, ranks, *b = ctx.saved_tensors
    needs_hidden, needs_b, *_ = ctx.needs_input_grad
    steps = Traced(blends.unweighted(routing, b[0].shape[0]), None, ranks)
    hidden = None if hidden is None else for_gradient_of_b(hidden, d_y.dtype)
    return _padded(ctx, *through_expand(steps, d_y, hidden, b, needs_hidden, needs_b))


def _refuse_trained_weights(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    refuse_gradients(weights=inputs[-1])


def _no_gradient(*_: Any) -> tuple[Any, ...]:
    """Refuses a backward pass. Without a formula, autograd would only warn, and leave the gradients out."""
    raise NotImplementedError("lora-ops has no second derivatives")


_FORMULAS = {
    "route": Formula(_refuse_trained_weights, _no_gradient),
    "route_moe": Formula(_refuse_trained_weights, _no_gradient),
    "shrink": Formula(_save_shrink, _shrink_backward),
    "shrink_embedding": Formula(_save_shrink, _shrink_backward),
    "_expanded": Formula(_save_expand, _expand_backward),
    "moe": Formula(expert_gradients.save, expert_gradients.backward),
    "_expert_gemm": Formula(expert_gradients.save_gemm, expert_gradients.gemm_backward),
}


def formula_of(name: str) -> Formula:
    """Returns an op's formula. The ops that compute others' gradients get one that refuses."""
    return _FORMULAS.get(name, Formula(None, _no_gradient))
