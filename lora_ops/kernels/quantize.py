"""x in FP8 for the base GEMM, with a scale for each row, or for each 128 inputs of a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents

from fake_impls.checks import SCALE_BLOCK
from lora_ops.kernels import bundles
from lora_ops.kernels.bundles import Matrix, Scales, constant
from lora_ops.kernels.launch import launch
from lora_ops.ops.operands import Operands
from lora_ops.tuning.arithmetic import cdiv, power_of_two

_LARGEST = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)
# Its scale's reciprocal is still finite.
_LEAST_PEAK = tl.constexpr(1e-35)


@triton.jit(do_not_specialize=["rows"])
def quantize_kernel(
    codes: Matrix,
    scales: tl.tensor,
    x: Matrix,
    rows: tl.tensor,
    IN_FEATURES: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        gdc_launch_dependents()
    row, group = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS)[:, None]
    k = group * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    pointers = x.pointer + row * x.row_stride + k.to(tl.int64) * x.column_stride
    values = tl.load(pointers, mask=k < IN_FEATURES, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), _LEAST_PEAK) / _LARGEST
    tl.store(scales + group.to(tl.int64) * rows + row, scale, mask=group * GROUP_SIZE < IN_FEATURES)
    tl.store(codes.pointer + row * codes.row_stride + k, values * (1 / scale), mask=k < IN_FEATURES)


def base_input(operands: Operands, pdl: bool = False) -> tuple[Tensor, Scales]:
    """x as the base GEMM reads it, with the scales of both. `pdl` lets the next launch start early."""
    x, weight_scale = operands.x, operands.weight_scale
    if weight_scale is None:
        return x, bundles.NO_SCALES
    has_blocks = operands.quantization() == "fp8_block"
    strides = (0, 0) if weight_scale.numel() == 1 else weight_scale.stride()
    codes, scales = quantized(x, has_blocks, pdl)
    return codes, Scales(scales, weight_scale, constant(strides), constant(has_blocks))


def quantized(x: Tensor, has_blocks: bool, pdl: bool) -> tuple[Tensor, Tensor]:
    """The codes, and their scales as [blocks of K, rows]."""
    rows, in_features = x.shape
    padded = power_of_two(in_features, SCALE_BLOCK, 1 << 20)
    group_size = SCALE_BLOCK if has_blocks else padded
    # TMA needs aligned rows.
    codes = torch.empty_strided(
        x.shape, (cdiv(in_features, 16) * 16, 1), dtype=torch.float8_e4m3fn, device=x.device
    )
    scales = x.new_empty((cdiv(in_features, group_size), rows), dtype=torch.float32)
    launch(
        quantize_kernel, rows, bundles.matrix(codes, rows), scales, bundles.matrix(x, rows), rows,
        *map(constant, (in_features, padded // group_size, group_size, pdl)),
        num_warps=power_of_two(padded // 1024, 2, 16),
    )  # fmt: skip
    return codes, scales
