"""The formats of a base weight, a file for each. `core/weights.py` says what a format provides.

A format's file is imported at its first use, because it imports Triton where that is installed.
"""

import functools
import importlib
import pkgutil

import torch
from torch import Tensor

from fake_impls import weights
from lora_ops.core.weights import Format, Weight
from lora_ops.formats._four_bit import FourBit

# The formats' names, which are also their files'. The plain format's name is empty.
QUANTIZATIONS = tuple(
    file.name for file in pkgutil.iter_modules(__path__) if file.name != "plain" and file.name[0] != "_"
)


@functools.cache
def named(name: str) -> Format:
    return importlib.import_module(f"{__name__}.{name or 'plain'}").FORMAT


def four_bit(name: str) -> FourBit:
    """Finds a format that `pack_weight` takes."""
    if name in QUANTIZATIONS and isinstance(found := named(name), FourBit):
        return found
    names = [known for known in QUANTIZATIONS if named(known).is_packed]
    raise ValueError(f"format must be one of {names}, got {name!r}")


def weight_of(codes: Tensor, scale: Tensor | None, weight_format: str = "") -> Weight:
    """Joins the checked arguments in which a weight crosses an op's schema."""
    if weight_format:
        packing = weights.Packing.parse(weight_format)
        return Weight(four_bit(packing.format), codes, scale, packing)
    if scale is not None and scale.dim() != codes.dim():
        scale = scale.view(*codes.shape[:-2], 1, 1)
    return Weight(named(weights.format_of(codes, scale)), codes, scale)


def dequantized(codes: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Computes the values that a weight and its scale stand for."""
    return weight_of(codes, scale).dequantize(dtype)
