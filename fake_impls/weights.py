"""The base weights that the ops accept: the check of each format's shapes, and its name.

A weight crosses a schema as its codes, [N, K] or [E, N, K], and its scale. Only this file tells a format from
those tensors. Everything behind the ops is given the format.
"""

import math

import torch
from torch import Tensor

from fake_impls import checks
from fake_impls.checks import SCALE_BLOCK


def check(
    name: str, weight: Tensor, scale: Tensor | None, form: str, shape: tuple[int, ...], x: Tensor
) -> None:
    """Checks a weight against `shape`, which a message calls `form`, and its scale against the weight."""
    is_fp8 = weight.dtype == torch.float8_e4m3fn
    if is_fp8 and scale is None:
        raise TypeError(f"{name} is torch.float8_e4m3fn, so it needs a {name}_scale")
    if scale is not None and not is_fp8:
        raise TypeError(f"{name} must be torch.float8_e4m3fn to have a {name}_scale, got {weight.dtype}")
    checks.shaped(name, weight, form, shape, weight.dtype if is_fp8 else x.dtype, x.device)
    if scale is None:
        return
    checks.placed(f"{name}_scale", scale, torch.float32, x.device)
    *experts, out_features, _ = shape
    by_output, by_block = [*experts, out_features, 1], [*experts, *blocks_of(weight)]
    given = list(scale.shape)
    is_by_matrix = scale.numel() == math.prod(experts) and given[: len(experts)] == experts
    if not is_by_matrix and given not in (by_output, by_block):
        by_output, by_block = ([int(size) for size in sizes] for sizes in (by_output, by_block))
        coarser = (
            f"be [E] = [{int(experts[0])}], or [E, N, 1]" if experts else "have one element, or be [N, 1]"
        )
        raise ValueError(
            f"{name}_scale must {coarser} = {by_output}, or one for each {SCALE_BLOCK} x {SCALE_BLOCK} "
            f"block = {by_block}, got {checks.shape_of(scale)}"
        )


def blocks_of(weight: Tensor) -> tuple[int, ...]:
    """Counts the blocks of scales along N and along K."""
    return tuple((size + SCALE_BLOCK - 1) // SCALE_BLOCK for size in weight.shape[-2:])


def format_of(weight: Tensor, scale: Tensor | None) -> str:
    """Names the format of a checked weight: "", "fp8" or "fp8_block"."""
    if scale is None:
        return ""
    is_by_matrix = scale.numel() == math.prod(weight.shape[:-2])
    return "fp8" if is_by_matrix or scale.shape[-2:] == (weight.shape[-2], 1) else "fp8_block"
