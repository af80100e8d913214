"""The op for mixture-of-experts layers, and the checks that `shrink` and `expand` add for them.

The names are those of dense.py, with E experts and top_k of them chosen for each of T tokens.
a: S tensors [L, E, R, K]. b: S tensors [L, E, N_s, R]. An E of 1 is shared by all experts.
"""

from collections.abc import Sequence

from torch import Tensor

from fake_impls import checks, layout, routing_checks


def fused_moe_lora(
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
    """y[t, j, offset + columns of slice s] += w * scaling[l] * b[s][l, e, :, :r] @ a[s][l, e, :r] @ x[t, j].

    Here e is the j-th expert of token t, and w is `topk_weights[t, j]`, or 1. Mutates y.

    y: [T, top_k, offset + N or more]. x: [T, top_k, K], or [T, K] for one input to all of a token's
    experts. topk_weights: [T, top_k], in any of the float dtypes. With `add_inputs=False` those columns
    are overwritten instead, with zeros on pairs that have no adapter.
    """
    num_slots, rank = checks.lora_a(a, x, has_experts=True)
    out_features = checks.lora_b(b, "a", len(a), num_slots, rank, like=x, has_experts=True)
    pairs = check_input(x, routing, num_slots, count_experts(a=a, b=b))
    if topk_weights is not None:
        checks.activations("topk_weights", topk_weights)
        checks.shaped("topk_weights", topk_weights, "[T, top_k]", pairs, topk_weights.dtype, x.device)
    checks.per_slot(scaling, ranks, num_slots, x.device)
    checks.activations("y", y)
    checks.placed("y", y, x.dtype, x.device)
    check_destination(y, pairs, offset, out_features)
    checks.no_gradient(y=y, x=x, a=a, b=b, topk_weights=topk_weights, scaling=scaling)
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


def count_experts(**weights: Sequence[Tensor]) -> int:
    """Checks that every A and B has the same number of experts, or one that all share. Returns that E."""
    experts = 1
    for name, slices in weights.items():
        for index, matrix in enumerate(slices):
            count = matrix.shape[1]
            if not 1 <= count <= checks.MAX_EXPERTS:
                raise ValueError(
                    f"{name}[{index}] must have 1 to {checks.MAX_EXPERTS} experts, got {int(count)}"
                )
            if experts == 1:
                experts = count
            elif count != 1 and count != experts:
                raise ValueError(
                    f"{name}[{index}] must have {int(experts)} experts like the weights before it, "
                    f"or 1 that all share, got {int(count)}"
                )
    return experts


def check_input(x: Tensor, routing: Tensor, num_slots: int, num_experts: int) -> tuple[int, int]:
    """Checks that the routing is for x. Returns T and top_k."""
    if x.dim() not in (2, 3):
        raise ValueError(f"with experts, x must be [T, K] or [T, top_k, K], got {checks.shape_of(x)}")
    top_k = x.shape[1] if x.dim() == 3 else layout.top_k_of(routing)
    routing_checks.with_experts(routing, x.shape[0], top_k, num_slots, num_experts, x.device)
    return x.shape[0], top_k


def check_destination(y: Tensor, pairs: tuple[int, int], offset: int, out_features: int) -> None:
    if y.shape[:-1] != pairs:
        raise ValueError(
            f"y must be [T, top_k, columns] = [{int(pairs[0])}, {int(pairs[1])}, ...], "
            f"got {checks.shape_of(y)}"
        )
    checks.destination(y, pairs[0] * pairs[1], offset, out_features)
