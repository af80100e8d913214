"""Random inputs and weights, in the dtype and on the device of a tensor `like`."""

from collections.abc import Sequence

import torch
from torch import Tensor


def default_like() -> Tensor:
    """Returns an empty tensor of what is timed: 16 bits on a GPU if there is one, else float32 on the CPU."""
    if not torch.cuda.is_available():
        return torch.empty(0)
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.empty(0, dtype=torch.bfloat16 if has_bfloat16 else torch.float16, device="cuda")


def random_input(shape: Sequence[int], like: Tensor) -> Tensor:
    return like.new_empty(shape).normal_()


def random_weight(shape: Sequence[int], like: Tensor) -> Tensor:
    """Returns a weight scaled so that its layer's output is as large as the input."""
    return like.new_empty(shape).normal_(std=shape[-1] ** -0.5)


def random_lora_weights(
    in_features: int,
    out_features: Sequence[int],
    ranks: Sequence[int],
    capacity: int,
    like: Tensor,
    experts: int | None = None,
) -> tuple[list[Tensor], list[Tensor], Tensor, Tensor]:
    """Returns the fields of an `Adapters` with one slot for each of `ranks`: a, b, scaling and ranks.

    A and B are zero past each slot's rank, for the libraries that know only the capacity.
    """
    groups = (len(ranks),) if experts is None else (len(ranks), experts)
    a = [random_weight((*groups, capacity, in_features), like) for _ in out_features]
    b = [random_weight((*groups, size, capacity), like) for size in out_features]
    for slot, rank in enumerate(ranks):
        if rank < capacity:
            for matrix in (*a, *(matrix.mT for matrix in b)):
                matrix[slot, ..., rank:, :] = 0
    scaling = torch.ones(len(ranks), device=like.device)
    return a, b, scaling, torch.tensor(ranks, dtype=torch.int32, device=like.device)
