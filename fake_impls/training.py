"""The internal ops of training. Only `lora_ops.gradients` and the wrappers call them.

The names are those of dense.py and experts.py. With experts, a row is a (token, expert) pair.
"""

import torch
from torch import Tensor

from fake_impls import checks, dense, embedding

SCALARS = tuple(f"{stage}_{name}" for stage in ("shrink", "expand") for name in checks.TUNING_VALUES)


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
    """`linear`'s result, bit for bit, and `shrink`'s before its scaling, [S, T, R] in x's dtype.

    scalars: the 12 tuning scalars, in the order of `SCALARS`.
    """
    named = dict(zip(SCALARS, scalars, strict=True))
    y = dense.linear(x, weight, a, b, routing, bias, scaling, ranks, **named)
    return y, x.new_empty((len(a), checks.rows_of(x), a[0].shape[-2]))


def _expanded(hidden: Tensor, b: list[Tensor], routing: Tensor, ranks: Tensor | None) -> Tensor:
    """What `expand` writes with `add_inputs=False`, as a new tensor, which autograd can follow."""
    delta = dense.new_delta(hidden, b)
    with torch.no_grad():
        dense.expand(delta, hidden, b, routing, ranks)
    return delta


def _factor_gradient(
    x: Tensor,
    hidden: Tensor,
    a: list[Tensor],
    routing: Tensor,
    scaling: Tensor | None,
    ranks: Tensor | None,
    transposed: bool,
) -> Tensor:
    """result[s, l, :r] = scaling[l] * sum of outer(hidden[s, t, :r], x[t]) over l's rows, and zero elsewhere.

    That is A's gradient in `shrink`, if `hidden` is the result's. With the gradient of y for x and the
    transpose of B for A, it is B's in `expand`. An integer x stands for one-hot rows, as in
    `shrink_embedding`. With experts the sum is over the rows of (l, e), or of l where they share A.

    a: S tensors of one shape, which are not read. hidden: as `shrink` gives it, but in a's dtype.
    Returns [S, *a's shape] in a's dtype, with the last two dimensions swapped if `transposed`.
    """
    shrink = dense.shrink if x.is_floating_point() else embedding.shrink_embedding
    shape = shrink(x, a, routing, scaling, ranks).shape
    checks.shaped("hidden", hidden, "the shape of shrink's result", shape, a[0].dtype, x.device)
    for index, factor in enumerate(a):
        checks.shaped(f"a[{index}]", factor, "the shape of a[0]", a[0].shape, a[0].dtype, x.device)
    *groups, rank, inputs = a[0].shape
    return hidden.new_empty((len(a), *groups, *((inputs, rank) if transposed else (rank, inputs))))


def _input_gradient(
    hidden: Tensor,
    a: list[Tensor],
    routing: Tensor,
    scaling: Tensor | None,
    ranks: Tensor | None,
    y: Tensor | None,
    weight: Tensor | None,
) -> Tensor:
    """result[t] = scaling[l] * sum of hidden[s, t, :r] @ a[s][l, :r] over the slices, plus y[t] @ weight.

    That is x's gradient in `shrink` or `linear`, if `hidden` and `y` are the gradients of their namesakes.

    hidden: as `shrink` gives it, but in a's dtype. y: [T, N] and weight: [N, K], both or neither.
    Returns [T, K], or [T, top_k, K], in a's dtype.
    """
    has_experts = checks.has_experts(a)
    checks.dimensions("a", a, "R, K", has_experts)
    x = hidden.new_empty((*hidden.shape[1:-1], a[0].shape[-1]))
    shape = dense.shrink(x, a, routing, scaling, ranks).shape
    checks.shaped("hidden", hidden, "the shape of shrink's result", shape, x.dtype, x.device)
    if y is not None and weight is not None and not has_experts:
        checks.shaped("y", y, "[T, N]", (x.shape[0], weight.shape[0]), x.dtype, x.device)
        checks.shaped("weight", weight, "[N, K]", (y.shape[1], x.shape[1]), x.dtype, x.device)
    elif y is not None or weight is not None:
        raise ValueError("y and weight must come together, and only for a dense layer")
    return x
