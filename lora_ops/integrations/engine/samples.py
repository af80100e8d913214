"""Random inputs and adapters for the check at start-up."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lora_ops import Adapters, PackedWeight, reference
from lora_ops.integrations.engine.check import Candidate

# The reference loops over the experts that a sample uses, and dequantises each.
_MOST_EXPERTS = 8


def root_mean_square(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor.float()).item() / math.sqrt(tensor.numel())


def gain(x: Tensor, y: Tensor) -> float:
    """Returns how many times as large y's values are as x's, or 1 if y is all zeros."""
    return root_mean_square(y) / root_mean_square(x) or 1.0


def weight_gain(weight: Tensor | PackedWeight, scale: Tensor | None) -> float:
    """Returns the `gain` of a product with the first expert of a weight [E, N, K] in any format."""
    matrix = reference.base_weight(reference.expert_of(weight, 0), None if scale is None else scale[0])
    return root_mean_square(matrix) * math.sqrt(matrix.shape[1]) or 1.0


def linear_input(candidate: Candidate, shape: tuple[int, int], dtype: torch.dtype, base: Any) -> Tensor:
    """Returns an x for the linear layer `base`, which FP8 holds exactly however the engine scales it.

    Its values are one size times 1, 2 or 4, with either sign. So FP8 layers need no wider tolerance.
    `shape` is that of this worker's shard, and x is wider if the layer cuts that out itself.
    """
    if not getattr(base, "input_is_parallel", True):
        shape = shape[0], base.input_size
    static_scale, bias = getattr(base, "input_scale", None), getattr(base, "bias", None)
    if static_scale is not None and static_scale.numel() == 1:
        size = 16 * static_scale.item()
    else:  # large enough that the bias does not hide the product
        size = 2.0 ** math.ceil(math.log2(max(1, 0 if bias is None else root_mean_square(bias)))) / 2
    values = torch.tensor([-4, -2, -1, 1, 2, 4], device=candidate.device).mul(size).to(dtype)
    return values[torch.randint(6, shape, device=candidate.device, generator=candidate.generator)]


def expert_inputs(
    candidate: Candidate, shape: tuple[int, int], dtype: torch.dtype, is_local: Sequence[bool], top_k: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a standard normal x, and for each token `top_k` experts and their weights.

    `is_local` says of each expert whether this worker has it. Of the others, few are used.
    """
    others = [expert for expert, has in enumerate(is_local) if not has]
    expert_ids = [expert for expert, has in enumerate(is_local) if has]
    expert_ids += others[: max(1, top_k - len(expert_ids))]
    device, generator = candidate.device, candidate.generator
    count = min(len(expert_ids), max(_MOST_EXPERTS, top_k))
    ids = torch.tensor(expert_ids)[torch.linspace(0, len(expert_ids) - 1, count).round().long()].to(device)
    top = torch.rand(shape[0], count, device=device, generator=generator).topk(min(top_k, count))
    x = torch.randn(shape, dtype=dtype, device=device, generator=generator)
    return x, ids[top.indices].int(), top.values.softmax(1)


def random_adapters(
    candidate: Candidate,
    a_shape: Sequence[int],
    b_shapes: Sequence[Sequence[int]],
    dtype: torch.dtype,
    term_gain: float,
    has_full_ranks: bool = False,
) -> Adapters:
    """Returns an adapter for each of `candidate.slots`, whose term is `term_gain` times as large as x.

    `a_shape` is [R, K] or [E, R, K], and each slice has one of `b_shapes`. Unless `has_full_ranks`, the
    first adapter has half the rank.
    """
    rank, in_features = a_shape[-2:]

    def normal(shape: Sequence[int], std: float) -> Tensor:
        factor = torch.empty(len(candidate.slots), *shape, dtype=dtype, device=candidate.device)
        return factor.normal_(std=std, generator=candidate.generator)

    ranks = [rank if has_full_ranks else max(1, rank // 2), rank, rank][: len(candidate.slots)]
    return Adapters(
        a=[normal(a_shape, in_features**-0.5) for _ in b_shapes],
        b=[normal(shape, term_gain * rank**-0.5) for shape in b_shapes],
        ranks=torch.tensor(ranks, dtype=torch.int32, device=candidate.device),
    )


def factors(adapters: Adapters, index: int) -> tuple[list[Tensor], list[Tensor]]:
    """Returns one adapter's A and B for each slice, cut to its rank, as a file would hold them."""
    assert adapters.ranks is not None
    rank = int(adapters.ranks[index])
    return [a[index, ..., :rank, :] for a in adapters.a], [b[index, ..., :rank] for b in adapters.b]


def linear_term(
    x: Tensor, adapters: Adapters, choice: Tensor, base: Any, worker: int, workers: int
) -> Tensor:
    """Returns what this worker's shard of the adapters adds to the linear layer `base`, with no peers."""
    if not getattr(base, "input_is_parallel", True):
        x = x.chunk(workers, -1)[worker]
    delta = reference.delta(x, adapters, choice)
    return delta.repeat(1, workers) if getattr(base, "gather_output", False) else delta


def experts_term(
    sample: tuple[Tensor, ...],
    weights: Sequence[Tensor | PackedWeight],
    adapters: Sequence[Adapters],
    choice: Tensor,
    keywords: Mapping[str, Any],
) -> Tensor:
    """Returns what the adapters of w13 and w2 change in the result of `moe` with these keywords."""
    (x, topk_ids, topk_weights), (w13, w2) = sample, weights
    adapted, base = (
        reference.moe(x, w13, w2, adapters13, adapters2, choice, topk_ids, topk_weights, **keywords)
        for adapters13, adapters2 in (adapters, (None, None))
    )
    return adapted - base
