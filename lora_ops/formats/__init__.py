"""The formats of a base weight, a file for each. `core/weights.py` says what a format provides.

A format's file is imported at its first use, because it imports Triton where that is installed.
"""

import functools
import importlib

import torch
from torch import Tensor

from fake_impls import weights
from lora_ops.core.weights import Format, Weight

# The formats' names, which are also their files'. The plain format's name is empty.
QUANTIZATIONS = ("fp8", "fp8_block")


@functools.cache
def named(name: str) -> Format:
    return importlib.import_module(f"{__name__}.{name or 'plain'}").FORMAT


def weight_of(codes: Tensor, scale: Tensor | None) -> Weight:
    """Joins the two checked tensors in which a weight crosses an op's schema."""
    if scale is not None and scale.dim() != codes.dim():
        scale = scale.view(*codes.shape[:-2], 1, 1)
    return Weight(named(weights.format_of(codes, scale)), codes, scale)


def dequantized(codes: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Computes the values that a weight and its scale stand for."""
    return weight_of(codes, scale).dequantize(dtype)
