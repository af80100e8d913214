"""The kernel: one warp loads by TMA, and each warpgroup unpacks and multiplies 64 of a tile's outputs.

A warpgroup waits for its own MMAs before it unpacks the next step. The others keep the tensor cores busy
meanwhile, since nothing holds the warpgroups in step. In plain Triton a barrier would.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.language.extra.cuda import gdc_launch_dependents

from lora_ops.kernels.gemm.packed.tiles import Problem, count_tiles, first_row_of, open_tile
from lora_ops.kernels.gemm.persistent.ring import await_stage, barrier, reinterpret, tma_load
from lora_ops.kernels.gemm.unpack import (
    QUARTER,
    STEP,
    Packed,
    fast_quarters,
    finished,
    load_record,
    open_scales,
    side_by_side,
)

GROUP_OUTPUTS = gl.constexpr(64)  # of one warpgroup
HALF_STEP = gl.constexpr(64)  # inputs, which fill the 128 bytes that TMA swizzles
LOADER_REGISTERS = gl.constexpr(40)
_STORE_BITS = gl.constexpr(512)  # of each output, at a time


class Output(NamedTuple):
    """Where the sums go."""

    partials: Any  # [split, rows, N], or y itself
    bias: Any


class _Ring(NamedTuple):
    """The stages in shared memory. A turn is one use of a stage."""

    x: gl.shared_memory_descriptor  # by stage, half of the step, and half of the rows
    words: gl.shared_memory_descriptor  # by stage and warpgroup
    ready: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def _load(
    x: tma.tensor_descriptor, words: tma.tensor_descriptor, ring: _Ring, rows: gl.tensor, problem: Problem
) -> None:
    GROUPS: gl.constexpr = problem.block_size_n // GROUP_OUTPUTS
    turn = gl.to_tensor(0)
    for tile in range(gl.program_id(0), count_tiles(rows, problem), gl.num_programs(0)):
        row_tile, first_column, _partial, first, last = open_tile(tile, rows, problem)
        for step in range(first, last):
            stage = await_stage(ring.empty, turn, 1)
            ready = ring.ready.index(stage)
            mbarrier.expect(ready, 4 * x.block_type.nbytes + GROUPS * words.block_type.nbytes)
            for group in gl.static_range(GROUPS):
                column = step * problem.out_features + first_column + group * GROUP_OUTPUTS
                tma_load(words, [column, 0], ready, ring.words.index(stage * GROUPS + group))
            for part in gl.static_range(4):
                row = first_row_of(row_tile, part % 2, rows, problem)
                tma_load(x, [row, step * STEP + part // 2 * HALF_STEP], ready, ring.x.index(stage * 4 + part))
            turn += 1


@gluon.jit
def _store(
    values: gl.tensor,
    partial: gl.tensor,
    first_row: gl.tensor,
    first_column: gl.tensor,
    rows: gl.tensor,
    problem: Problem,
) -> None:
    """Stores sums, [outputs, rows], a few rows at a time, so that little shared memory transposes them."""
    HEIGHT: gl.constexpr = values.shape[1]
    if HEIGHT * values.dtype.primitive_bitwidth > _STORE_BITS:
        upper, lower = _halves(values)
        _store(upper, partial, first_row, first_column, rows, problem)
        _store(lower, partial, first_row + HEIGHT // 2, first_column, rows, problem)
    else:
        RUN: gl.constexpr = 128 // values.dtype.primitive_bitwidth
        LAYOUT: gl.constexpr = gl.BlockedLayout([RUN, 1], [GROUP_OUTPUTS // RUN, RUN // 2], [1, 4], [0, 1])
        column = first_column + gl.arange(0, GROUP_OUTPUTS, gl.SliceLayout(1, LAYOUT))[:, None]
        row = first_row + gl.arange(0, HEIGHT, gl.SliceLayout(0, LAYOUT))[None, :]
        pointers = partial + row.to(gl.int64) * problem.out_features + column
        gl.store(
            pointers, gl.convert_layout(values, LAYOUT), mask=(row < rows) & (column < problem.out_features)
        )


@gluon.jit
def _halves(values: gl.tensor) -> gl.tuple:
    return values.reshape(GROUP_OUTPUTS, 2, values.shape[1] // 2).permute(0, 2, 1).split()


@gluon.jit
def _multiply(
    output: Output, packed: Packed, ring: _Ring, rows: gl.tensor, problem: Problem, GROUP: gl.constexpr
) -> None:
    HEIGHT: gl.constexpr = problem.block_size_m
    GROUPS: gl.constexpr = problem.block_size_n // GROUP_OUTPUTS
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEIGHT, 16])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    x = reinterpret(ring.x, ring.x.dtype, [2 * problem.num_stages, HEIGHT, HALF_STEP], ring.x.layout)
    inputs, turn = gl.arange(0, QUARTER, gl.SliceLayout(0, LEFT)), gl.to_tensor(0)
    for tile in range(gl.program_id(0), count_tiles(rows, problem), gl.num_programs(0)):
        row_tile, first_column, partial, first, last = open_tile(tile, rows, problem)
        first_column += GROUP * GROUP_OUTPUTS
        scale_pointers = open_scales(
            packed, 0, first_column + gl.arange(0, GROUP_OUTPUTS, gl.SliceLayout(1, LEFT))
        )
        following = load_record(packed, scale_pointers, first)
        total = gl.zeros((GROUP_OUTPUTS, HEIGHT), gl.float32, SUMS)
        for step in range(first, last):
            record = following
            following = load_record(packed, scale_pointers, gl.minimum(step + 1, last - 1))
            stage = await_stage(ring.ready, turn, 0)
            words = ring.words.index(stage * GROUPS + GROUP).load(LEFT)
            quarters = fast_quarters(packed, words, record, inputs, ring.x.dtype, True)
            early = gl.convert_layout(side_by_side(quarters[0], quarters[1]), LEFT, assert_trivial=True)
            late = gl.convert_layout(side_by_side(quarters[2], quarters[3]), LEFT, assert_trivial=True)
            pending = hopper.warpgroup_mma(early, x.index(2 * stage).permute((1, 0)), total, is_async=True)
            pending = hopper.warpgroup_mma(
                late, x.index(2 * stage + 1).permute((1, 0)), pending, is_async=True
            )
            # Were MMAs left in flight, ptxas 12.8 would unpack the next step into registers that they still
            # read.
            total = hopper.warpgroup_mma_wait(0, (pending,))
            barrier()  # every warp has read the stage
            mbarrier.arrive(ring.empty.index(stage))
            turn += 1
        total = finished(total, packed)
        if output.bias is not None:
            column = first_column + gl.arange(0, GROUP_OUTPUTS, gl.SliceLayout(1, SUMS))
            is_added = (column < problem.out_features) & (partial == 0)
            total += gl.load(output.bias + column, mask=is_added, other=0.0).to(gl.float32)[:, None]
        start = output.partials + (partial * rows).to(gl.int64) * problem.out_features
        halves = _halves(total.to(output.partials.dtype.element_ty))
        for half in gl.static_range(2):
            _store(
                halves[half], start, first_row_of(row_tile, half, rows, problem), first_column, rows, problem
            )


@gluon.jit(do_not_specialize=["rows"])
def packed_gemm_kernel(
    output: Output,
    x: tma.tensor_descriptor,
    words: tma.tensor_descriptor,
    packed: Packed,
    rows: gl.tensor,
    problem: Problem,
    REGISTERS: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """`REGISTERS` is for each thread that multiplies."""
    STAGES: gl.constexpr = problem.num_stages
    GROUPS: gl.constexpr = problem.block_size_n // GROUP_OUTPUTS
    if PDL:
        gdc_launch_dependents()
    ring = _Ring(
        gl.allocate_shared_memory(x.dtype, [4 * STAGES, problem.block_size_m // 2, HALF_STEP], x.layout),
        gl.allocate_shared_memory(words.dtype, [GROUPS * STAGES, GROUP_OUTPUTS, QUARTER], words.layout),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.ready.index(stage), 1)
        mbarrier.init(ring.empty.index(stage), GROUPS)
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (_multiply, (output, packed, ring, rows, problem, gl.constexpr(0))),
                (_multiply, (output, packed, ring, rows, problem, gl.constexpr(1))),
                (_load, (x, words, ring, rows, problem)),
            ],
            [4, 1],
            [REGISTERS, LOADER_REGISTERS],
        )
    elif GROUPS == 3:
        gl.warp_specialize(
            [
                (_multiply, (output, packed, ring, rows, problem, gl.constexpr(0))),
                (_multiply, (output, packed, ring, rows, problem, gl.constexpr(1))),
                (_multiply, (output, packed, ring, rows, problem, gl.constexpr(2))),
                (_load, (x, words, ring, rows, problem)),
            ],
            [4, 4, 1],
            [REGISTERS, REGISTERS, LOADER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (output, packed, ring, rows, problem, gl.constexpr(0))),
                (_multiply, (output, packed, ring, rows, problem, gl.constexpr(1))),
                (_multiply, (output, packed, ring, rows, problem, gl.constexpr(2))),
                (_multiply, (output, packed, ring, rows, problem, gl.constexpr(3))),
                (_load, (x, words, ring, rows, problem)),
            ],
            [4, 4, 4, 1],
            [REGISTERS, REGISTERS, REGISTERS, LOADER_REGISTERS],
        )
