"""The internal ops of training. Only `lora_ops.ops.autograd` and the wrappers call them.

PyTorch's compile cache holds backward graphs that call them, under a key that does not cover this package. So
an op gets a new name whenever a call that it accepted would mean something else.

The names are those of dense.py and experts.py. With experts, a row is a (token, expert) pair. Given the
forward pass's dropout and seed, the gradients of x and of A follow its mask. They leave out a routing's
weights, which are in the hidden that they are given.
"""

import torch
from torch import Tensor

from fake_impls import checks, dense, embedding, layout, routing_checks, weights
from fake_impls.expert_layer import ACTIVATIONS

SCALARS = tuple(f"{stage}_{name}" for stage in ("shrink", "expand") for name in checks.TUNING_VALUES)


def _delta(
    x: Tensor,
    a: list[Tensor],
    b: list[Tensor],
    routing: Tensor,
    scaling: Tensor | None,
    ranks: Tensor | None,
    dropout: Tensor | None = None,
    seed: Tensor | None = None,
) -> Tensor:
    """What `linear` adds to its base GEMM, [..., N], which is zero on rows with no adapter."""
    num_slots, rank = checks.lora_a(a, x)
    out_features = checks.lora_b(b, "a", len(a), num_slots, rank, like=x)
    dense.shrink(x, a, routing, scaling, ranks, dropout, seed)
    return x.new_empty((*x.shape[:-1], out_features))


def _linear_with_hidden(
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
    """`linear`'s result, bit for bit, and `shrink`'s before its scaling, [S, T * M, R] in x's dtype.

    With no weight, the result is `_delta`'s.
    scalars: the 12 tuning scalars, in the order of `SCALARS`, or none.
    """
    named = dict(zip(SCALARS, scalars, strict=False))
    if weight is None:
        y = _delta(x, a, b, routing, scaling, ranks, dropout, seed)
    else:
        y = dense.linear(
            x,
            weight,
            a,
            b,
            routing,
            bias,
            scaling,
            ranks,
            weight_scale,
            dropout,
            seed,
            weight_format,
            **named,
        )
    return y, x.new_empty((len(a), checks.rows_of(x) * (layout.blend_of(routing) or 1), a[0].shape[-2]))


def _expanded(hidden: Tensor, b: list[Tensor], routing: Tensor, ranks: Tensor | None) -> Tensor:
    """What `expand` writes with `add_inputs=False`, as a new tensor, which autograd can follow."""
    delta = dense.new_delta(hidden, b, routing)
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
    dropout: Tensor | None = None,
    seed: Tensor | None = None,
) -> Tensor:
    """result[s, l, :r] = scaling[l] * sum of outer(hidden[s, t, :r], x[t]) over l's rows, and zero elsewhere.

    That is A's gradient in `shrink`, if `hidden` is the result's. With the gradient of y for x and the
    transpose of B for A, it is B's in `expand`. An integer x stands for one-hot rows, as in
    `shrink_embedding`. With experts the sum is over the rows of (l, e), or of l where they share A.

    a: S tensors of one shape, which are not read. hidden: as `shrink` gives it, but in a's dtype. Beside
    float16 it may stay float32, whose range it then keeps.
    Returns [S, *a's shape] in a's dtype, with the last two dimensions swapped if `transposed`.
    """
    shrink = dense.shrink if x.is_floating_point() else embedding.shrink_embedding
    shape = shrink(x, a, routing, scaling, ranks).shape
    is_wide = (a[0].dtype, hidden.dtype) == (torch.float16, torch.float32) and x.is_floating_point()
    dtype = hidden.dtype if is_wide else a[0].dtype
    checks.shaped("hidden", hidden, "the shape of shrink's result", shape, dtype, x.device)
    checks.dropout(dropout, seed, a[0].shape[0], x.device)
    if dropout is not None and not x.is_floating_point():
        raise ValueError("token ids have no dropout")
    for index, matrix in enumerate(a):
        checks.shaped(f"a[{index}]", matrix, "the shape of a[0]", a[0].shape, a[0].dtype, x.device)
    *groups, rank, in_features = a[0].shape
    return a[0].new_empty((len(a), *groups, *((in_features, rank) if transposed else (rank, in_features))))


def _input_gradient(
    hidden: Tensor,
    a: list[Tensor],
    routing: Tensor,
    scaling: Tensor | None,
    ranks: Tensor | None,
    dropout: Tensor | None = None,
    seed: Tensor | None = None,
) -> Tensor:
    """result[t] = scaling[l] * sum of hidden[s, t, :r] @ a[s][l, :r] over the slices.

    That is x's gradient in `shrink`, if `hidden` is the result's.

    hidden: as `shrink` gives it, but in a's dtype. Returns [T, K], or [T, top_k, K], in a's dtype.
    """
    checks.dimensions("a", a, "R, K", checks.has_experts(a))
    x = hidden.new_empty((*hidden.shape[1 : 2 + checks.has_experts(a)], a[0].shape[-1]))
    shape = dense.shrink(x, a, routing, scaling, ranks, dropout, seed).shape
    checks.shaped("hidden", hidden, "the shape of shrink's result", shape, x.dtype, x.device)
    return x


def _linear_gradients(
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
    """The gradients in `linear`, from d_y [..., N], that of y. They are one op to save the host's time.

    Returns, in this order: x's, [..., K], if `weight` is given; A's, [S, L, R, K], if x [..., K] is;
    and each slice of B's, if `hidden` from `_linear_with_hidden` is. `has_no_base` asks for x's gradient
    through the adapters alone, and goes in place of `weight`.
    """
    num_slots, rank = checks.embedding_a(a, d_y.device)
    out_features = checks.lora_b(b, "a", len(a), num_slots, rank, like=a[0])
    rows, in_features, dtype, device = checks.rows_of(d_y), a[0].shape[-1], a[0].dtype, d_y.device
    checks.shaped("d_y", d_y, "[..., N]", (*d_y.shape[:-1], out_features), dtype, device)
    routing_checks.dense(routing, rows, num_slots, device)
    checks.per_slot(scaling, ranks, num_slots, device)
    checks.dropout(dropout, seed, num_slots, device)
    shapes: list[tuple[int, ...]] = []
    if weight is not None:
        weights.check(
            "weight", weight, weight_scale, weight_format, "[N, K]", (out_features, in_features), d_y
        )
    if weight is not None or has_no_base:
        shapes.append((*d_y.shape[:-1], in_features))
    if x is not None:
        checks.shaped("x", x, "[..., K]", (*d_y.shape[:-1], in_features), dtype, device)
        shapes.append((len(a), num_slots, rank, in_features))
    if hidden is not None:
        routed = rows * (layout.blend_of(routing) or 1)
        checks.shaped("hidden", hidden, "[S, T * M, R]", (len(a), routed, rank), dtype, device)
        shapes += [matrix.shape for matrix in b]
    return [d_y.new_empty(shape) for shape in shapes]


def _activation_gradient(
    z: Tensor,
    z_delta: Tensor | None,
    d_inner: Tensor,
    d_inner_delta: Tensor | None,
    topk_weights: Tensor,
    activation: str,
    delta_slices: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The middle of `moe`'s backward pass. Each `_delta` is the adapters' part, and is added in float32.

    z: the first GEMM's result, [T, top_k, 2I], or [T, top_k, I] for "relu2". With `delta_slices` = 2, z_delta
    has gate before up for every activation. d_inner: d_y @ W2, [T, top_k, I], without the pairs' weights.
    Returns inner = activation(z); z's gradient, with the weights; and theirs, d_inner . inner, in float32.
    """
    is_gated = activation != "relu2"
    if activation not in ACTIVATIONS or not 1 <= delta_slices <= 1 + is_gated:
        raise ValueError(f"there is no activation {activation!r} of {delta_slices} slices")
    checks.activations("z", z)
    checks.activations("topk_weights", topk_weights)
    pairs, width = topk_weights.shape, d_inner.shape[-1]
    for name, tensors, columns in (
        ("z", (z, z_delta), width * (1 + is_gated)),
        ("d_inner", (d_inner, d_inner_delta), width),
    ):
        for tensor in tensors:
            if tensor is not None:
                checks.shaped(name, tensor, "[T, top_k, N]", (*pairs, columns), z.dtype, topk_weights.device)
    return z.new_empty(d_inner.shape), z.new_empty(z.shape), z.new_empty(pairs, dtype=torch.float32)
