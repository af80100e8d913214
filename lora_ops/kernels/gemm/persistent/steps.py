"""The loader's part in the base GEMM: it sends a tile of x and one of the weight for each step of K."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from lora_ops.kernels.bundles import Routing
from lora_ops.kernels.gemm.persistent.ring import (
    SCATTERED,
    TILE_ROWS,
    Origin,
    Problem,
    Ring,
    Schedule,
    Tiled,
    async_load,
    await_stage,
    barrier,
    count_steps,
    reinterpret,
    rows_at,
    tma_load,
)


class Inputs(NamedTuple):
    """x, and TMA's descriptors of the weight."""

    x: Tiled
    whole_weight: tma.tensor_descriptor  # in blocks of a tile's width
    half_weight: tma.tensor_descriptor


class Steps(NamedTuple):
    """A tile's steps of K."""

    inputs: Inputs
    origin: Origin
    rows: gl.tensor  # in the layout in which x is gathered
    is_whole: gl.tensor
    first_turn: gl.tensor


@gluon.constexpr_function
def _gathering(depth: int) -> gl.BlockedLayout:
    """Eight threads share a row of x, with 16 bytes each."""
    return gl.BlockedLayout([1, depth // 8], [4, 8], [4, 1], [1, 0])


@gluon.jit
def rows_of_tile(
    first_place: gl.tensor, DEPTH: gl.constexpr, routing: Routing, schedule: Schedule, problem: Problem
) -> gl.tuple:
    """Returns a tile's first row, or SCATTERED, and all its rows."""
    place = first_place + gl.arange(0, TILE_ROWS, gl.SliceLayout(1, _gathering(DEPTH)))
    first_row, rows = first_place, rows_at(place, routing, schedule, problem)
    if problem.can_gather:
        index = gl.arange(0, TILE_ROWS, gl.BlockedLayout([4], [32], [4], [0]))  # whole in every warp
        origins = rows_at(first_place + index, routing, schedule, problem) - index
        first_row = gl.where(gl.min(origins, 0) == gl.max(origins, 0), gl.min(origins, 0), SCATTERED)
    return first_row, rows


@gluon.jit
def _opaque(value: gl.tensor) -> gl.tensor:
    """Hides a loop's counter from LLVM, which would give each address made from it a counter of its own."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], gl.int32, True, 1)


@gluon.jit
def _gather(
    steps: Steps, k: gl.tensor, place: gl.shared_memory_descriptor, IN_FEATURES: gl.constexpr
) -> None:
    DEPTH: gl.constexpr = place.shape[1]
    starts = gl.multiple_of(steps.rows.to(gl.int64) * steps.inputs.x.tiles.strides[0], DEPTH // 8)
    inputs = k + gl.arange(0, DEPTH, gl.SliceLayout(0, _gathering(DEPTH)))[None, :]
    pointers = (steps.inputs.x.pointer + starts)[:, None] + inputs
    async_load(place, pointers, None if IN_FEATURES % DEPTH == 0 else inputs < IN_FEATURES)


@gluon.jit
def _send_step(
    ring: Ring, steps: Steps, step: gl.tensor, problem: Problem, GATHERS: gl.constexpr, PARTS: gl.constexpr
) -> None:
    """PARTS is 1 for a whole tile, and 2 for one that fills only half of a stage's weight."""
    x, weight = steps.inputs.x.tiles, steps.inputs.whole_weight if PARTS == 1 else steps.inputs.half_weight
    stage = await_stage(ring.empty, steps.first_turn + step, 1)
    ready, k, column = ring.ready.index(stage), step * x.block_shape[1], steps.origin.column
    SHAPE: gl.constexpr = [ring.weight.shape[0] * PARTS, weight.block_shape[0], weight.block_shape[1]]
    place = reinterpret(ring.weight, weight.dtype, SHAPE, weight.layout).index(stage * PARTS)
    # The weight has the longest way, so it goes first. Bytes may land before the barrier expects them.
    tma_load(weight, [k, column] if problem.is_transposed else [column, k], ready, place)
    if GATHERS:
        # Each thread holds the barrier back until its copies have landed. All must do so before the arrival.
        _gather(steps, _opaque(step) * x.block_shape[1], ring.x.index(_opaque(stage)), problem.in_features)
        async_copy.mbarrier_arrive(ready)
        barrier()
        mbarrier.expect(ready, weight.block_type.nbytes)
    else:
        tma_load(x, [steps.origin.row, k], ready, ring.x.index(stage))
        mbarrier.expect(ready, x.block_type.nbytes + weight.block_type.nbytes)


@gluon.jit
def send_steps(
    ring: Ring, steps: Steps, turn: gl.tensor, stop: gl.tensor, problem: Problem, GATHERS: gl.constexpr
) -> gl.tensor:
    """Sends the tile's steps from this turn up to step `stop`, or to the last. Returns the next turn."""
    start, end = turn - steps.first_turn, gl.minimum(stop, count_steps(problem.in_features, ring.x.shape[2]))
    # The loop has a copy for either width: the loader has little time for a step.
    for parts in gl.static_range(1, 3):
        if steps.is_whole == (parts == 1):
            for step in range(start, end):
                _send_step(ring, steps, step, problem, GATHERS, parts)
    return steps.first_turn + gl.maximum(start, end)
