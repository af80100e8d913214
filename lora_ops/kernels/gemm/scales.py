"""The scales of a quantised base GEMM, for the Triton and the Gluon kernels alike.

Either x is quantised too and the sums are scaled, or a kernel decodes each tile of the weight.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_ops.core.weights import WHOLE, Weight
from lora_ops.kernels.bundles import constant
from lora_ops.kernels.gemm.promotion import promotion_interval

_WHOLE = tl.constexpr(WHOLE)


class Scales(NamedTuple):
    """With a plain weight the three objects are None, as with a 4-bit one, whose scales are in `Packed`."""

    weight: Any
    x: Any  # contiguous [blocks of K, rows], if x is quantised
    decode: Any  # the format's, if x is not
    strides: tl.constexpr  # of the weight's scales by expert, output and input; 0 where they are shared
    block: tl.constexpr  # the outputs and the inputs that share a scale of the weight
    x_stride: tl.constexpr  # 0 where all rows share one scale, which blocks never do
    promotion: tl.constexpr  # the inputs between two promotions of the sum, or 0 for none: see promotion.py


def scales_of(
    weight: Weight, dtype: torch.dtype, x_scales: Tensor | None = None, transposed: bool = False
) -> Scales:
    """Bundles a weight's scales, or those of its transpose, for a result of `dtype`.

    `x_scales` is [blocks of K, rows], or [1].
    """
    if not weight.format.is_quantized or weight.format.is_packed:
        return Scales(None, None, None, *map(constant, ((0, 0, 0), (WHOLE, WHOLE), 0, 0)))
    scale, block = weight.scale, weight.format.scale_block
    if transposed:
        scale, block = scale.mT, block[::-1]
    strides = [stride * (size > 1) for stride, size in zip(scale.stride(), scale.shape, strict=True)]
    # With a scale for each block of inputs, every step's sum leaves the accumulator anyway.
    is_promoted = x_scales is not None and not weight.format.scales_inputs
    promotion = promotion_interval(weight.shape[-1], dtype) if is_promoted else 0
    constants = (0, *strides)[-3:], block, int(x_scales is not None and x_scales.dim() == 2), promotion
    return Scales(
        scale, x_scales, weight.format.decode if x_scales is None else None, *map(constant, constants)
    )


@triton.constexpr_function
def scales_inputs(block: tuple[int, int]) -> bool:
    """Tells from `Scales.block` whether the weight's scale changes along K."""
    return block[1] != _WHOLE.value


@triton.constexpr_function
def _divides(part: int, whole: int) -> bool:
    return whole % part == 0


@triton.jit
def weight_scales_at(scales: Scales, expert: tl.tensor, column: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Points to the scales of an expert's weight at these outputs and inputs."""
    offset = tl.cast(expert, tl.int64) * scales.strides[0] + column // scales.block[0] * scales.strides[1]
    return scales.weight + (offset + k // scales.block[1] * scales.strides[2])


@triton.jit
def add_step(total: tl.tensor, step_sums: tl.tensor, step_scales: tl.tensor) -> tl.tensor:
    """Adds one step's products of codes, under the scales of x and of the weight in that step."""
    return tl.fma(step_sums, step_scales, total)


@triton.jit
def scale_sums(total: tl.tensor, weight_scales: tl.tensor, x_scales: tl.tensor) -> tl.tensor:
    """Scales the finished sums of codes. Adding zero turns -0 into 0, as a neighbour's expand would."""
    return tl.fma(total * weight_scales, x_scales, 0.0)


@triton.jit
def decoded(
    codes: tl.tensor,
    scales: Scales,
    expert: tl.tensor,
    columns: tl.tuple,
    inputs: tl.tuple,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Computes the values of a tile of the weight from its bytes.

    `columns` is the tile's outputs, and which of them exist. `inputs` is its first input, the others'
    distances from that, and which exist. Each is in the tile's two dimensions.
    """
    column, is_column = columns
    first_input, distance, is_input = inputs
    k = first_input + distance
    INPUTS: tl.constexpr = distance.shape[0] * distance.shape[1]
    if not scales_inputs(scales.block):
        scale = tl.load(weight_scales_at(scales, expert, column, 0), mask=is_column, other=0.0)
    elif scales.block[0] == _WHOLE:
        scale = tl.load(weight_scales_at(scales, expert, 0, k), mask=is_input, other=0.0)
    elif _divides(INPUTS, scales.block[1]):  # the tile lies within one block of inputs
        scale = tl.load(weight_scales_at(scales, expert, column, first_input), mask=is_column, other=0.0)
    else:
        scale = tl.load(weight_scales_at(scales, expert, column, k), mask=is_column & is_input, other=0.0)
    return (scales.decode(codes) * scale).to(DTYPE)
