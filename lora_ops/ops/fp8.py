"""An FP8 weight and its scales, once they have been checked."""

import torch
from torch import Tensor

from fake_impls.checks import SCALE_BLOCK


def has_blocks(weight: Tensor, scale: Tensor) -> bool:
    return scale.numel() != 1 and scale.shape[-2:] not in ((1, 1), (weight.shape[-2], 1))


def dequantized(weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """What it stands for. A weight without a scale is returned as it is."""
    if scale is None:
        return weight
    if scale.numel() == 1:
        return weight.float().mul_(scale.reshape(())).to(dtype)
    if has_blocks(weight, scale):
        for dim in (-1, -2):
            scale = scale.repeat_interleave(SCALE_BLOCK, dim).narrow(dim, 0, weight.shape[dim])
    return weight.float().mul_(scale).to(dtype)
