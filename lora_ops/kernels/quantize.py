"""x in FP8 for the base GEMM, with a scale for each row, or for each 128 inputs of a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fake_impls.checks import SCALE_BLOCK
from lora_ops.kernels import bundles
from lora_ops.kernels.bundles import Matrix, Scales, constant
from lora_ops.kernels.launch import launch
from lora_ops.ops.operands import Operands
from lora_ops.tuning.arithmetic import cdiv, power_of_two

_LARGEST = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)
# Its scale's reciprocal is still finite.
_LEAST_PEAK = tl.constexpr(1e-35)
_LEAST_BLOCK = 4096  # elements of a program: with fewer, starting the programs takes longer than reading x


@triton.jit(do_not_specialize=["rows"])
def quantize_kernel(
    codes: Matrix,
    scales: tl.tensor,
    x: Matrix,
    rows: tl.tensor,
    IN_FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PDL: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    if PDL:
        gdc_launch_dependents()
    if STARTS_EARLY:
        gdc_wait()
    line = tl.arange(0, ROWS * GROUPS)[:, None]
    row, group = tl.program_id(0).to(tl.int64) * ROWS + line // GROUPS, line % GROUPS
    k = group * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    is_inside = (row < rows) & (k < IN_FEATURES)
    pointers = x.pointer + row * x.row_stride + k.to(tl.int64) * x.column_stride
    values = tl.load(pointers, mask=is_inside, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), _LEAST_PEAK) / _LARGEST
    is_group = (row < rows) & (group * GROUP_SIZE < IN_FEATURES)
    tl.store(scales + group.to(tl.int64) * rows + row, scale, mask=is_group)
    tl.store(codes.pointer + row * codes.row_stride + k, values * (1 / scale), mask=is_inside)


def base_input(operands: Operands, pdl: bool = False) -> tuple[Tensor, Scales]:
    """x as the base GEMM reads it, with the scales of both. `pdl` lets the next launch start early."""
    x, weight_scale = operands.x, operands.weight_scale
    if weight_scale is None:
        return x, bundles.NO_SCALES
    has_blocks = operands.quantization() == "fp8_block"
    strides = (0, 0) if weight_scale.numel() == 1 else weight_scale.stride()
    codes, scales = operands.quantized or quantized(x, has_blocks, pdl)
    x_stride = 0 if scales.dim() == 1 else 1
    return codes, Scales(scales, weight_scale, *map(constant, (strides, has_blocks, x_stride)))


def quantized(x: Tensor, has_blocks: bool, pdl: bool, starts_early: bool = False) -> tuple[Tensor, Tensor]:
    """The codes, and their scales as [blocks of K, rows]."""
    rows, in_features = x.shape
    padded = power_of_two(in_features, SCALE_BLOCK, 1 << 20)
    group_size = SCALE_BLOCK if has_blocks else padded
    # TMA needs aligned rows.
    codes = torch.empty_strided(
        x.shape, (cdiv(in_features, 16) * 16, 1), dtype=torch.float8_e4m3fn, device=x.device
    )
    scales = x.new_empty((cdiv(in_features, group_size), rows), dtype=torch.float32)
    height = max(1, _LEAST_BLOCK // padded)
    launch(
        quantize_kernel, cdiv(rows, height), bundles.matrix(codes, rows), scales, bundles.matrix(x, rows),
        rows, *map(constant, (in_features, height, padded // group_size, group_size, pdl, starts_early)),
        num_warps=power_of_two(padded // 1024, 4, 16), **({"launch_pdl": True} if starts_early else {}),
    )  # fmt: skip
    return codes, scales
