"""`linear` for many rows on Hopper: a shrink on a few multiprocessors, and the persistent GEMM beside it.

The GEMM has a program for each multiprocessor, which takes tiles in turn. Its last wave is seldom full,
so some programs have a tile less. They start last, on the multiprocessors where the shrink ran, and the
shrink then costs no time. A last wave that is at most half full is done in tiles of half the width.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from lora_ops import formats
from lora_ops.core.arithmetic import cdiv, power_of_two
from lora_ops.core.configs import CONFIG_VALUES, Config
from lora_ops.core.operands import Batch, Operands
from lora_ops.core.shapes import Op, Shape
from lora_ops.core.target import Target
from lora_ops.kernels import bundles
from lora_ops.kernels.bundles import constant
from lora_ops.kernels.device import suits_tma
from lora_ops.kernels.gemm.persistent import ring
from lora_ops.kernels.gemm.persistent.hidden import Hidden, scaled_width
from lora_ops.kernels.gemm.persistent.kernel import REGISTERS, persistent_gemm_kernel
from lora_ops.kernels.gemm.quantize import can_read, prepare_base_input
from lora_ops.kernels.gemm.scales import Scales
from lora_ops.kernels.gemm.splitk_heuristics import is_wide
from lora_ops.kernels.launcher import LauncherBuilder
from lora_ops.kernels.lora import heuristics
from lora_ops.kernels.lora.shrink import Room, new_hidden, prepare_shrink
from lora_ops.kernels.strategy import Plan, Strategy, Values

_TILE_ROWS, _STORE_COLUMNS = ring.TILE_ROWS.value, ring.STORE_COLUMNS.value
_CHUNK_RANKS, _STAGE_BYTES = ring.CHUNK_RANKS.value, 128
# An H100's rates, for one multiprocessor. Only their ratios matter.
_OPERATIONS_PER_US = 5.6e6
_LOADED_BYTES_PER_US = 6e4
_MEMORY_BYTES_PER_US = 2e4
_INPUTS_PER_US = 420  # of K, in a tile of the shrink that its MMAs' latency binds
_TILE_LATENCY_US = 1.5
_EPILOGUE_US = 2.0
_STEPS_PER_CHUNK = 5  # gathering x for so many steps costs as much as one more chunk
_EVEN_CHUNKS = 64  # of all adapters in a batch, up to which its tiles take about equal times
_FEW_SPARE = 8
_BUSY_RANKS = 768  # the sum of the adapters' ranks in a busy server's batch
_HALF_TILE = 0.62  # of a whole one's time
_BLAS_ROWS = 64  # it computes a multiple of so many
_BLAS_SPEED = 0.95  # of that rate, in the mean over its own part-empty waves


class Schedule(NamedTuple):
    programs: int
    whole_tiles: int
    tiles: int  # with the halves

    @property
    def has_halves(self) -> bool:
        return self.tiles > self.whole_tiles

    def spare(self, target: Target) -> int:
        """Counts the multiprocessors that have no tile in the last wave."""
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


def _is_aligned(b: Sequence[Tensor], is_column_major: bool) -> bool:
    """Tells whether every slice of B consists of whole, aligned runs of 16 bytes."""
    matrices = [matrix.mT if is_column_major else matrix for matrix in b]
    return all(
        matrix.stride(2) == 1
        and matrix.data_ptr() % 16 == matrix.stride(0) % 8 == matrix.stride(1) % 8 == matrix.shape[2] % 8 == 0
        for matrix in matrices
    )


def _most_unsorted(steps: int, chunks_each: int) -> int:
    """Counts the adapters that cost a tile as much as gathering x for so many steps, and scattering y."""
    return (steps // _STEPS_PER_CHUNK + 6) // chunks_each


def prepare_gemm(
    builder: LauncherBuilder,
    operands: Operands,
    hidden: Hidden,
    claims: Tensor,
    scales: Scales,
    config: Config,
    sums_slices: bool = False,
) -> None:
    """Adds y = x @ weight.T + bias + the expand of hidden, right behind the shrink that writes hidden."""
    y, x, weight, batch = operands.y, operands.x, operands.weight.codes, operands.batch
    depth, width, is_transposed = _STAGE_BYTES // x.itemsize, config.block_size_n, not suits_tma(weight)
    (rows, in_features), out_features, b = x.shape, y.shape[1], bundles.lora_b(operands.b)
    schedule = schedule_of(rows, out_features, width, builder.target)
    chunks_each = cdiv(b.rank.value, _CHUNK_RANKS)
    can_gather = in_features * x.itemsize % 16 == 0
    has_aligned_b = _is_aligned(operands.b, ring.is_column_major(b.strides.value))
    most_unsorted = _most_unsorted(cdiv(in_features, depth), batch.blend * chunks_each)
    cases = is_transposed, sums_slices, can_gather, has_aligned_b, most_unsorted, _EVEN_CHUNKS // chunks_each
    weight_tiles = [
        _tiles_of(weight.T, depth, n) if is_transposed else _tiles_of(weight, n, depth)
        for n in (width, width // 2)
    ]
    builder.launch(
        persistent_gemm_kernel, schedule.programs, hidden, claims,
        y, _tiles_of(y, _TILE_ROWS // 2, _STORE_COLUMNS), x, _tiles_of(x, _TILE_ROWS, depth),
        *weight_tiles, operands.bias, scales, b, bundles.routing(batch), batch.num_slots,
        schedule.whole_tiles, ring.Problem(*map(constant, (in_features, out_features, *cases))),
        bundles.kernel_config(config), config=Config(num_warps=4, registers=REGISTERS.value),
        starts_early=builder.target.has_dependent_launch,
    )  # fmt: skip


def prepare_shrink_beside(
    builder: LauncherBuilder,
    plan: Plan,
    shape: Shape,
    partials: Tensor,
    x: Tensor,
    a: Sequence[Tensor],
    batch: Batch,
    is_kept: bool,
) -> tuple[Hidden, Tensor]:
    """Adds the shrink that runs beside the GEMM of this exact shape, on its spare multiprocessors.

    `partials` is contiguous [split, S, rows * M, R], and the shrink writes its last slices, one for each of
    `a`. If it `is_kept`, it must end up unscaled. Returns what the GEMM reads, and the words for its claims
    of tiles, of which the shrink zeroes the first.
    """
    split, slices, rows, rank = partials.shape
    scales_in_shrink = len(a) == slices and split == 1 and rank == scaled_width(rank)
    is_in_place = scales_in_shrink and not is_kept
    scaled = partials if is_in_place else builder.empty(x, (slices, rows, scaled_width(rank)), x.dtype)
    tiles = schedule_of(shape.rows, sum(shape.out_features), plan.main.block_size_n, builder.target).tiles
    claims = builder.empty(x, (1 + tiles,), torch.int32)
    pdl = builder.target.has_dependent_launch
    prepare_shrink(
        builder, None if is_in_place else partials[:, -len(a) :], x, a, batch, plan.shrink, pdl,
        room=_room(shape, batch.blend, plan, builder.target) if pdl else None,
        scaled=scaled if scales_in_shrink else None, counter=claims,
    )  # fmt: skip
    return Hidden(None if scales_in_shrink else partials, scaled, constant(split)), claims


class PersistentLinear(Strategy):
    key = "persistent"
    values = CONFIG_VALUES | {"block_size_n": (128, 256), "num_stages": range(2, 7)}
    has_base_gemm = True

    @classmethod
    def requirement(cls, shape: Shape) -> str | None:
        return None if shape.itemsize == 2 else f"needs an element_size of 2, got {shape.itemsize}"

    @classmethod
    def applies(cls, op: Op, shape: Shape, target: Target) -> bool:
        can_multiply = target.has_wgmma and target.has_tma and can_read(shape, target)
        return op is Op.LINEAR and can_multiply and super().applies(op, shape, target)

    @classmethod
    def accepts(cls, operands: Operands) -> bool:
        """Tells whether TMA can read the tensors.

        Only a 16-bit MMA can read a transposed weight. An FP8 x is made here, in strides that suit.
        """
        weight = operands.weight.codes
        if operands.weight.format.is_quantized:
            return suits_tma(operands.y) and suits_tma(weight)
        return suits_tma(operands.y) and suits_tma(operands.x) and (suits_tma(weight) or suits_tma(weight.T))

    @classmethod
    def is_default(cls, shape: Shape, target: Target) -> bool:
        return bool(shape.quantization) or shape.rows > 256

    @classmethod
    def takes_over(cls, shape: Shape, target: Target) -> bool:
        """Serves a wide layer of up to two waves, from where its second row of tiles is mostly full."""
        is_two_waves = sum(shape.out_features) <= 256 * target.multiprocessors
        return shape.rows > 208 and is_wide(shape, target) and is_two_waves

    @classmethod
    def gives_way(cls, shape: Shape, target: Target) -> bool:
        """Tells whether the last wave is so empty that cuBLAS and separate passes over y are faster."""
        if shape.quantization:
            return False
        rows, in_features, out_features = shape.rows, shape.in_features, sum(shape.out_features)
        width = cls.default_config(shape.rounded(), target).block_size_n
        schedule = schedule_of(rows, out_features, width, target)
        waves = cdiv(schedule.whole_tiles, target.multiprocessors)
        waves_us = (waves + _HALF_TILE * schedule.has_halves) * (_tile_us(shape, width) + _EPILOGUE_US)
        blas_rows = cdiv(rows, _BLAS_ROWS) * _BLAS_ROWS
        blas_us = 2 * blas_rows * in_features * out_features / (_BLAS_SPEED * _OPERATIONS_PER_US)
        passes_us = rows * (2 * in_features + 4 * out_features) / _MEMORY_BYTES_PER_US
        # Behind cuBLAS, nothing hides the shrink's reading of A.
        shrink_us = 2 * _BUSY_RANKS * len(shape.out_features) * in_features / _MEMORY_BYTES_PER_US
        return waves_us > (blas_us + passes_us + shrink_us) / target.multiprocessors

    @classmethod
    def default_config(cls, shape: Shape, target: Target) -> Config:
        wide_tiles = cdiv(shape.rows, _TILE_ROWS) * cdiv(sum(shape.out_features), 256)
        # FP8 is summed 128 columns at a time, so narrow tiles lose little, and they fill few waves better.
        is_short_fp8 = shape.quantization and shape.rows <= 512
        has_block_scales = formats.named(shape.quantization).scales_inputs
        if 2 * wide_tiles <= target.multiprocessors or is_short_fp8 or has_block_scales:
            return Config(block_size_n=128, group_size_m=8, num_stages=6)
        return Config(block_size_n=256, group_size_m=8, num_stages=4)

    @classmethod
    def completed(cls, given: Plan, shape: Shape, target: Target) -> Plan:
        main = given.main.over(cls.default_config(shape, target))
        if formats.named(shape.quantization).scales_inputs:  # a wide tile leaves no registers for the scales
            main = main._replace(block_size_n=128)
        if not given.main.num_stages:
            main = main._replace(num_stages=4 if main.block_size_n == 256 else 6)
        return Plan(cls, given.shrink.over(_shrink_beside(shape, main.block_size_n, target)), Config(), main)

    @classmethod
    def is_worth_trying(cls, op: Op, shape: Shape) -> bool:
        return shape.rows >= 128 and shape.in_features % 16 == sum(shape.out_features) % 8 == 0

    @classmethod
    def search_space(cls, shape: Shape, target: Target) -> dict[str, Values]:
        widths = (128,) if formats.named(shape.quantization).scales_inputs else (128, 256)
        return {
            "main": {"block_size_n": widths, "group_size_m": (4, 8, 16), "num_stages": range(3, 7)},
            "shrink": {
                "block_size_m": (32, 64, 128),
                "block_size_k": (64, 128, 256),
                "num_warps": (4, 8),
                "split": (1, 2, 3, 4),
            },
        }

    @classmethod
    def kernels(cls, plan: Plan) -> dict[str, Config]:
        return {"shrink": plan.shrink, cls.key: plan.main}

    @classmethod
    def prepare(cls, builder: LauncherBuilder, plan: Plan, operands: Operands) -> Tensor | None:
        batch, a, x = operands.batch, operands.a, operands.x
        codes, scales = prepare_base_input(builder, operands)
        partials = new_hidden(builder, x, a, batch, plan.shrink, operands.zeroes_hidden)
        shape, is_kept = operands.call().shape, operands.keeps_hidden
        hidden, claims = prepare_shrink_beside(builder, plan, shape, partials, x, a, batch, is_kept)
        prepare_gemm(builder, operands._replace(x=codes), hidden, claims, scales, plan.main)
        return partials


def _shrink_beside(shape: Shape, width: int, target: Target) -> Config:
    """Configures the shrink, whose programs each have a multiprocessor, and need many bytes in flight."""
    columns, multiprocessors = heuristics.columns(shape), target.multiprocessors
    n = power_of_two(columns, 16, 128)
    if columns > n and shape.rows >= 4096:
        return Config(128, n, 64, 1, 8, 6, 1, multiprocessors)
    if shape.rows >= 16384:  # enough for a tall tile on every multiprocessor, which reads A half as often
        return Config(
            128, n, power_of_two(shape.in_features, 16, 128 if n <= 32 else 64), 1, 8, 5, 1, multiprocessors
        )
    n = min(n, 64) if shape.rows <= 2048 else n
    # With few multiprocessors to spare, the GEMM waits for the shrink, which must then spread over them all.
    # Over a short K, that saves less than the GEMM takes to sum the partials.
    spare = schedule_of(shape.rows, sum(shape.out_features), width, target).spare(target)
    is_split = spare <= _FEW_SPARE and shape.rows <= 1024 and shape.in_features > 8192
    split = 1 if not is_split else 3 if shape.rows == 1024 else 2
    k = power_of_two(shape.in_features, 16, 256 if n <= 32 else 128)
    return Config(64, n, k, 1, 8 if n == 128 else 4, 4 if n == 128 or k == 256 else 6, split, multiprocessors)


def _tile_us(shape: Shape, width: int) -> float:
    return 2 * _TILE_ROWS * width * shape.in_features / _OPERATIONS_PER_US / (2 if shape.quantization else 1)


def _room(shape: Shape, blend: int, plan: Plan, target: Target) -> Room:
    """Finds how much shrink fits on the spare multiprocessors before taking them all would be faster.

    It reads each row `blend` times, once for each of its adapters.
    """
    config, width = plan.shrink, plan.main.block_size_n
    schedule = schedule_of(shape.rows, sum(shape.out_features), width, target)
    spare_us = _tile_us(shape, width // 2 if schedule.has_halves else width)
    columns = min(config.block_size_n, heuristics.columns(shape))
    row_us = 2 * shape.in_features / config.split / _LOADED_BYTES_PER_US  # of x or of A
    height, rowless_tile_us = config.block_size_m, columns * row_us + _TILE_LATENCY_US
    reading_us = 2 * shape.rows * shape.in_features / (_MEMORY_BYTES_PER_US * target.multiprocessors)
    full_tile_us = height * row_us + rowless_tile_us
    budget_us = spare_us + max(full_tile_us, reading_us)
    turns = int(budget_us / full_tile_us)
    # The more tiles a batch has, the fewer rows are in each.
    programs_per_tile = heuristics.programs_per_tile(len(shape.out_features), shape.rank, config)
    if tiles_at_once := schedule.spare(target) // programs_per_tile:
        rows_per_program = cdiv(blend * shape.rows, tiles_at_once * height) * height
        turns = max(turns, int((budget_us - rows_per_program * row_us) / rowless_tile_us))
    # However few its rows, each of a tile's MMAs waits for the one before.
    turns = min(
        turns, int(budget_us / (shape.in_features / config.split / _INPUTS_PER_US + _TILE_LATENCY_US))
    )
    # Narrow tiles read more than L2 can deliver, unless the programs that share them ask at the same time.
    # Wide ones that start apart stay apart in later waves, and each reads the memory for itself. Over a
    # short K, either costs less than a later start.
    # The shrink is compiled for this, so it may change only where the config does.
    rounded = schedule_of(shape.rounded().rows, sum(shape.out_features), width, target)
    suffers_apart = shape.in_features > 6144 and (width == 128 or rounded.tiles > rounded.programs)
    return Room(schedule.spare(target), turns, must_start_together=suffers_apart)
