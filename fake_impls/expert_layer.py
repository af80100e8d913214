"""A whole mixture-of-experts layer. The names are those of experts.py, with hidden size H and inner size I.

A name that ends in 13 belongs to the first GEMM, of gate and up, and one that ends in 2 to the second.
"""

import torch
from torch import Tensor

from fake_impls import checks, routing, weights

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "swiglu_oai", "relu2")


def moe(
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
    """y[t] = sum over j of topk_weights[t, j] * down(activation(gate_up(x[t]))), with token t's j-th expert.

    Each GEMM is `linear` with that expert's weight and bias, and its A and B in slot `slots[t]`. A GEMM whose
    lists are empty has no adapters. An expert id that is out of range, or mapped to -1, adds nothing.
    slots and slot_weights are as `route` takes them.

    x: [T, H]. w13: [E, 2I, H], or [E, I, H] for "relu2". w2: [E, H, I]. a13 and b13 have one slice, or one
    for gate and one for up. A float8_e4m3fn weight has a float32 scale: [E], [E, N, 1], or one for each
    128 x 128 block of each expert. A 4-bit weight, its scale and its format are the three fields of a
    `PackedWeight`. Returns y, [T, H].
    """
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {list(ACTIVATIONS)}, got {activation!r}")
    checks.activations("x", x)
    if x.dim() != 2:
        raise ValueError(f"x must be [T, H], got {checks.shape_of(x)}")
    (tokens, hidden), (experts, _, inner) = x.shape, _sizes("w2", w2, w2_format, "[E, H, I]")
    is_gated = activation != "relu2"
    shape13, shape2 = (experts, inner * (1 + is_gated), hidden), (experts, hidden, inner)
    weights.check("w2", w2, w2_scale, w2_format, "[E, H of x, I]", shape2, x)
    form = f"[E, {'2I' if is_gated else 'I'}, H] for {activation!r} and this w2"
    weights.check("w13", w13, w13_scale, w13_format, form, shape13, x)
    for name, bias, shape in (("13", bias13, shape13), ("2", bias2, shape2)):
        if bias is not None:
            checks.shaped(f"bias{name}", bias, f"[E, rows of w{name}]", shape[:2], x.dtype, x.device)
    _adapters("adapters13", a13, b13, scaling13, ranks13, shape13, 1 + is_gated, x)
    _adapters("adapters2", a2, b2, scaling2, ranks2, shape2, 1, x)
    if a13 and a2 and a13[0].shape[0] != a2[0].shape[0]:
        raise ValueError(
            f"adapters2 must have {int(a13[0].shape[0])} slots like adapters13, got {int(a2[0].shape[0])}"
        )
    checks.shaped("slots", slots, "[T of x] or [T, M]", (tokens, *slots.shape[1:2]), slots.dtype, x.device)
    routing.check_weights("slot_weights", slot_weights, slots)
    routing.check_pairs(slots, topk_ids, 1, experts, expert_map)
    checks.activations("topk_weights", topk_weights)
    checks.shaped("topk_weights", topk_weights, "[T, top_k]", topk_ids.shape, topk_weights.dtype, x.device)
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
    return x.new_empty(x.shape)


def _expert_gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weight_scale: Tensor | None,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    transposed: bool,
    weight_format: str = "",
) -> Tensor:
    """result[t, j] = weight[e] @ x[t, j] + bias[e], or zero with no expert.

    It serves `moe`'s gradients, and the pool's experts whose activation `moe` lacks.

    x: [T, top_k, K], or [T, K]. weight: [E, N, K], or [E, K, N] if `transposed`. x is never quantised.
    Returns [T, top_k, N].
    """
    experts, rows, columns = _sizes("weight", weight, weight_format, "[E, N, K]")
    weights.check("weight", weight, weight_scale, weight_format, "[E, N, K]", (experts, rows, columns), x)
    out_features, in_features = (columns, rows) if transposed else (rows, columns)
    routing.check_pairs(topk_ids[:, 0], topk_ids, 1, experts, expert_map)
    shape = (*topk_ids.shape[: max(1, x.dim() - 1)], in_features)
    checks.shaped("x", x, "[T, top_k, K] or [T, K]", shape, x.dtype, topk_ids.device)
    if bias is not None:
        checks.shaped("bias", bias, "[E, N]", (experts, out_features), x.dtype, x.device)
    return x.new_empty((*topk_ids.shape, out_features))


def _sizes(name: str, weight: Tensor, weight_format: str, form: str) -> torch.Size:
    shape = weights.shape_of(weight, weight_format)
    if len(shape) != 3 or not 1 <= shape[0] <= checks.MAX_EXPERTS:
        sizes = [int(size) for size in shape]
        raise ValueError(f"{name} must be {form} with 1 to {checks.MAX_EXPERTS} experts, got {sizes}")
    return shape


def _adapters(
    name: str,
    a: list[Tensor],
    b: list[Tensor],
    scaling: Tensor | None,
    ranks: Tensor | None,
    weight_shape: tuple[int, int, int],
    most_slices: int,
    x: Tensor,
) -> None:
    if not a and not b and scaling is None and ranks is None:
        return
    if len(a) != len(b) or not 1 <= len(a) <= most_slices:
        wanted = "1 slice" if most_slices == 1 else "1 slice, or 2 for gate and up,"
        raise ValueError(f"{name} must have {wanted} in both a and b, got {len(a)} and {len(b)}")
    checks.dimensions(f"{name}.a", a, "R, K", has_experts=True)
    checks.dimensions(f"{name}.b", b, "N_s, R", has_experts=True)
    (num_slots, _, rank, _), (experts, out_features, in_features) = a[0].shape, weight_shape
    checks.capacity(name, num_slots, rank)
    for letter, slices, form, sizes in (
        ("a", a, "[L, E or 1, R, K]", (rank, in_features)),
        ("b", b, "[L, E or 1, N_s, R]", (out_features // len(b), rank)),
    ):
        for index, matrix in enumerate(slices):
            shape = num_slots, 1 if matrix.shape[1] == 1 else experts, *sizes
            checks.shaped(f"{name}.{letter}[{index}]", matrix, form, shape, x.dtype, x.device)
    for field, tensor, dtype in (("scaling", scaling, torch.float32), ("ranks", ranks, torch.int32)):
        if tensor is not None:
            checks.shaped(f"{name}.{field}", tensor, "[L]", (num_slots,), dtype, x.device)
