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
    Problem,
    Ring,
    Schedule,
    Tiled,
    async_load,
    await_stage,
    barrier,
    rows_at,
    tma_load,
)


class Steps(NamedTuple):
    """A tile's steps of K."""

    x: Tiled
    weight: tma.tensor_descriptor  # in blocks of half a tile
    first_row: gl.tensor  # or SCATTERED
    rows: gl.tensor  # in the layout in which x is gathered
    first_column: gl.tensor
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
def _gather(
    steps: Steps, k: gl.tensor, place: gl.shared_memory_descriptor, IN_FEATURES: gl.constexpr
) -> None:
    DEPTH: gl.constexpr = place.shape[1]
    starts = gl.multiple_of(steps.rows.to(gl.int64) * steps.x.tiles.strides[0], DEPTH // 8)
    inputs = gl.multiple_of(k, 64) + gl.arange(0, DEPTH, gl.SliceLayout(0, _gathering(DEPTH)))[None, :]
    pointers = (steps.x.pointer + starts)[:, None] + inputs
    async_load(place, pointers, None if IN_FEATURES % DEPTH == 0 else inputs < IN_FEATURES)


@gluon.jit
def _send_step(
    ring: Ring,
    steps: Steps,
    turn: gl.tensor,
    k: gl.tensor,
    problem: Problem,
    GATHERS: gl.constexpr,
    HALVES: gl.constexpr,
) -> None:
    x, weight, stage = steps.x.tiles, steps.weight, await_stage(ring.empty, turn, 1)
    ready = ring.ready.index(stage)
    if GATHERS:
        # Each thread holds the barrier back until its copies have landed. All must do so before the arrival.
        _gather(steps, k, ring.x.index(stage), problem.in_features)
        async_copy.mbarrier_arrive(ready)
        barrier()
        mbarrier.expect(ready, HALVES * weight.block_type.nbytes)
    else:
        mbarrier.expect(ready, x.block_type.nbytes + HALVES * weight.block_type.nbytes)
        tma_load(x, [steps.first_row, k], ready, ring.x.index(stage))
    for half in gl.static_range(HALVES):
        column = steps.first_column + half * (weight.block_type.numel // x.block_shape[1])
        place = ring.weight.index(2 * stage + half)
        tma_load(weight, [k, column] if problem.is_transposed else [column, k], ready, place)


@gluon.jit
def send_steps(
    ring: Ring, steps: Steps, turn: gl.tensor, stop: gl.tensor, problem: Problem, GATHERS: gl.constexpr
) -> gl.tensor:
    """Sends the tile's steps from this turn up to step `stop`, or to the last. Returns the next turn."""
    DEPTH: gl.constexpr = steps.x.tiles.block_shape[1]
    start, end = (turn - steps.first_turn) * DEPTH, gl.minimum(stop * DEPTH, problem.in_features)
    # The loop has a copy for either width: a step's instructions take nearly as long as its MMA.
    for halves in gl.static_range(1, 3):
        if steps.is_whole == (halves == 2):
            for k in range(start, end, DEPTH):
                _send_step(ring, steps, turn, k, problem, GATHERS, halves)
                turn += 1
    return turn
