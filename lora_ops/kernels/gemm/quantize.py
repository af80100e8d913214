"""x in FP8 for the base GEMM, with a scale for each row, or for each 128 inputs of a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fake_impls.checks import SCALE_BLOCK
from lora_ops import formats
from lora_ops.core.arithmetic import cdiv, power_of_two
from lora_ops.core.configs import Config
from lora_ops.core.operands import Operands
from lora_ops.core.shapes import Shape
from lora_ops.core.target import Target
from lora_ops.core.weights import Format
from lora_ops.kernels import bundles
from lora_ops.kernels.bundles import Matrix, constant
from lora_ops.kernels.gemm.scales import Scales, scales_of
from lora_ops.kernels.launcher import LauncherBuilder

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


def can_read(shape: Shape, target: Target) -> bool:
    """Tells whether this GPU's MMA takes the weight as it is stored, with x quantised if need be."""
    weight_format = formats.named(shape.quantization)
    return not weight_format.is_quantized or weight_format.quantizes_x(shape.itemsize, target)


def prepare_base_input(
    builder: LauncherBuilder, operands: Operands, pdl: bool = False
) -> tuple[Tensor, Scales]:
    """Returns x as the base GEMM reads it, with the scales of both.

    `pdl` lets the next launch start early.
    """
    x, weight = operands.x, operands.weight
    if not weight.format.quantizes_x(x.itemsize, builder.target):
        return x, scales_of(weight, x.dtype)
    codes, scales = operands.quantized or prepare_quantize(builder, x, weight.format, pdl)
    return codes, scales_of(weight, x.dtype, scales)


def prepare_quantize(
    builder: LauncherBuilder, x: Tensor, weight_format: Format, pdl: bool = False, starts_early: bool = False
) -> tuple[Tensor, Tensor]:
    """Quantises x for a weight of this format. Returns the codes, and their scales as [blocks of K, rows]."""
    rows, in_features = x.shape
    padded = power_of_two(in_features, SCALE_BLOCK, 1 << 20)
    group_size = min(weight_format.scale_block[1], padded)
    # TMA needs aligned rows.
    codes = builder.empty(x, (rows, cdiv(in_features, 16) * 16), weight_format.mma_dtype)[:, :in_features]
    scales = builder.empty(x, (cdiv(in_features, group_size), rows), torch.float32)
    height = max(1, _LEAST_BLOCK // padded)
    builder.launch(
        quantize_kernel, cdiv(rows, height), bundles.matrix(codes, rows), scales, bundles.matrix(x, rows),
        rows, *map(constant, (in_features, height, padded // group_size, group_size, pdl, starts_early)),
        config=Config(num_warps=power_of_two(padded // 1024, 4, 16)), starts_early=starts_early,
    )  # fmt: skip
    return codes, scales
