"""The base GEMM of a few rows, with shrink in the same launch. Expand follows, and sums its partials.

With few rows the GEMM is bound by reading the weight, and a launch of its own for shrink would
cost more than the adapters' bytes. So the first programs stream the weight, split along K until every
multiprocessor has some, and the remaining programs shrink beside them.

The weight is the MMA's left operand, which may come from registers. So one that the MMA cannot read, 4-bit or
FP8, is decoded there. The tiles come by TMA where the GPU has it, and else by pointers.

TMA takes much longer to fill a row beyond a tensor's end with zeros than to read one. So x is read as
two halves that overlap rather than overhang, and the first stores the rows that both have.

A block in Triton is a power of two. So a tile of 160 rows is one of 128 from the start of x, and a tail of 32
from its end, with an MMA for each.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor

from lora_ops import formats
from lora_ops.core.arithmetic import cdiv
from lora_ops.core.configs import CONFIG_VALUES, Config
from lora_ops.core.operands import Operands
from lora_ops.core.shapes import Op, Shape
from lora_ops.core.target import Target
from lora_ops.core.weights import Weight
from lora_ops.kernels import bundles
from lora_ops.kernels.bundles import KernelConfig, LoraA, Matrix, Routing, constant
from lora_ops.kernels.device import suits_tma
from lora_ops.kernels.gemm import promotion, splitk_heuristics
from lora_ops.kernels.gemm.promotion import promote_if_due
from lora_ops.kernels.gemm.quantize import can_read, prepare_base_input
from lora_ops.kernels.gemm.scales import Scales, add_step, scale_sums, scales_inputs, weight_scales_at
from lora_ops.kernels.gemm.splitk_heuristics import MOST_ROWS
from lora_ops.kernels.gemm.unpack import (
    STEP,
    Packed,
    add_packed_step,
    finished,
    load_record,
    load_words,
    open_scales,
    open_words,
    packed_of,
)
from lora_ops.kernels.launcher import LauncherBuilder
from lora_ops.kernels.lora import spaces
from lora_ops.kernels.lora.expand import prepare_expand
from lora_ops.kernels.lora.shrink import new_hidden, shrink_arguments, shrink_program
from lora_ops.kernels.routing.tiles import UNSPECIALIZED
from lora_ops.kernels.strategy import Plan, Strategy, Values

# Beside a 4-bit weight, a shorter tile of x comes faster by pointers.
_LEAST_ROWS_BY_TMA = 32


class Gemm(NamedTuple):
    """The base GEMM's output, and how its programs divide it."""

    partials: Any  # [split, rows, N], or y itself
    bias: Any
    widen: Any  # the format's, if the MMA cannot read its bytes
    out_features: tl.constexpr
    row_blocks: tl.constexpr
    split: tl.constexpr
    programs: tl.constexpr
    tile: tl.constexpr  # its rows, its outputs, and the inputs of a step
    stages: tl.constexpr
    is_packed: tl.constexpr  # the weight has 4 bits


@triton.jit
def _rows_of(
    x_tiles: tl.tensor_descriptor, gemm: Gemm, start: tl.tensor, stop: tl.tensor, lowest: tl.tensor
) -> tl.tuple:
    """Finds this program's tile in the rows `start` to `stop` of x, which `x_tiles` describes in halves.

    Returns its first row in either half, its rows, and which of them it stores: none below `lowest`.
    """
    HALF_M: tl.constexpr = x_tiles.block_shape[1]
    first_row, half_rows = tl.program_id(0) % gemm.row_blocks * HALF_M, x_tiles.shape[1]
    place = tl.arange(0, 2 * HALF_M)[None, :]
    half = place // HALF_M
    row = start + half * (stop - start - half_rows) + first_row + place % HALF_M
    return first_row, row, (row >= tl.maximum(start + half * half_rows, lowest)) & (row < stop)


@triton.jit
def _load_tile(
    matrix: Matrix, rows: tl.tuple, start: tl.tensor, DEPTH: tl.constexpr, IN_FEATURES: tl.constexpr
) -> tl.tensor:
    """Loads `DEPTH` inputs by pointers. `rows` is a column of rows, and which of them exist.

    The others are masked. Were they to repeat the last row, all programs would queue for its cache lines.
    """
    row, mask = rows
    k = start + tl.arange(0, DEPTH)[None, :]
    if IN_FEATURES % DEPTH != 0:
        mask &= k < IN_FEATURES
    pointers = matrix.pointer + row.to(tl.int64) * matrix.row_stride + k.to(tl.int64) * matrix.column_stride
    return tl.load(pointers, mask=mask, other=0)


@triton.jit
def _base_tile(
    gemm: Gemm,
    scales: Scales,
    x_tiles: tl.tensor_descriptor,
    tail_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor,
    x: Matrix,
    weight: Matrix,
    packed: Packed,
    rows: tl.tensor,
    IN_FEATURES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Computes one tile of one partial. Its rows are in one part, or in two with a tail.

    Without its descriptor, x or the weight is read by pointers. A 4-bit weight is `packed`, and has no tail.
    """
    BLOCK_N: tl.constexpr = gemm.tile[1]
    BLOCK_K: tl.constexpr = gemm.tile[2]
    STEPS: tl.constexpr = (IN_FEATURES + BLOCK_K - 1) // BLOCK_K
    program = tl.program_id(0)
    partial = program // gemm.row_blocks % gemm.split
    first_column = program // (gemm.row_blocks * gemm.split) * BLOCK_N
    column = first_column + tl.arange(0, BLOCK_N)[:, None]
    is_column = column < gemm.out_features
    if x_tiles is None:
        first_row = program % gemm.row_blocks * gemm.tile[0]
        x_row = first_row + tl.arange(0, gemm.tile[0])
        parts: tl.tuple = ((first_row, x_row[None, :], x_row[None, :] < rows),)
        x_rows = x_row[:, None], x_row[:, None] < rows
    elif tail_tiles is None:
        tiles: tl.tuple = (x_tiles,)
        parts = (_rows_of(x_tiles, gemm, 0, rows, 0),)
    else:
        tiles, head_rows = (x_tiles, tail_tiles), 2 * x_tiles.shape[1]
        tail = _rows_of(tail_tiles, gemm, rows - 2 * tail_tiles.shape[1], rows, head_rows)
        parts = _rows_of(x_tiles, gemm, 0, head_rows, 0), tail
    if PDL and scales.x is not None:
        gdc_wait()  # for x's codes
    # The weight takes the tall side of the MMA, so a handful of rows wastes none of it.
    sums: tl.tuple = ()
    for i in tl.static_range(len(parts)):
        total = tl.zeros((BLOCK_N, parts[i][1].shape[1]), tl.float32)
        sums += ((total, total),)
    first, last = partial * STEPS // gemm.split, (partial + 1) * STEPS // gemm.split
    if gemm.is_packed:
        outputs = first_column + tl.arange(0, BLOCK_N)
        word_pointers, scale_pointers = open_words(packed, 0, outputs), open_scales(packed, 0, outputs)
        # Triton loads ahead only what feeds an MMA, unless the loop names its stages.
        for step in tl.range(first, last, num_stages=gemm.stages):
            for j in tl.static_range(BLOCK_K // STEP):
                place = step * (BLOCK_K // STEP) + j
                if x_tiles is None:
                    x_tile = _load_tile(x, x_rows, place * STEP, STEP, IN_FEATURES)
                else:
                    x_tile = x_tiles.load([0, parts[0][0], place * STEP]).reshape(gemm.tile[0], STEP)
                # By TMA, words that the threads read would cost a fence in every step.
                words = load_words(packed, word_pointers, place)
                record = load_record(packed, scale_pointers, place)
                total = add_packed_step(total, packed, words, record, x_tile, gemm.tile[0] > 64)
        sums = ((sums[0][0], finished(total, packed)),)
    else:
        for step in range(first, last):
            loaded: tl.tuple = ()  # all before the first MMA, so that they share a barrier
            if x_tiles is None:
                weight_tile = _load_tile(weight, (column, is_column), step * BLOCK_K, BLOCK_K, IN_FEATURES)
                loaded += (_load_tile(x, x_rows, step * BLOCK_K, BLOCK_K, IN_FEATURES),)
            else:
                weight_tile = weight_tiles.load([first_column, step * BLOCK_K])
                for i in tl.static_range(len(parts)):
                    loaded += (tiles[i].load([0, parts[i][0], step * BLOCK_K]),)
            if gemm.widen is not None:
                weight_tile = gemm.widen(weight_tile, loaded[0].dtype)
            earlier, sums = sums, ()
            for i in tl.static_range(len(parts)):
                row = parts[i][1]
                promoted, total = earlier[i]
                x_tile = loaded[i].reshape(row.shape[1], BLOCK_K)
                if scales_inputs(scales.block):
                    x_scales = 1.0
                    if scales.x is not None:
                        x_scales = tl.load(scales.x + step * rows + row, mask=row < rows, other=0.0)
                    weight_scale = tl.load(weight_scales_at(scales, 0, first_column, step * BLOCK_K))
                    total = add_step(total, tl.dot(weight_tile, x_tile.T), x_scales * weight_scale)
                else:
                    total = tl.dot(weight_tile, x_tile.T, total)
                sums += ((promoted, total),)
            sums = promote_if_due(sums, (step + 1) * BLOCK_K, scales.promotion)
    for i in tl.static_range(len(parts)):
        _first_row, row, is_stored = parts[i]
        total = sums[i][0] + sums[i][1] if scales.promotion > 0 else sums[i][1]
        if scales.weight is not None and not scales_inputs(scales.block):
            weight_scales = tl.load(weight_scales_at(scales, 0, column, 0), mask=is_column, other=0.0)
            x_scales = 1.0
            if scales.x is not None:
                x_scales = tl.load(scales.x + row * scales.x_stride, mask=row < rows, other=0.0)
            total = scale_sums(total, weight_scales, x_scales)
        if gemm.bias is not None:
            total += tl.load(gemm.bias + column, mask=is_column & (partial == 0), other=0.0).to(tl.float32)
        pointers = gemm.partials + (partial * rows + row).to(tl.int64) * gemm.out_features + column
        tl.store(pointers, total, mask=is_stored & is_column)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def splitk_linear_kernel(
    gemm: Gemm,
    scales: Scales,
    x_tiles: tl.tensor_descriptor,
    tail_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor,
    base_x: Matrix,
    weight: Matrix,
    packed: Packed,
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
        _base_tile(
            gemm, scales, x_tiles, tail_tiles, weight_tiles, base_x, weight, packed, rows // x.fan_out,
            a.in_features, PDL,
        )  # fmt: skip
    else:
        shrink_program(program, hidden, x, a, routing, rows, num_slots, tile_stride, shrink_config, False)


def _is_modelled(shape: Shape, target: Target) -> bool:
    """Tells whether the cost model knows the case: TMA brings the weight straight to the MMA."""
    return target.has_tma and can_read(shape, target)


def _with_tails(shape: Shape, target: Target) -> Config | None:
    """Returns the config for an exact T whose tiles have tails."""
    # ptxas serialises two MMAs whose sums are promoted, or whose weight is in registers.
    if shape.quantization or not target.has_tma:
        return None
    if splitk_heuristics.has_tail(shape):
        return splitk_heuristics.tail_config(shape, target)
    return splitk_heuristics.two_tails_config(shape, target)


def _in_halves(x: Tensor, row_blocks: int, height: int, depth: int) -> TensorDescriptor:
    """Describes x as two halves: its first rows and its last, as many of each as half of the tiles hold.

    If x has no more rows than that, the stride between the halves is 0 and both are all of x.
    """
    (rows, in_features), stride, half_m = x.shape, x.stride(0), height // 2
    half_rows = min(rows, row_blocks * half_m)
    strides = [(rows - half_rows) * stride, stride, 1]
    return TensorDescriptor(x, [2, half_rows, in_features], strides, [2, half_m, depth])


def _tiles_of(
    x: Tensor, row_blocks: int, config: Config, depth: int
) -> tuple[TensorDescriptor, TensorDescriptor | None]:
    """Describes x for the tiles, and for their tails if their height is no power of two."""
    height = 1 << config.block_size_m.bit_length() - 1
    if not (tail := config.block_size_m - height):
        return _in_halves(x, row_blocks, height, depth), None
    head_rows, tail_rows = x[: row_blocks * height], x[-row_blocks * tail :]
    return _in_halves(head_rows, row_blocks, height, depth), _in_halves(tail_rows, row_blocks, tail, depth)


def _inputs(x: Tensor, weight: Weight, row_blocks: int, config: Config, target: Target) -> tuple[Any, ...]:
    """Returns the kernel's arguments from `x_tiles` to `packed`."""
    by_tma, x_matrix = target.has_tma and suits_tma(x), bundles.matrix(x, len(x))
    if weight.format.is_packed:
        by_tma = by_tma and config.block_size_m >= _LEAST_ROWS_BY_TMA
        x_tiles = _tiles_of(x, row_blocks, config, STEP.value) if by_tma else (None, None)
        return *x_tiles, None, x_matrix, None, packed_of(weight, x.dtype)
    codes = weight.codes if weight.codes.dtype == x.dtype else weight.codes.view(torch.uint8)  # to be decoded
    if not by_tma:
        return None, None, None, x_matrix, bundles.matrix(codes, len(codes)), None
    weight_tiles = TensorDescriptor.from_tensor(codes, [config.block_size_n, config.block_size_k])
    return *_tiles_of(x, row_blocks, config, config.block_size_k), weight_tiles, None, None, None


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
        return (
            op is Op.LINEAR
            and (target.has_tma or target.has_async_copy)
            and super().applies(op, shape, target)
        )

    @classmethod
    def accepts(cls, operands: Operands) -> bool:
        """Asynchronous copies need the alignment that TMA does. An FP8 x is made here, to suit."""
        codes, weight_format = operands.weight.codes, operands.weight.format
        if weight_format.is_packed:
            return True
        return suits_tma(codes) and (weight_format.is_quantized or suits_tma(operands.x))

    @classmethod
    def is_default(cls, shape: Shape, target: Target) -> bool:
        """Goes by the cost model. For FP8 in the MMA, its only rival is the persistent GEMM."""
        if not _is_modelled(shape, target):
            return splitk_heuristics.is_bound_by_memory(shape, target)
        is_ragged = sum(shape.out_features) % 8 != 0  # that GEMM could not store y by TMA
        is_one_wave = shape.rows <= MOST_ROWS and splitk_heuristics.is_one_wave(shape, target)
        if shape.quantization and (is_ragged or is_one_wave):
            return True
        return splitk_heuristics.winning_config(shape, target) is not None

    @classmethod
    def gives_way(cls, shape: Shape, target: Target) -> bool:
        is_short = shape.rows <= MOST_ROWS and not shape.quantization
        return is_short and splitk_heuristics.loses(shape, target)

    @classmethod
    def takes_over(cls, shape: Shape, target: Target) -> bool:
        return shape.rows > MOST_ROWS and _with_tails(shape, target) is not None

    @classmethod
    def fitted(cls, plan: Plan, shape: Shape, target: Target) -> Plan:
        if (main := _with_tails(shape, target)) is None:
            return plan
        return plan._replace(main=main, shrink=splitk_heuristics.shrink_beside(main, shape, target))

    @classmethod
    def default_config(cls, shape: Shape, target: Target) -> Config:
        if not _is_modelled(shape, target):
            return splitk_heuristics.streaming_config(shape, target)
        depth, stages = (
            (128, 5 if splitk_heuristics.is_one_wave(shape, target) else 3) if shape.quantization else (64, 4)
        )
        config = splitk_heuristics.winning_config(shape, target, cls.is_unsplit)
        return config or Config(min(shape.rows, 128), 128, depth, 1, 4, stages, 1)

    @classmethod
    def completed(cls, given: Plan, shape: Shape, target: Target) -> Plan:
        plan = super().completed(given, shape, target)
        if (weight_format := formats.named(shape.quantization)).scales_inputs:
            columns, depth = weight_format.scale_block  # a step has one scale of the weight
            main = plan.main._replace(block_size_n=min(plan.main.block_size_n, columns), block_size_k=depth)
            plan = plan._replace(main=main)
        elif weight_format.is_packed:
            depth = max(plan.main.block_size_k, STEP.value)
            depth = STEP.value if cdiv(shape.in_features, STEP.value) * STEP.value % depth else depth
            split = min(plan.main.split, cdiv(shape.in_features, depth))
            plan = plan._replace(main=plan.main._replace(block_size_k=depth, split=split))
        elif cls.is_unsplit and weight_format.is_quantized:
            plan = plan._replace(main=plan.main._replace(block_size_k=promotion.STEP))
        if weight_format.scales_inputs or weight_format.quantizes_x(shape.itemsize, target):
            plan = plan._replace(main=promotion.with_room_for_two_sums(plan.main))
        return plan._replace(
            shrink=given.shrink.over(splitk_heuristics.shrink_beside(plan.main, shape, target))
        )

    @classmethod
    def is_worth_trying(cls, op: Op, shape: Shape) -> bool:
        return shape.rows <= MOST_ROWS * (2 if shape.quantization else 1) and shape.in_features % 8 == 0

    @classmethod
    def search_space(cls, shape: Shape, target: Target) -> dict[str, Values]:
        weight_format, depths = (
            formats.named(shape.quantization),
            [128, 256] if shape.quantization else [64, 128],
        )
        if weight_format.scales_inputs:
            depths = [weight_format.scale_block[1]]
        main: Values = {"block_size_n": (64, 128), "block_size_k": depths, "num_stages": range(3, 9)}
        shrink = spaces.shrink(shape, target)
        return {
            "main": main | {"split": (1, 2, 3, 4, 6, 8)},
            "shrink": {field: shrink[field] for field in ("block_size_n", "split")},
            "expand": spaces.expand(shape, target),
        }

    @classmethod
    def kernels(cls, plan: Plan) -> dict[str, Config]:
        shrink = plan.shrink._replace(num_warps=plan.main.num_warps)
        return {cls.key: plan.main, "shrink": shrink, "expand": plan.expand}

    @classmethod
    def prepare(cls, builder: LauncherBuilder, plan: Plan, operands: Operands) -> Tensor | None:
        _, batch, a, b, x, y, _, weight, bias, *_ = operands
        (rows, out_features), config, pdl = y.shape, plan.main, builder.target.has_dependent_launch
        hidden = new_hidden(builder, x, a, batch, plan.shrink, operands.zeroes_hidden)
        codes, scales = prepare_base_input(builder, operands, pdl)
        shrink_programs, arguments = shrink_arguments(hidden, x, a, batch, plan.shrink)
        has_partials = config.split > 1 or cls.is_unsplit
        partials = builder.empty(y, (config.split, *y.shape), torch.float32) if has_partials else None
        # It is a constant of the kernel, so it may change only where the config does.
        row_blocks = splitk_heuristics.row_blocks(rows, config)
        programs = row_blocks * config.split * cdiv(out_features, config.block_size_n)
        sizes = out_features, row_blocks, config.split, programs, config[:3], config.num_stages
        out, widen = y if partials is None else partials, weight.format.widen if codes is x else None
        gemm = Gemm(out, bias, widen, *map(constant, (*sizes, weight.format.is_packed)))
        builder.launch(
            splitk_linear_kernel, programs + shrink_programs,
            gemm, scales,
            *_inputs(codes, weight, row_blocks, config, builder.target),
            *arguments, pdl, config=config._replace(registers=0),
            starts_early=pdl and codes is not x and operands.quantized is None,
        )  # fmt: skip
        prepare_expand(builder, y, hidden, b, batch, plan.expand, partials is None, pdl, partials)
        return hidden


class UnsplitLinear(SplitKLinear):
    """The split-K GEMM for batch invariance. It has one float32 partial, from which expand goes on."""

    is_unsplit = True
