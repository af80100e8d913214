"""The dense ops. `shrink` and `expand` also take the weights and routings of experts.py.

T rows, L slots, rank capacity R, K input features, S slices of N_s output features, N = sum(N_s).
a: S tensors [L, R, K]. b: S tensors [L, N_s, R]. scaling: float32 [L]. ranks: int32 [L].
In the equations, row t is in slot l, and r is `ranks[l]` clamped to 0..R, or R without `ranks`.
A row with no slot, or with r = 0, has no adapter.

Under a routing with weights, a row's weight is one more factor beside scaling[l]. With M slots for each row,
hidden has a dimension of M before R, and y gains the sum over it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fake_impls import checks, experts, routing_checks, weights


def shrink(
    x: Tensor,
    a: list[Tensor],
    routing: Tensor,
    scaling: Tensor | None = None,
    ranks: Tensor | None = None,
    dropout: Tensor | None = None,
    seed: Tensor | None = None,
    *,
    shrink_block_size_m: int = 0,
    shrink_block_size_n: int = 0,
    shrink_block_size_k: int = 0,
    shrink_group_size_m: int = 0,
    shrink_num_warps: int = 0,
    shrink_num_stages: int = 0,
) -> Tensor:
    """hidden[s, t, :r] = scaling[l] * a[s][l, :r] @ x[t], and zero elsewhere.

    x: [..., K]. Returns hidden, float32 [S, T, R].
    With experts, x is [T, K] or [T, top_k, K], and hidden is [S, T, top_k, R].
    With dropout, float32 [L], and seed, int32 [2], each element of x[t] is zero with probability
    dropout[l], and otherwise divided by 1 - dropout[l]. mask.py says which.
    """
    has_experts = checks.has_experts(a)
    num_slots, rank = checks.lora_a(a, x, has_experts)
    rows: tuple[int, ...]
    if has_experts:
        rows = experts.check_input(x, routing, num_slots, experts.count_experts(a=a))
    else:
        rows = (checks.rows_of(x),)
        routing_checks.dense(routing, rows[0], num_slots, x.device)
    checks.per_slot(scaling, ranks, num_slots, x.device)
    checks.dropout(dropout, seed, num_slots, x.device)
    checks.tuning(
        "shrink",
        shrink_block_size_m, shrink_block_size_n, shrink_block_size_k,
        shrink_group_size_m, shrink_num_warps, shrink_num_stages,
    )  # fmt: skip
    return x.new_empty((len(a), *rows, *checks.blend(routing), rank), dtype=torch.float32)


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
    """y[t, offset + columns of slice s] += b[s][l, :, :r] @ hidden[s, t, :r]. Mutates y.

    y: [..., offset + N or more]. hidden: float32 [S, T, R]. With `add_inputs=False` those columns
    are overwritten instead, with zeros on rows that have no adapter.
    With experts, y is [T, top_k, offset + N or more], and hidden is [S, T, top_k, R].
    """
    checks.activations("y", y)
    num_slots, has_experts = checks.slots_of_b(b), checks.has_experts(b)
    checks.hidden(hidden, y.device, has_experts, routing)
    slices, rows, *_, rank = hidden.shape
    out_features = checks.lora_b(b, "hidden", slices, num_slots, rank, y, has_experts)
    if has_experts:
        pairs = rows, hidden.shape[2]
        routing_checks.with_experts(routing, *pairs, num_slots, experts.count_experts(b=b), y.device)
        experts.check_destination(y, pairs, offset, out_features)
    else:
        routing_checks.dense(routing, rows, num_slots, y.device)
        checks.destination(y, rows, offset, out_features)
    checks.per_slot(None, ranks, num_slots, y.device)
    checks.no_gradient(y=y, hidden=hidden, b=b)
    checks.tuning(
        "expand",
        expand_block_size_m, expand_block_size_n, expand_block_size_k,
        expand_group_size_m, expand_num_warps, expand_num_stages,
    )  # fmt: skip


def new_delta(hidden: Tensor, b: Sequence[Tensor], routing: Tensor) -> Tensor:
    """Allocates a y for `expand` to fill: [T, N], or [T, top_k, N]."""
    checks.slots_of_b(b)
    checks.activations("b[0]", b[0])
    rows = checks.hidden(hidden, b[0].device, checks.has_experts(b), routing)
    return b[0].new_empty((*rows, sum(matrix.shape[-2] for matrix in b)))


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
    """y[t, offset + columns of slice s] += scaling[l] * b[s][l, :, :r] @ a[s][l, :r] @ x[t]. Mutates y.

    y: [..., offset + N or more]. x: [..., K].
    """
    num_slots, rank = checks.lora_a(a, x)
    out_features = checks.lora_b(b, "a", len(a), num_slots, rank, like=x)
    rows = checks.rows_of(x)
    routing_checks.dense(routing, rows, num_slots, x.device)
    checks.per_slot(scaling, ranks, num_slots, x.device)
    checks.activations("y", y)
    checks.placed("y", y, x.dtype, x.device)
    checks.destination(y, rows, offset, out_features)
    checks.no_gradient(y=y, x=x, a=a, b=b, scaling=scaling)
    checks.tuning(
        "shrink",
        shrink_block_size_m, shrink_block_size_n, shrink_block_size_k,
        shrink_group_size_m, shrink_num_warps, shrink_num_stages,
    )  # fmt: skip
    checks.tuning(
        "expand",
        expand_block_size_m, expand_block_size_n, expand_block_size_k,
        expand_group_size_m, expand_num_warps, expand_num_stages,
    )  # fmt: skip


def linear(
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
    """y[t] = weight @ x[t] + bias, and slice s gains scaling[l] * b[s][l, :, :r] @ a[s][l, :r] @ x[t].

    x: [..., K]. weight: [N, K]. bias: [N]. Returns y, [..., N].
    A float8_e4m3fn weight stands for `weight * weight_scale`. The scale is float32: one element, [N, 1], or
    one for each 128 x 128 block. The base GEMM may then quantise x; the adapters never see that.
    For a 4-bit weight, weight, weight_scale and weight_format are the three fields of a `PackedWeight`.
    dropout and seed are as in `shrink`: the base GEMM sees all of x.
    """
    num_slots, rank = checks.lora_a(a, x)
    out_features = checks.lora_b(b, "a", len(a), num_slots, rank, like=x)
    shape = out_features, x.shape[-1]
    weights.check("weight", weight, weight_scale, weight_format, "[N of b, K of x]", shape, x)
    if bias is not None:
        checks.shaped("bias", bias, "[N]", (out_features,), x.dtype, x.device)
    routing_checks.dense(routing, checks.rows_of(x), num_slots, x.device)
    checks.per_slot(scaling, ranks, num_slots, x.device)
    checks.dropout(dropout, seed, num_slots, x.device)
    checks.tuning(
        "shrink",
        shrink_block_size_m, shrink_block_size_n, shrink_block_size_k,
        shrink_group_size_m, shrink_num_warps, shrink_num_stages,
    )  # fmt: skip
    checks.tuning(
        "expand",
        expand_block_size_m, expand_block_size_n, expand_block_size_k,
        expand_group_size_m, expand_num_warps, expand_num_stages,
    )  # fmt: skip
    return x.new_empty((*x.shape[:-1], out_features))
