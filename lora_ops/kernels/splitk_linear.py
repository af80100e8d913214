"""The base GEMM of a few rows, with shrink in the same launch. Expand follows, and sums its partials.

With few rows the GEMM is bound by reading the weight, and a launch of its own for shrink would
cost more than the adapters' bytes. So the first programs stream the weight through TMA, split along K
until every multiprocessor has some, and the remaining programs shrink beside them.

TMA takes much longer to fill a row beyond a tensor's end with zeros than to read one. So x is read as
two halves that overlap rather than overhang, and the first stores the rows that both have.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor

from fake_impls.checks import SCALE_BLOCK
from lora_ops.kernels.bundles import KernelConfig, LoraA, Matrix, Routing, Scales, constant
from lora_ops.kernels.device import suits_tma
from lora_ops.kernels.expand import launch_expand
from lora_ops.kernels.launch import launch, options_of
from lora_ops.kernels.quantize import base_input
from lora_ops.kernels.schedule import UNSPECIALIZED
from lora_ops.kernels.shrink import new_hidden, shrink_arguments, shrink_program
from lora_ops.kernels.strategy import Plan, Strategy, Values
from lora_ops.ops.operands import Operands
from lora_ops.tuning import heuristics, spaces
from lora_ops.tuning.arithmetic import cdiv, power_of_two
from lora_ops.tuning.configs import CONFIG_VALUES, Config, Op, Shape, Target

MOST_ROWS = 256
_SCALE_BLOCK = tl.constexpr(SCALE_BLOCK)

# An H200's rates. Only their ratios matter.
_MEMORY_BYTES_PER_US = 4.2e6
_PARTIAL_BYTES_PER_US = 1.5e6
_BLAS_OPERATIONS_PER_US = 7e8
_EXTRA_LAUNCH_US = 7.0
# Of one multiprocessor.
_LOADED_BYTES_PER_US = 1.05e5
_OPERATIONS_PER_US = 6e6


class Gemm(NamedTuple):
    partials: Any  # [split, rows, N], or y itself
    bias: Any
    out_features: tl.constexpr
    row_blocks: tl.constexpr
    split: tl.constexpr
    programs: tl.constexpr


@triton.jit
def _base_tile(
    gemm: Gemm,
    scales: Scales,
    x_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor,
    rows: tl.tensor,
    IN_FEATURES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    HALF_M: tl.constexpr = x_tiles.block_shape[1]
    BLOCK_N: tl.constexpr = weight_tiles.block_shape[0]
    BLOCK_K: tl.constexpr = weight_tiles.block_shape[1]
    STEPS: tl.constexpr = (IN_FEATURES + BLOCK_K - 1) // BLOCK_K
    program = tl.program_id(0)
    first_row = program % gemm.row_blocks * HALF_M  # in either half
    partial = program // gemm.row_blocks % gemm.split
    first_column = program // (gemm.row_blocks * gemm.split) * BLOCK_N
    place, half_rows = tl.arange(0, 2 * HALF_M)[None, :], x_tiles.shape[1]
    half = place // HALF_M
    row = half * (rows - half_rows) + first_row + place % HALF_M
    column = first_column + tl.arange(0, BLOCK_N)[:, None]
    is_column = column < gemm.out_features
    if PDL and scales.x is not None:
        gdc_wait()  # for x's codes
    # The weight takes the tall side of the MMA, so a handful of rows wastes none of it.
    total = tl.zeros((BLOCK_N, 2 * HALF_M), tl.float32)
    for step in range(partial * STEPS // gemm.split, (partial + 1) * STEPS // gemm.split):
        weight_tile = weight_tiles.load([first_column, step * BLOCK_K])
        x_tile = x_tiles.load([0, first_row, step * BLOCK_K]).reshape(2 * HALF_M, BLOCK_K)
        if scales.has_blocks:
            block = first_column // _SCALE_BLOCK * scales.weight_strides[0] + step * scales.weight_strides[1]
            x_scales = tl.load(scales.x + step * rows + row, mask=row < rows, other=0.0)
            total = tl.fma(tl.dot(weight_tile, x_tile.T), x_scales * tl.load(scales.weight + block), total)
        else:
            total = tl.dot(weight_tile, x_tile.T, total)
    if scales.x is not None and not scales.has_blocks:
        total *= tl.load(scales.weight + column * scales.weight_strides[0], mask=is_column, other=0.0)
        # Spelled out, to round as the persistent GEMM does.
        total = tl.fma(total, tl.load(scales.x + row * scales.x_stride, mask=row < rows, other=0.0), 0.0)
    if gemm.bias is not None:
        total += tl.load(gemm.bias + column, mask=is_column & (partial == 0), other=0.0).to(tl.float32)
    pointers = gemm.partials + (partial * rows + row).to(tl.int64) * gemm.out_features + column
    tl.store(pointers, total, mask=(row >= half * half_rows) & (row < rows) & is_column)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def splitk_linear_kernel(
    gemm: Gemm,
    scales: Scales,
    x_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor,
    hidden: tl.tensor,
    x: Matrix,
    a: LoraA,
    routing: Routing,
    rows: tl.tensor,
    num_slots: tl.tensor,
    tile_stride: tl.tensor,
    shrink_config: KernelConfig,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        gdc_launch_dependents()
    program = tl.program_id(0) - gemm.programs
    if program < 0:
        _base_tile(gemm, scales, x_tiles, weight_tiles, rows // x.fan_out, a.in_features, PDL)
    else:
        shrink_program(program, hidden, x, a, routing, rows, num_slots, tile_stride, shrink_config, False)


def _in_halves(x: Tensor, row_blocks: int, config: Config) -> TensorDescriptor:
    """x's first rows and its last, as many of each as half of the tiles hold. A tile takes from both.

    If x has no more rows than that, the stride between the halves is 0 and both are all of x.
    """
    (rows, in_features), stride, half_m = x.shape, x.stride(0), config.block_size_m // 2
    half_rows = min(rows, row_blocks * half_m)
    strides = [(rows - half_rows) * stride, stride, 1]
    return TensorDescriptor(x, [2, half_rows, in_features], strides, [2, half_m, config.block_size_k])


class SplitKLinear(Strategy):
    key = "base"
    values = CONFIG_VALUES | {f"block_size_{axis}": (16, 32, 64, 128, 256) for axis in "mnk"}
    has_base_gemm = True
    is_unsplit = False

    @classmethod
    def requirement(cls, shape: Shape) -> str | None:
        return None if shape.itemsize == 2 else f"needs an element_size of 2, got {shape.itemsize}"

    @classmethod
    def applies(cls, op: Op, shape: Shape, target: Target) -> bool:
        return op is Op.LINEAR and target.has_tma and super().applies(op, shape, target)

    @classmethod
    def accepts(cls, operands: Operands) -> bool:
        return suits_tma(operands.weight) and (operands.weight_scale is not None or suits_tma(operands.x))

    @classmethod
    def is_default(cls, shape: Shape, target: Target) -> bool:
        """An FP8 weight has no cuBLAS to fall back on, only the persistent GEMM."""
        is_ragged = sum(shape.out_features) % 8 != 0  # that GEMM could not store y by TMA
        if shape.quantization and (
            is_ragged or heuristics.has_many_chunks(shape) or _is_one_wave(shape, target)
        ):
            return True
        return _winning_config(shape, target) is not None

    @classmethod
    def gives_way(cls, shape: Shape, target: Target) -> bool:
        """It takes as long as at the rounded T, while cuBLAS saves the arithmetic of the absent rows."""
        return (
            not shape.quantization
            and shape.rows <= MOST_ROWS
            and _blas_us(shape.rounded()) - _blas_us(shape) > _EXTRA_LAUNCH_US
        )

    @classmethod
    def default_config(cls, shape: Shape, target: Target) -> Config:
        depth, stages = (128, 5 if _is_one_wave(shape, target) else 3) if shape.quantization else (64, 4)
        config = _winning_config(shape, target, cls.is_unsplit)
        return config or Config(min(shape.rows, 128), 128, depth, 1, 4, stages, 1)

    @classmethod
    def completed(cls, given: Plan, shape: Shape, target: Target) -> Plan:
        plan = super().completed(given, shape, target)
        if shape.quantization == "fp8_block":  # a step has one scale of the weight
            own = plan.own._replace(
                block_size_n=min(plan.own.block_size_n, SCALE_BLOCK), block_size_k=SCALE_BLOCK
            )
            if own.block_size_m * own.block_size_n >= 128 * 128:  # its own sums double the registers
                own = own._replace(num_warps=given.own.num_warps or 8)
            plan = plan._replace(own=own)
        return plan._replace(shrink=given.shrink.over(_shrink_beside(plan.own, shape, target)))

    @classmethod
    def is_worth_trying(cls, op: Op, shape: Shape) -> bool:
        return shape.rows <= MOST_ROWS * (2 if shape.quantization else 1) and shape.in_features % 8 == 0

    @classmethod
    def search_space(cls, shape: Shape, target: Target) -> dict[str, Values]:
        depths = {"": (64, 128), "fp8": (128, 256), "fp8_block": (SCALE_BLOCK,)}[shape.quantization]
        own: Values = {"block_size_n": (64, 128), "block_size_k": depths, "num_stages": range(3, 9)}
        shrink = spaces.shrink(shape, target)
        return {
            "own": own | {"split": (1, 2, 3, 4, 6, 8)},
            "shrink": {field: shrink[field] for field in ("block_size_n", "split")},
            "expand": spaces.expand(shape, target),
        }

    @classmethod
    def kernels(cls, plan: Plan) -> dict[str, Config]:
        shrink = plan.shrink._replace(num_warps=plan.own.num_warps)
        return {cls.key: plan.own, "shrink": shrink, "expand": plan.expand}

    @classmethod
    def launch(cls, plan: Plan, operands: Operands, target: Target) -> Tensor | None:
        _, batch, a, b, x, y, _, weight, bias, *_ = operands
        (rows, out_features), config, pdl = y.shape, plan.own, target.has_dependent_launch
        hidden = new_hidden(x, a, batch, plan.shrink, operands.keeps_hidden)
        codes, scales = base_input(operands, pdl)
        shrink_programs, arguments = shrink_arguments(hidden, x, a, batch, plan.shrink)
        has_partials = config.split > 1 or cls.is_unsplit
        partials = y.new_empty((config.split, *y.shape), dtype=torch.float32) if has_partials else None
        # It is a constant of the kernel, so it may change only where the config does.
        row_blocks = cdiv(1 << (rows - 1).bit_length(), config.block_size_m)
        programs = row_blocks * config.split * cdiv(out_features, config.block_size_n)
        sizes = map(constant, (out_features, row_blocks, config.split, programs))
        starts_early = pdl and codes is not x and operands.quantized is None
        launch(
            splitk_linear_kernel, programs + shrink_programs,
            Gemm(y if partials is None else partials, bias, *sizes), scales,
            _in_halves(codes, row_blocks, config),
            TensorDescriptor.from_tensor(weight, [config.block_size_n, config.block_size_k]),
            *arguments, pdl, **options_of(config._replace(registers=0), starts_early),
        )  # fmt: skip
        launch_expand(y, hidden, b, batch, plan.expand, partials is None, pdl, partials)
        return hidden


class UnsplitLinear(SplitKLinear):
    """For batch invariance: one float32 partial, with which expand goes on."""

    is_unsplit = True


def _winning_config(shape: Shape, target: Target, is_unsplit: bool = False) -> Config | None:
    """None where cuBLAS and another launch would be faster. Unsplit, it has no such rival."""
    if shape.rows > MOST_ROWS:
        return None
    if shape.quantization:
        # In bytes it is a 16-bit layer of half the inputs, and so it is in the time of its arithmetic.
        config = _winning_config(
            shape._replace(in_features=cdiv(shape.in_features, 2), quantization=""), target, is_unsplit
        )
        if config and shape.quantization == "fp8_block":
            if config.block_size_m == 256:  # with a step's own sums, it would spill registers
                return None
            return config._replace(
                block_size_k=SCALE_BLOCK, num_stages=min(8, config.num_stages * config.block_size_k // 64)
            )
        return config and config._replace(block_size_k=2 * config.block_size_k)
    return (_streaming if shape.rows <= 64 else _in_one_wave)(shape, target, is_unsplit)


def _is_one_wave(shape: Shape, target: Target) -> bool:
    """Of 128 x 128 tiles."""
    tiles = cdiv(shape.rows, 128) * cdiv(sum(shape.out_features), 128)
    return shape.rows <= 512 and tiles <= target.multiprocessors


def _reading_us(shape: Shape) -> float:
    return 2 * shape.in_features * sum(shape.out_features) / _MEMORY_BYTES_PER_US


def _blas_us(shape: Shape) -> float:
    operations = 2 * shape.rows * shape.in_features * sum(shape.out_features)
    return max(_reading_us(shape), operations / _BLAS_OPERATIONS_PER_US)


def _streaming(shape: Shape, target: Target, is_unsplit: bool) -> Config:
    """Reading the weight is all that takes time. About two programs to a multiprocessor do that best.

    The stages leave shared memory for one program more, so that shrink runs beside them.
    """
    m, multiprocessors = shape.rows, target.multiprocessors
    blocks = cdiv(sum(shape.out_features), 64)
    if blocks < 7 / 8 * multiprocessors and (is_unsplit or (m == 64 and blocks > 2 / 3 * multiprocessors)):
        return Config(m, 64, 128, 1, 4, 6, 1)  # shrink has multiprocessors to itself
    most = 1 if is_unsplit else min(8, shape.in_features // (512 if m == 64 else 640))
    split = max(1, min(2 * multiprocessors // blocks, most))
    resident = cdiv(blocks * split, multiprocessors)
    if m < 64:
        k, stages = (128, 5 if m == 16 else 4) if resident == 1 else (128, 3) if resident <= 3 else (64, 4)
    elif resident == 1 or (resident == 2 and split == 1):
        k, stages = 128, 3
    elif resident == 5:
        return Config(m, 128, 64, 1, 4, 3, 1)
    else:
        k, stages = 64, 4 if resident <= 3 else 3
    return Config(m, 64, k, 1, 4, stages, split)


def _in_one_wave(shape: Shape, target: Target, is_unsplit: bool) -> Config | None:
    """Arithmetic counts too, so a half-empty wave of programs can cost more than the launch that it saves."""
    rows, in_features, out_features, multiprocessors = (
        shape.rows,
        shape.in_features,
        sum(shape.out_features),
        target.multiprocessors,
    )
    best, least = None, math.inf if is_unsplit else _blas_us(shape) + _EXTRA_LAUNCH_US
    most = 1 if is_unsplit else min(8, in_features // 512)
    for m, n, k, stages in ((64, 64, 128, 6), (128, 64, 128, 4), (256, 128, 64, 4), (128, 128, 64, 6)):
        blocks = cdiv(rows, m) * cdiv(out_features, n)
        for split in sorted({1, max(1, min(multiprocessors // blocks, most))}):
            turns, free = cdiv(blocks * split, multiprocessors), -blocks * split % multiprocessors
            if m > rows or (turns > 1 and n == 64) or (m == 256 and (split > 1 or free < 12)):
                continue
            candidate = Config(m, n, k, 1, 8 if m == 256 else 4, stages, split)
            if turns > 1 and m == 128:
                candidate, turns = candidate._replace(num_stages=3), 2 * cdiv(turns, 2)
            elif n == 64 and free < 12 and in_features <= 1024 * split:
                candidate = candidate._replace(block_size_k=64)  # too brief for shrink to wait its turn
            step = max(2 * (m + n) / _LOADED_BYTES_PER_US, 2 * m * n / _OPERATIONS_PER_US)
            time = max(_reading_us(shape), turns * in_features / split * step)
            if split > 1:
                time += 4 * split * rows * out_features / _PARTIAL_BYTES_PER_US
            if time < least:
                best, least = candidate, time
    return best


def _shrink_beside(base: Config, shape: Shape, target: Target) -> Config:
    """Shrink in the launch of the base GEMM: split just enough to end first, in the same shared memory."""
    n = power_of_two(heuristics.columns(shape), 16, 32)
    room = (
        base.num_stages
        * (base.block_size_m + base.block_size_n)
        * base.block_size_k
        // (2 if shape.quantization else 1)
    )
    k = 256 if 3 * (16 + n) * 256 <= room else 128
    split = power_of_two(16384 // sum(shape.out_features), 1, 8) * (
        2 if shape.rows >= 64 and shape.in_features > 8192 else 1
    )
    split = max(1, min(split, 8, shape.in_features // 512))
    return Config(16, n, k, 1, base.num_warps, 4, split, 4 * target.multiprocessors)
