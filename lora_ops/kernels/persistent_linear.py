"""`linear` for many rows on Hopper: a shrink on a few multiprocessors, and the persistent GEMM beside it.

The GEMM has a program for each multiprocessor, which takes tiles in turn. Its last wave is seldom full, so
some programs have a tile less. They start last, on the multiprocessors where the shrink ran, and the shrink
then costs no time. A last wave that is at most half full is done in tiles of half the width.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from lora_ops.kernels import bundles, device
from lora_ops.kernels.backward.hidden_gradient import hidden_gradient
from lora_ops.kernels.bundles import Scales, constant
from lora_ops.kernels.device import suits_tma
from lora_ops.kernels.launch import launch
from lora_ops.kernels.persistent import ring
from lora_ops.kernels.persistent.kernel import REGISTERS, persistent_gemm_kernel
from lora_ops.kernels.quantize import base_input
from lora_ops.kernels.shrink import Room, launch_shrink, new_hidden
from lora_ops.kernels.strategy import Plan, Strategy, Values
from lora_ops.ops.operands import Batch, Operands
from lora_ops.tuning import heuristics
from lora_ops.tuning.arithmetic import cdiv, power_of_two
from lora_ops.tuning.configs import CONFIG_VALUES, Config, Op, Shape, Target

_TILE_ROWS, _STORE_COLUMNS = ring.TILE_ROWS.value, ring.STORE_COLUMNS.value
_STAGE_BYTES = 128
# An H100's rates, for one multiprocessor. Only their ratios matter.
_OPERATIONS_PER_US = 5.6e6
_LOADED_BYTES_PER_US = 6e4
_MEMORY_BYTES_PER_US = 2e4
_TILE_LATENCY_US = 1.5
_EPILOGUE_US = 2.0
_HALF_TILE = 0.62  # of a whole one's time
_BLAS_SPEED = 0.95  # of that rate, in the mean over its own part-empty waves


class Schedule(NamedTuple):
    programs: int
    whole_tiles: int
    tiles: int  # with the halves

    @property
    def has_halves(self) -> bool:
        return self.tiles > self.whole_tiles

    def spare(self, target: Target) -> int:
        """The multiprocessors that have no tile in the last wave."""
        return -self.tiles % target.multiprocessors


def schedule_of(rows: int, out_features: int, width: int, target: Target) -> Schedule:
    tiles = cdiv(rows, _TILE_ROWS) * cdiv(out_features, width)
    left = tiles % target.multiprocessors
    halved = left if 2 * left <= target.multiprocessors else 0
    return Schedule(min(tiles + halved, target.multiprocessors), tiles - halved, tiles + halved)


@functools.cache
def _layout(bits: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(_STAGE_BYTES, bits)


def _tiles_of(matrix: Tensor, *block: int) -> TensorDescriptor:
    return TensorDescriptor(matrix, matrix.shape, matrix.stride(), list(block), _layout(8 * matrix.itemsize))


def launch_gemm(
    operands: Operands,
    hidden: Tensor,
    scales: Scales,
    config: Config,
    target: Target,
    pdl: bool = False,
    sums_slices: bool = False,
) -> None:
    """y = x @ weight.T + bias + the expand of hidden, which is unscaled: contiguous [S, rows * M, R]."""
    y, x, weight, batch = operands.y, operands.x, operands.weight, operands.batch
    depth, half, is_transposed = _STAGE_BYTES // x.itemsize, config.block_size_n // 2, not suits_tma(weight)
    (rows, in_features), out_features = x.shape, y.shape[1]
    schedule = schedule_of(rows, out_features, config.block_size_n, target)
    launch(
        persistent_gemm_kernel, schedule.programs, hidden,
        _tiles_of(y, _TILE_ROWS // 2, _STORE_COLUMNS), _tiles_of(x, _TILE_ROWS, depth),
        _tiles_of(weight.T, depth, half) if is_transposed else _tiles_of(weight, half, depth),
        operands.bias, scales, bundles.lora_b(operands.b), bundles.routing(batch),
        batch.num_slots, schedule.whole_tiles,
        ring.Problem(*map(constant, (in_features, out_features, is_transposed, sums_slices))),
        bundles.kernel_config(config), num_warps=4, maxnreg=REGISTERS.value, launch_pdl=pdl,
    )  # fmt: skip


class PersistentLinear(Strategy):
    key = "persistent"
    values = CONFIG_VALUES | {"block_size_n": (128, 256), "num_stages": range(2, 7)}
    has_base_gemm = True
    table_version = 2

    @classmethod
    def requirement(cls, shape: Shape) -> str | None:
        return None if shape.itemsize == 2 else f"needs an element_size of 2, got {shape.itemsize}"

    @classmethod
    def applies(cls, op: Op, shape: Shape, target: Target) -> bool:
        return op is Op.LINEAR and target.has_wgmma and super().applies(op, shape, target)

    @classmethod
    def accepts(cls, operands: Operands) -> bool:
        """Only a 16-bit MMA can read a transposed weight. An FP8 x is made here, in strides that suit."""
        weight = operands.weight
        if operands.weight_scale is not None:
            return suits_tma(operands.y) and suits_tma(weight)
        return suits_tma(operands.y) and suits_tma(operands.x) and (suits_tma(weight) or suits_tma(weight.T))

    @classmethod
    def is_default(cls, shape: Shape, target: Target) -> bool:
        return bool(shape.quantization) or (shape.rows > 256 and not heuristics.has_many_chunks(shape))

    @classmethod
    def gives_way(cls, shape: Shape, target: Target) -> bool:
        """Where the last wave is so empty that cuBLAS, which has more tile shapes, pays for passes over y."""
        if shape.quantization:
            return False
        rows, in_features, out_features = shape.rows, shape.in_features, sum(shape.out_features)
        width = cls.default_config(shape.rounded(), target).block_size_n
        schedule = schedule_of(rows, out_features, width, target)
        waves = cdiv(schedule.whole_tiles, target.multiprocessors)
        waves_us = (waves + _HALF_TILE * schedule.has_halves) * (_tile_us(shape, width) + _EPILOGUE_US)
        blas_us = 2 * rows * in_features * out_features / (_BLAS_SPEED * _OPERATIONS_PER_US)
        passes_us = rows * (2 * in_features + 4 * out_features) / _MEMORY_BYTES_PER_US
        return waves_us > (blas_us + passes_us) / target.multiprocessors

    @classmethod
    def default_config(cls, shape: Shape, target: Target) -> Config:
        is_small = (
            2 * cdiv(shape.rows, _TILE_ROWS) * cdiv(sum(shape.out_features), 256) <= target.multiprocessors
        )
        if is_small or shape.quantization == "fp8_block":
            return Config(block_size_n=128, group_size_m=8, num_stages=6)
        return Config(block_size_n=256, group_size_m=8, num_stages=4)

    @classmethod
    def completed(cls, given: Plan, shape: Shape, target: Target) -> Plan:
        own = given.own.over(cls.default_config(shape, target))
        if shape.quantization == "fp8_block":  # each step's sums take registers of their own
            own = own._replace(block_size_n=128)
        if not given.own.num_stages:
            own = own._replace(num_stages=4 if own.block_size_n == 256 else 6)
        # The loader has no registers for partials.
        return Plan(cls, given.shrink.over(_shrink_beside(shape, target))._replace(split=1), Config(), own)

    @classmethod
    def is_worth_trying(cls, op: Op, shape: Shape) -> bool:
        return shape.rows >= 128 and shape.in_features % 16 == sum(shape.out_features) % 8 == 0

    @classmethod
    def search_space(cls, shape: Shape, target: Target) -> dict[str, Values]:
        widths = (128,) if shape.quantization == "fp8_block" else (128, 256)
        return {
            "own": {"block_size_n": widths, "group_size_m": (4, 8, 16), "num_stages": range(3, 7)},
            "shrink": {"block_size_m": (32, 64, 128), "block_size_k": (64, 128, 256), "num_warps": (4, 8)},
        }

    @classmethod
    def kernels(cls, plan: Plan) -> dict[str, Config]:
        return {"shrink": plan.shrink, cls.key: plan.own}

    @classmethod
    def launch(cls, plan: Plan, operands: Operands, target: Target) -> Tensor | None:
        batch, a, x, pdl = operands.batch, operands.a, operands.x, target.has_dependent_launch
        codes, scales = base_input(operands)
        hidden = new_hidden(x, a, batch, plan.shrink, operands.keeps_hidden)
        room = _room(operands.call().shape, plan, target) if pdl else None
        launch_shrink(hidden, x, a, batch, plan.shrink, pdl, room=room)
        launch_gemm(operands._replace(x=codes), hidden, scales, plan.own, target, pdl)
        return hidden


def linear_input_gradient(
    d_y: Tensor, weight: Tensor, a: Sequence[Tensor], b: Sequence[Tensor], batch: Batch
) -> tuple[Tensor, Tensor] | None:
    """The same GEMM, with the transposes of the weight and of A. None where it would not be the default.

    The last slice of hidden's gradient is the shrink that runs beside it.
    """
    (rows, in_features), target = d_y.shape, device.target_of(d_y.device)
    shape = Shape(rows, in_features, (weight.shape[1],), b[0].shape[-1], d_y.itemsize)
    if not (
        PersistentLinear.applies(Op.LINEAR, shape, target)
        and PersistentLinear.is_default(shape.rounded(), target)
    ):
        return None
    d_x = d_y.new_empty((rows, weight.shape[1]))
    operands = Operands(Op.LINEAR, batch, b=[matrix.mT for matrix in a], x=d_y, y=d_x, weight=weight.T)
    if not PersistentLinear.accepts(operands) or PersistentLinear.gives_way(shape, target):
        return None
    d_hidden, pdl = d_y.new_empty((len(b), 1, batch.rows, shape.rank)), target.has_dependent_launch
    *earlier, (out, columns, last) = zip(d_hidden, d_y.split([own.shape[1] for own in b], 1), b, strict=True)
    for part in earlier:
        hidden_gradient(*part, batch)
    config = PersistentLinear.default_config(shape.rounded(), target)
    plan = Plan(PersistentLinear, _shrink_beside(shape, target), own=config)
    room = _room(shape, plan, target) if pdl else None
    with torch.cuda.device_of(d_x):
        launch_shrink(out, columns, [last.mT], batch, plan.shrink, pdl, room=room)
        launch_gemm(operands, d_hidden, bundles.NO_SCALES, config, target, pdl, sums_slices=True)
    return d_x, d_hidden[:, 0]


def _shrink_beside(shape: Shape, target: Target) -> Config:
    """A program has a multiprocessor to itself, and needs many bytes in flight."""
    n = power_of_two(heuristics.columns(shape), 16, 128)
    if heuristics.columns(shape) > n and shape.rows >= 4096:
        return Config(128, n, 64, 1, 8, 6, 1, target.multiprocessors)
    k = power_of_two(shape.in_features, 16, 256 if n <= 32 else 128)
    return Config(64, n, k, 1, 4, 4 if n == 128 or k == 256 else 6, 1, target.multiprocessors)


def _tile_us(shape: Shape, width: int) -> float:
    return 2 * _TILE_ROWS * width * shape.in_features / _OPERATIONS_PER_US / (2 if shape.quantization else 1)


def _room(shape: Shape, plan: Plan, target: Target) -> Room:
    """The shrink keeps to the spare multiprocessors while that delays the GEMM less than taking all would."""
    config, width = plan.shrink, plan.own.block_size_n
    schedule = schedule_of(shape.rows, sum(shape.out_features), width, target)
    spare_us = _tile_us(shape, width // 2 if schedule.has_halves else width)
    columns = min(config.block_size_n, heuristics.columns(shape))
    turn_us = (
        2 * (config.block_size_m + columns) * shape.in_features / _LOADED_BYTES_PER_US + _TILE_LATENCY_US
    )
    everywhere_us = max(
        turn_us, 2 * shape.rows * shape.in_features / (_MEMORY_BYTES_PER_US * target.multiprocessors)
    )
    return Room(schedule.spare(target), int((spare_us + everywhere_us) / turn_us))
