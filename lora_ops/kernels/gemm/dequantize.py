"""Writes a quantised weight's values in x's dtype, for a GEMM that cannot read its codes."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_ops import formats
from lora_ops.core.arithmetic import cdiv
from lora_ops.core.configs import Config
from lora_ops.core.weights import Weight
from lora_ops.kernels import bundles
from lora_ops.kernels.bundles import Matrix, constant
from lora_ops.kernels.gemm.scales import Scales, decoded, scales_of
from lora_ops.kernels.gemm.unpack import (
    QUARTER,
    STEP,
    Packed,
    exact_quarters,
    load_record,
    load_words,
    open_scales,
    open_words,
    packed_of,
)
from lora_ops.kernels.launcher import LauncherBuilder

_TILE_COLUMNS, _TILE_INPUTS = tl.constexpr(32), tl.constexpr(128)


@triton.jit
def dequantize_kernel(
    values: tl.tensor, codes: Matrix, scales: Scales, OUT_FEATURES: tl.constexpr, IN_FEATURES: tl.constexpr
) -> None:
    STEPS: tl.constexpr = (IN_FEATURES + _TILE_INPUTS - 1) // _TILE_INPUTS
    column = (tl.program_id(0) // STEPS * _TILE_COLUMNS + tl.arange(0, _TILE_COLUMNS)[:, None]).to(tl.int64)
    first_input, distance = tl.program_id(0) % STEPS * _TILE_INPUTS, tl.arange(0, _TILE_INPUTS)[None, :]
    k = first_input + distance
    is_column, is_input = column < OUT_FEATURES, k < IN_FEATURES
    pointers = codes.pointer + column * codes.row_stride + k.to(tl.int64) * codes.column_stride
    tile = tl.load(pointers, mask=is_column & is_input, other=0)
    tile = decoded(
        tile, scales, 0, (column, is_column), (first_input, distance, is_input), values.dtype.element_ty
    )
    tl.store(values + column * IN_FEATURES + k, tile, mask=is_column & is_input)


@triton.jit
def unpack_kernel(values: tl.tensor, packed: Packed, IN_FEATURES: tl.constexpr) -> None:
    STEPS: tl.constexpr = (IN_FEATURES + STEP - 1) // STEP
    BLOCKS: tl.constexpr = (packed.out_features + _TILE_COLUMNS - 1) // _TILE_COLUMNS
    step, block = tl.program_id(0) % STEPS, tl.program_id(0) // STEPS
    expert, column = block // BLOCKS, block % BLOCKS * _TILE_COLUMNS + tl.arange(0, _TILE_COLUMNS)
    words = load_words(packed, open_words(packed, expert, column), step)
    quarters = exact_quarters(packed, words, load_record(packed, open_scales(packed, expert, column), step))
    starts = values + (expert.to(tl.int64) * packed.out_features + column[:, None]) * IN_FEATURES
    for i in tl.static_range(4):
        k = step * STEP + i * QUARTER + tl.arange(0, QUARTER)[None, :]
        tl.store(starts + k, quarters[i], mask=(column[:, None] < packed.out_features) & (k < IN_FEATURES))


def prepare_unpack(builder: LauncherBuilder, weight: Weight, scratch: Tensor) -> Weight:
    """Writes the values of a 4-bit weight to the start of contiguous scratch. Returns them as a plain one."""
    *experts, out_features, in_features = weight.shape
    values = scratch.view(-1)[: weight.shape.numel()].view(weight.shape)
    if programs := math.prod(experts) * cdiv(out_features, _TILE_COLUMNS.value) * weight.packing.steps:
        builder.launch(
            unpack_kernel, programs, values, packed_of(weight, torch.float32), constant(in_features),
            config=Config(num_warps=4),
        )  # fmt: skip
    return formats.weight_of(values, None)


def prepare_dequantize(builder: LauncherBuilder, weight: Weight, dtype: torch.dtype) -> Tensor:
    """Returns the values of a weight [N, K], which for a plain one are its codes."""
    if not weight.format.is_quantized:
        return weight.codes
    values, (out_features, in_features) = builder.empty(weight.codes, weight.shape, dtype), weight.shape
    if weight.format.is_packed:
        return prepare_unpack(builder, weight, values).codes
    programs = cdiv(out_features, _TILE_COLUMNS.value) * cdiv(in_features, _TILE_INPUTS.value)
    if programs:
        builder.launch(
            dequantize_kernel, programs,
            values, bundles.matrix(weight.codes.view(torch.uint8), out_features), scales_of(weight, dtype),
            constant(out_features), constant(in_features), config=Config(num_warps=4),
        )  # fmt: skip
    return values
