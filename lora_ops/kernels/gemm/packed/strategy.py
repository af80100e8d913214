"""The launches: the GEMM, a shrink in the room that it leaves, and an expand that sums its partials."""

import functools
import itertools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from lora_ops import formats
from lora_ops.core.arithmetic import cdiv
from lora_ops.core.configs import CONFIG_VALUES, Config
from lora_ops.core.operands import Operands
from lora_ops.core.shapes import Op, Shape
from lora_ops.core.target import Target
from lora_ops.kernels.bundles import KernelConfig, LoraA, Matrix, Routing, constant
from lora_ops.kernels.device import suits_tma
from lora_ops.kernels.gemm.packed.kernel import (
    GROUP_OUTPUTS,
    HALF_STEP,
    LOADER_REGISTERS,
    Output,
    packed_gemm_kernel,
)
from lora_ops.kernels.gemm.packed.tiles import Problem
from lora_ops.kernels.gemm.unpack import QUARTER, STEP, packed_of
from lora_ops.kernels.launcher import LauncherBuilder
from lora_ops.kernels.lora import heuristics, spaces
from lora_ops.kernels.lora.expand import prepare_expand
from lora_ops.kernels.lora.shrink import new_hidden, shrink_arguments, shrink_program
from lora_ops.kernels.routing.tiles import UNSPECIALIZED
from lora_ops.kernels.strategy import Plan, Strategy, Values

# Beyond so many rows, unpacking into scratch costs less than this GEMM loses to the persistent one.
MOST_ROWS = 2048
_THREAD_REGISTERS = 512  # of a multiprocessor, for each thread of a warpgroup
# An H200's times and rates. Only their ratios matter.
_STEP_US = 0.13  # of one warpgroup's step, besides its rows
_ROW_US = 0.002  # of one row in that step
_TILE_US = 1.0
_PARTIAL_BYTES_PER_US = 1e6


@triton.jit(do_not_specialize=UNSPECIALIZED)
def shrink_behind_kernel(
    hidden: tl.tensor,
    x: Matrix,
    a: LoraA,
    routing: Routing,
    rows: tl.tensor,
    num_slots: tl.tensor,
    tile_stride: tl.tensor,
    config: KernelConfig,
    PDL: tl.constexpr,
) -> None:
    """A shrink that needs nothing of the launch before it, and starts while that runs."""
    if PDL:
        gdc_launch_dependents()
    shrink_program(tl.program_id(0), hidden, x, a, routing, rows, num_slots, tile_stride, config, False)
    if PDL:
        # The expand waits only for this launch, which must therefore outlast the GEMM.
        if tl.program_id(0) == tl.num_programs(0) - 1:
            gdc_wait()


def _groups(config: Config) -> int:
    return config.block_size_n // GROUP_OUTPUTS.value


def _registers(config: Config) -> tuple[int, int]:
    """Returns the registers of a thread that multiplies, and of every thread at the launch."""
    groups, sums, loader = _groups(config), config.block_size_m // 2, LOADER_REGISTERS.value
    # An MMA needs 26 beside its sums, and ptxas checks that against the launch.
    at_launch = max(cdiv(groups * (sums + 80) + loader, 8 * (groups + 1)) * 8, sums + 32)
    at_launch = min(at_launch, _THREAD_REGISTERS // (groups + 1) // 8 * 8)
    return (at_launch * (groups + 1) - loader) // groups // 8 * 8, at_launch


def _fits(config: Config) -> bool:
    return _registers(config)[0] >= config.block_size_m // 2 + 64


def _stages(config: Config, target: Target) -> int:
    """Leaves shared memory for the shrink and the expand, unless the ring would then be too short."""
    stage = STEP.value * (4 * config.block_size_m + config.block_size_n) // 2
    return min(6, max(3, (target.shared_memory - (96 << 10)) // stage))


def _tiles(config: Config, rows: int, out_features: int) -> int:
    return cdiv(rows, config.block_size_m) * cdiv(out_features, config.block_size_n) * config.split


def _time_us(config: Config, shape: Shape, target: Target) -> float:
    out_features, step_us = (
        sum(shape.out_features),
        _groups(config) * (_STEP_US + config.block_size_m * _ROW_US),
    )
    waves = cdiv(_tiles(config, shape.rows, out_features), target.multiprocessors)
    partials = 4 * config.split * shape.rows * out_features * (config.split > 1)
    tile_us = cdiv(shape.in_features, STEP.value * config.split) * step_us + _TILE_US
    return waves * tile_us + partials / _PARTIAL_BYTES_PER_US


@functools.cache
def _layout(row_bytes: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(row_bytes, 16)


def _tiles_of(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor:
    return TensorDescriptor(matrix, matrix.shape, matrix.stride(), [rows, columns], _layout(2 * columns))


class PackedLinear(Strategy):
    key = "packed"
    values = CONFIG_VALUES | {
        "block_size_m": (16, 32, 64, 128, 256),
        "block_size_n": (128, 192, 256),
        "num_stages": range(2, 9),
    }
    has_base_gemm = True

    @classmethod
    def requirement(cls, shape: Shape) -> str | None:
        is_served = shape.itemsize == 2 and formats.named(shape.quantization).is_packed
        return None if is_served else "needs a 4-bit quantization and an element_size of 2"

    @classmethod
    def applies(cls, op: Op, shape: Shape, target: Target) -> bool:
        return op is Op.LINEAR and target.has_wgmma and target.has_tma and super().applies(op, shape, target)

    @classmethod
    def accepts(cls, operands: Operands) -> bool:
        words = operands.weight.codes
        return words.is_contiguous() and suits_tma(words[0]) and suits_tma(operands.x)

    @classmethod
    def is_default(cls, shape: Shape, target: Target) -> bool:
        return 64 < shape.rows <= MOST_ROWS

    @classmethod
    def default_config(cls, shape: Shape, target: Target) -> Config:
        sizes = itertools.product({min(shape.rows, 128), min(shape.rows, 256)}, (128, 192, 256), range(1, 9))
        configs = [Config(m, n, split=split) for m, n, split in sorted(sizes)]
        return min(filter(_fits, configs), key=lambda config: _time_us(config, shape, target))

    @classmethod
    def completed(cls, given: Plan, shape: Shape, target: Target) -> Plan:
        plan = super().completed(given, shape, target)
        main = plan.main if _fits(plan.main) else plan.main._replace(block_size_n=128)
        split = min(main.split, cdiv(shape.in_features, STEP.value))
        return plan._replace(
            main=main._replace(num_stages=main.num_stages or _stages(main, target), split=split)
        )

    @classmethod
    def is_worth_trying(cls, op: Op, shape: Shape) -> bool:
        return 32 <= shape.rows <= 2 * MOST_ROWS and shape.in_features % 8 == 0

    @classmethod
    def search_space(cls, shape: Shape, target: Target) -> dict[str, Values]:
        main: Values = {
            "block_size_m": sorted({min(shape.rows, height) for height in (64, 128, 256)}),
            "block_size_n": (128, 192, 256),
            "num_stages": range(3, 7),
            "split": (1, 2, 3, 4, 6, 8),
        }
        return {"main": main, "shrink": spaces.shrink(shape, target), "expand": spaces.expand(shape, target)}

    @classmethod
    def kernels(cls, plan: Plan) -> dict[str, Config]:
        return {cls.key: plan.main, "shrink": plan.shrink, "expand": plan.expand}

    @classmethod
    def prepare(cls, builder: LauncherBuilder, plan: Plan, operands: Operands) -> Tensor | None:
        batch, x, y, weight, config = operands.batch, operands.x, operands.y, operands.weight, plan.main
        (rows, out_features), pdl = y.shape, builder.target.has_dependent_launch
        shrink = (
            plan.shrink if batch.dropout is None else heuristics.shrink_with_dropout(plan.shrink, x.itemsize)
        )
        hidden = new_hidden(builder, x, operands.a, batch, shrink, operands.zeroes_hidden)
        partials = builder.empty(y, (config.split, *y.shape), torch.float32) if config.split > 1 else None
        # As few programs as take the same number of waves, which leaves the other multiprocessors to shrink.
        tiles, (registers, at_launch) = _tiles(config, rows, out_features), _registers(config)
        sizes = weight.packing.steps, out_features, *config[:2], config.num_stages, config.split
        builder.launch(
            packed_gemm_kernel, cdiv(tiles, cdiv(tiles, builder.target.multiprocessors)),
            Output(y if partials is None else partials, operands.bias),
            _tiles_of(x, config.block_size_m // 2, HALF_STEP.value),
            _tiles_of(weight.codes.flatten(0, 1), GROUP_OUTPUTS.value, QUARTER.value),
            packed_of(weight, x.dtype), rows, Problem(*map(constant, sizes)), constant(registers), pdl,
            config=Config(num_warps=4, registers=at_launch),
        )  # fmt: skip
        programs, arguments = shrink_arguments(hidden, x, operands.a, batch, shrink)
        builder.launch(
            shrink_behind_kernel,
            programs,
            *arguments,
            pdl,
            config=shrink._replace(registers=0),
            starts_early=pdl,
        )
        prepare_expand(builder, y, hidden, operands.b, batch, plan.expand, partials is None, pdl, partials)
        return hidden
