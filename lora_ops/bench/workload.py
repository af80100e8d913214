"""Random layers, and the check that comes before any timing."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lora_ops import Adapters, reference

# Inputs and slice widths of q/k/v, o, gate/up and down.
LLAMA_3_8B_BLOCK = ((4096, (4096, 1024, 1024)), (4096, (4096,)), (4096, (14336, 14336)), (14336, (4096,)))


class Layer(NamedTuple):
    weight: Tensor
    adapters: Adapters


def random_weight(shape: Sequence[int], like: Tensor) -> Tensor:
    """Scaled so that a product is as large as its input."""
    return like.new_empty(shape).normal_(std=shape[-1] ** -0.5)


def random_adapters(
    inputs: int, widths: Sequence[int], ranks: Sequence[int], capacity: int, like: Tensor
) -> Adapters:
    """One slot for each of `ranks`, in the dtype and on the device of `like`."""
    return Adapters(
        [random_weight((len(ranks), capacity, inputs), like) for _ in widths],
        [random_weight((len(ranks), width, capacity), like) for width in widths],
        torch.ones(len(ranks), device=like.device),
        torch.tensor(ranks, dtype=torch.int32, device=like.device),
    )


def checked_error(y: Tensor, x: Tensor, layer: Layer, slots: Tensor) -> float:
    """The worst row's relative error against float64. Raises if rounding cannot explain it."""
    expected = reference.linear(x, layer.weight, layer.adapters, slots)
    error = float(((y - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    limit = max(2 * torch.finfo(y.dtype).eps, 1e-5)
    if not error <= limit:
        raise ArithmeticError(f"the worst row is off by {error:.2g}, and rounding explains only {limit:.2g}")
    return error
